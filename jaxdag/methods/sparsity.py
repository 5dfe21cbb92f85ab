"""Operators with which a first-order method reaches the exact zeros of an L1 penalty.

Without an L1 penalty, each public function returns its last argument unchanged.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxdag.core.tree_linalg import Point
from jaxdag.problems.base import Stage


def _shrink(value: Array, threshold: Array) -> Array:
    return value - jnp.clip(value, -threshold, threshold)


def soft_threshold(stage: Stage, step_size: Array, point: Point) -> Point:
    """Return the proximal step of the L1 penalty, after a gradient step of `step_size`."""
    if (weight := stage.l1_weight) is None:
        return point
    return jax.tree.map(lambda x: _shrink(x, step_size * weight), point)


def compute_min_norm_subgradient(stage: Stage, point: Point, gradient: Point) -> Point:
    """Return the minimum-norm subgradient of g, given the `gradient` of its smooth part."""
    if (weight := stage.l1_weight) is None:
        return gradient

    def add_l1_term(x: Array, smooth: Array) -> Array:
        return jnp.where(x == 0, _shrink(smooth, weight), smooth + weight * jnp.sign(x))

    return jax.tree.map(add_l1_term, point, gradient)


def project_onto_orthant(stage: Stage, point: Point, subgradient: Point, target: Point) -> Point:
    """Project `target` onto the orthant of `point`, or of `-subgradient` where `point` is 0."""
    if (weight := stage.l1_weight) is None:
        return target
    is_penalised = weight > 0 if jnp.ndim(weight) else True

    def project(x: Array, subgradient: Array, target: Array) -> Array:
        sign = jnp.sign(jnp.where(x == 0, -subgradient, x))
        return jnp.where(is_penalised & (sign * target <= 0), 0, target)

    return jax.tree.map(project, point, subgradient, target)
