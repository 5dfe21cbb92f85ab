"""Heavy-ball gradient descent (HBGD of Sun et al. 2019)."""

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

MOMENTUM = Rule("at least 0 and below 1", lambda v: (v >= 0) & (v < 1))


class _HeavyBallState(NamedTuple):
    point: Point
    velocity: Point
    gradient: Point | None
    steps: Array


class HeavyBall(Descent):
    """x_{k+1} = x_k - step_size grad g(x_k) + momentum (x_k - x_{k-1}).

    The velocity is zero at the start of each stage, except the first when `previous` is given.
    An L1 penalty takes its proximal step after each update.

    Args:
        step_size: A number or a `Curvature`. The default is min(1, 1.8 (1 - momentum)) over the
            local curvature: inside the admissible range of Sun et al., with a local bound for the
            L that g lacks.
        momentum: At least 0 and below 1.
        steps, tol, max_steps: As for `GradientDescent`.

    Example:
        >>> import jaxdag as jd
        >>> method = jd.HeavyBall(step_size=0.1, momentum=0.5, steps=2)
        >>> jd.solve(jd.Bivariate(0.5), 1.0, [0.0, 0.0], method).point.round(3)
        array([[0.12 , 0.119]])
    """

    step_size: Number | Curvature | None = number_field("step_size")
    momentum: Array = number_field("momentum", 0.5)
    steps: Number | None = count_field("steps")
    tol: Number | None = number_field("tol")
    max_steps: Number | None = count_field("max_steps")

    TAKES_L1: ClassVar[bool] = True
    RULES: ClassVar[dict[str, Rule]] = Descent.RULES | {
        "step_size": validation.POSITIVE,
        "momentum": MOMENTUM,
    }

    @property
    def default_scale(self) -> Array:
        return tree_linalg.fast_minimum(1, 1.8 * (1 - self.momentum))

    def init(self, stage: Stage, point: Point, previous: Point) -> _HeavyBallState:
        velocity = tree_linalg.subtract(point, previous)
        return _HeavyBallState(
            point, velocity, self.compute_cached_gradient(stage, point), no_steps()
        )

    def step(self, stage: Stage, state: _HeavyBallState) -> _HeavyBallState:
        step_size = compute_step_size(self.step_size, stage, state.point, self.default_scale)
        decayed_velocity = tree_linalg.scale(self.momentum, state.velocity)
        velocity = tree_linalg.add(decayed_velocity, -step_size, self.gradient(stage, state))
        point = tree_linalg.add(state.point, 1, velocity)
        if stage.l1_weight is not None:
            point = sparsity.soft_threshold(stage, step_size, point)
            velocity = tree_linalg.subtract(point, state.point)
        gradient = self.compute_cached_gradient(stage, point)
        return _HeavyBallState(point, velocity, gradient, state.steps + 1)
