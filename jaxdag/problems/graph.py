"""The interface of problems whose point determines a weighted graph."""

import abc
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxdag.graphs import metrics
from jaxdag.problems.base import Problem
from jaxdag.problems.classifiers import OutcomeClassifier, Unranked


class GraphProblem(Problem):
    """A problem whose runs are measured by the graph that they end in.

    Besides `shape`, `f` and `h`, a subclass defines `nodes` and `to_adjacency`, and has the fields
    `truth` (the true weights, or None) and `threshold` (an edge has a larger absolute weight).
    """

    truth: eqx.AbstractVar[Float[np.ndarray | Array, "*runs d d"] | None]
    threshold: eqx.AbstractVar[Array | float]

    @property
    @abc.abstractmethod
    def nodes(self) -> int:
        """The number of nodes, d."""

    @abc.abstractmethod
    def to_adjacency(self, point: Array) -> Float[Array, "d d"]:
        """Return the edge weights of an unpacked point; entry [i, j] is the edge i -> j."""

    def restrict_to_graph(self, point: Array, graph: Bool[Array, "d d"]) -> Array:
        """Return the point at which the metric "score" evaluates f. By default it is `point`."""
        return point

    @property
    def judge(self) -> OutcomeClassifier:
        return Unranked()

    @property
    def metric_bounds(self) -> dict[str, metrics.Bounds]:
        edge_bounds = 0, math.comb(self.nodes, 2)
        bounds = {"edges": edge_bounds, "score": metrics.UNBOUNDED}
        if self.truth is None:
            return bounds
        fractions = dict.fromkeys(("tpr", "fdr", "exact"), metrics.FRACTION_BOUNDS)
        return {"shd": edge_bounds} | fractions | bounds

    def compute_metrics(self, point: Array) -> dict[str, Array]:
        weights, threshold = jax.lax.stop_gradient((self.to_adjacency(point), self.threshold))
        graph = metrics.threshold_to_dag(weights, threshold)
        score = self.f(self.pack(self.restrict_to_graph(point, graph)))
        values = {"edges": graph.sum(), "score": score}
        if self.truth is None:
            return values
        return values | metrics.compare(graph, jnp.asarray(self.truth) != 0)
