"""The overhead of grids, checkpoints and a cluster, and the runs that Sobol sampling saves."""

import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import xarray as xr

import jaxdag as jd
from jaxdag.engine.devices import count_cores
from jaxdag.statistics.sampling import derive_stream_key, draw_uniforms
from jaxdag.storage import results

PROBLEM, MU = jd.Bivariate(0.5), 0.005


def make_row(name, value, target, detail):
    return {"measure": name, "value": value, "target": target, "detail": detail}


def time_interleaved(functions, repeats):
    """Return each function's minimum seconds. Interleaving equalises the machine load."""
    seconds = np.zeros((repeats, len(functions)))
    for repeat, index in np.ndindex(seconds.shape):
        start_time = time.perf_counter()
        functions[index]()
        seconds[repeat, index] = time.perf_counter() - start_time
    return seconds.min(axis=0)


def count_compilations(function):
    """Count the chunk programs (draw, solve, classify, reduce) that `function` compiles."""
    names = []

    def record_event(event, seconds, fun_name="", **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    function()
    jax.monitoring.unregister_event_duration_listener(record_event)
    return sum("reusing" in name for name in names)


def measure_grid(quick):
    side = 16 if quick else 64
    runs = side * side * 1000

    def make_grid_sweep(a, mu):
        return lambda: jd.sweep(jd.Bivariate(jd.Grid(a)), jd.Grid(mu), runs=1000)

    varied = make_grid_sweep(np.linspace(0.2, 3, side), np.geomspace(1e-4, 1e-1, side))
    compiled = count_compilations(varied)
    contenders = [
        make_grid_sweep([0.5] * side, [MU] * side),
        lambda: jd.sweep(PROBLEM, MU, runs=runs),
        varied,
        lambda: jd.sweep(jd.Bivariate(jd.Uniform(0.2, 3)), jd.LogUniform(1e-4, 1e-1), runs=runs),
    ]
    rates = runs / 1e6 / time_interleaved(contenders[:2] if quick else contenders, 4)
    rows = [make_row("programs compiled for a grid", compiled, "4", f"{side} x {side} x 1,000")]
    for name, (grid_rate, cell_rate) in zip(
        ("equal", "varied"), rates.reshape(-1, 2), strict=False
    ):
        detail = f"{grid_rate:.2f} against {cell_rate:.2f} million runs a second"
        rows.append(
            make_row(
                f"grid rate over one cell's, {name} a and mu", grid_rate / cell_rate, "0.8", detail
            )
        )
    return rows


def measure_checkpoints(quick, directory):
    runs, out = 10**6 if quick else 4 * 10**7, directory / "cost.nc"

    def run_with_checkpoints(runs=runs):
        out.unlink(missing_ok=True)
        jd.sweep(PROBLEM, MU, runs=runs, out=out)

    run_with_checkpoints(1)
    baseline_seconds, checkpoint_seconds = time_interleaved(
        [lambda: jd.sweep(PROBLEM, MU, runs=runs), run_with_checkpoints], 3
    )
    detail = f"{checkpoint_seconds:.2f} s against {baseline_seconds:.2f} s"
    return [
        make_row(
            "cost of checkpoints, %",
            100 * (checkpoint_seconds / baseline_seconds - 1),
            "under 3",
            detail,
        )
    ]


def measure_cluster(quick):
    import distributed

    runs, counts = 10**6 if quick else 3 * 10**7, set()

    def run_sweep(client):
        counts.add(tuple(jd.sweep(PROBLEM, MU, runs=runs, client=client)["count"].values))

    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=max(1, count_cores() // 2),
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as workers,
        distributed.Client(workers) as client,
    ):
        local, remote = (
            runs / 1e6 / time_interleaved([lambda: run_sweep(None), lambda: run_sweep(client)], 3)
        )
    detail = f"{remote:.2f} against {local:.2f} million runs a second"
    return [
        make_row("rate of two Dask workers over the local rate", remote / local, "0.8", detail),
        make_row("the same counts on Dask", len(counts) == 1, "True", f"{runs:,} runs"),
    ]


def measure_sobol(quick):
    precision = 1e-3 if quick else 1e-4
    # Random sampling gets its best case: a size fixed in advance, and the normal interval.
    max_random_runs = (1.96 / (2 * precision)) ** 2
    rows = []
    for low, high in ((-2, 2), (0, 0.6)):
        starts = jd.Uniform(low, high)
        result = jd.sweep(PROBLEM, MU, starts, sampling="sobol", precision=precision)
        runs, fraction = int(result["count"].sum()), float(result.fraction[0])
        random_runs = max_random_runs * 4 * fraction * (1 - fraction)
        detail = f"{runs:,} against {random_runs:,.0f} runs for a half-width of {precision:g}"
        rows.append(
            make_row(f"Sobol's saving on [{low}, {high}]^2", random_runs / runs, "20", detail)
        )
    return rows


def check_large_counts(directory):
    """Check counts above 2^32 by resuming a checkpoint edited to hold nearly that many runs."""
    out, initial_count, runs = directory / "large.nc", 2**32 - 50_000, 200_000
    jd.sweep(PROBLEM, MU, runs=1, out=out)
    saved = results.read_checkpoint(out)
    saved.accumulator.sums[...] = 0
    saved.accumulator.sums[0, 0, jd.Outcome.GLOBAL, 0] = initial_count
    out.write_bytes(results.to_netcdf(xr.load_dataset(out), saved))
    jd.sweep(PROBLEM, MU, runs=initial_count + runs, out=out)
    with jax.enable_x64(True):
        unit = np.asarray(
            draw_uniforms(derive_stream_key(0, "starts"), initial_count + np.arange(runs), (2,))
        )
    expected = np.bincount(jd.solve(PROBLEM, MU, -2 + 4 * unit).outcome, minlength=len(jd.Outcome))
    expected[jd.Outcome.GLOBAL] += initial_count
    is_exact = np.array_equal(xr.load_dataset(out)["count"], expected)
    detail = f"{runs:,} runs after a made-up checkpoint of {initial_count:,}, checked with solve"
    return [make_row("a count above 2^32 is exact", is_exact, "True", detail)]


def run_suite(quick):
    with tempfile.TemporaryDirectory() as name:
        rows = (
            measure_grid(quick)
            + measure_checkpoints(quick, Path(name))
            + check_large_counts(Path(name))
        )
    return rows + measure_sobol(quick) + measure_cluster(quick)
