"""Time the workloads on each device, and check each device against the CPU."""

import itertools
from collections.abc import Iterator, Sequence

import jax

from jaxdag.benchmarking.hardware import describe_hardware, time_call
from jaxdag.benchmarking.report import DEFAULT_CHOICE, REFERENCE, Measurement, Report
from jaxdag.benchmarking.workloads import BenchmarkWorkload
from jaxdag.core.progress import show_progress_bar
from jaxdag.engine.devices import choose_workers
from jaxdag.engine.gpu.backend import GpuBackend
from jaxdag.engine.gpu.config import GpuConfig, use_gpu_config
from jaxdag.statistics.estimates import count_failed_runs

PRECISIONS = ("float64", "float32")
# A curve ends before a sweep whose estimated seconds exceed this limit.
_MAX_SWEEP_SECONDS, _MAX_QUICK_SWEEP_SECONDS = 12.0, 2.0
# A sweep that takes fewer seconds is repeated, as one timing of it is noisy.
_SHORT_SWEEP_SECONDS = 0.1


def run_benchmarks(
    workloads: Sequence[BenchmarkWorkload], names: Sequence[str], quick: bool
) -> Report:
    """Measure the CPU and the devices with these names, or by default JAX's first GPU."""
    devices = _resolve_devices(names)
    curves = list(itertools.product(workloads, PRECISIONS, devices))
    # Each config needs a compilation and does not depend on the device index, so one GPU suffices.
    backends = {name: choose_workers(device).backend for name, device in devices.items()}
    gpus = [name for name, backend in backends.items() if isinstance(backend, GpuBackend)]
    trials = list(itertools.product([] if quick else workloads, gpus[:1]))
    max_seconds = _MAX_QUICK_SWEEP_SECONDS if quick else _MAX_SWEEP_SECONDS
    measurements: list[Measurement] = []
    config_rows: list[Measurement] = []
    with show_progress_bar("Timing", len(curves) + len(trials), None) as advance:
        for workload, dtype, name in curves:
            measurements += _measure_curve(workload, dtype, name, devices[name], max_seconds)
            advance(1)
        for workload, name in trials:
            config_rows += _measure_gpu_configs(workload, devices[name], name, measurements)
            advance(1)
    kinds = {name: device.device_kind for name, device in devices.items()}
    messages = _find_disagreements(workloads, measurements + config_rows)
    return Report(describe_hardware(), kinds, measurements, config_rows, messages)


def _resolve_devices(names: Sequence[str]) -> dict[str, jax.Device]:
    named: dict[jax.Device, str] = {}
    for name in (REFERENCE, *(names or [jax.default_backend()])):
        named.setdefault(choose_workers(name).devices[0], name.lower())
    return {name: device for device, name in named.items()}


def _measure_curve(
    workload: BenchmarkWorkload, dtype: str, name: str, device: jax.Device, max_seconds: float
) -> Iterator[Measurement]:
    rate = float("inf")
    for runs in workload.sizes:
        if runs / rate > max_seconds:
            return
        row = _measure_sweep(workload, dtype, name, device, runs)
        rate = row.runs_per_second
        yield row


def _measure_sweep(
    workload: BenchmarkWorkload, dtype: str, name: str, device: jax.Device, runs: int
) -> Measurement:
    def run_sweep() -> dict[str, float]:
        result = workload.sweep(runs=runs, dtype=dtype, device=device, progress=False)
        result["global"] = result["fraction"].sel(outcome="global", drop=True)
        result["failed_fraction"] = count_failed_runs(result) / runs
        return {key: float(result[key]) for key in (*workload.means, "failed_fraction")}

    means, seconds, first_seconds = time_call(run_sweep, repeats=1)
    if seconds < _SHORT_SWEEP_SECONDS:
        seconds = min(seconds, time_call(run_sweep).warm)
    return Measurement(workload.name, dtype, name, runs, runs / seconds, first_seconds, means)


def _build_gpu_configs() -> dict[str, GpuConfig]:
    """Return the default `GpuConfig` and variants that each change one field, by label."""
    default = GpuConfig()
    return {
        DEFAULT_CHOICE: default,
        "CUDA graphs": default._replace(cuda_graphs=True),
        "lanes / 4": default._replace(block_bytes=default.block_bytes // 4),
        "lanes x 4": default._replace(block_bytes=default.block_bytes * 4),
        "steps per turn / 2": default._replace(operations=default.operations // 2),
        "steps per turn x 2": default._replace(operations=default.operations * 2),
    }


def _measure_gpu_configs(
    workload: BenchmarkWorkload, device: jax.Device, name: str, measurements: list[Measurement]
) -> Iterator[Measurement]:
    """Time each GPU config in float64, at the largest size that took at most a second."""
    curve = [row for row in measurements if row[:3] == (workload.name, "float64", name)]
    sizes = [row.runs for row in curve if row.runs <= row.runs_per_second]
    runs = max(sizes, default=curve[0].runs)
    for choice, config in _build_gpu_configs().items():
        with use_gpu_config(config):
            row = _measure_sweep(workload, "float64", name, device, runs)
        yield row._replace(choice=choice)


def _find_disagreements(
    workloads: Sequence[BenchmarkWorkload], rows: Sequence[Measurement]
) -> list[str]:
    """Return a message for each mean that differs from the first measurement of the same runs.

    The CPU is measured first. At a size that it did not reach, a GPU's configs check each other.
    """
    tolerances = {workload.name: workload.tolerance for workload in workloads}
    references: dict[tuple[str, str, int], Measurement] = {}
    messages = []
    for row in rows:
        reference = references.setdefault((row.workload, row.dtype, row.runs), row)
        tolerance = tolerances[row.workload] + 1 / row.runs  # One run's outcome may always differ.
        for key, value in row.means.items():
            if not abs(value - (expected := reference.means[key])) <= tolerance:
                messages.append(
                    f"{row.workload}, {row.dtype}, {row.runs:,} runs: {key} is {value:.6g} on "
                    f"{row.device} ({row.choice}) and {expected:.6g} on {reference.device}"
                )
    return messages
