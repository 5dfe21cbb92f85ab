"""The heavy-ball results of Sun et al. 2019. `proximal` selects HBPPA instead of HBGD."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Complex, Float

from jaxdag.bivariate.arguments import Reals, wrap_formula
from jaxdag.problems.base import Problem, Stage


@wrap_formula
def largest_step(smoothness: Reals, momentum: Reals, *, proximal: bool = False) -> Reals:
    """Return the step size below which heavy ball is proven to avoid strict saddles.

    Args:
        smoothness: L, which must bound the Hessian's norm everywhere.
        momentum: The fraction of the previous update that is added to the next.
        proximal: Use HBPPA instead of HBGD.

    Returns:
        For HBGD, 2 (1 - momentum) / L, but 1 / L with no momentum, which the proof needs. For
        HBPPA, 1 / L, or 0 from a momentum of 1/2 on.

    Example:
        >>> import jaxdag as jd
        >>> print(f"{jd.theory.largest_step(smoothness=2, momentum=0.3):.4g}")
        0.7
    """
    if proximal:
        return jnp.where(momentum < 0.5, 1, 0) / smoothness
    return jnp.where(momentum > 0, 2 * (1 - momentum), 1) / smoothness


@wrap_formula
def lyapunov(
    problem: Problem, mu: Reals, path: Float[Array, "steps ..."], step_size: Reals, momentum: Reals
) -> Array:
    """Return the function that decreases along a heavy-ball path, though g may increase.

    Args:
        problem: The problem that defines f and h.
        mu: The weight of the fit f in g.
        path: The points x_0, x_1, ...
        step_size: The method's step size.
        momentum: The fraction of the previous update that is added to the next.

    Returns:
        H_k = g(x_k) + momentum |x_k - x_{k-1}|^2 / (2 step_size), for k >= 1.

    Example:
        >>> import jaxdag as jd
        >>> jd.theory.lyapunov(jd.Bivariate(0.5), 0.1, [[0.4, 0], [0.5, 0]], 0.5, momentum=0.5)
        array([0.105])
    """
    problem = problem.with_point_shape(path.shape)
    values = jax.vmap(lambda point: Stage(problem, mu).value(problem.pack(point)))(path[1:])
    updates = jnp.diff(path, axis=0).reshape(len(values), -1)
    return values + momentum / (2 * step_size) * (updates * updates).sum(axis=1)


@wrap_formula
def lyapunov_rate(
    smoothness: Reals, step_size: Reals, momentum: Reals, *, proximal: bool = False
) -> Reals:
    """Return the proven rate of decrease of `lyapunov`.

    Args:
        smoothness: L, a bound on the Hessian's norm.
        step_size: The method's step size.
        momentum: The fraction of the previous update that is added to the next.
        proximal: Use HBPPA instead of HBGD.

    Returns:
        nu in H_{k+1} <= H_k - nu |x_{k+1} - x_k|^2. HBPPA's does not depend on L.

    Example:
        >>> import jaxdag as jd
        >>> print(f"{jd.theory.lyapunov_rate(smoothness=1, step_size=0.5, momentum=0.5):.4g}")
        0.5
    """
    if proximal:
        return (1 - 2 * momentum) / (2 * step_size)
    return (1 - momentum) / step_size - smoothness / 2


@wrap_formula
def lifted_spectrum(
    eigenvalues: Reals, step_size: Reals, momentum: Reals, *, proximal: bool = False
) -> Complex[Array, "... 2"]:
    """Return the eigenvalues of the map (x_k, x_{k-1}) -> (x_{k+1}, x_k) at a critical point.

    Args:
        eigenvalues: Those of the Hessian there.
        step_size: The method's step size.
        momentum: The fraction of the previous update that is added to the next.
        proximal: Use HBPPA instead of HBGD.

    Returns:
        Two for each of the Hessian's, by decreasing modulus. A modulus above 1 is unstable.

    Example:
        >>> import jaxdag as jd
        >>> abs(jd.theory.lifted_spectrum(-1, step_size=0.75, momentum=0.5))
        array([2.  , 0.25])
    """
    scaled = step_size * eigenvalues
    divisor = 1 + scaled if proximal else 1
    mean = (1 + momentum - (0 if proximal else scaled)) / (2 * divisor)
    root = jnp.where(mean < 0, -1, 1) * jnp.sqrt(mean * mean - momentum / divisor + 0j)
    return jnp.stack([mean + root, mean - root], axis=-1)
