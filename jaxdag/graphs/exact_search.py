"""The best DAG under least squares, by dynamic programming over the 2^d sets of nodes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdag.core import validation
from jaxdag.graphs import orders
from jaxdag.graphs.order_search import compute_residual_variances, find_min_cost_order

MAX_NODES = 20
MAX_DEVICE_NODES = 10
"""Up to this size a traced covariance is searched on its device, and beyond it on the host."""

# A correlation matrix with an eigenvalue below this many epsilons counts as singular: its residual
# variances have hardly one correct digit.
_SINGULAR_ULPS = 45


def find_optimal_weights(covariance: Array) -> Array | np.ndarray:
    """Return the optimum for each covariance; NaN for a singular one, which many DAGs fit exactly.

    A traced matrix that is no covariance gets infinite weights, which make its run INVALID.
    """
    if not validation.is_traced(covariance):
        return _search_on_host(np.asarray(covariance, float).tobytes(), covariance.shape).copy()
    constant = jax.lax.stop_gradient(covariance)
    if covariance.shape[-1] > MAX_DEVICE_NODES:
        result = jax.ShapeDtypeStruct(covariance.shape[:-1], np.int32)
        order = jax.pure_callback(_find_optimal_orders, result, constant, vmap_method="expand_dims")
    elif covariance.ndim == 2:
        order = _search_on_device(constant)
    else:  # Sequential, as each search allocates a table with a row per set.
        order = jax.lax.map(_search_on_device, constant)
    weights = jnp.vectorize(orders.regress, signature="(d,d),(d)->(d,d)")(covariance, order)
    min_eigenvalue = jnp.linalg.eigvalsh(_to_correlation(constant))[..., :1, None]
    eps = float(jnp.finfo(covariance.dtype).eps)
    fill = jnp.where(min_eigenvalue > -(eps**0.5), jnp.nan, jnp.inf)
    return jnp.where(min_eigenvalue > _SINGULAR_ULPS * eps, weights, fill.astype(weights.dtype))


def _to_correlation[Matrix: (Array, np.ndarray)](covariance: Matrix) -> Matrix:
    std = covariance.diagonal(axis1=-2, axis2=-1)[..., None] ** 0.5
    return covariance / std / std.mT


@functools.lru_cache(maxsize=4)  # Every API call on a problem repeats its search.
def _search_on_host(buffer: bytes, shape: tuple[int, ...]) -> np.ndarray:
    covariances = np.frombuffer(buffer).reshape(-1, *shape[-2:])
    min_eigenvalue = np.linalg.eigvalsh(_to_correlation(covariances))[:, 0]
    weights = np.full(covariances.shape, np.nan)
    for run in np.flatnonzero(min_eigenvalue > _SINGULAR_ULPS * np.finfo(float).eps):
        weights[run] = orders.regress(covariances[run], find_optimal_order(covariances[run]))
    return weights.reshape(shape)


def find_optimal_order(covariance: np.ndarray) -> np.ndarray:
    """Return an order of the nodes that minimises the sum of the residual variances."""
    return find_min_cost_order(compute_residual_variances(covariance))


_find_optimal_orders = np.vectorize(find_optimal_order, [np.int32], signature="(d,d)->(d)")


def _search_on_device(covariance: Array) -> Array:
    """Compute `find_optimal_order` with array operations. A set of nodes is a bitmask index."""
    nodes = len(covariance)
    # For each set so far: the residual variances, and the rows of the remaining nodes.
    variances, rows = covariance.diagonal()[:, None], covariance[:, :, None]
    for node in range(nodes):
        row, rows = rows[0], rows[1:]
        coefficients = row / row[node][None]
        variances = jnp.concatenate([variances, variances - coefficients * row], axis=-1)
        rows = jnp.concatenate([rows, rows - row[node + 1 :, None] * coefficients[None]], axis=-1)

    sets = np.arange(2**nodes, dtype=np.int32)
    unions = sets | (1 << sets[:nodes, None])

    def compute_totals(cost_to_go: Array) -> Array:
        """Return at [j, S] the minimum cost of the nodes outside S, if j is first among them."""
        return jnp.where(unions == sets, jnp.inf, variances + cost_to_go[unions])

    def update_costs(_: Array, cost_to_go: Array) -> Array:
        return jnp.where(sets == sets[-1], 0, compute_totals(cost_to_go).min(axis=0))

    costs = jax.lax.fori_loop(0, nodes - 1, update_costs, jnp.zeros_like(variances[0]))
    next_node = compute_totals(costs).argmin(axis=0).astype(jnp.int32)

    def select_next(visited: Array, _: None) -> tuple[Array, Array]:
        return visited | (1 << next_node[visited]), next_node[visited]

    return jax.lax.scan(select_next, jnp.int32(0), length=nodes)[1]
