"""Convert flags to the tables of a study file, from which `build_argument` builds the objects."""

from typing import Any

import numpy as np
import pandas as pd

import jaxdag as jd
from jaxdag.cli.flags import (
    GraphFlags,
    MethodFlags,
    ProblemFlags,
    RunFlags,
    ScheduleFlags,
    get_flags,
    reject_flags,
)
from jaxdag.cli.unit_warnings import warn_about_units
from jaxdag.data.table_validation import drop_incomplete_rows
from jaxdag.graphs import exact_search
from jaxdag.learners.learner import OVERRIDES
from jaxdag.methods.default_method import MAX_FLOW_NODES
from jaxdag.problems.base import Problem, ProblemDistribution
from jaxdag.storage import defaults, run_counts, study
from jaxdag.storage.defaults import Defaults
from jaxdag.storage.serialization import GRAPHS, Record, match_name, normalise_name, parse_value
from jaxdag.storage.study import build_argument
from jaxdag.storage.tuned import build_learner

_FLOW_FLAGS = {"horizon", "certify", "solver", "rtol"}
_LEARNER_FLAGS = (*OVERRIDES, "equal_variances", "effort", "start_learner")


def build_run(
    flags: RunFlags, preset: Defaults = defaults.TWO_NODES, max_flow_nodes: int = MAX_FLOW_NODES
) -> dict[str, Any]:
    """Return the `problem`, `schedule` and `method` as keyword arguments."""
    tuned = read_tuned(flags)
    problem = build_problem(flags)
    if tuned:
        return {"problem": problem, **tuned}
    method = _build_method_table(flags, preset)
    if not isinstance(problem, jd.Bivariate):
        method_flags = get_flags(flags, MethodFlags)
        method = study.match_default_method(method_flags, problem, max_flow_nodes) or method
    schedule = _build_schedule_table(flags, preset, _estimate_noise_variance(problem))
    if method["name"] == "algorithm6" and flags.beta is not None:
        # The method also has a beta, which must take the same grid value or sample.
        if schedule.get("name") != "algorithm6":
            method["beta"] = schedule.pop("beta")
        else:
            method["beta"] = "same:beta" if ":" in flags.beta else flags.beta
    if "mu" in schedule:
        reject_flags(schedule.keys() - {"mu"}, "--mu sets every mu, so it cannot go with FLAG")
    tables = {"schedule": schedule, "method": method}
    return {"problem": problem} | {key: build_argument(key, table) for key, table in tables.items()}


def _estimate_noise_variance(problem: Problem | ProblemDistribution) -> float:
    """Return the scale of the least-squares loss on a table, which divides the default mu."""
    if not isinstance(problem, jd.LinearSEM) or problem.loss != "least-squares":
        return 1.0
    covariance = np.asarray(problem.covariance)
    sigma = np.sqrt(np.diag(covariance))
    is_definite = np.linalg.matrix_rank(covariance / np.outer(sigma, sigma)) == problem.nodes
    if problem.nodes <= exact_search.MAX_NODES and is_definite:
        # The optimal score is half the sum of the noise variances.
        return 2 * float(jd.exact_optimum(problem).score) / problem.nodes
    return float(sigma.min() ** 2)  # The variance of a root node is its noise variance.


def build_graph_run(
    flags: RunFlags, options: dict[str, Any] | None = None, max_flow_nodes: int = MAX_FLOW_NODES
) -> dict[str, Any]:
    """Return the arguments of `sweep` on d nodes, from `options`, `flags` and the defaults."""
    graph, options = get_flags(flags, GraphFlags), options or {}
    if "learner" not in graph:
        reject_flags(graph.keys() & {"equal_variances"}, "FLAG goes with --learner golem")
        reject_flags(graph.keys() & {"effort"}, "FLAG goes with --learner fast")
        reject_flags(graph.keys() & {"start_learner"}, "FLAG goes with --learner")
        run = build_run(flags, defaults.MORE_NODES, max_flow_nodes)
        if isinstance(run["schedule"], jd.Learner):
            overrides = graph.keys() & OVERRIDES
            reject_flags(overrides, "FLAG cannot go with --tuned; try --learner FILE")
            return {"runs": run_counts.choose_learner_run_count(run | options)} | run | options
        is_expensive = run["method"].FORMS_HESSIAN or run["method"].max_iterations is None
        nodes = max(run_counts.count_cells_by_size(*run.values()))
        return run | {"runs": defaults.choose_graph_run_count(nodes, is_expensive)} | options

    conflicts = [*get_flags(flags, ScheduleFlags, MethodFlags), *["tuned"] * bool(flags.tuned)]
    reject_flags(conflicts, "FLAG cannot go with --learner, which sets it")
    settings = {key: graph[key] for key in _LEARNER_FLAGS if key in graph}
    if "start_learner" in settings:
        settings["start"] = {"name": settings.pop("start_learner")}
    learner = build_learner({"name": graph["learner"], **settings})
    run = {"problem": build_problem(flags), "schedule": learner} | options
    warn_about_units(run["problem"], learner)
    return run if "precision" in run else {"runs": run_counts.choose_learner_run_count(run)} | run


def read_tuned(flags: RunFlags) -> dict[str, Any]:
    """Return the `schedule` and `method` of --tuned, or an empty dict without that flag."""
    if flags.tuned is None:
        return {}
    message = "FLAG cannot go with --tuned, which sets the schedule and the method"
    reject_flags(get_flags(flags, ScheduleFlags, MethodFlags), f"{message}; edit {flags.tuned}")
    return jd.load_tuned(flags.tuned)._asdict()


def build_problem(flags: ProblemFlags) -> Problem | ProblemDistribution:
    graph = get_flags(flags, GraphFlags)
    if flags.a is not None:
        reject_flags(graph, "--a is for two nodes, so it cannot go with FLAG")
    if flags.data is not None:
        if flags.a is not None:
            raise ValueError(f"pass --a or --data, not both; got {flags.a!r} and {flags.data}")
        if not graph:
            return jd.Bivariate.from_data(_read_data(flags))
    elif not graph:
        return build_argument(
            "problem", {"a": defaults.EDGE_WEIGHT if flags.a is None else flags.a}
        )
    elif "nodes" not in graph:
        reject_flags(graph, "FLAG needs --nodes, such as --nodes 5")
    if "learner" in graph:
        graph = {key: x for key, x in graph.items() if key not in ("learner", *_LEARNER_FLAGS)}
    if flags.data is not None:
        settings = {key: parse_value(graph.pop(key), key) for key in OVERRIDES if key in graph}
        reject_flags(graph, "FLAG is for random graphs; it cannot go with --data")
        if any(isinstance(settings.get(key), jd.Grid) for key in ("loss", "acyclicity")):
            raise ValueError("with --data, --loss and --acyclicity take one name each")
        return jd.LinearSEM.from_data(_read_data(flags), **settings)
    name = match_name(graph.pop("graph", defaults.GRAPH), GRAPHS, "graph")
    return build_argument("problem", {"name": name, **graph})


def _read_data(flags: ProblemFlags) -> pd.DataFrame:
    assert flags.data is not None
    table = jd.read_table(flags.data, header=flags.header)
    return drop_incomplete_rows(table, min_rows=3) if flags.drop_incomplete else table


def _build_method_table(flags: RunFlags, preset: Defaults) -> Record:
    table = get_flags(flags, MethodFlags)
    implied = "flow" if table.keys() & _FLOW_FLAGS else preset.method
    if implied == "gd" and "momentum" in table:
        implied = "hbgd"
    table["name"] = normalise_name(table.pop("method", implied))
    if table["name"] == "flow":
        if preset.needs_budget and "horizon" not in table:
            raise ValueError("tuning a flow needs a budget; add --horizon, such as --horizon 30")
    elif preset.steps and (preset.needs_budget or "tol" not in table):
        table.setdefault("steps", preset.steps)
    return table


def _build_schedule_table(flags: RunFlags, preset: Defaults, noise_variance: float) -> Record:
    table = get_flags(flags, ScheduleFlags)
    if "mu" in table:
        return table
    implied = "algorithm6" if normalise_name(flags.method) == "algorithm6" else preset.schedule
    sets_decay = table.keys() & {"decay", "last"}
    table["name"] = normalise_name(table.pop("schedule", "geometric" if sets_decay else implied))
    if table["name"] == "geometric":
        for key, value in preset.geometric.items():
            if key in ("decay", "last") and sets_decay:
                continue
            if key == "stages" and "last" in preset.geometric and "decay" in table:
                continue  # The default `stages` applies only with the default `last`.
            table.setdefault(key, value / noise_variance if key in ("mu0", "last") else value)
    elif table["name"] != "algorithm6" and preset.steps is None and is_slow(flags):
        table.setdefault("floor", defaults.SLOW_FLOOR)
    return table


def has_schedule(flags: RunFlags) -> bool:
    """Return whether the flags specify a schedule. --method algorithm6 implies one."""
    is_algorithm6 = normalise_name(flags.method) == "algorithm6"
    return bool(get_flags(flags, ScheduleFlags) or flags.tuned or is_algorithm6)


def is_slow(flags: MethodFlags) -> bool:
    """Return whether the method, on two nodes, takes discrete steps until a tolerance is met."""
    name = normalise_name(flags.method or defaults.TWO_NODES.method)
    return name not in ("flow", "algorithm6") and flags.steps is None


def parse_points(texts: list[str] | None) -> np.ndarray:
    """Parse the values of a repeated --start."""
    points = [build_argument("starts", text) for text in texts or ()]
    if any(not isinstance(point, list) or len(point) != 2 for point in points):
        raise ValueError(f"--start must be two numbers, such as 0,1; got {texts}")
    return np.array(points)
