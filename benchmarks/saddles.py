"""A million random pairs of starts under admissible heavy ball: none may end at the saddle."""

import time

import numpy as np

import jaxdag as jd
from jaxdag.core.outcome import OUTCOME_NAMES
from jaxdag.experiments.escape import TWO_WELLS, TWO_WELLS_SMOOTHNESS

# The problem, mu, the half-width of the box of starts, and L. That of g holds for |x|, |y| <= 0.7.
CASES = {
    "two wells": (TWO_WELLS, 1.0, 2.0, TWO_WELLS_SMOOTHNESS),
    "g, a = 0.5, mu = 0.015": (jd.Bivariate(0.5), 0.015, 0.3, 0.015 * 1.25 + 3 * 0.7**2),
}
METHODS = {"HBGD": (jd.HeavyBall, 0.5), "HBPPA": (jd.ProximalHeavyBall, 0.49)}


def run_suite(quick):
    rows, rng, runs = [], np.random.default_rng(0), 10**4 if quick else 10**6
    for name, (problem, mu, half_width, smoothness) in CASES.items():
        for method, (method_class, max_momentum) in METHODS.items():
            momentum = rng.uniform(0.2, max_momentum, (runs, 1))
            step_size = jd.theory.largest_step(smoothness, momentum, proximal=method == "HBPPA")
            step_size *= rng.uniform(0.7, 0.999, (runs, 1))
            starts = rng.uniform(-half_width, half_width, (runs, 2))
            previous = starts + rng.uniform(-half_width, half_width, (runs, 2)) / 3
            start_time = time.perf_counter()
            solution = jd.solve(
                problem, mu, starts, method_class(step_size, momentum), previous=previous
            )
            seconds = time.perf_counter() - start_time
            counts = np.bincount(solution.outcome, minlength=len(OUTCOME_NAMES)).tolist()
            if any(counts[jd.Outcome.SADDLE :]) or not solution.converged.all():
                raise AssertionError(f"{method} on {name} did not always reach a minimum: {counts}")
            rows.append(
                {"function": name, "method": method, "runs": runs}
                | dict(zip(OUTCOME_NAMES[:3], counts, strict=False))
                | {"mean steps": float(solution.steps.mean()), "seconds, first call": seconds}
            )
    return rows
