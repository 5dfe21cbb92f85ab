"""Defaults of flags and study files. This module imports no JAX, so that --help can quote them."""

from typing import NamedTuple


class Defaults(NamedTuple):
    """The defaults that depend on the task.

    Attributes:
        method: On d nodes, only for settings that `default_method` lacks, such as a step size.
        schedule: The schedule's name.
        geometric: The settings of a geometric schedule, for unit noise variances.
        steps: Per stage of a discrete method. Without them it steps to a tolerance.
        needs_budget: Whether a stage must end after a fixed amount of work.
    """

    method: str
    schedule: str
    geometric: dict[str, float]
    steps: int | None = None
    needs_budget: bool = False


TWO_NODES = Defaults("flow", "algorithm2", {})
MORE_NODES = Defaults("adam", "geometric", {"mu0": 1, "last": 1e-3, "stages": 4}, steps=1000)
TUNE = Defaults("gd", "geometric", {"mu0": 0.3, "decay": 0.6, "stages": 10}, 100, needs_budget=True)

PROBLEM, EDGE_WEIGHT = "bivariate", 0.5
GRAPH = "erdos_renyi"
STARTS = "uniform:-2,2"
FIXED_MU = {"name": "geometric", "mu0": 0.25, "decay": 1.0, "stages": 1, "relative": True}

# The defaults of the `compare` command.
STANDARD_PROBLEM = {"name": GRAPH, "nodes": 10, "edges_per_node": 2, "samples": 100}
STANDARD_RUNS = 50
STANDARD_LEARNERS = {"DAGMA": "dagma", "NOTEARS": "notears", "GOLEM": "golem", "fast": "fast"}

# Stepping to a tolerance takes about 1 / mu steps, so such a method gets the SLOW_ values.
FLOOR, SLOW_FLOOR = 1e-12, 1e-4
SLOW_RUNS = 10_000

# The approximate step count of a run on d nodes, by default and with a published learner.
_STEPS, LEARNER_STEPS = 4000, 100_000
_BUDGET_CORE_SECONDS, _MIN_RUNS = 60, 2
_ROUND_RUNS = (5, 10, 20, 50, 100, 200, 500, 1000)


def build_default_schedules(floor: float, mu_unit: float) -> dict[str, dict[str, object]]:
    """Return the schedules of a sweep that specifies none, by label."""
    from_half_tau = {"name": "geometric", "mu0": 0.5, "stages": 8, "relative": True}
    return {
        "fixed mu = tau/4": FIXED_MU,
        "starts at tau/2": from_half_tau | {"last": floor * mu_unit},
        "Algorithm 2": {"name": "algorithm2", "floor": floor},
        "Algorithm 3": {"name": "algorithm3", "floor": floor},
    }


def choose_graph_run_count(nodes: int, is_slow: bool) -> int:
    """Return a run count that takes seconds. A slow method forms Hessians or has a tolerance."""
    if is_slow:
        return 1000 if nodes <= 5 else 100 if nodes <= 20 else _MIN_RUNS
    if nodes <= 8:
        return 10_000
    if nodes <= 20:
        return 1000 if nodes <= 12 else 200
    return min(200, fit_runs_to_time_budget({nodes: 1}, _STEPS))


def estimate_step_seconds(width: float) -> float:
    """Return the core seconds of a step that multiplies or factorises matrices of `width`."""
    return 2e-8 * width**2 + 1e-10 * width**3


def fit_runs_to_time_budget(cells: dict[int, int], steps: int) -> int:
    """Return a round run count, given the number of `cells` for each node count.

    The estimate is rough and the same on every machine, so that a command gives the same sweep.
    """
    per_step = sum(count * estimate_step_seconds(nodes) for nodes, count in cells.items())
    candidates = [runs for runs in _ROUND_RUNS if runs * steps * per_step <= _BUDGET_CORE_SECONDS]
    return max(candidates, default=_MIN_RUNS)
