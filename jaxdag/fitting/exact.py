"""Find the DAG of minimum score by dynamic programming over all parent sets."""

import numpy as np

from jaxdag.fitting.data import Graph
from jaxdag.fitting.families import Families, iterate_bits
from jaxdag.fitting.scores import Score
from jaxdag.graphs.order_search import compute_residual_variances, find_min_cost_order

MAX_NODES = 16  # Time and memory double with each node.


def find_best_dag(families: Families, score: Score) -> Graph:
    """Return a DAG of minimum `score` with all required edges and no forbidden edge."""
    d = len(families.correlation)
    sets = np.arange(2**d)
    residuals = compute_residual_variances(families.correlation)
    penalties = np.take(families.penalties, np.bitwise_count(sets))

    # Entry [j, S] is node j's term of the score with exactly the parents S.
    costs = np.full((d, 2**d), np.inf)
    for node, required in enumerate(families.required):
        allowed = families.allowed[node] & ~(1 << node)
        valid = (sets & allowed == sets) & (sets & required == required)
        costs[node, valid] = score.compute_deviance(node, residuals[node, valid]) + penalties[valid]

    # Entry [j, S] is the minimum of costs[j] over the subsets of S, taken one node at a time.
    minima = costs.copy()
    for node in range(d):
        halves = minima.reshape(d, -1, 2, 2**node)
        np.minimum(halves[:, :, 1], halves[:, :, 0], out=halves[:, :, 1])

    # Equivalent DAGs tie. Rounding errors depend on the units, so they must not break the tie.
    tolerance = 1e-10 * families.rows
    dag, earlier = np.zeros((d, d), bool), 0
    for node in find_min_cost_order(minima, tolerance).tolist():
        is_best = (sets & earlier == sets) & (costs[node] <= minima[node, earlier] + tolerance)
        dag[list(iterate_bits(int(is_best.argmax()))), node] = True
        earlier |= 1 << node
    return dag
