"""The stationary points of the two-node problem, and the regions that trap the flow."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from jaxdag.bivariate.arguments import wrap_formula
from jaxdag.bivariate.threshold import r, r_turning_points
from jaxdag.bivariate.two_node_model import TwoNodeModel
from jaxdag.core.outcome import Outcome
from jaxdag.problems.base import Stage


def require_bivariate(problem: object, name: str) -> TwoNodeModel:
    if not isinstance(problem, TwoNodeModel):
        raise ValueError(f"{name} needs a Bivariate problem; got {type(problem).__name__}")
    return problem


class StationaryPoints(NamedTuple):
    """Rows are the global minimum, the saddle and the spurious minimum; NaN where absent."""

    point: Float[Any, "... 3 2"]
    eigenvalues: Float[Any, "... 3 2"]
    """Of the Hessian, the smaller first."""
    value: Float[Any, "... 3"]
    """The value of g."""

    @property
    def label(self) -> tuple[str, str, str]:
        return "global", "saddle", "spurious"

    @property
    def kind(self) -> np.ndarray:
        """ "minimum", "saddle" or "absent", read from the eigenvalues."""
        min_eigenvalue = np.asarray(self.eigenvalues)[..., 0]
        return np.select([min_eigenvalue > 0, min_eigenvalue <= 0], ["minimum", "saddle"], "absent")


def bisect(function: Callable[[Array], Array], positive: Array, negative: Array) -> Array:
    """Return a zero of `function`, which is > 0 at `positive` and <= 0 at `negative` (both > 0)."""

    def halve_bracket(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = jnp.sqrt(bracket[0]) * jnp.sqrt(bracket[1])
        above = function(middle) > 0
        return jnp.where(above, middle, bracket[0]), jnp.where(above, bracket[1], middle)

    return jax.lax.fori_loop(0, 66, halve_bracket, jax.lax.stop_gradient((positive, negative)))[0]


def _find_scalar_points(problem: TwoNodeModel, mu: Array) -> StationaryPoints:
    a, standard_mu = abs(problem.a), mu / problem.mu_unit
    c = a * a + 1
    has_three = mu < problem.tau
    # Absent points repeat the global one until the end, to keep NaN out of gradients.
    lower, upper = r_turning_points(a, jnp.where(has_three, standard_mu, a * a / 8))
    min_y = standard_mu * a / (standard_mu * c + a * a) / 2
    positive = jnp.where(has_three, jnp.stack([min_y, upper, upper]), min_y)
    negative = jnp.where(has_three, jnp.stack([lower, lower, a / c]), a / c)
    y = bisect(lambda y: r(y, a, standard_mu), positive, negative)
    stage = Stage(problem, mu)

    def evaluate_point(y: Array, is_present: Array) -> StationaryPoints:
        point = problem.from_standard((standard_mu * a / (standard_mu + y * y), y))
        # One Newton step from a constant gives the point its exact first derivatives.
        point = jax.lax.stop_gradient(point)
        step = stage.hessian(point).make_solver()(stage.gradient(point))
        point = jax.tree.map(lambda p, d: p - (d - jax.lax.stop_gradient(d)), point, step)
        (xx, xy), (_, yy) = jax.hessian(stage.value)(point)
        largest = (xx + yy) / 2 + jnp.hypot((xx - yy) / 2, xy)
        eigenvalues = jnp.stack([(xx * yy - xy * xy) / largest, largest])
        result = StationaryPoints(problem.unpack(point), eigenvalues, stage.value(point))
        return jax.tree.map(lambda leaf: jnp.where(is_present, leaf, jnp.nan), result)

    return jax.vmap(evaluate_point)(y, has_three | (jnp.arange(3) == 0))


@wrap_formula
def _find_stationary_points(problem: TwoNodeModel, mu: Array) -> StationaryPoints:
    @functools.partial(jnp.vectorize, signature="(),()->(3,2),(3,2),(3)")
    def find_points(a: Array, mu: Array) -> StationaryPoints:
        return _find_scalar_points(TwoNodeModel(a, problem.units), mu)

    return StationaryPoints(*find_points(problem.a, mu))


def stationary_points(problem: TwoNodeModel, mu: ArrayLike) -> StationaryPoints:
    """Return all stationary points of g.

    Args:
        problem: A two-node problem.
        mu: The weight of the fit f in g.

    Returns:
        The `point`, `eigenvalues` and `value` of the global minimum, the saddle and the spurious
        minimum, NaN where absent. Arrays of a and mu broadcast.

    Example:
        >>> import jaxdag as jd
        >>> jd.stationary_points(jd.Bivariate(0.5), 0.005).point.round(2)
        array([[0.49, 0.01],
               [0.11, 0.13],
               [0.02, 0.38]])
    """
    return _find_stationary_points(require_bivariate(problem, "stationary_points"), mu)


@wrap_formula
def _classify_points(problem: TwoNodeModel, mu: Array, point: Array) -> Array:
    to_global, to_spurious = problem.check_traps(mu, problem.pack(point))
    spurious = jnp.where(to_spurious, Outcome.SPURIOUS.value, -1)
    return jnp.where(to_global, Outcome.GLOBAL.value, spurious)


def trapping_region(
    problem: TwoNodeModel, mu: ArrayLike, point: ArrayLike
) -> Int[np.ndarray | Array, "..."]:
    """Return where the flow from a point is proven to end, without integrating it.

    Args:
        problem: A two-node problem.
        mu: The weight of the fit f in g.
        point: (x, y) on the last axis.

    Returns:
        `Outcome.GLOBAL` or `Outcome.SPURIOUS` for each point, or -1 where nothing is proven.

    Example:
        >>> import jaxdag as jd
        >>> jd.trapping_region(jd.Bivariate(0.5), 0.005, [[1, 0], [0, 0.4]])
        array([0, 1])
    """
    return _classify_points(require_bivariate(problem, "trapping_region"), mu, point)
