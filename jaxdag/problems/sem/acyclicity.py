"""Three acyclicity functions, each zero exactly on DAGs.

They take A = W * W, the squared weights, and increase with every entry of it. They use only
arithmetic with no call to LAPACK, so that the engine can unroll them over its lanes.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxdag.graphs.matrices import identity_like, invert_shifted, matmul

_HALVINGS, _TAYLOR_BLOCK = 5, 4  # Exact to rounding up to a spectral radius of 10.
_Pair = tuple[Array, Array]


def logdet(squares: Array, s: Array | float = 1.0) -> Array:
    """Return d log s - log det(s I - A) (Bello et al. 2022), for a spectral radius below s.

    Elsewhere the value and its derivatives are NaN, although the determinant may be positive.
    """
    return _compute_logdet_and_inverse(squares, jnp.asarray(s, squares.dtype))[0]


@jax.custom_jvp
def _compute_logdet_and_inverse(squares: Array, s: Array) -> tuple[Array, Array]:
    """Return `logdet` and (s I - A)^-1, which is the transpose of its gradient."""
    inverse, loops = invert_shifted(squares, s)
    return -jnp.log1p(jnp.where(loops < s, -loops / s, jnp.nan)).sum(), inverse


@_compute_logdet_and_inverse.defjvp
def _compute_logdet_jvp(primals: _Pair, tangents: _Pair) -> tuple[_Pair, _Pair]:
    (squares, s), (d_squares, d_s) = primals, tangents
    value, inverse = _compute_logdet_and_inverse(squares, s)
    d_ratio = d_squares - squares * (d_s / s)  # h depends on A / s alone
    d_inverse = matmul(matmul(inverse, d_ratio), inverse) - inverse * (d_s / s)
    return (value, inverse), (_compute_product_trace(inverse, d_ratio), d_inverse)


def _multiply_offsets(left: Array, right: Array) -> Array:
    """Return (I + left)(I + right) - I, without cancellation when h is small."""
    return left + right + matmul(left, right)


def _exponentiate(matrix: Array, exponent: int, multiply: Callable[[Array, Array], Array]) -> Array:
    result = matrix
    for bit in f"{exponent:b}"[1:]:
        result = multiply(result, result)
        result = multiply(result, matrix) if bit == "1" else result
    return result


def _compute_product_trace(left: Array, right: Array) -> Array:
    return (left.T * right).sum()


def _compute_trace(matrix: Array) -> Array:
    return matrix.ravel()[:: len(matrix) + 1].sum()


@jax.custom_jvp
def polynomial(squares: Array) -> Array:
    """Return trace (I + A / d)^d - d (Yu et al. 2019)."""
    return _compute_trace(_exponentiate(squares / len(squares), len(squares), _multiply_offsets))


@jax.custom_jvp
def expm(squares: Array) -> Array:
    """Return trace exp(A) - d (Zheng et al. 2018)."""
    return _compute_trace(_exponentiate(_sum_series(squares), 2**_HALVINGS, _multiply_offsets))


def _sum_series(matrix: Array) -> Array:
    """Return exp(matrix / 2^_HALVINGS) - I: 12 Taylor terms in 5 products (Paterson-Stockmeyer)."""
    powers = [matrix / 2**_HALVINGS]
    while len(powers) < _TAYLOR_BLOCK:
        powers.append(matmul(powers[-1], powers[0]))

    def sum_terms(first: int) -> Array:
        scaled = (power * (1 / math.factorial(k)) for k, power in enumerate(powers, first))
        return sum(scaled)  # type: ignore[return-value]

    return sum_terms(1) + matmul(powers[-1], sum_terms(5) + matmul(powers[-1], sum_terms(9)))


def _define_jvp(function: jax.custom_jvp, derivative: Callable[[Array], Array]) -> None:
    """Set the derivative of trace p(A) to p'(A), a third of the cost of reverse mode through p."""
    function.defjvps(lambda tangent, _, A: _compute_product_trace(derivative(A), tangent))


_define_jvp(polynomial, lambda A: _exponentiate(identity_like(A) + A / len(A), len(A) - 1, matmul))
_define_jvp(expm, lambda A: _exponentiate(identity_like(A) + _sum_series(A), 2**_HALVINGS, matmul))

ACYCLICITY_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "logdet": logdet,
    "polynomial": polynomial,
    "expm": expm,
}
