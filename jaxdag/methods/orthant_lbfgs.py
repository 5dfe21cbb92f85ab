"""L-BFGS for a function with an L1 penalty, after OWL-QN (Andrew and Gao 2007)."""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxdag.core import tree_linalg, validation
from jaxdag.core.outcome import Status
from jaxdag.core.tree_linalg import Point, dot, select, subtract
from jaxdag.core.validation import Rule
from jaxdag.methods import sparsity
from jaxdag.methods.base import Method, count_field, no_steps, number_field, select_status
from jaxdag.problems.base import Stage

_ARMIJO_FRACTION = 1e-4  # of the decrease that the subgradient predicts
_MIN_LENGTH = 1e-20


class _CurvaturePair(NamedTuple):
    """A past step, and the change of the gradient over it. An unused pair has `weight` 0."""

    step: Point
    change: Point
    weight: Array
    """1 / (step . change)"""


class _LbfgsState(NamedTuple):
    point: Point
    steps: Array
    value: Array
    gradient: Point
    """Of the smooth part of g."""
    pairs: tuple[_CurvaturePair, ...]
    """The newest first."""
    scale: Array
    """The inverse curvature in directions that `pairs` do not span."""
    length: Array
    """The next trial's length, as a fraction of the quasi-Newton step."""
    status: Array


class OrthantLBFGS(Method):
    """L-BFGS on the coordinates that are free to move. Under L1, none crosses zero in one step.

    A step is one trial of a backtracking search, so runs never wait for each other's searches.
    The defaults are those of SciPy's L-BFGS-B.

    Args:
        rtol: Stop once a step lowers g by at most this fraction of max(|g|, 1).
        tol: Or once no entry of the subgradient is larger in magnitude.
        steps: Or after this many evaluations of g.
        memory: The number of past steps in the approximation of the Hessian.

    Example:
        >>> import jaxdag as jd
        >>> jd.OrthantLBFGS(rtol=0).memory
        10
    """

    rtol: Array = number_field("rtol", 2.220446049250313e-9)
    tol: Array = number_field("tol", 1e-5)
    steps: Array = count_field("steps", 15_000)
    memory: int = eqx.field(
        default=10, static=True, converter=lambda n: validation.validate_count(n, "memory", 1, 50)
    )

    TAKES_L1: ClassVar[bool] = True
    UNROLLS: ClassVar[bool] = False
    RULES: ClassVar[dict[str, Rule]] = {
        "rtol": validation.NOT_NEGATIVE,
        "tol": validation.NOT_NEGATIVE,
        "steps": validation.STEP_COUNT,
    }

    def init(self, stage: Stage, point: Point, previous: Point) -> _LbfgsState:
        value, gradient = stage.compute_value_and_gradient(point)
        subgradient = sparsity.compute_min_norm_subgradient(stage, point, gradient)
        zeros = tree_linalg.zeros_like(point)
        pairs = (_CurvaturePair(zeros, zeros, jnp.zeros_like(value)),) * self.memory
        scale = jax.lax.rsqrt(tree_linalg.squared_norm(subgradient))  # for a first step of norm 1
        is_undefined = ~jnp.isfinite(value + tree_linalg.l1_norm(gradient))
        is_flat = self._is_flat(subgradient)
        status = select_status((is_undefined, Status.DIVERGED), (is_flat, Status.CONVERGED))
        steps, length = no_steps(), jnp.ones_like(value)
        return _LbfgsState(point, steps, value, gradient, pairs, scale, length, status)

    def step(self, stage: Stage, state: _LbfgsState) -> _LbfgsState:
        subgradient = sparsity.compute_min_norm_subgradient(stage, state.point, state.gradient)
        factor, direction = -state.length, _apply_inverse_hessian(state, subgradient)
        target = tree_linalg.add(state.point, factor, direction)
        trial = sparsity.project_onto_orthant(stage, state.point, subgradient, target)
        value, gradient = stage.compute_value_and_gradient(trial)
        step, decrease = subtract(trial, state.point), state.value - value
        predicted = -dot(subgradient, step)
        accept = (predicted > 0) & (decrease >= _ARMIJO_FRACTION * predicted)

        # Coordinates that L1 keeps at zero are excluded from the curvature estimate.
        change = jax.tree.map(
            lambda s, y: jnp.where(s == 0, 0, y), step, subtract(gradient, state.gradient)
        )
        curvature = dot(step, change)
        is_convex = accept & (curvature > tree_linalg.get_epsilon(step) * predicted)
        new_pairs = _CurvaturePair(step, change, 1 / curvature), *state.pairs[:-1]
        pairs = select(is_convex, new_pairs, state.pairs)
        scale = jnp.where(is_convex, curvature / tree_linalg.squared_norm(change), state.scale)

        # After a rejection, `length` shrinks by quadratic interpolation. If g is concave, it grows.
        shrink = predicted / (2 * (predicted - decrease))
        shrink = tree_linalg.fast_minimum(tree_linalg.fast_maximum(shrink, 0.1), 0.5)
        length = jnp.where(is_convex, 1, state.length * jnp.where(accept, 4, shrink))
        magnitude = tree_linalg.fast_maximum(abs(state.value), 1)
        is_flat = self._is_flat(sparsity.compute_min_norm_subgradient(stage, trial, gradient))
        is_converged = accept & (is_flat | (decrease <= self.rtol * magnitude))
        status = select_status(
            (accept & ~jnp.isfinite(tree_linalg.l1_norm(gradient)), Status.DIVERGED),
            (is_converged | (length < _MIN_LENGTH), Status.CONVERGED),
        )
        point, value, gradient = select(
            accept, (trial, value, gradient), (state.point, state.value, state.gradient)
        )
        return _LbfgsState(point, state.steps + 1, value, gradient, pairs, scale, length, status)

    def done(self, stage: Stage, state: _LbfgsState) -> Array:
        return select_status(
            (state.status != Status.RUNNING, state.status),
            (state.steps >= self.steps, Status.BUDGET_SPENT),
        )

    def _is_flat(self, subgradient: Point) -> Array:
        return tree_linalg.is_true_everywhere(lambda entry: abs(entry) <= self.tol, subgradient)


def _apply_inverse_hessian(state: _LbfgsState, gradient: Point) -> Point:
    """Multiply `gradient` by the approximate inverse Hessian, with the two-loop recursion."""
    alphas = []
    for pair in state.pairs:
        alphas.append(pair.weight * dot(pair.step, gradient))
        gradient = tree_linalg.add(gradient, -alphas[-1], pair.change)
    step = tree_linalg.scale(state.scale, gradient)
    for pair, alpha in zip(state.pairs[::-1], alphas[::-1], strict=True):
        step = tree_linalg.add(step, alpha - pair.weight * dot(pair.change, step), pair.step)
    return step
