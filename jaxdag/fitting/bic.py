"""Find the DAG of minimum BIC under a noise model, and its identifiable edge directions."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from jaxdag.fitting import exact, initial_orders, noise
from jaxdag.fitting.data import Data, Graph, LearnedGraph, Matrix
from jaxdag.fitting.edge_orientation import find_equivalence_class, mark_reversible_edges
from jaxdag.fitting.families import Families
from jaxdag.fitting.result import NoiseModel
from jaxdag.fitting.scores import EqualVariance, FreeVariance, Score
from jaxdag.fitting.search import LocalSearch
from jaxdag.tracing.blas import ONE_THREAD


class BicSearch(NamedTuple):
    """The settings of a BIC search, without the data. Picklable, for worker processes."""

    model: NoiseModel
    penalty: float
    forbidden: Graph
    required: Graph
    seed: int

    def learn_graph(self, data: Data) -> LearnedGraph:
        masks = self.forbidden, self.required
        families = Families(data.correlation, data.samples, self.penalty, *masks)
        # The matrices are small, so NumPy's and SciPy's thread pools only contend for the cores.
        ONE_THREAD.find_libraries()
        with ONE_THREAD.enforce_limit():
            if self.model == "equal-variance":
                covariance = noise.scale_to_noise_units(data)
                score = EqualVariance(data.samples, np.diag(covariance))
                dag = self._find_dag(families, score, covariance)
                return LearnedGraph(dag, mark_reversible_edges(dag, families, score))
            dag = self._find_dag(families, FreeVariance(data.samples), data.correlation)
            return LearnedGraph(dag, find_equivalence_class(dag, self.required | self.forbidden.T))

    def _find_dag(self, families: Families, score: Score, covariance: Matrix) -> Graph:
        if len(covariance) <= exact.MAX_NODES:
            return exact.find_best_dag(families, score)
        if isinstance(score, EqualVariance):
            order = initial_orders.order_sources_first(covariance)
        else:
            order = initial_orders.order_sinks_last(covariance, families.rows, self.penalty)
        order = initial_orders.sort_by_tiers(order, self.forbidden)
        search = LocalSearch(families, score, order, self.seed)
        search.reinsert_nodes()
        if isinstance(score, FreeVariance):
            search.iterate_perturbations()
        return search.dag


def compute_default_penalty(model: NoiseModel, rows: int, nodes: int) -> float:
    """Return the penalty per edge: the BIC's log(rows), increased for multiple testing."""
    if model == "equal-variance":
        return math.log(rows * nodes**2)
    # In a wide table, limit the expected number of false edges between independent columns to 2.
    false_positive_rate = min(1, 2 / math.comb(nodes, 2))
    return max(2 * math.log(rows), float(chdtri(1, false_positive_rate)))
