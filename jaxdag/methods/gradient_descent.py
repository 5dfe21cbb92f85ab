"""Gradient descent (Algorithm 5 of Deng et al. 2023)."""

from typing import ClassVar, NamedTuple

from jax import Array

from jaxdag.core import tree_linalg, validation
from jaxdag.core.parameters import Number
from jaxdag.core.tree_linalg import Point
from jaxdag.core.validation import Rule
from jaxdag.methods import sparsity
from jaxdag.methods.base import count_field, no_steps, number_field
from jaxdag.methods.descent import Curvature, Descent, compute_step_size
from jaxdag.problems.base import Stage


class _DescentState(NamedTuple):
    point: Point
    gradient: Point | None
    steps: Array


class GradientDescent(Descent):
    """W <- W - step_size grad g(W). An L1 penalty takes its proximal step after that.

    Args:
        step_size: A number or a `Curvature`. The default, `Curvature()`, is safe from every start.
        steps: Take exactly this many steps per stage.
        tol: Stop once |grad g| <= tol. The test comes first, so a stage may take no step.
        max_steps: The step limit per stage when `steps` is None. A run that reaches it is
            UNFINISHED. It is 1e7 with a `tol`. With none of the three, a stage ends at a default
            tolerance or after a million steps, and the run continues.

    Example:
        >>> import jaxdag as jd
        >>> method = jd.GradientDescent(step_size=0.1, steps=1)
        >>> jd.solve(jd.Bivariate(0.5), 1.0, [0.0, 0.0], method).point
        array([[0.05, 0.05]])
    """

    step_size: Number | Curvature | None = number_field("step_size")
    steps: Number | None = count_field("steps")
    tol: Number | None = number_field("tol")
    max_steps: Number | None = count_field("max_steps")

    TAKES_L1: ClassVar[bool] = True
    RULES: ClassVar[dict[str, Rule]] = Descent.RULES | {"step_size": validation.POSITIVE}

    def init(self, stage: Stage, point: Point, previous: Point) -> _DescentState:
        return _DescentState(point, self.compute_cached_gradient(stage, point), no_steps())

    def step(self, stage: Stage, state: _DescentState) -> _DescentState:
        step_size = compute_step_size(self.step_size, stage, state.point)
        point = tree_linalg.add(state.point, -step_size, self.gradient(stage, state))
        point = sparsity.soft_threshold(stage, step_size, point)
        return _DescentState(point, self.compute_cached_gradient(stage, point), state.steps + 1)
