"""Measurements that `jaxdag bench` omits: float32 errors, and peers on the default device."""

import functools
import importlib.util
import itertools

import jax
import numpy as np

import jaxdag as jd
from benchmarks import device_peers, stock_diffrax
from benchmarks.flows import (
    WORKLOADS,
    broadcast_to_runs,
    build_workload,
    count_mismatches,
    get_workload_parameters,
    make_sweep,
)
from jaxdag.benchmarking.bench import PRECISIONS
from jaxdag.benchmarking.hardware import time_call

ON_GPU = jax.default_backend() != "cpu"


def measure_float32_errors(runs):
    starts = np.random.default_rng(0).uniform(-2, 2, (runs, 2))
    for mu in (0.02, 0.005, 1e-6, 1e-12):
        double, single = (jd.solve(jd.Bivariate(0.5), mu, starts, dtype=t) for t in PRECISIONS)
        mismatch_count = int((double.outcome != single.outcome).sum())
        yield {"mu": mu, "runs": runs, "float32 labels that differ": mismatch_count}


def _select_diffrax_settings(sample, expected, quick):
    def is_accurate(final_points):
        return count_mismatches(final_points, expected) <= 1e-5 * len(final_points)

    blocks = [len(sample[0]) // 16, len(sample[0])] if ON_GPU else [2048]
    solvers = ["Bosh3"] if quick else ["Bosh3", "Tsit5"]
    return stock_diffrax.find_fastest_settings(sample, is_accurate, blocks, solvers)[0], is_accurate


def compare_solves(quick):
    """Time the workload `basin`. Inputs and outputs are host arrays, so transfers are included."""
    a, schedule, starts = build_workload("basin", 2**12 if quick else 2**24 if ON_GPU else 2**20)
    sample = [
        array[: 2**20 if ON_GPU else 2**12] for array in broadcast_to_runs(a, schedule, starts)
    ]

    def solve_with_jaxdag(**settings):
        return jd.solve(jd.Bivariate(a), schedule, starts, jd.GradientFlow(**settings)).point

    expected = solve_with_jaxdag(certify=False, rtol=1e-7)
    settings, is_accurate = _select_diffrax_settings(sample, expected, quick)
    contenders = {
        "jaxdag": solve_with_jaxdag,
        "jaxdag, certify=False": functools.partial(solve_with_jaxdag, certify=False),
        f"diffrax {settings}": lambda: stock_diffrax.solve_homotopies(sample, *settings),
    }
    if ON_GPU:
        kernel = functools.partial(device_peers.solve_cuda_flows, a, schedule[0], starts)
        contenders["CUDA kernel with our certificates"] = lambda: kernel(certify=True)
        contenders["CUDA kernel"] = lambda: kernel(certify=False)
    if all(map(importlib.util.find_spec, ("gradsolve", "warp"))) and not quick:
        flows = functools.partial(device_peers.solve_gradsolve_flows, a, schedule[0], sample[2])
        cheapest_first = itertools.product((4, 6, 10), (1e-2, 1e-3, 1e-4, 1e-5))
        selected = next(
            (candidate for candidate in cheapest_first if is_accurate(flows(*candidate))),
            (10, 1e-6),
        )
        contenders[f"gradsolve {selected}"] = lambda: flows(*selected)
    for contender, call in contenders.items():
        final_points, seconds, _ = time_call(call, 2)
        yield {
            "contender": contender,
            "runs": len(final_points),
            "runs/s": len(final_points) / seconds,
            "wrong": count_mismatches(final_points, expected),
        }


def compare_sweeps(quick):
    """Compare `sweep` with a CUDA kernel that draws, solves and counts the same runs."""
    for name, certify in itertools.product(WORKLOADS, (True, False)):
        runs = 2**16 if quick else 2**28 if certify and name != "schedules" else 2**26
        sweep, parameters = make_sweep(name), get_workload_parameters(name)
        timing = time_call(functools.partial(sweep, runs, certify=certify), 2)
        peer_timing = time_call(
            functools.partial(device_peers.run_cuda_sweep, runs, *parameters, certify), 2
        )
        yield {
            "workload": name,
            "certify": certify,
            "runs": runs,
            "jaxdag runs/s": runs / timing.warm,
            "CUDA kernel runs/s": runs / peer_timing.warm,
            "counts differ by": int(abs(timing.result[0] - peer_timing.result[0]).max()),
            "jaxdag first call s": timing.first,
        }


def run_suite(quick):
    rows = [*measure_float32_errors(10 ** (4 if quick else 6)), *compare_solves(quick)]
    return [*rows, *compare_sweeps(quick)] if ON_GPU else rows
