"""The augmented Lagrangian method for h = 0, which is NOTEARS' schedule."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdag.core import tree_linalg, validation
from jaxdag.core.outcome import Status
from jaxdag.core.schedule import ScheduleLike
from jaxdag.core.tree_linalg import Point
from jaxdag.core.validation import Rule
from jaxdag.methods.base import number_field
from jaxdag.methods.stateful_schedule import Review, Steering
from jaxdag.problems.base import Problem, Stage

_MAX_H_RATIO, _PENALTY_FACTOR = 0.25, 10


class _DualState(NamedTuple):
    multiplier: Array
    penalty: Array
    h: Array
    """The value at the last accepted point."""


class AugmentedLagrangian(Steering):
    """Minimises mu f + alpha h + rho h^2 / 2 repeatedly, from alpha = 0 and rho = 1.

    If h has fallen to a quarter of its last value, alpha grows by rho h. If not, rho grows tenfold
    and the attempt is undone. All attempts form one stage, and each run has its own alpha and rho.

    Args:
        mu: The weight of f.
        h_tol: Stop once h is no larger.
        max_penalty: Or once rho has reached this.

    Example:
        >>> import jaxdag as jd
        >>> jd.schedules.AugmentedLagrangian().h_tol
        1e-08
    """

    mu: ScheduleLike = 1.0
    h_tol: Array = number_field("h_tol", 1e-8)
    max_penalty: Array = number_field("max_penalty", 1e16)

    REPEATS: ClassVar[bool] = True
    EXPECTED_ATTEMPTS: ClassVar[int] = 20
    RULES: ClassVar[dict[str, Rule]] = {
        "h_tol": validation.POSITIVE,
        "max_penalty": validation.POSITIVE,
    }

    def init(self, stage: Stage, point: Point) -> _DualState:
        return _DualState(*(jnp.full((), x, tree_linalg.get_dtype(point)) for x in (0, 1, jnp.inf)))

    def adjust[M](self, memory: _DualState, stage: Stage, method: M) -> tuple[Stage, M]:
        problem = _AugmentedProblem(stage.problem, memory.multiplier, memory.penalty)
        return stage._replace(problem=problem), method

    def review(self, memory: _DualState, stage: Stage, end: Point, status: Array) -> Review:
        h = stage.problem.h(end)
        is_rejected = ~(h <= _MAX_H_RATIO * memory.h)
        rejected = memory._replace(penalty=_PENALTY_FACTOR * memory.penalty)
        accepted = memory._replace(multiplier=memory.multiplier + memory.penalty * h, h=h)
        memory = tree_linalg.select(is_rejected, rejected, accepted)
        is_done = (memory.h <= self.h_tol) | (memory.penalty >= self.max_penalty)
        return Review(memory, again=~is_done & (status < Status.DIVERGED), undo=is_rejected)

    def get_final_stage(
        self, memory: _DualState, stage: Stage, method: object, end: Point
    ) -> Stage:
        """Return g with mu / (alpha + rho h), which is stationary where the Lagrangian is."""
        weight = memory.multiplier + memory.penalty * stage.problem.h(end)
        return stage._replace(mu=stage.mu / tree_linalg.fast_maximum(weight, 1))


class _AugmentedProblem(Problem):
    """The problem `inner`, with h replaced by alpha h + rho h^2 / 2."""

    inner: Problem
    multiplier: Array
    penalty: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inner.shape

    @property
    def l1_penalty(self) -> Array | None:
        return self.inner.l1_penalty

    def f(self, point: Point) -> Array:
        return self.inner.f(point)

    def h(self, point: Point) -> Array:
        h = self.inner.h(point)
        return (self.multiplier + self.penalty * h / 2) * h

    def is_valid(self) -> Array:
        return self.inner.is_valid()

    def validate_hessian_size(self) -> None:
        self.inner.validate_hessian_size()

    def pack(self, point: Array) -> Point:
        return self.inner.pack(point)

    def unpack(self, point: Point) -> Array:
        return self.inner.unpack(point)

    def compute_gradient_scale(self, mu: Array, point: Point) -> Array:
        return self.inner.compute_gradient_scale(mu, point)
