"""Theorems 3 and 4 of Deng et al. 2023: the conditions and the complexity of Algorithm 6."""

import jax.numpy as jnp

from jaxdag.bivariate.arguments import Points, Reals, wrap_formula
from jaxdag.bivariate.model import Bivariate
from jaxdag.bivariate.theory.regions import lemma5_bound
from jaxdag.problems.base import Stage

_Q = 1 - 2 ** (-1 / 4)


def _compute_maximum(*terms: Reals | float) -> Reals:
    return jnp.max(jnp.stack(jnp.broadcast_arrays(*terms)), axis=0)


@wrap_formula
def largest_beta(a: Reals) -> Reals:
    """Return the bound on beta below which some delta is admissible.

    Args:
        a: The true weight.

    Returns:
        (sqrt(c) - 1) / (sqrt(c) + 1).

    Example:
        >>> import jaxdag as jd
        >>> print(f"{jd.theory.largest_beta(0.75):.4g}")
        0.1111
    """
    return (a / (jnp.sqrt(a * a + 1) + 1)) ** 2


@wrap_formula
def largest_delta(a: Reals, beta: Reals) -> Reals:
    """Solve Theorem 4's condition, ((1 + beta) / (1 - beta))^2 <= (1 - delta) c, for delta.

    Args:
        a: The true weight.
        beta: The maximum tolerance, as a fraction of |a| mu.

    Returns:
        The largest admissible delta. It is not positive if there is none.

    Example:
        >>> import jaxdag as jd
        >>> print(f"{jd.theory.largest_delta(a=1, beta=0.01):.4g}")
        0.4796
    """
    return (a * a - 4 * beta / (1 - beta) ** 2) / (a * a + 1)


@wrap_formula
def mu0_interval(a: Reals, beta: Reals, delta: Reals) -> tuple[Reals, Reals]:
    """Return the interval of initial values of mu that Theorem 4 admits.

    Args:
        a: The true weight.
        beta: The maximum tolerance, as a fraction of |a| mu.
        delta: The minimum fraction by which mu decreases at each stage.

    Returns:
        The lower and upper bounds. They are in order exactly when delta is admissible.

    Example:
        >>> import jaxdag as jd
        >>> low, high = jd.theory.mu0_interval(a=2, beta=0.01, delta=0.4)
        >>> print(f"{high:.4f}")
        0.2034
    """
    low = a * a / (4 * (a * a + 1) ** 3) * (1 + beta) ** 4 / (1 - beta) ** 2
    return low, a * a / 4 * (1 - delta) ** 3 * (1 - beta) ** 4 / (1 + beta) ** 2


@wrap_formula
def tolerance(a: Reals, beta: Reals, mu: Reals) -> Reals:
    """Return the gradient norm that ends a stage of Algorithm 6.

    Args:
        a: The true weight.
        beta: The maximum tolerance, as a fraction of |a| mu.
        mu: The weight of the fit f in g.

    Returns:
        eps_k = min(beta |a| mu, mu^(3/2)).

    Example:
        >>> import jaxdag as jd
        >>> print(f"{jd.theory.tolerance(a=0.5, beta=0.01, mu=0.04):.4g}")
        0.0002
    """
    return mu * jnp.minimum(beta * abs(a), jnp.sqrt(mu))


@wrap_formula
def next_mu(a: Reals, beta: Reals, mu: Reals) -> Reals:
    """Return the mu of Algorithm 6's next stage.

    Args:
        a: The true weight.
        beta: The maximum tolerance, as a fraction of |a| mu.
        mu: The weight of the fit f in g.

    Returns:
        (2 mu^2 (|a| + e) / (|a| - e)^2)^(2/3), with e = eps_k / mu.

    Example:
        >>> import jaxdag as jd
        >>> print(f"{jd.theory.next_mu(a=0.5, beta=0.01, mu=0.04):.3f}")
        0.035
    """
    e = tolerance(a, beta, mu) / mu
    return jnp.cbrt(2 * mu * mu * (abs(a) + e) / (abs(a) - e) ** 2) ** 2


@wrap_formula
def descent_step_bound(smoothness: Reals, gap: Reals, tol: Reals) -> Reals:
    """Return the bound of Theorem 3 and Lemma 6 on gradient descent with step size 1 / L.

    Args:
        smoothness: L, a bound on the Hessian's norm.
        gap: How far g at the start is above its minimum.
        tol: The norm of the gradient at which descent stops.

    Returns:
        The maximum number of steps, 2 L gap / tol^2.

    Example:
        >>> import jaxdag as jd
        >>> print(f"{jd.theory.descent_step_bound(smoothness=2, gap=1, tol=0.1):.4g}")
        400
    """
    return 2 * smoothness * gap / tol**2


@wrap_formula
def stage_bound(a: Reals, beta: Reals, delta: Reals, mu0: Reals, distance: Reals) -> Reals:
    """Return Theorem 4's bound on the stages of Algorithm 6.

    It assumes a decay of 1 - delta, and the true decay is far faster. Stop on mu instead.

    Args:
        a: The true weight.
        beta: The maximum tolerance, as a fraction of |a| mu.
        delta: The minimum fraction by which mu decreases at each stage.
        mu0: The first mu.
        distance: The required final distance from the best DAG.

    Returns:
        K, the stage from which a run is within `distance` of the best DAG.

    Example:
        >>> import jaxdag as jd
        >>> print(f"{jd.theory.stage_bound(2, 0.01, 0.4, mu0=0.2034, distance=0.01):.4g}")
        20
    """
    logarithms = (
        jnp.log(mu0 / (beta * a) ** 2),
        jnp.log(72 * mu0 / (a * a * _Q)),
        jnp.log(3 * (4 - delta) * mu0 / distance**2),
        jnp.log(46656 * mu0**2 / (a * distance) ** 2) / 2,
        jnp.log(46656 * mu0**3 / (a * a * distance) ** 2) / 3,
    )
    return jnp.ceil(_compute_maximum(0.0, *logarithms) / -jnp.log1p(-delta))


@wrap_formula
def step_bound(
    a: Reals, beta: Reals, delta: Reals, mu0: Reals, distance: Reals, point: Points
) -> Reals:
    """Return Theorem 4's bound on the steps of Algorithm 6.

    Its third term has a^2 where the paper prints a, in agreement with `stage_bound`.

    Args:
        a: The true weight.
        beta: The maximum tolerance, as a fraction of |a| mu.
        delta: The minimum fraction by which mu decreases at each stage.
        mu0: The first mu.
        distance: The required final distance from the best DAG.
        point: The final point of stage 0.

    Returns:
        The maximum number of steps after stage 0.

    Example:
        >>> import jaxdag as jd
        >>> steps = jd.theory.step_bound(2, 0.01, 0.4, mu0=0.2034, distance=0.01, point=[2, 0])
        >>> print(f"{steps:.0e}")
        7e+15
    """
    terms = (
        3 * (4 - delta) / distance**2,
        216 / (abs(a) * distance),
        (216 / (a * a * distance)) ** (2 / 3),
        1 / (beta * a) ** 2,
        72 / (_Q * a * a),
    )
    problem = Bivariate(a)
    value = Stage(problem, mu0).value(problem.pack(point))
    return 2 * lemma5_bound(a, mu0) * ((beta * a) ** -6 + _compute_maximum(*terms) ** 3) * value
