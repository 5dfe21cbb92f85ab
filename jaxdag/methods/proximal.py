"""The heavy-ball proximal point algorithm (HBPPA of Sun et al. 2019)."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdag.core import tree_linalg, validation
from jaxdag.core.outcome import Status
from jaxdag.core.parameters import Number
from jaxdag.core.tree_linalg import Point, get_epsilon, l1_norm, select, squared_norm, subtract
from jaxdag.core.validation import Rule
from jaxdag.methods.base import count_field, no_steps, number_field
from jaxdag.methods.descent import Curvature, Descent, compute_step_size
from jaxdag.methods.heavy_ball import MOMENTUM
from jaxdag.problems.base import Stage

_MAX_NEWTON_ATTEMPTS = 500


class _ProximalState(NamedTuple):
    point: Point
    steps: Array
    centre: Point
    iterate: Point
    damping: Array
    attempts: Array
    gradient: None = None  # no step reads it


class ProximalHeavyBall(Descent):
    """x_{k+1} = argmin over x of step_size g(x) + |x - x_k - momentum (x_k - x_{k-1})|^2 / 2.

    The minimum is found by damped Newton steps from x_k that never raise this objective, so the
    Lyapunov function decreases even where it is not convex. The velocity is zero at the start of
    each stage, except the first when `previous` is given.

    Args:
        step_size: A number or a `Curvature`. The default is `Curvature(0.9)`.
        momentum: From 0 to below 1. The theory requires it below 1/2.
        steps, tol, max_steps: As in `GradientDescent`.

    Example:
        >>> import jaxdag as jd
        >>> jd.ProximalHeavyBall(steps=100).momentum
        0.4
    """

    step_size: Number | Curvature | None = number_field("step_size")
    momentum: Array = number_field("momentum", 0.4)
    steps: Array | int | None = count_field("steps")
    tol: Number | None = number_field("tol")
    max_steps: Number | None = count_field("max_steps")

    FORMS_HESSIAN: ClassVar[bool] = True
    RULES: ClassVar[dict[str, Rule]] = Descent.RULES | {
        "step_size": validation.POSITIVE,
        "momentum": MOMENTUM,
    }

    @property
    def max_iterations(self) -> Array | float | None:
        return None if self.steps is None else self.steps * float(_MAX_NEWTON_ATTEMPTS)

    @property
    def default_scale(self) -> float:
        return 0.9

    def init(self, stage: Stage, point: Point, previous: Point) -> _ProximalState:
        centre = tree_linalg.add(point, self.momentum, subtract(point, previous))
        damping = jnp.zeros((), tree_linalg.get_dtype(point))
        return _ProximalState(point, no_steps(), centre, point, damping, no_steps())

    def step(self, stage: Stage, state: _ProximalState) -> _ProximalState:
        """Attempt the proximal step once, so that lanes do not wait for each other's searches."""
        weight = 1 / compute_step_size(self.step_size, stage, state.point, self.default_scale)

        def compute_objective(x: Point) -> Array:
            return stage.value(x) + weight * squared_norm(subtract(x, state.centre)) / 2

        trial, is_convex, eps = state.iterate, jnp.asarray(True), get_epsilon(state.point)
        for _ in range(2):  # Most proximal steps need two Newton iterations.
            gradient = tree_linalg.add(stage.gradient(trial), weight, subtract(trial, state.centre))
            matrix = stage.hessian(trial).shift_diagonal(weight * (1 + state.damping))
            trial = subtract(trial, matrix.make_solver()(gradient))
            is_convex = is_convex & matrix.is_positive()
        value, length = compute_objective(state.iterate), stage.length(state.iterate)
        is_stationary = l1_norm(gradient) <= eps**0.5 * weight * length
        rounding = 1024 * eps * (abs(value) + weight * length**2)
        accept = is_convex & (compute_objective(trial) <= value + rounding)
        iterate = select(accept, trial, state.iterate)

        damping = jnp.where(state.damping > 1, state.damping / 4, 0)
        damping = jnp.where(accept, damping, tree_linalg.fast_maximum(4 * state.damping, 1))
        search_state = state._replace(iterate=iterate, damping=damping, attempts=state.attempts + 1)
        next_state = self.init(stage, trial, state.point)._replace(steps=state.steps + 1)
        return select(accept & is_stationary, next_state, search_state)

    def done(self, stage: Stage, state: _ProximalState) -> Array:
        is_exhausted = state.attempts >= _MAX_NEWTON_ATTEMPTS
        return jnp.where(is_exhausted, Status.UNFINISHED, super().done(stage, state))
