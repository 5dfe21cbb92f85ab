"""The functions of the two-node problem, on which its landscape analysis is built."""

from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdag.bivariate.step_controller import TwoNodeStepController
from jaxdag.bivariate.threshold import compute_standard_tau
from jaxdag.bivariate.trapping_regions import is_in_global_trap, is_in_spurious_trap
from jaxdag.core import tree_linalg
from jaxdag.core.outcome import Outcome
from jaxdag.core.tree_linalg import Point, fast_maximum, fast_minimum
from jaxdag.core.validation import Rule, to_floats
from jaxdag.problems.base import Problem
from jaxdag.problems.step_controller import StepController


class Units(eqx.Module):
    """Maps a covariance onto the standard model: (x, y) = scale (u, v), exchanged if `swapped`."""

    scale: float
    cause_variance: float
    swapped: bool = eqx.field(static=True)


class TwoNodeModel(Problem):
    """The base class of `Bivariate`, which adds constructors from data and landscape queries."""

    a: Any = eqx.field(converter=lambda a: to_floats(a, "a"))
    units: Units | None = None

    RULES: ClassVar[dict[str, Rule]] = {
        "a": Rule(
            "of either sign and from 1e-8 to 1e6 in size (at a = 0 there is no edge to orient)",
            lambda a: (abs(a) >= 1e-8) & (abs(a) <= 1e6),
        )
    }

    @property
    def shape(self) -> tuple[int, ...]:
        return (2,)

    @property
    def scale(self) -> float:
        """The length in this problem's units of 1 in the standard model."""
        return 1.0 if self.units is None else self.units.scale

    @property
    def mu_unit(self) -> float:
        """The mu of this problem that acts as mu = 1 does in the standard model."""
        return 1.0 if self.units is None else self.units.scale**2 / self.units.cause_variance

    @property
    def optimum(self) -> np.ndarray | Array:
        """The best DAG, as (x, y) on the last axis."""
        weight = self.a * self.scale
        xp = np if isinstance(weight, float | np.ndarray) else jnp
        return xp.stack(self._orient((weight, xp.zeros_like(weight))), axis=-1)

    @property
    def tau(self) -> Array:
        """The mu below which g also has a saddle and a spurious minimum."""
        return compute_standard_tau(self.a) * self.mu_unit

    @property
    def step_controller(self) -> StepController:
        return TwoNodeStepController() if self._has_standard_functions else StepController()

    @property
    def _has_standard_functions(self) -> bool:
        """False for a subclass that overrides f or h, to which the proofs do not apply."""
        return (type(self).f, type(self).h) == (TwoNodeModel.f, TwoNodeModel.h)

    def _orient(self, point: Point) -> Point:
        """Return `point` with the edge out of the cause first. This is its own inverse."""
        return point[::-1] if self.units is not None and self.units.swapped else point

    def to_standard(self, point: Point) -> Point:
        """Return the corresponding point (u, v) of the standard model with a > 0."""
        return tuple(jnp.where(self.a < 0, -p, p) / self.scale for p in self._orient(point))

    def from_standard(self, point: Point) -> Point:
        return self._orient(tuple(jnp.where(self.a < 0, -p, p) * self.scale for p in point))

    def pack(self, point: Array) -> Point:
        return point[..., 0], point[..., 1]

    def unpack(self, point: Point) -> Array:
        return jnp.stack(point, axis=-1)

    def f(self, point: Point) -> Array:
        x, y = self._orient(point)
        c, weight = self.a * self.a + 1, self.a * self.scale
        fit = (1 + x**2 + c * (1 + y**2)) / 2 - weight * (x + y)
        return fit if self.units is None else self.units.cause_variance * fit

    def h(self, point: Point) -> Array:
        x, y = point
        return (x * y) ** 2 / 2

    def outcome(self, mu: Array, point: Point) -> Array:
        u, v = self.to_standard(point)
        spurious = (v > u) & (4 * mu / self.mu_unit < self.a * self.a)
        return jnp.where(spurious, Outcome.SPURIOUS.value, Outcome.GLOBAL.value)

    def distance(self, point: Point) -> Array:
        x, y = self._orient(point)
        return jnp.sqrt(tree_linalg.squared_norm((x - self.a * self.scale, y)))

    def curvature(self, mu: Array, point: Point) -> Array:
        """Return mu c + max(3 a^2, 1.5 (x^2 + y^2)), which is Lemma 5's L inside region A."""
        a2, scale2 = self.a * self.a, self.scale * self.scale
        penalty = fast_maximum(3 * a2 * scale2, 1.5 * tree_linalg.squared_norm(point))
        return mu / self.mu_unit * scale2 * (a2 + 1) + penalty

    def length(self, mu: Array, point: Point) -> Array:
        # Near the origin, the low-value regions along the two axes are sqrt(mu) wide.
        width = fast_minimum(jnp.sqrt(mu / self.mu_unit), abs(self.a)) * self.scale
        return fast_maximum(tree_linalg.l1_norm(point), width)

    def compute_gradient_scale(self, mu: Array, point: Point) -> Array:
        return mu / self.mu_unit * self.scale**3 * fast_minimum(abs(self.a), 1)

    def check_traps(self, mu: Array, point: Point) -> tuple[Array, Array]:
        """Return whether `point` provably flows to the global minimum, and to the spurious one."""
        standard = abs(self.a), mu / self.mu_unit, *self.to_standard(point)
        return is_in_global_trap(*standard), is_in_spurious_trap(*standard)

    def trap(self, mu: Array, point: Point) -> tuple[Array | bool, Point]:
        if not self._has_standard_functions:
            return super().trap(mu, point)
        to_global, to_spurious = self.check_traps(mu, point)
        a, mu = abs(self.a), mu / self.mu_unit
        c = a * a + 1

        def minimise_x(y: Array | float) -> Array:
            return mu * a / (mu + y * y)

        def minimise_y(x: Array | float) -> Array:
            return mu * a / (mu * c + x * x)

        # Alternating minimisation from each DAG. It is computed once for runs with equal a and mu,
        # and saves each of them a Newton step.
        x, y = minimise_x(minimise_y(a)), minimise_y(minimise_x(a / c))
        start = tree_linalg.select(to_global, (x, minimise_y(x)), (minimise_x(y), y))
        return to_global | to_spurious, self.from_standard(start)
