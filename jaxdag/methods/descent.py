"""The step size rule and the stopping criteria that the discrete methods share."""

from typing import Any, ClassVar

import equinox as eqx
import numpy as np
from jax import Array

from jaxdag.core import tree_linalg, validation
from jaxdag.core.outcome import Status
from jaxdag.core.tree_linalg import Point, get_epsilon
from jaxdag.core.validation import Rule, Validated
from jaxdag.methods import sparsity
from jaxdag.methods.base import Method, State, number_field, select_status
from jaxdag.problems.base import Stage

MAX_STEPS = 10_000_000
"""The step limit per stage when `tol` is set and `max_steps` is None."""
_DEFAULT_STEP_BUDGET = 1_000_000  # per stage, when `steps`, `tol` and `max_steps` are all None


class Curvature(Validated):
    """A step size of `scale` over a local bound on the Hessian, recomputed at every step.

    Args:
        scale: Up to 1 is safe from every start.

    Example:
        >>> import jaxdag as jd
        >>> jd.GradientDescent(step_size=jd.Curvature(0.5)).step_size.scale
        0.5
    """

    scale: Array | float = number_field("scale", 1.0)

    RULES: ClassVar[dict[str, Rule]] = {"scale": validation.POSITIVE}


def compute_step_size(rule: Any, stage: Stage, point: Point, default_scale: Any = 1) -> Array:
    """Evaluate `rule`: a number, a `Curvature`, or None for `Curvature(default_scale)`."""
    if rule is not None and not isinstance(rule, Curvature):
        return rule
    scale = default_scale if rule is None else rule.scale
    return scale / stage.problem.curvature(stage.mu, point)


class Descent(Method):
    """Stops once |grad g| <= `tol`, or after exactly `steps` steps, whichever is given and first.

    With neither, `tol` is 1.5e-8 mu in the problem's units, which leaves the point about that
    far from the minimum whatever mu is. That takes of the order of 1 / mu steps, so without
    `max_steps` a run proceeds to its next stage after a million.

    Under L1, grad g is the minimum-norm subgradient. The state's `gradient` excludes L1.
    """

    steps: eqx.AbstractVar[Any]
    tol: eqx.AbstractVar[Any]
    max_steps: eqx.AbstractVar[Any]

    RULES: ClassVar[dict[str, Rule]] = {
        "steps": validation.STEP_COUNT,
        "tol": validation.POSITIVE,
        "max_steps": validation.STEP_COUNT,
    }

    @property
    def max_iterations(self) -> Any:
        return self.steps

    @property
    def has_fixed_budget(self) -> bool:
        return self.steps is not None and self.tol is None

    @property
    def default_scale(self) -> Array | float:
        """The `Curvature` scale that is used when `step_size` is None."""
        return 1.0

    def validate_precision(self, dtype: np.dtype) -> None:
        if dtype == np.float32:
            rule = Rule("at least 1e-7 in float32", lambda v: v >= 1e-7)
            validation.validate_range("tol", self.tol, rule)

    def gradient(self, stage: Stage, state: State) -> Point:
        """Return `state.gradient`, or compute the gradient at `state.point` if that is None."""
        return stage.gradient(state.point) if state.gradient is None else state.gradient

    def compute_cached_gradient(self, stage: Stage, point: Point) -> Point | None:
        """Return None unless both `done` and `step` read the gradient, as storing it is slow."""
        return None if self.has_fixed_budget else stage.gradient(point)

    def done(self, stage: Stage, state: State) -> Array:
        if self.has_fixed_budget:
            return select_status((state.steps >= self.steps, Status.BUDGET_SPENT))
        point, tol = state.point, self.tol
        if tol is None:
            tol = get_epsilon(point) ** 0.5 * stage.problem.compute_gradient_scale(stage.mu, point)
        gradient = sparsity.compute_min_norm_subgradient(stage, point, self.gradient(stage, state))
        is_converged = tree_linalg.squared_norm(gradient) <= tol * tol
        limit, status = self._step_limit
        return select_status((is_converged, Status.CONVERGED), (state.steps >= limit, status))

    @property
    def _step_limit(self) -> tuple[Array | int, int]:
        """The maximum step count of a stage, and the `Status` of a stage that reaches it."""
        if self.steps is not None:
            return self.steps, Status.BUDGET_SPENT
        if self.max_steps is None and self.tol is None:
            return _DEFAULT_STEP_BUDGET, Status.BUDGET_SPENT
        return MAX_STEPS if self.max_steps is None else self.max_steps, Status.UNFINISHED
