"""Gradient-flow homotopies: jaxdag compared with Numba, stock diffrax and SciPy."""

import functools
import multiprocessing

import numpy as np

import jaxdag as jd
from benchmarks import numba_flow, scipy_flow, stock_diffrax
from benchmarks.measure import time_interleaved
from jaxdag.benchmarking.hardware import time_call
from jaxdag.engine.devices import count_cores

WORKLOADS = ("basin", "stiff", "schedules")


def build_workload(name, runs):
    """Return a, the schedule and the starts, as a jaxdag user would pass them."""
    rng = np.random.default_rng(0)
    starts = rng.uniform(-2, 2, (runs, 2))
    if name != "schedules":
        return 0.5, np.array([0.005 if name == "basin" else 1e-6]), starts
    a = rng.uniform(0.2, 3, runs)
    mu0 = jd.tau(jd.Bivariate(a)) * 10 ** rng.uniform(-2, 1, runs)
    return a, jd.schedules.geometric(mu0, last=1e-8, stages=8), starts


def broadcast_to_runs(a, schedule, starts):
    runs = len(starts)
    return np.full(runs, a), np.full((runs, schedule.shape[-1]), schedule), starts


def count_mismatches(final_points, expected):
    """Count the runs not within 1e-9 of `expected`, which includes all runs in a wrong basin."""
    return int(
        (
            ~np.isclose(final_points, expected[: len(final_points)], rtol=1e-9, atol=0).all(axis=1)
        ).sum()
    )


def compare_solves(name, quick, pool):
    a, schedule, starts = build_workload(name, 2**12 if quick else 2**21)
    arrays = broadcast_to_runs(a, schedule, starts)

    def take_runs(runs):
        return [array[: runs // 16 if quick else runs] for array in arrays]

    def solve_with_jaxdag(**settings):
        return jd.solve(jd.Bivariate(a), schedule, starts, jd.GradientFlow(**settings)).point

    expected = solve_with_jaxdag(certify=False, rtol=1e-7, solver=jd.Rodas4())
    solve_accurately = functools.partial(scipy_flow.solve_homotopy, tolerance=1e-10)
    scipy_points = np.array(pool.starmap(solve_accurately, zip(*take_runs(2**11), strict=True)))
    (solver, rtol, block), diffrax_compile_seconds = stock_diffrax.find_fastest_settings(
        take_runs(4096),
        lambda final_points: count_mismatches(final_points, expected) == 0,
        *(([128], ["Kvaerno3"]) if quick else ([2048, 512],)),
    )
    diffrax_label = f"diffrax {solver}, rtol {rtol:g}, blocks of {block}"
    variants = [
        functools.partial(
            variant, take_runs(2**15 if name == "basin" else 2**13), solver, rtol, block
        )
        for variant in (
            stock_diffrax.solve_homotopies,
            functools.partial(stock_diffrax.solve_in_processes, pool),
        )
    ]
    contenders = {
        "jaxdag": solve_with_jaxdag,
        "jaxdag, certify=False": functools.partial(solve_with_jaxdag, certify=False),
        "Numba": lambda: numba_flow.solve_homotopies(*arrays, False),
        "Numba with our certificates": lambda: numba_flow.solve_homotopies(*arrays, True),
        diffrax_label: min(variants, key=lambda variant: time_call(variant, 1).warm),
        "SciPy LSODA": lambda: np.array(
            pool.starmap(scipy_flow.solve_homotopy, zip(*take_runs(2**11), strict=True))
        ),
    }
    timings = time_interleaved(contenders, 1 if quick else 3)
    rates = {contender: len(timing.result) / timing.warm for contender, timing in timings.items()}
    return [
        {
            "workload": name,
            "contender": contender,
            "runs": len(timing.result),
            "runs/s": rates[contender],
            "x Numba": rates[contender] / rates["Numba"],
            "x diffrax": rates[contender] / rates[diffrax_label],
            "wrong": count_mismatches(timing.result, expected),
            "wrong by SciPy": count_mismatches(timing.result[: len(scipy_points)], scipy_points),
            "of": len(scipy_points),
            "compile s": diffrax_compile_seconds
            if contender == diffrax_label
            else max(0.0, timing.first - timing.warm),
        }
        for contender, timing in timings.items()
    ]


def get_workload_parameters(name):
    """Return a, mu and the stage count. With several stages, each run draws its own a and mu."""
    return 0.5, 0.005 if name == "basin" else 1e-6, 8 if name == "schedules" else 1


def make_sweep(name):
    """Return a function that runs `sweep` and returns the two basin counts and two means."""
    a, schedule, stages = get_workload_parameters(name)
    if stages > 1:
        a, mu0 = jd.Uniform(0.2, 3), jd.LogUniform(0.01, 10)
        schedule = jd.schedules.geometric(mu0, last=1e-8, stages=stages, relative=True)

    def run_jaxdag(runs, **settings):
        method = jd.GradientFlow(**settings)
        result = jd.sweep(jd.Bivariate(a), schedule, method=method, runs=runs, progress=False)
        return result["count"].values[:2], float(result.mean_distance), float(result.mean_steps)

    return run_jaxdag


def make_numba_sweep(name):
    """Return the equivalent of `make_sweep` in Numba, which draws and counts the same runs."""

    def run_numba(runs):
        sums = numba_flow.run_sweep(
            numba_flow.derive_stream_keys(), runs, *get_workload_parameters(name)
        )
        counts, distances, steps = sums.T
        return counts[:2], distances.sum() / runs, steps.sum() / runs

    return run_numba


def compare_sweeps(name, quick):
    run_jaxdag, run_numba = make_sweep(name), make_numba_sweep(name)
    runs = 2**12 if quick else 2**22 if name == "schedules" else 2**24
    true_counts, true_distance, _ = run_jaxdag(runs, certify=False, rtol=1e-7, solver=jd.Rodas4())
    peer_label = "Numba with our certificates, drawing and counting"
    contenders = {"jaxdag sweep": lambda: run_jaxdag(runs), peer_label: lambda: run_numba(runs)}
    timings = time_interleaved(contenders, 1 if quick else 5)
    return [
        {
            "workload": name,
            "contender": contender,
            "runs": runs,
            "runs/s": runs / warm,
            "x Numba": timings[peer_label].warm / warm,
            "counts off by": int(abs(counts - true_counts).max()),
            "mean distance off by": abs(distance - true_distance),
            "mean steps": steps,
            "compile s": max(0.0, first - warm),
        }
        for contender, ((counts, distance, steps), warm, first) in timings.items()
    ]


def run_suite(quick):
    with multiprocessing.get_context("spawn").Pool(count_cores()) as pool:
        rows = [row for name in WORKLOADS for row in compare_solves(name, quick, pool)]
    return rows + [row for name in WORKLOADS for row in compare_sweeps(name, quick)]
