"""The functions r and t, whose zeros are the stationary points, and the threshold tau.

r and t and their turning points belong to the standard model with a > 0. Their `eps` gives the
perturbed forms of Deng et al. 2023, Appendix C; a negative one gives the opposite corners.
"""

from typing import Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import bitcast_convert_type
from jaxtyping import Float

from jaxdag.core.precision import wrap_numpy_or_traced

Reals = float | Float[np.ndarray | Array, "..."]


class HasTau(Protocol):
    """A two-node problem, such as `Bivariate`."""

    @property
    def tau(self) -> Array: ...


@wrap_numpy_or_traced
def r(y: Reals, a: Reals, mu: Reals, eps: Reals = 0.0) -> Reals:
    """Return r(y), whose zeros are the y of the stationary points, for unit variances.

    Args:
        y: The weight of the edge 2 -> 1.
        a: The true weight, above 0.
        mu: The weight of the fit f in g.
        eps: The tolerance of the perturbed form; a negative one gives the opposite corners.

    Returns:
        r(y). Arrays broadcast.

    Example:
        >>> import jaxdag as jd
        >>> print(f"{jd.r(0.1, a=0.5, mu=0.005):.3f}")
        -1.806
    """
    e = eps / mu
    return (a + e) / y - mu * (a - e) ** 2 / (y * y + mu) ** 2 - (a * a + 1)


@wrap_numpy_or_traced
def t(x: Reals, a: Reals, mu: Reals, eps: Reals = 0.0) -> Reals:
    """Return t(x), whose zeros are the x of the stationary points, for unit variances.

    Args:
        x: The weight of the edge 1 -> 2.
        a: The true weight, above 0.
        mu: The weight of the fit f in g.
        eps: The tolerance of the perturbed form; a negative one gives the opposite corners.

    Returns:
        t(x). Arrays broadcast.

    Example:
        >>> import jaxdag as jd
        >>> print(f"{jd.t(0.1, a=0.5, mu=0.005):.3f}")
        -0.734
    """
    e = eps / mu
    return (a - e) / x - mu * (a + e) ** 2 / (mu * (a * a + 1) + x * x) ** 2 - 1


def _find_turning_points(weight: Reals, product: Reals) -> tuple[Reals, Reals]:
    root, square = jnp.cbrt(4 * product), jnp.cbrt(weight) ** 2
    upper = root / 2 * (jnp.sqrt(square) + jnp.sqrt(square - root))
    return product / upper, upper  # subtracting the square root would cancel at small mu


@wrap_numpy_or_traced
def r_turning_points(a: Reals, mu: Reals, eps: Reals = 0.0) -> tuple[Reals, Reals]:
    """Return the interval on which `r` increases.

    Args:
        a: The true weight, above 0.
        mu: The weight of the fit f in g.
        eps: The tolerance of the perturbed form; a negative one gives the opposite corners.

    Returns:
        (y_lb, y_ub), or NaN where it never increases. Arrays broadcast.

    Example:
        >>> import jaxdag as jd
        >>> low, high = jd.r_turning_points(a=0.5, mu=0.005)
        >>> print(jd.r(low, 0.5, 0.005) < 0 < jd.r(high, 0.5, 0.005))
        True
    """
    e = eps / mu
    return _find_turning_points((a - e) ** 2 / (a + e), mu)


@wrap_numpy_or_traced
def t_turning_points(a: Reals, mu: Reals, eps: Reals = 0.0) -> tuple[Reals, Reals]:
    """Return the interval on which `t` increases.

    Args:
        a: The true weight, above 0.
        mu: The weight of the fit f in g.
        eps: The tolerance of the perturbed form; a negative one gives the opposite corners.

    Returns:
        (x_lb, x_ub), or NaN where it never increases. Arrays broadcast.

    Example:
        >>> import jaxdag as jd
        >>> low, high = jd.t_turning_points(a=0.5, mu=0.005)
        >>> print(jd.t(low, 0.5, 0.005) < 0 < jd.t(high, 0.5, 0.005))
        True
    """
    e, c = eps / mu, a * a + 1
    return _find_turning_points((a + e) ** 2 / ((a - e) * c), mu * c)


def approximate_cube_root(cube: Reals) -> Array:
    """Return a lower bound, exact to four digits in float32's range. Unlike cbrt, it vectorises."""
    cube = jnp.asarray(cube, jnp.result_type(cube, 0.0))
    # Read as an integer, a float is nearly a multiple of its logarithm. That gives 1 / root to 4%.
    logarithm = bitcast_convert_type(cube.astype(jnp.float32), jnp.int32).astype(jnp.float32)
    bits = (0x54A23000 - logarithm * (1 / 3)).astype(jnp.int32)
    inverse = bitcast_convert_type(bits, jnp.float32).astype(cube.dtype)
    for _ in range(2):  # Newton's method, whose iterates are all lower bounds.
        inverse *= 4 / 3 - (cube * (1 / 3) * inverse) * (inverse * inverse)
    return cube * inverse * inverse


@wrap_numpy_or_traced
def compute_standard_tau(a: Reals) -> Reals:
    """Return `tau` for unit noise variances."""
    # At the double zero of r, v = y^2 / mu - 1 solves (v / (1 + v))^3 (3 v + 4) = 16 a^2.
    square = a * a
    v = approximate_cube_root(4 * square) + 16 / 3 * square
    for _ in range(4):  # Newton's method; four steps reach full precision for every a.
        linear, quadratic = 3 * v + 4, v * (1 + v)
        v -= (linear - 16 * square * (1 + 1 / v) ** 3) * (quadratic / (3 * (linear + quadratic)))
    return square * (3 * v + 2) / ((square + 1) * (2 + v) ** 3)


def tau(problem: HasTau) -> Reals:
    """Return the mu below which g also has a saddle and a spurious minimum.

    Args:
        problem: A two-node problem.

    Returns:
        tau in the problem's units, for each of its a.

    Example:
        >>> import jaxdag as jd
        >>> print(f"{jd.tau(jd.Bivariate(0.5)):.6f}")
        0.021415
    """
    if not hasattr(type(problem), "tau"):
        raise ValueError(f"tau needs a Bivariate problem; got {type(problem).__name__}")
    return problem.tau
