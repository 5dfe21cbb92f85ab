"""Exact search for the best order of a few nodes. A set of nodes is a bitmask index."""

import numpy as np
from jaxtyping import Float, Int


def compute_residual_variances(covariance: Float[np.ndarray, "d d"]) -> Float[np.ndarray, "d sets"]:
    """Return at [j, S] the variance of node j given the nodes in the set S."""
    nodes = len(covariance)
    variances = np.empty((nodes, 2**nodes))
    variances[:, 0] = np.diag(covariance)
    rows = covariance[:, :, None]  # For each set so far, the rows of the remaining nodes.
    with np.errstate(all="ignore"):  # A traced covariance has not been validated.
        for node in range(nodes):
            row, rows, set_count = rows[0], rows[1:], 2**node
            coefficients = row / row[node]
            variances[:, set_count : 2 * set_count] = variances[:, :set_count] - coefficients * row
            rows = np.concatenate([rows, rows - row[node + 1 :, None] * coefficients], axis=-1)
    return variances


def find_min_cost_order(
    costs: Float[np.ndarray, "d sets"], tie: float = 0.0
) -> Int[np.ndarray, " d"]:
    """Return an order of minimum total cost, by dynamic programming over its prefix sets.

    Args:
        costs: Entry [j, S] is the cost of node j when the nodes in S come before it.
        tie: Totals this close count as equal, so that rounding does not choose between them.
    """
    nodes = len(costs)
    sizes = np.bitwise_count(np.arange(2**nodes))
    min_cost, last = np.full(2**nodes, np.inf), np.zeros(2**nodes, np.int8)
    min_cost[0] = 0
    for size in range(nodes):
        sets = np.flatnonzero(sizes == size)
        for node in range(nodes):
            before = sets[sets & (1 << node) == 0]
            total, after = min_cost[before] + costs[node, before], before | (1 << node)
            better = ~(total >= min_cost[after] - tie)  # True for NaN, so every set gets a node.
            min_cost[after[better]], last[after[better]] = total[better], node
    order, remaining = np.zeros(nodes, np.int32), 2**nodes - 1
    for position in reversed(range(nodes)):
        order[position] = last[remaining]
        remaining ^= 1 << int(last[remaining])
    return order
