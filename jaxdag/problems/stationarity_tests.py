"""Numerical tests that classify the point where a flow stopped, and estimate its error."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdag.core import tree_linalg
from jaxdag.core.tree_linalg import Point, get_epsilon, l1_norm, make_generic_direction, select
from jaxdag.problems.base import Stage
from jaxdag.problems.step_controller import compute_curvature_change, is_positive_definite

_PROBE_COUNT = 6
# At the minimum of x^n, a Newton step covers 1 / (n - 1) of the remaining distance.
_NEWTON_OVERSHOOT = 16
_CURVATURE_RTOL = 0.25  # The maximum relative change of a curvature that counts as constant.
# Offsets at which `has_unresolved_minima` samples the gradient, in units of the displacement of
# `perturb_within_rounding`. Their spacing grows, and the largest is 75.
_LINE_OFFSETS = np.sinh(np.linspace(-7, 7, 71)) / 7.3


def _draw_offset(stage: Stage, point: Point, seed: int = 0) -> Point:
    """Return a displacement far above the error of `point` and far below the length scale."""
    length, eps = stage.compute_min_length(point), get_epsilon(point)

    def compute_size(z: Array) -> Array:
        relative_size = eps ** (1 / 3) * jnp.minimum(abs(z), length)
        return relative_size + eps ** (3 / 4) * (length + abs(z))

    direction = make_generic_direction(point, seed)
    return jax.tree.map(lambda z, v: v * compute_size(z), point, direction)


def compute_perturbation(stage: Stage, point: Point, hard: Array | bool) -> Point:
    """Return a displacement from which a flow would escape, if `point` is not a minimum.

    It stays within small features, unless `hard`: then the gradient of x^3 exceeds rounding.
    """
    offset = _draw_offset(stage, point)
    offset = tree_linalg.add(offset, 1, _extrapolate_newton_step(stage, point, point))
    size = hard * get_epsilon(point) ** (1 / 5) * stage.compute_min_length(point)
    return tree_linalg.add(offset, size, make_generic_direction(point))


def perturb_within_rounding(stage: Stage, point: Point, seed: int = 0) -> Point:
    """Return a point that differs from `point` only by the rounding error of a flow's limit."""
    length, noise = stage.compute_min_length(point), 64 * get_epsilon(point)
    direction = make_generic_direction(point, seed)
    return jax.tree.map(lambda z, v: z + v * noise * (abs(z) + length), point, direction)


def _extrapolate_newton_step(stage: Stage, point: Point, origin: Point) -> Point:
    """Return a step from `point` that overshoots the target of a Newton step from `origin`.

    It is zero unless the Hessian is positive definite, as the target is then not unique.
    """
    hessian = stage.hessian(point)
    offset = tree_linalg.subtract(origin, point)
    newton_step = tree_linalg.subtract(offset, hessian.make_solver()(stage.gradient(origin)))
    step = tree_linalg.scale(_NEWTON_OVERSHOOT, newton_step)
    is_valid = is_positive_definite(hessian) & (l1_norm(step) <= stage.length(point))
    return select(is_valid, step, tree_linalg.zeros_like(point))


def has_stable_curvature(stage: Stage, point: Point, nearby: Point) -> Array:
    """Return whether the Hessian is positive definite and nearly the same at `nearby`."""
    return compute_curvature_change(stage.hessian(point), stage.hessian(nearby)) < _CURVATURE_RTOL


def is_saddle(stage: Stage, point: Point, nearby: Point) -> Array:
    """Return whether an eigenvalue is negative by more than the Hessian changes at `nearby`."""
    hessian = stage.hessian(point)
    change = tree_linalg.subtract(hessian, stage.hessian(nearby)).norm()
    margin = 4 * change + 100 * get_epsilon(point) * hessian.norm()
    return (margin > 0) & ~hessian.shift_diagonal(margin).is_positive()


def is_plateau(stage: Stage, point: Point) -> Array:
    """Return whether the gradient is exactly zero to one side of `point`, as after underflow.

    It must be zero in all coordinates, or in one that g depends on elsewhere.
    """
    neighbors = (tree_linalg.add(point, sign, _draw_offset(stage, point)) for sign in (-1, 1))
    sides = map(stage.gradient, neighbors)
    is_zero = jax.tree.map(lambda left, right: (left == 0) | (right == 0), *sides)
    distant = tree_linalg.scale(stage.compute_min_length(point), make_generic_direction(point))
    gradient = stage.gradient(jax.tree.map(jnp.where, is_zero, distant, point))
    is_unused = tree_linalg.is_true_everywhere(lambda zero, d: ~zero | (d == 0), is_zero, gradient)
    return ~is_unused | tree_linalg.is_true_everywhere(jnp.asarray, is_zero)


def has_unresolved_minima(stage: Stage, point: Point) -> Array:
    """Return whether a local maximum is so near that rounding hides which minimum `point` is.

    Along a line through an isolated minimum, g never decreases after it has increased. The line
    uses only coordinates whose curvature changes within rounding, as the others would dominate.
    """
    rounding = tree_linalg.subtract(perturb_within_rounding(stage, point), point)
    is_unstable = _has_unstable_curvature(stage, point, rounding)
    direction = jax.tree.map(jnp.multiply, is_unstable, rounding)
    # Along the line a position is exact to its last digit. Across it, it has the error of `point`.
    uncertainty = jax.tree.map(
        lambda on, size: jnp.where(on, 1 / 64, 2) * abs(size), is_unstable, rounding
    )

    def compute_derivative(position: Point) -> Array:
        return tree_linalg.dot(stage.gradient(position), direction)

    def compute_sign(offset: Array) -> Array:
        df, d2f = jax.value_and_grad(compute_derivative)(tree_linalg.add(point, offset, direction))
        return jnp.sign(df) * (abs(df) > tree_linalg.dot(jax.tree.map(abs, d2f), uncertainty))

    signs = jax.vmap(compute_sign)(jnp.asarray(_LINE_OFFSETS, tree_linalg.get_dtype(point)))
    first_increase = jnp.where(signs > 0, _LINE_OFFSETS, jnp.inf).min()
    last_decrease = jnp.where(signs < 0, _LINE_OFFSETS, -jnp.inf).max()
    return first_increase < last_decrease


def _has_unstable_curvature(stage: Stage, point: Point, step: Point) -> Point:
    """Return for each coordinate whether its diagonal Hessian entry changes over `step`."""

    def compute_diagonal(fraction: Array) -> Point:
        hessian = stage.hessian(tree_linalg.add(point, fraction, step))
        return hessian.compute_term_sizes(tree_linalg.zeros_like(point), jnp.ones_like(fraction))

    def has_variation(entries: Array) -> Array:
        return jnp.ptp(entries, axis=0) > _CURVATURE_RTOL * entries.min(axis=0)

    # The fractions are uneven, so that no spacing of periodic minima puts them all on a minimum.
    fractions = jnp.array([0, 0.11, 0.53, 1.4], tree_linalg.get_dtype(point))
    return jax.tree.map(has_variation, jax.vmap(compute_diagonal)(fractions))


def estimate_errors(stage: Stage, point: Point) -> tuple[Point, Array]:
    """Return error bounds on each coordinate of `point` and on g, against the exact minimum."""

    def evaluate_probe(nearby: Point, step: Point) -> tuple[Point, Array]:
        # Simpson's rule is exact over so short a step, so any residual is rounding error.
        end = tree_linalg.add(point, 1, _clip_step(stage, point, step))
        step = tree_linalg.subtract(end, point)
        gradients = [stage.gradient(tree_linalg.add(point, t, step)) for t in (0, 0.5, 1)]
        first, middle, last = (tree_linalg.dot(gradient, step) for gradient in gradients)
        residual = stage.value(end) - stage.value(point) - (first + 4 * middle + last) / 6
        return _extrapolate_newton_step(stage, point, nearby), residual

    probes = [
        (perturb_within_rounding(stage, point, k), _draw_offset(stage, point, k))
        for k in range(_PROBE_COUNT)
    ]
    results = jax.vmap(evaluate_probe)(*jax.tree.map(lambda *leaves: jnp.stack(leaves), *probes))
    scatter, residual = jax.tree.map(lambda leaf: jnp.nan_to_num(abs(leaf)).max(axis=0), results)

    # Without a positive definite Hessian, only half of the digits are assumed correct.
    eps, is_definite = get_epsilon(point), is_positive_definite(stage.hessian(point))
    min_error = jnp.where(is_definite, 100 * eps, eps**0.5) * stage.compute_min_length(point)
    point_error = jax.tree.map(lambda d, z: d + min_error + 4 * eps * abs(z), scatter, point)
    value_error = tree_linalg.dot(jax.tree.map(abs, stage.gradient(point)), point_error)
    return point_error, value_error + 2 * residual + eps * abs(stage.value(point))


def _clip_step(stage: Stage, point: Point, step: Point) -> Point:
    """Return `step`, clipped to the region around `point` in which the curvature is stable."""
    nearby = perturb_within_rounding(stage, point)
    change = compute_curvature_change(stage.hessian(point), stage.hessian(nearby))
    # At a symmetric minimum the curvature changes with the square of the distance.
    is_finite = jnp.isfinite(change)
    max_ratio = jnp.where(is_finite, jnp.maximum(_CURVATURE_RTOL / change, 1) ** 0.5, jnp.inf)

    def clip_component(v: Array, rounding: Array) -> Array:
        return jnp.sign(v) * jnp.minimum(abs(v), max_ratio * abs(rounding))

    return jax.tree.map(clip_component, step, tree_linalg.subtract(nearby, point))
