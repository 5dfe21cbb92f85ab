"""Heuristic initial causal orders for the local search."""

import numpy as np
from scipy.linalg import lapack

from jaxdag.fitting.data import Graph, Matrix

_MAX_NEIGHBOURS = 20  # Per node, in `order_sinks_last`.


def sort_by_tiers(order: list[int], forbidden: Graph) -> list[int]:
    """Stably sort `order` so that i precedes j if allowed paths lead from i to j but not back.

    Some optimal DAG has such an order, and a search from another order may never reach one.
    """
    if not forbidden.any():
        return order
    reachable = ~forbidden
    for _ in range(len(order).bit_length()):  # Each squaring doubles the length of the paths.
        reachable = reachable.astype(np.float32) @ reachable.astype(np.float32) > 0
    return sorted(order, key=reachable.sum(axis=0).__getitem__)


def order_sources_first(covariance: Matrix) -> list[int]:
    """Order greedily by minimum variance given the predecessors (Chen, Drton and Wang 2019)."""
    factor = np.zeros_like(covariance)
    variances = np.diag(covariance).copy()
    order = []
    for k in range(len(covariance)):
        node = int(variances.argmin())
        order.append(node)
        pivot = np.sqrt(abs(variances[node]))
        factor[k] = (covariance[node] - factor[:k, node] @ factor[:k]) / pivot
        variances -= factor[k] ** 2
        variances[node] = np.inf
    return order


def order_sinks_last(correlation: Matrix, rows: int, penalty: float) -> list[int]:
    """Build an order from its end, using no information about scale.

    Marginalising a sink out removes the partial correlations that it induced among its parents,
    while marginalising any other node creates some. The node with minimum fill-in goes last.
    """

    def weigh_edges(squared_partials: np.ndarray) -> np.ndarray:
        return np.minimum(squared_partials * (rows / penalty), 1)

    # Through the Cholesky factor, the inverse stays positive definite when nearly singular.
    factor = lapack.dtrtri(np.linalg.cholesky(correlation), lower=1)[0]
    precision = factor.T @ factor
    remaining, order = list(range(len(correlation))), []
    while remaining:
        root = np.sqrt(np.diag(precision))
        partial = precision / np.outer(root, root)  # the partial correlations, up to sign
        np.fill_diagonal(partial, 0)
        adjacent = weigh_edges(partial**2) > 0.5
        degree = adjacent.sum(1)
        width = int(np.clip(degree.max(), 1, _MAX_NEIGHBOURS))
        # For every node: its nearest neighbours, its partial correlations with them, and those
        # among them before and after it is marginalised out.
        neighbours = np.argpartition(-np.abs(partial), width - 1, axis=1)[:, :width]
        rho = np.take_along_axis(partial * adjacent, neighbours, 1)
        before = partial[neighbours[:, :, None], neighbours[:, None, :]]
        residual = np.maximum(1 - rho**2, 1e-14)
        after = (before - rho[:, :, None] * rho[:, None, :]) ** 2
        after /= residual[:, :, None] * residual[:, None, :]
        changes = weigh_edges(after) - weigh_edges(before**2)
        fill_in = changes[:, *np.triu_indices(width, 1)].sum(1)
        # Rounded, because the last digits change with the units and must not break ties.
        sink = int((fill_in + 0.5 * degree).round(7).argmin())
        order.append(remaining.pop(sink))
        column = precision[sink] / np.sqrt(precision[sink, sink])
        precision = np.delete(np.delete(precision - np.outer(column, column), sink, 0), sink, 1)
    return order[::-1]
