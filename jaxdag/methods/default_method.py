"""The method that is used when `method` is None."""

import numpy as np

from jaxdag.core.parameters import Grid
from jaxdag.methods.admm import ADMM
from jaxdag.methods.base import Method
from jaxdag.methods.flow import GradientFlow
from jaxdag.methods.orthant_lbfgs import OrthantLBFGS
from jaxdag.problems.base import Problem
from jaxdag.problems.fields import has_l1_penalty
from jaxdag.problems.sem.model import LinearSEM
from jaxdag.problems.sem.random_models import RandomSEM

MAX_FLOW_NODES = 5
"""On more nodes a flow's Hessians cost many times as much as ADMM, for no lower SHD."""
_ADMM_STEPS = 1000


def choose_default_method(
    problem: object, is_steered: bool = False, max_flow_nodes: int = MAX_FLOW_NODES
) -> Method:
    """Return the default of Python, study files and flags. None of the three has a step size.

    Args:
        problem: A problem, or a distribution of problems.
        is_steered: Whether the schedule has a state, and so may change the function.
        max_flow_nodes: The largest linear model that gets `GradientFlow`.
    """
    if not isinstance(problem, LinearSEM | RandomSEM):
        has_l1 = isinstance(problem, Problem) and has_l1_penalty(problem)
        return OrthantLBFGS() if has_l1 else GradientFlow()
    if problem.l1 is None and _get_values(problem.nodes).max() <= max_flow_nodes:
        return GradientFlow()
    overrides_f = isinstance(problem, LinearSEM) and type(problem).f is not LinearSEM.f
    is_least_squares = set(_get_values(problem.loss)) == {"least-squares"} and not overrides_f
    has_built_in_h = isinstance(problem.acyclicity, str | Grid)
    if is_least_squares and has_built_in_h and not is_steered:
        return ADMM(steps=_ADMM_STEPS)  # type: ignore[arg-type]
    return OrthantLBFGS()


def _get_values(setting: object) -> np.ndarray:
    """Return the values of a `Grid`, or any other setting as an array of length 1."""
    return setting.values if isinstance(setting, Grid) else np.array([setting])
