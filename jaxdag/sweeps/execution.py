"""Execute a sweep or a comparison: resume it, run the missing ranges, and save checkpoints."""

import contextlib
import functools
import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import diffrax
import jax
import numpy as np
import xarray as xr

import jaxdag
from jaxdag.core.interrupts import defer_signals
from jaxdag.core.progress import show_progress_bar
from jaxdag.engine.devices import Device, Workers, choose_workers
from jaxdag.engine.plan import choose_chunk_size
from jaxdag.statistics.accumulator import RunRange, SweepAccumulator
from jaxdag.storage import plan_history
from jaxdag.storage.checkpoints import SweepOutput
from jaxdag.storage.migration import FORMAT_VERSION
from jaxdag.sweeps.chunk_runner import ChunkRunner
from jaxdag.sweeps.cluster import connect
from jaxdag.sweeps.differences import add_differences
from jaxdag.sweeps.paired_runner import PairedResult, PairedRunner
from jaxdag.sweeps.precompilation import precompile_programs
from jaxdag.sweeps.prepared_sweep import PreparedSweep
from jaxdag.sweeps.summary import Design, MetricBounds, summarise_sweep

if TYPE_CHECKING:
    from distributed import Client


class Interrupted[Result](KeyboardInterrupt):
    """Ctrl-C during `sweep`, `compare` or `tune`.

    Args:
        result: The Dataset of the runs that had finished or, from `tune`, the best `Tuned` so far.
            It is kept as `.result`.
        message: States how much work had finished.

    Example:
        >>> import jaxdag as jd
        >>> try:
        ...     result = jd.sweep(jd.Bivariate(0.5), 0.005, runs=100)
        ... except jd.Interrupted as interruption:
        ...     result = interruption.result
        >>> int(result["count"].sum())
        100
    """

    def __init__(self, result: Result, message: str = "interrupted") -> None:
        super().__init__(message)
        self.result = result


class ExecutionOptions(NamedTuple):
    """The arguments of `sweep` that select the hardware, the chunk size and the progress bar."""

    client: "Client | str | None"
    device: Device
    threads: int | None
    chunk_size: int | None
    progress: bool | None

    def open_workers(self) -> contextlib.AbstractContextManager[Workers]:
        if self.client is None:
            return contextlib.nullcontext(choose_workers(self.device, self.threads))
        # `Cluster` implements the same interface.
        return cast("contextlib.AbstractContextManager[Workers]", connect(self.client, self.device))


class Study(NamedTuple):
    """All inputs that determine a result."""

    sweeps: list[PreparedSweep]
    """One per contender, with the same grids. `sweep` has one."""
    contenders: Sequence[str]
    """Their names. Empty for `sweep`."""
    description: dict[str, Any]
    design: Design
    seed: int
    dtype: np.dtype

    @property
    def grids(self) -> dict[str, np.ndarray]:
        contenders = {"contender": np.array(self.contenders)} if self.contenders else {}
        return contenders | self.sweeps[0].specification.grids

    @property
    def metric_bounds(self) -> MetricBounds:
        names, bounds = self.sweeps[0].metric_bounds
        return MetricBounds(names, np.tile(bounds, (len(self.sweeps) if names else 1, 1, 1)))

    @property
    def _settings(self) -> dict[str, Any]:
        groups = self.sweeps[0].groups
        bins = dict(zip(groups.names, groups.bins, strict=True))
        return {**self.design.settings, "seed": self.seed, "dtype": self.dtype.name, "bins": bins}

    @property
    def attributes(self) -> dict[str, Any]:
        settings, names = self._settings, self.sweeps[0].metrics[0].names
        bins = settings.pop("bins")
        return {
            "format_version": FORMAT_VERSION,
            "specification": json.dumps(self.description),
            **{key: value for key, value in settings.items() if value is not None},
            **({"bins": json.dumps(bins)} if bins else {}),
            **({"metrics": json.dumps(names)} if names else {}),
            **{f"{module.__name__}_version": module.__version__ for module in _MODULES},
        }

    def build_identity(self, with_code: bool) -> dict[str, Any]:
        """Return the settings that must match for a call to resume a checkpoint."""
        # More runs extend a sweep, and the confidence affects the runs only through stopping.
        identity = {**self.description, **self._settings, "runs": None}
        identity["metrics"] = ", ".join(self.sweeps[0].metrics[0].names) or None
        if self.design.precision is None:
            identity["confidence"] = None
        if with_code:
            suffixes = [f" of {name!r}" for name in self.contenders] or [""]
            identity["code"] = {
                part + suffix: digest
                for prepared, suffix in zip(self.sweeps, suffixes, strict=True)
                for part, digest in prepared.compute_fingerprints().items()
            }
        return identity

    def create_runner(
        self, contender: int, part: int, workers: Workers, record_format: str | None = None
    ) -> ChunkRunner:
        prepared = self.sweeps[contender]
        # The total size and not the missing runs, so that a resumed sweep uses the same program.
        size = self.design.expected_run_count * prepared.cells / len(prepared.jobs)
        specification, metrics = prepared.specification.parts[part], prepared.metrics[part]
        runner = ChunkRunner.create(
            specification, prepared.groups, metrics, workers, size, self.dtype, record_format
        )
        return runner._replace(contender=contender) if self.contenders else runner

    def create_paired_runner(
        self, part: int, workers: Workers, record_format: str | None
    ) -> PairedRunner:
        runners = []
        for contender, prepared in enumerate(self.sweeps):
            runner = self.create_runner(contender, part, workers, record_format)
            runners.append(runner._replace(specification=prepared.with_padded_schedule(part)))
        return PairedRunner(runners)


_MODULES = jaxdag, jax, diffrax


def run_study(study: Study, output: SweepOutput, options: ExecutionOptions) -> xr.Dataset:
    """Return the result, or raise `Interrupted` with the runs that had finished."""
    design, metrics, attrs = study.design, study.metric_bounds, study.attributes
    first, count = study.sweeps[0], len(study.sweeps)

    def build_result() -> xr.Dataset:
        result = summarise_sweep(accumulator, study.grids, first.groups, design, metrics)
        if study.contenders:
            result = add_differences(result, accumulator, design, metrics)
        is_complete = not accumulator.find_missing_ranges(design.runs)
        plans = json.dumps(accumulator.plans)
        return result.assign_attrs(attrs, plans=plans, complete=int(is_complete))

    def accumulate(paired: PairedResult) -> None:
        for chunk in paired.chunks:
            output.append_records(chunk.rows)
        for chunk in paired.chunks:
            statistics = chunk.sums, chunk.moments, chunk.minima, chunk.example_runs
            accumulator.add(chunk.cells, *statistics)
        if accumulator.pairs is not None:
            assert paired.cells is not None and paired.pairs is not None
            accumulator.pairs.add(paired.cells, paired.pairs)
        output.save_if_due(accumulator, build_result)

    with output.locks.acquire(), contextlib.ExitStack() as stack:
        sizes = count * first.cells, first.groups.size, len(metrics.names)
        empty = SweepAccumulator.empty(*sizes, is_paired=bool(study.contenders))
        identity = study.build_identity(with_code=output.path is not None)
        accumulator = output.resume(empty, identity, design.runs)
        workers = stack.enter_context(options.open_workers())
        indices = range(len(first.jobs))
        parts = [study.create_paired_runner(i, workers, output.record_format) for i in indices]
        if accumulator.find_missing_ranges(design.runs):
            plans = [runner.plan for paired in parts for runner in paired.runners]
            run_counts = accumulator.run_counts[: first.cells]
            accumulator.plans = plan_history.extend_history(accumulator.plans, plans, run_counts)
        run = functools.partial(_run_ranges, parts, first.cells, workers, options, accumulate)
        try:
            with defer_signals():
                output.start(accumulator, build_result)
                _run_until_stopped(design, metrics, accumulator, count, run)
        except KeyboardInterrupt:
            message = f"interrupted after {accumulator.run_counts.sum():,} runs"
            raise Interrupted(build_result(), message) from None
        finally:  # Also on SIGTERM and on errors.
            with defer_signals():
                result = build_result()
                # An empty checkpoint would only block a corrected command.
                if accumulator.run_counts.any():
                    output.save(accumulator, result)
                if result.attrs["complete"]:
                    output.export(result)
    return result


def _run_until_stopped(
    design: Design,
    metrics: MetricBounds,
    accumulator: SweepAccumulator,
    contenders: int,
    run: Callable[[list[RunRange]], None],
) -> None:
    """Run the cells up to each interim analysis, until all have stopped."""
    analyses = design.analyses.runs
    for run_count in analyses[analyses >= accumulator.run_counts.max()].tolist():
        run(accumulator.find_missing_ranges(min(run_count, design.runs)))
        if design.precision is not None:
            design.stop_precise_cells(accumulator, run_count, metrics)
            # Runs are paired, so the contenders of a cell stop together.
            by_contender = accumulator.stopped.reshape(contenders, -1)
            by_contender[:] = by_contender.all(axis=0)
        if run_count >= design.runs or accumulator.stopped.all():
            return


def _run_ranges(
    parts: list[PairedRunner],
    cell_count: int,
    workers: Workers,
    options: ExecutionOptions,
    accumulate: Callable[[PairedResult], None],
    missing: list[RunRange],
) -> None:
    # All contenders lack the same runs, so the first contender's cells represent them all.
    missing = [(cells[cells < cell_count], first, end) for cells, first, end in missing]
    with show_progress_bar("Sweeping", _count_runs(missing), options.progress) as advance:
        # One part at a time, because a thread reuses its buffers until `workers.map` ends.
        for paired in parts:
            runner = paired.largest_runner
            contains = runner.specification.contains_cells
            ranges = [(cells[contains(cells)], first, end) for cells, first, end in missing]
            if not (runs := _count_runs(ranges)):
                continue
            # A comparison compiles each contender on one thread, to measure its compile time.
            if options.client is None and runner.contender is None:
                precompile_programs(runner, workers)
            size = choose_chunk_size(runs, paired.sizing_plan, workers.threads, options.chunk_size)
            spans = (span for run_range in ranges for span in runner.split_runs(*run_range, size))
            with contextlib.closing(workers.map(paired.run_range, spans)) as results:
                for result in results:
                    accumulate(result)
                    advance(result.span.size)


def _count_runs(ranges: list[RunRange]) -> int:
    return sum(len(cells) * (end - first) for cells, first, end in ranges)
