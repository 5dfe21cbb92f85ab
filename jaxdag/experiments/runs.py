"""The runs in Figures 4, 5 and 9 to 13 of Deng et al. 2023. The paper gives no starts."""

from typing import NamedTuple

import numpy as np

from jaxdag import schedules
from jaxdag.bivariate import theory
from jaxdag.bivariate.model import Bivariate
from jaxdag.bivariate.stationary import stationary_points
from jaxdag.bivariate.theory.homotopy_descent import algorithm6
from jaxdag.core.outcome import Outcome
from jaxdag.core.schedule import Schedule
from jaxdag.engine.solve import solve
from jaxdag.methods.base import Method
from jaxdag.methods.flow import GradientFlow
from jaxdag.methods.gradient_descent import GradientDescent
from jaxdag.single_run.trajectory import Trajectory, trajectory

Start = tuple[float, float] | np.ndarray


class Run(NamedTuple):
    label: str
    path: Trajectory
    outcome: Outcome
    """The basin of the last point."""
    distance: float
    """From the last point to the best DAG."""
    points: np.ndarray
    """(3, 2), the stationary points at the last mu."""


class Runs(NamedTuple):
    title: str
    runs: list[Run]


def _trace_run(label: str, a: float, start: Start, schedule: Schedule, method: Method) -> Run:
    problem = Bivariate(a)
    path = trajectory(problem, schedule, start, method)
    outcome = Outcome(solve(problem, schedule[-1], path.point[-1]).outcome[0])
    distance = float(np.linalg.norm(path.point[-1] - problem.optimum))
    return Run(label, path, outcome, distance, stationary_points(problem, schedule[-1]).point)


def _trace_random_starts(
    a: float, count: int, seed: int, schedule: Schedule, method: Method
) -> list[Run]:
    starts = np.random.default_rng(seed).uniform(-2, 2, (count, 2))
    return [_trace_run(f"From ({x:.2f}, {y:.2f})", a, (x, y), schedule, method) for x, y in starts]


def compare_flow_decays() -> Runs:
    """Build Figure 4. An exact flow from above tau always succeeds, so two runs are truncated."""
    a, start = 0.5, (0.05, 0.7)
    slow, fast = schedules.algorithm2(a, 0.04, floor=1e-6), schedules.geometric(0.04, 0.1, 6)
    runs = [
        _trace_run("Algorithm 2, time 3/μ a stage", a, start, slow, GradientFlow(3 / slow)),
        _trace_run("Decay 0.1, time 3/μ a stage", a, start, fast, GradientFlow(3 / fast)),
        _trace_run("Decay 0.1, each stage to its limit", a, start, fast, GradientFlow()),
    ]
    return Runs("Gradient flow for a = 0.5 from μ₀ = 0.04", runs)


def trace_random_flows(seed: int) -> Runs:
    runs = _trace_random_starts(1.0, 3, seed, schedules.algorithm2(1.0), GradientFlow())
    return Runs("Algorithm 2 for a = 1", runs)


def trace_random_descents(a: float, delta: float, seed: int) -> Runs:
    schedule, method = algorithm6(a, 0.01, delta)
    title = f"Algorithm 6 for a = {a:g}, β = 0.01, δ = {delta:g}, μ₀ = {schedule[0]:.3g}"
    return Runs(title, _trace_random_starts(a, 4, seed, schedule, method))


def compare_conditions(a: float, *betas_and_deltas: tuple[float, float]) -> Runs:
    """Start near the reversed edge, where a run stays if the formula puts mu0 below tau."""
    runs, start = [], theory.region_a(a) * [0.2, 1.5]
    for beta, delta in betas_and_deltas:
        schedule, method = algorithm6(a, beta, delta, run_anyway=True)
        ratio = schedule[0] / Bivariate(a).tau
        label = f"β = {beta:g}, δ = {delta:g}, μ₀ = {schedule[0]:.3g} = {ratio:.3g} τ"
        runs.append(_trace_run(label, a, start, schedule, method))
    return Runs(f"Algorithm 6 for a = {a:g}, without and with Theorem 4's condition", runs)


def compare_descent_decays() -> Runs:
    """Build Figure 13. Algorithm 6's tolerance succeeds with a fast decay, so one run is capped."""
    a, start = 0.5, (0.1, 0.6)
    schedule, method = algorithm6(a, 0.01, 0.15)
    fast = schedules.geometric(schedule[0], 0.01, 4)
    capped = GradientDescent(steps=100, tol=theory.tolerance(a, 0.01, fast))
    runs = [
        _trace_run("Decay 0.01, at most 100 steps a stage", a, start, fast, capped),
        _trace_run("Algorithm 6", a, start, schedule, method),
    ]
    return Runs(f"Gradient descent for a = 0.5, β = 0.01, δ = 0.15, μ₀ = {schedule[0]:.3g}", runs)
