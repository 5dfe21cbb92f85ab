"""First and later calls of each API function and command, at sizes that nothing was tuned on."""

import os
import subprocess
import sys
import tempfile

import jax
import numpy as np

import jaxdag as jd
from jaxdag.benchmarking.hardware import time_call

COMMANDS = [
    "--help",
    "sweep",
    "sweep --mu 0.002 --a -0.8 --runs 1e7",
    "sweep --nodes 10 --method adam --runs 100",
    "solve --start 0,1",
    "landscape",
    "basins",
    "tune",
]
SCRIPT = "import jaxdag as jd; jd.sweep(jd.Bivariate(0.5), 0.005)"


def time_process(*arguments, repeats=2):
    """Return the seconds of a new Python process with an empty and with a populated cache."""
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": directory}
        options = {"env": environment, "cwd": directory, "capture_output": True, "check": True}
        _, cached, cold = time_call(
            lambda: subprocess.run([sys.executable, *arguments], **options), repeats
        )
    return cold, cached


def measure_commands(quick):
    _, import_seconds = time_process("-c", "import jax, diffrax, xarray", repeats=1 if quick else 3)
    lines = {f"jaxdag {arguments}": ["-m", "jaxdag", *arguments.split()] for arguments in COMMANDS}
    lines["a script with one sweep"] = ["-c", SCRIPT]
    for name in list(lines)[: 1 if quick else None]:
        cold, cached = time_process(*lines[name])
        yield {
            "command": name,
            "cold s": cold,
            "with the cache s": cached,
            "cold / imports": cold / import_seconds,
            "with the cache / imports": cached / import_seconds,
        }


def generate_calls(max_runs):
    problem, schedule = jd.Bivariate(-0.8), jd.schedules.geometric(0.01, 0.4, 12)
    starts = np.random.default_rng(0).normal(size=(max_runs, 2))
    long_schedule = jd.schedules.geometric(0.01, 0.9, 120)
    yield "homotopy", lambda: jd.homotopy(problem, schedule, starts[0])
    for runs in (1, 1000, max_runs):
        yield f"solve, {runs:,} runs", lambda n=runs: jd.solve(problem, schedule, starts[:n])
    for runs in (1, 1000, max_runs):
        yield f"sweep, {runs:,} runs", lambda n=runs: jd.sweep(problem, schedule, runs=n)
    yield "solve, 1,000 runs, 120 stages", lambda: jd.solve(problem, long_schedule, starts[:1000])
    for method in (jd.GradientDescent, jd.HeavyBall, jd.ProximalHeavyBall):
        name = f"solve, 1,000 runs, {method.__name__}(steps=100)"
        yield name, lambda m=method: jd.solve(problem, schedule, starts[:1000], m(steps=100))
    # A distant start on the separatrix, at a tiny mu, takes about 100 times the typical steps.
    mu, easy = np.full((10_000, 1), 0.005), np.resize(starts, (10_000, 2))
    hard_mu, hard = mu.copy(), easy.copy()
    hard_mu[0], hard[0] = 1e-10, [-1e4, -1e4]
    yield "solve, 10,000 runs of one stage", lambda: jd.solve(problem, mu, easy)
    yield "the same with one hard run", lambda: jd.solve(problem, hard_mu, hard)


def run_suite(quick):
    rows = list(measure_commands(quick))
    with jax.enable_x64(True):
        for name, call in generate_calls(10**4 if quick else 10**7):
            small = "10,000,000" not in name
            _, warm, first = time_call(
                lambda c=call: jax.block_until_ready(c()), 20 if small else 1
            )
            rows.append({"call": name, "first s": first, "warm ms": 1000 * warm})
    return rows
