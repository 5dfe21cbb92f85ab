"""Losses of the weights W for a covariance.

A loss is a function of these two (d, d) matrices. To add one, write it and list it in `LOSSES`.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from jaxdag.graphs.matrices import identity_like, matmul

Square = Float[Array, "d d"]
Loss = Callable[[Square, Square], Float[Array, ""]]

# This JVP needs one inverse, where JAX's rule solves twice.
_compute_logdet = jax.custom_jvp(lambda matrix: jnp.linalg.slogdet(matrix)[1])
_compute_logdet.defjvps(lambda tangent, _, matrix: (jnp.linalg.inv(matrix).T * tangent).sum())


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _sum_variances(axis: int | None, covariance: Square, residuals: Square) -> Array:
    return (residuals * matmul(covariance, residuals)).sum(axis)


@_sum_variances.defjvp
def _compute_variances_jvp(
    axis: int | None, primals: tuple[Square, Square], tangents: tuple[Square, Square]
) -> tuple[Array, Array]:
    """Return value and tangent from one product, which requires a symmetric covariance."""
    (covariance, residuals), (d_covariance, d_residuals) = primals, tangents
    product = matmul(covariance, residuals)
    tangent = (2 * d_residuals) * product + residuals * matmul(d_covariance, residuals)
    return (residuals * product).sum(axis), tangent.sum(axis)


def _compute_variance(weights: Square, covariance: Square, *, by_node: bool = False) -> Array:
    """Return the sum of the variances of the columns of X - X W, or each one if `by_node`."""
    # Reading one triangle saves an unrolled step nearly half of its loads.
    covariance = jnp.where(np.tri(len(weights), dtype=bool), covariance, covariance.T)
    return _sum_variances(0 if by_node else None, covariance, identity_like(weights) - weights)


def compute_least_squares(weights: Square, covariance: Square) -> Array:
    """Return E |X - X W|^2 / 2."""
    return _compute_variance(weights, covariance) / 2


def compute_equal_variance_nll(weights: Square, covariance: Square) -> Array:
    """Return the negative Gaussian log-likelihood of a row, at the best common noise variance."""
    variance_term = len(weights) * jnp.log(_compute_variance(weights, covariance)) / 2
    return variance_term - _compute_logdet(identity_like(weights) - weights)


def compute_free_variance_nll(weights: Square, covariance: Square) -> Array:
    """Return the negative Gaussian log-likelihood of a row, at the best variance per node."""
    variance_term = jnp.log(_compute_variance(weights, covariance, by_node=True)).sum() / 2
    return variance_term - _compute_logdet(identity_like(weights) - weights)


LOSSES: dict[str, Loss] = {
    "least-squares": compute_least_squares,
    "likelihood-ev": compute_equal_variance_nll,
    "likelihood-nv": compute_free_variance_nll,
}
