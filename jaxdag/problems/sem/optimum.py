"""The exact least-squares optimum of a `LinearSEM`."""

from typing import NamedTuple

import numpy as np

from jaxdag.core import validation
from jaxdag.graphs import orders
from jaxdag.problems.sem.model import LinearSEM


class Optimum(NamedTuple):
    weights: np.ndarray
    """A best DAG: `weights[i, j]` is the edge i -> j. Weights within rounding error are 0."""
    score: np.ndarray | float
    """Its least-squares loss."""


def exact_optimum(problem: LinearSEM) -> Optimum:
    """Return the DAG of minimum least-squares loss, for a problem with at most 20 nodes.

    Args:
        problem: A model with one covariance or N.

    Returns:
        The `weights` of that DAG and its `score`, the least-squares loss.

    Example:
        >>> import jaxdag as jd
        >>> float(jd.exact_optimum(jd.LinearSEM([[1, 2], [2, 5]])).score)
        1.0
    """
    if not isinstance(problem, LinearSEM) or validation.is_traced(problem):
        raise ValueError(f"exact_optimum takes a LinearSEM of known numbers; got {problem!r:.80}")
    covariance, weights = problem.covariance, problem.require_optimum()
    if np.isnan(weights).any():
        raise ValueError(
            "the covariance is singular, so many DAGs fit it exactly. Use more rows than columns, "
            "and no column that is a combination of others"
        )
    compute_scores = np.vectorize(orders.compute_score, signature="(d,d),(d,d)->(),()")
    score, _ = compute_scores(covariance, weights)
    std = np.sqrt(np.diagonal(covariance, axis1=-2, axis2=-1))[..., None]
    correlation = covariance / (std * std.mT)
    condition = np.asarray(np.linalg.cond(correlation))[..., None, None]
    noise = problem.nodes * np.finfo(float).eps * condition
    is_edge = abs(weights) * std > np.minimum(noise, 1e-9) * std.mT
    return Optimum(np.where(is_edge, weights, 0.0), score[()])
