"""Follow one minimum of g as mu changes, for as long as it stays a minimum.

Every test compares Hessians with each other, so none depends on the scale of g or of the point.
A step may change no curvature by more than a fixed fraction of itself. So the steps shrink towards
a mu at which a curvature reaches zero, and cannot cross it to another branch.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from jaxdag.core.tree_linalg import select
from jaxdag.problems import stationarity_tests
from jaxdag.problems.base import Problem, Stage
from jaxdag.problems.step_controller import MAX_RELATIVE_STEP, is_positive_definite

Vector = Float[Array, " size"]
Square = Float[Array, "size size"]

# Steps are in log mu.
_MAX_STEP_SIZE, _MIN_STEP_SIZE = 0.25, 1e-11
_JUMP_STEP = 1e-8  # the maximum step across a discontinuity of the Hessian
_MAX_STEPS = 20_000
_NEWTON_STEPS = 5
_MAX_CHANGE = 0.3  # of the Hessian, over half a step
_MAX_CORRECTION = 0.1  # of the Hessian, while Newton's method corrects the prediction


class Minimum(NamedTuple):
    """A point where a flow has stopped."""

    point: Float[Array, "..."]
    point_error: Float[Array, "..."]
    value: Array
    value_error: Array
    length: Array
    is_positive_definite: Array
    """Whether its Hessian is positive definite, without which it cannot be followed."""


def inspect_minimum(problem: Problem, point: Float[Array, "..."], mu: Array) -> Minimum:
    stage, packed = Stage(problem.select_stage(0), mu), problem.pack(point)
    point_error, value_error = stationarity_tests.estimate_errors(stage, packed)
    is_definite = is_positive_definite(stage.hessian(packed))
    error, length = problem.unpack(point_error), stage.length(packed)
    return Minimum(point, error, stage.value(packed), value_error, length, is_definite)


class _TrackingState(NamedTuple):
    point: Vector
    mu: Array
    hessian: Square
    step: Array
    steps: Array


def track_branch(
    problem: Problem, point: Float[Array, "..."], mu: Array, target_mu: Array
) -> tuple[Float[Array, "..."], Array]:
    """Track the minimum at `mu` towards `target_mu`. Return the last point reached and its mu."""
    problem = problem.select_stage(0)
    start, unravel = ravel_pytree(problem.pack(point))

    def differentiate(z: Vector, mu: Array) -> tuple[Vector, Square]:
        def compute_gradient(z: Vector) -> tuple[Vector, Vector]:
            flat = ravel_pytree(Stage(problem, mu).gradient(unravel(z)))[0]
            return flat, flat

        hessian, gradient = jax.jacfwd(compute_gradient, has_aux=True)(z)
        return gradient, hessian

    def try_step(state: _TrackingState) -> _TrackingState:
        remaining = jnp.log(target_mu / state.mu)
        size = jnp.minimum(state.step, abs(remaining))
        is_last = size == abs(remaining)
        mu = jnp.where(is_last, target_mu, state.mu * jnp.exp(jnp.sign(remaining) * size))
        f_gradient = jax.grad(lambda z: problem.f(unravel(z)))(state.point)
        velocity = -_solve_cholesky(state.hessian, f_gradient)
        prediction = state.point + (mu - state.mu) * velocity
        length = problem.length(state.mu, unravel(state.point))
        derivatives = functools.partial(differentiate, mu=mu)
        end, hessian, has_converged, is_steady = _correct_point(derivatives, prediction, length)
        is_minimum = has_converged & jnp.isfinite(Stage(problem, mu).value(unravel(end)))

        _, middle = differentiate((state.point + end) / 2, (state.mu + mu) / 2)
        change = jnp.maximum(_bound_change(middle, state.hessian), _bound_change(middle, hessian))
        shift = abs(end - state.point).sum() / length
        is_smooth = is_minimum & is_steady & (shift <= MAX_RELATIVE_STEP) & (change <= _MAX_CHANGE)

        # At a discontinuity of the Hessian, as in a Huber loss, no step is short enough. Unlike
        # at the end of a branch, the curvature is then nearly constant just before it.
        def is_steady_before() -> Array:
            offsets = -jnp.sign(remaining) * state.mu * jnp.array([10, 20]) * _JUMP_STEP
            near, far = jax.lax.map(
                lambda b: differentiate(state.point + b * velocity, state.mu + b)[1], offsets
            )
            return _bound_change(near, far) <= _MAX_CORRECTION

        may_jump = is_minimum & ~is_smooth & (size <= _JUMP_STEP) & (shift <= _JUMP_STEP**0.5)
        jumps = jax.lax.cond(may_jump, is_steady_before, lambda: jnp.asarray(False))

        growth = jnp.minimum(2, 0.8 * _MAX_CHANGE / change)
        step = jnp.where(jumps, _MAX_STEP_SIZE, jnp.minimum(growth * size, _MAX_STEP_SIZE))
        accepted = _TrackingState(end, mu, hessian, step, state.steps + 1)
        rejected = state._replace(step=size / 3, steps=state.steps + 1)
        return select(is_smooth | jumps, accepted, rejected)

    def should_continue(state: _TrackingState) -> Array:
        return (state.mu != target_mu) & (state.step >= _MIN_STEP_SIZE) & (state.steps < _MAX_STEPS)

    hessian = differentiate(start, mu)[1]
    first = _TrackingState(start, mu, hessian, jnp.full_like(mu, _MAX_STEP_SIZE), jnp.int32(0))
    last = jax.lax.while_loop(should_continue, try_step, first)
    return problem.unpack(unravel(last.point)), last.mu


def _correct_point(
    differentiate: Callable[[Vector], tuple[Vector, Square]], prediction: Vector, length: Array
) -> tuple[Vector, Square, Array, Array]:
    """Run Newton's method; return its end, the Hessian, `has_converged` and `is_steady`."""

    def take_newton_step(z: Vector, _: None) -> tuple[Vector, tuple[Square, Array]]:
        gradient, hessian = differentiate(z)
        step = _solve_cholesky(hessian, gradient)
        return z - step, (hessian, abs(step).sum())

    end, (hessians, sizes) = jax.lax.scan(take_newton_step, prediction, length=_NEWTON_STEPS)
    is_steady = _bound_change(hessians[-1], hessians[0]) <= _MAX_CORRECTION
    has_converged = sizes[-1] <= 1e-6 * sizes[0] + 1e-8 * length
    # Near the minimum of x^4 the steps are tiny too, but the curvature keeps decreasing.
    has_converged &= _bound_change(hessians[-1], hessians[-2]) <= _MAX_CORRECTION
    return end, hessians[-1], has_converged, is_steady


def _solve_cholesky(hessian: Square, gradient: Vector) -> Vector:
    """Return hessian^-1 @ gradient, which is NaN unless `hessian` is positive definite."""
    return jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(hessian), True), gradient)


def _bound_change(hessian: Square, other: Square) -> Array:
    """Return a bound on the relative change of curvature from `hessian` to `other`."""
    factor = jnp.linalg.cholesky(hessian)
    half = jax.scipy.linalg.solve_triangular(factor, other - hessian, lower=True)
    relative = jax.scipy.linalg.solve_triangular(factor, half.T, lower=True)
    return abs(relative).sum(axis=1).max()  # a bound on the eigenvalues
