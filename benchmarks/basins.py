"""Basin maps compared with Numba, and the exact basin fraction compared with sampling."""

import functools

import numpy as np

import jaxdag as jd
from benchmarks import numba_flow
from jaxdag.benchmarking.hardware import time_call

A, MU = 0.5, 0.005
TARGET_SECONDS = 5.0  # for the flow on 2048 x 2048 starts, warm


def compute_numba_map(resolution, certify):
    centres = np.linspace(-2, 2, 2 * resolution + 1)[1::2]
    starts = np.stack(np.meshgrid(centres, centres), axis=-1).reshape(-1, 2)
    runs = len(starts)
    x, y = numba_flow.solve_homotopies(np.full(runs, A), np.full((runs, 1), MU), starts, certify).T
    return (y > x).reshape(resolution, resolution)


def compute_jaxdag_map(resolution, certify):
    method = jd.GradientFlow(certify=certify)
    return jd.basins(jd.Bivariate(A), MU, method=method, resolution=resolution)["outcome"].values


def compute_exact_map(resolution):
    """Return the exact map. At this a and mu the separatrix is the graph of a function of x."""
    centres = np.linspace(-2, 2, 2 * resolution + 1)[1::2]
    height = np.interp(centres, *jd.separatrix(jd.Bivariate(A), MU).T)
    return centres[:, None] > height[None]


def compare_maps(resolution, quick):
    contenders = {
        "jaxdag": functools.partial(compute_jaxdag_map, resolution, True),
        "Numba": functools.partial(compute_numba_map, resolution, False),
        "Numba with our certificates": functools.partial(compute_numba_map, resolution, True),
    }
    if not quick:
        contenders["jaxdag, certify=False"] = functools.partial(
            compute_jaxdag_map, resolution, False
        )
    timings = {contender: time_call(run, 2) for contender, run in contenders.items()}
    expected = compute_exact_map(resolution)
    return [
        {
            "map": f"{resolution} x {resolution}",
            "contender": contender,
            "warm s": timing.warm,
            "first s": timing.first,
            "target s": TARGET_SECONDS if contender == "jaxdag" and not quick else "",
            "x Numba": timings["Numba"].warm / timing.warm,
            "wrong cells": int(np.count_nonzero(timing.result != expected)),
        }
        for contender, timing in timings.items()
    ]


def compare_fractions(runs):
    problem = jd.Bivariate(A)
    exact = time_call(lambda: jd.basin_share(problem, MU))
    sampled = time_call(lambda: jd.sweep(problem, MU, runs=runs)["fraction"].values[0], 1)
    return [
        {"contender": contender, "global fraction": f"{timing.result:.9f}", "warm s": timing.warm}
        for contender, timing in {
            "the separatrix": exact,
            f"{runs:,} random starts": sampled,
        }.items()
    ]


def run_suite(quick):
    return compare_maps(256 if quick else 2048, quick) + compare_fractions(
        10**4 if quick else 10**7
    )
