"""Regions that the flow of the standard two-node model, with a > 0, is proven never to leave.

docs/mathematics.md defines the cone, funnel and ramp and has the proofs. No test needs the saddle.
"""

import jax.numpy as jnp
from jax import Array

from jaxdag.bivariate.threshold import approximate_cube_root
from jaxdag.core.tree_linalg import fast_maximum, fast_minimum


def is_in_global_trap(a: Array, mu: Array, x: Array, y: Array) -> Array:
    """Return whether (x, y) is in the cone, or on a ray that the flow crosses only towards it."""
    steep_ray = 6 * (x - y) ** 3 > mu * a**4 * x * x * abs(y)
    return (x >= y) & ((x >= 0) | steep_ray)


def is_in_spurious_trap(a: Array, mu: Array, x: Array, y: Array) -> Array:
    """Return whether (x, y) is in a funnel y >= q above the saddle, or on a ramp into one."""
    c = a * a + 1
    funnel_q = fast_minimum(y, fast_maximum(mu * a / (mu * c + x * x), y - abs(x)))
    # This order of arguments propagates NaN.
    q = fast_minimum(0.7 * (a / c), fast_maximum(_compute_ramp_q(a, mu, x, y), funnel_q))
    spread = q * q + mu
    margin = 1 + 1000 * float(jnp.finfo(q.dtype).eps)  # excludes the saddle itself
    above_saddle = (a - c * q) * spread * spread > margin * mu * a * a * q
    return (q > 0) & (q * q > mu) & above_saddle


def _compute_ramp_q(a: Array, mu: Array, x: Array, y: Array) -> Array:
    """Return the y that the flow provably reaches above a line of slope 1/2 under (x, y)."""
    root = approximate_cube_root(mu * a * (1 / 0.17))  # The proof holds for any smaller root too.
    p = fast_minimum(root * (1 - root * (1 + 1.4 * a * a) / (3 * a)), 2 * y - x)
    return jnp.where(x <= 0.4 * p, 0.7 * p, 0)
