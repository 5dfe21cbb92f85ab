"""The default `runs` of a study with a learner, from its cell count and its steps per run."""

import math
from typing import Any

import jax
import numpy as np

from jaxdag.core.parameters import Distribution, Grid, is_parameter
from jaxdag.learners.learner import expand_learner
from jaxdag.methods.base import Method
from jaxdag.problems.base import Problem, ProblemDistribution
from jaxdag.storage import defaults, serialization


def count_cells_by_size(problem: Problem | ProblemDistribution, *others: object) -> dict[int, int]:
    """Return the cell count for each node count. `others` are the schedule and the method."""
    named = serialization.name_parameters(problem, *others)
    cells = math.prod(len(leaf.values) for leaf in named.values() if isinstance(leaf, Grid))
    nodes = getattr(problem, "nodes", 2)
    sizes = nodes.values if isinstance(nodes, Grid) else [nodes]
    return {int(size): cells // len(sizes) for size in sizes}


def choose_learner_run_count(study: dict[str, Any]) -> int:
    """Return the default `runs` for arguments of `sweep` whose schedule is a learner."""
    starts = study.get("starts")
    problem, schedule, _, method = expand_learner(study["problem"], study["schedule"], starts)
    drawn = [starts, *jax.tree.leaves(problem, is_leaf=is_parameter)]
    if not any(isinstance(leaf, Distribution) for leaf in drawn):
        return 1  # All runs would be the same.
    assert method is not None
    steps = _estimate_steps(method, np.size(schedule))  # type: ignore[arg-type]
    return defaults.fit_runs_to_time_budget(count_cells_by_size(problem, schedule, method), steps)


def _estimate_steps(method: Method, stage_count: int) -> int:
    steps = defaults.LEARNER_STEPS if method.work is None else method.work * stage_count
    if (warm_start := method.warm_start) is None:
        return steps
    return steps + _estimate_steps(warm_start.method, warm_start.stage_count)
