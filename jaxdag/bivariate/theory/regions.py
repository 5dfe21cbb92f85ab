"""The curves and regions of Deng et al. 2023, for unit noise variances.

Points have (x, y) on their last axis. For a < 0, everything is mirrored through the origin.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jaxdag.bivariate.arguments import Points, Reals, wrap_formula
from jaxdag.bivariate.model import Bivariate
from jaxdag.bivariate.stationary import bisect
from jaxdag.bivariate.threshold import r, r_turning_points
from jaxdag.core import validation


@wrap_formula
def region_a(a: Reals) -> Points:
    """Return region A, the box from the origin that contains every stationary point.

    Args:
        a: The true weight.

    Returns:
        Its far corner, (a, a / c).

    Example:
        >>> import jaxdag as jd
        >>> jd.theory.region_a(0.5)
        array([0.5, 0.4])
    """
    return jnp.stack([a, a / (a * a + 1)], axis=-1)


@wrap_formula
def lemma5_bound(a: Reals, mu: Reals) -> Reals:
    """Return Lemma 5's bound on the Hessian of g in region A.

    Args:
        a: The true weight.
        mu: The weight of the fit f in g.

    Returns:
        L = mu c + 3 a^2.

    Example:
        >>> import jaxdag as jd
        >>> print(f"{jd.theory.lemma5_bound(a=1, mu=0.01):.4g}")
        3.02
    """
    return Bivariate(a).curvature(mu, jnp.zeros(2))


@wrap_formula
def x_nullcline(y: Reals, a: Reals, mu: Reals, eps: Reals | float = 0.0) -> Reals:
    """Return the curve on which the flow does not change x.

    Args:
        y: The weight of the edge 2 -> 1.
        a: The true weight.
        mu: The weight of the fit f in g.
        eps: The value of dg/dx on the curve.

    Returns:
        The x at which dg/dx = eps.

    Example:
        >>> import jaxdag as jd
        >>> print(f"{jd.theory.x_nullcline(0.1, a=0.5, mu=0.01):.4g}")
        0.25
    """
    return (mu * a + eps) / (mu + y * y)


@wrap_formula
def y_nullcline(x: Reals, a: Reals, mu: Reals, eps: Reals | float = 0.0) -> Reals:
    """Return the curve on which the flow does not change y.

    Args:
        x: The weight of the edge 1 -> 2.
        a: The true weight.
        mu: The weight of the fit f in g.
        eps: The value of dg/dy on the curve.

    Returns:
        The y at which dg/dy = eps.

    Example:
        >>> import jaxdag as jd
        >>> print(f"{jd.theory.y_nullcline(0, a=0.5, mu=0.01):.4g}")
        0.4
    """
    return (mu * a + eps) / (mu * (a * a + 1) + x * x)


@wrap_formula
def in_stopping_region(point: Points, a: Reals, mu: Reals, eps: Reals) -> Bool[Array, "..."]:
    """Test for the region A_{mu,eps}, which contains every point with |grad g| <= eps.

    Args:
        point: (x, y) on the last axis.
        a: The true weight.
        mu: The weight of the fit f in g.
        eps: The tolerance on the gradient.

    Returns:
        Whether each point is in it.

    Example:
        >>> import jaxdag as jd
        >>> jd.theory.in_stopping_region([[0.6, 0.015], [0, 0]], a=0.6, mu=0.009, eps=0.00055)
        array([ True, False])
    """
    x, y = point[..., 0], point[..., 1]
    in_x = (x_nullcline(y, a, mu, -eps) <= x) & (x <= x_nullcline(y, a, mu, eps))
    return in_x & (y_nullcline(x, a, mu, -eps) <= y) & (y <= y_nullcline(x, a, mu, eps))


@wrap_formula
def corners(a: Reals, mu: Reals, eps: Reals | float = 0.0) -> Float[Array, "... 3 2"]:
    """Return W*_eps, W**_eps and W***_eps, the corners of A_{mu,eps} at which `r` is zero.

    Args:
        a: The true weight.
        mu: The weight of the fit f in g.
        eps: The tolerance on the gradient. A negative one gives the opposite corners.

    Returns:
        The three by decreasing |x|. NaN where absent, or if |eps| >= |a| mu.

    Example:
        >>> import jaxdag as jd
        >>> jd.theory.corners(a=0.5, mu=0.005)[0].round(2)
        array([0.49, 0.01])
    """
    a, mu, eps = (value[..., None] for value in jnp.broadcast_arrays(a, mu, eps))
    abs_a, branch = abs(a), jnp.arange(3)
    lower, upper = r_turning_points(abs_a, mu, eps)
    has_three = (r(lower, abs_a, mu, eps) < 0) & (r(upper, abs_a, mu, eps) > 0)
    min_y = y_nullcline(abs_a - eps / mu, abs_a, mu, eps) / 2
    max_y = y_nullcline(0.0, abs_a, mu, eps)
    positive = jnp.where(branch == 0, min_y, upper)
    negative = jnp.where(has_three & (branch < 2), lower, max_y)
    y = bisect(lambda y: r(y, abs_a, mu, eps), positive, negative)
    y = jnp.where((has_three | (branch == 0)) & (abs(eps) < abs_a * mu), y, jnp.nan)
    return jnp.sign(a)[..., None] * jnp.stack([x_nullcline(y, abs_a, mu, -eps), y], axis=-1)


@wrap_formula
def in_region_b(point: Points, a: Reals, mu: Reals, eps: Reals | float = 0.0) -> Bool[Array, "..."]:
    """Test for the region x**_eps < x <= a and 0 <= y < y**_eps, from which a run reaches W*.

    Args:
        point: (x, y) on the last axis.
        a: The true weight.
        mu: The weight of the fit f in g.
        eps: 0 for B_mu of Lemma 2, or the tolerance for B_{mu,eps} of Lemma 6.

    Returns:
        Whether each point is in it. False where there is no W**_eps.

    Example:
        >>> import jaxdag as jd
        >>> print(jd.theory.in_region_b([0.4, 0.05], a=0.5, mu=0.005))
        True
    """
    x, y = jnp.sign(a) * point[..., 0], jnp.sign(a) * point[..., 1]
    saddle = corners(abs(a), mu, eps)[..., 1, :]
    return (saddle[..., 0] < x) & (x <= abs(a)) & (y >= 0) & (y < saddle[..., 1])


@wrap_formula
def algorithm7(
    point: Points, a: Reals, mu: Reals, *, steps: int = 50
) -> Float[Array, "steps ... 2"]:
    """Return the path on which both coordinates move to their nullclines simultaneously.

    From a point of B_mu between the nullclines, g decreases along it and it tends to W*.

    Args:
        point: (x, y) on the last axis.
        a: The true weight.
        mu: The weight of the fit f in g.
        steps: The number of iterations.

    Returns:
        The start, and the point after each iteration.

    Example:
        >>> import jaxdag as jd
        >>> jd.theory.algorithm7([0.2, 0.06], a=0.5, mu=0.005)[-1].round(2)
        array([0.49, 0.01])
    """

    def update_point(point: Array, _: None) -> tuple[Array, Array]:
        updated = x_nullcline(point[..., 1], a, mu), y_nullcline(point[..., 0], a, mu)
        return jnp.stack(updated, axis=-1), point

    start = jnp.broadcast_to(point, update_point(point, None)[0].shape)
    length = validation.validate_count(steps, "steps", 0, 10**7) + 1
    return jax.lax.scan(update_point, start, length=length)[1]
