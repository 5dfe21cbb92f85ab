"""Orders of the nodes, and the least-squares fit of one.

In an order each node is regressed on all before it. Its score is half the residual variances' sum.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdag.graphs.matrices import identity_like, matmul


def extract_order(weights: Array) -> Array:
    """Return a causal order: next is the node of minimum weight from the remaining nodes."""

    def select_next(remaining: Array, _: None) -> tuple[Array, Array]:
        incoming = jnp.where(remaining[:, None], weights * weights, 0).sum(axis=0)
        node = jnp.where(remaining, incoming, jnp.inf).argmin()
        return remaining & (jnp.arange(len(remaining)) != node), node

    return jax.lax.scan(select_next, jnp.ones(len(weights), bool), length=len(weights))[1]


def regress(covariance: Any, order: Any) -> Any:
    """Return the least-squares weights that are consistent with `order`. NumPy in, NumPy out."""
    rank = order.argsort()

    def regress_out(state: tuple[Any, Any], node: Any) -> tuple[Any, Any]:
        """Regress `node` out of the later nodes' residuals and covariances."""
        coefficients = ((rank > rank[node]) * state[1][node] / state[1][node, node])[None]
        return tuple(matrix - matrix[:, node, None] * coefficients for matrix in state)

    start = identity_like(covariance), covariance
    if isinstance(covariance, np.ndarray):
        return start[0] - functools.reduce(regress_out, order, start)[0]
    return start[0] - jax.lax.scan(lambda *step: (regress_out(*step), None), start, order)[0][0]


class Score(NamedTuple):
    value: Any
    rounding: Any
    """A bound on the error of `value`, from rounding the covariance and the arithmetic."""


def compute_score(covariance: Any, weights: Any) -> Score:
    """Return the least-squares loss. Its error bound omits weight errors, which are quadratic."""
    residuals = identity_like(covariance) - weights
    magnitude = (abs(residuals) * matmul(abs(covariance), abs(residuals))).sum() / 2
    eps = float(jnp.finfo(covariance.dtype).eps)
    value = compute_variances(covariance, residuals).sum() / 2
    return Score(value, len(covariance) * eps * magnitude)


def compute_variances(covariance: Any, combinations: Any) -> Any:
    """Return the variance of the linear combination in each column of `combinations`."""
    return (combinations * matmul(covariance, combinations)).sum(axis=0)
