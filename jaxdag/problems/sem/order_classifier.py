"""Classification of runs on d nodes against the exact least-squares optimum."""

from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdag.core import tree_linalg
from jaxdag.core.outcome import Outcome
from jaxdag.core.tree_linalg import Point
from jaxdag.graphs import orders
from jaxdag.graphs.matrices import identity_like
from jaxdag.problems.classifiers import HasDistance, OutcomeClassifier

_MAX_VARIANCE_RATIO = 1.01  # Of a residual variance to its minimum in the extracted order.


class _LinearModel(HasDistance, Protocol):
    """The members of `LinearSEM` that the classifier uses."""

    covariance: Array

    def pack(self, point: Array) -> Point: ...
    def unpack(self, point: Point) -> Array: ...
    def require_optimum(self) -> np.ndarray | Array: ...


class OrderClassifier(OutcomeClassifier[_LinearModel]):
    """Extracts a causal order from the last point, and compares the best DAG in that order.

    The order counts only if the run's weights along it fit about as well as that DAG does.
    """

    follows_flow = False

    def outcome(self, stage: tuple[_LinearModel, Array], point: Point, at_minimum: bool) -> Array:
        problem, _ = stage
        forward, best, is_optimal = _fit_extracted_order(problem, point)
        # The run's residual variances are those of the best DAG plus `excess`.
        covariance, error = problem.covariance, jnp.where(forward, problem.unpack(point), 0) - best
        excess = orders.compute_variances(covariance, error)
        min_variances = orders.compute_variances(covariance, identity_like(best) - best)
        is_close = (excess <= (_MAX_VARIANCE_RATIO - 1) * min_variances).all()

        is_ranked = is_close | (at_minimum & ~is_optimal)
        is_ranked &= ~jnp.isnan(problem.require_optimum()).any()
        basin = jnp.where(is_optimal, Outcome.GLOBAL.value, Outcome.SPURIOUS.value)
        return jnp.where(is_ranked, basin, Outcome.UNRANKED.value)

    def distance(self, problem: _LinearModel, point: Point) -> Array:
        """Return the distance to the optimum; among tied DAGs, to the one in the run's order."""
        _, best, is_optimal = _fit_extracted_order(problem, point)
        target = problem.pack(jnp.where(is_optimal, best, problem.require_optimum()))
        return jnp.sqrt(tree_linalg.squared_norm(point - target))


def _fit_extracted_order(problem: _LinearModel, point: Point) -> tuple[Array, Array, Array]:
    """Return the edge mask of the point's order, its best weights, and whether they are optimal."""
    covariance = jnp.asarray(problem.covariance)
    order = orders.extract_order(problem.unpack(jax.lax.stop_gradient(point)))
    rank, weights = order.argsort(), orders.regress(covariance, order)
    score = orders.compute_score(covariance, weights)
    best = orders.compute_score(covariance, problem.require_optimum())
    is_optimal = score.value - score.rounding <= best.value + best.rounding
    return rank[:, None] < rank[None], weights, is_optimal
