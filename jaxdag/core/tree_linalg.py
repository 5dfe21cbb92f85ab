"""Vectors and matrices over a point, which is any pytree of arrays.

A pair of scalars gets closed forms, so that a batch of runs compiles to elementwise code.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from jaxtyping import Float, PyTree

from jaxdag.tracing.platforms import get_limits

type Point = PyTree[Float[Array, "..."]]
"""A point in the representation that methods use; see `Problem.pack`."""

# XLA sums more elements than this in a tree of slow kernels. A dot product with ones is faster.
_MAX_SUM_SIZE = 32


def add(point: Point, factor: ArrayLike, direction: Point) -> Point:
    """Return `point + factor * direction`."""
    return jax.tree.map(lambda p, d: p + factor * d, point, direction)


def scale(factor: ArrayLike, point: Point) -> Point:
    return jax.tree.map(lambda p: factor * p, point)


def subtract(left: Point, right: Point) -> Point:
    return jax.tree.map(operator.sub, left, right)


def select[Tree](condition: ArrayLike, if_true: Tree, if_false: Tree) -> Tree:
    return jax.tree.map(lambda t, f: jnp.where(condition, t, f), if_true, if_false)


def fast_maximum(left: Array | float, right: Array | float) -> Array:
    """Return the maximum in one instruction. Unlike `jnp.maximum`, it drops a NaN in `left`."""
    return jnp.where(left > right, left, right)


def fast_minimum(left: Array | float, right: Array | float) -> Array:
    return jnp.where(left < right, left, right)


def _sum_leaf(leaf: Array) -> Array:
    if leaf.size > _MAX_SUM_SIZE:
        return jnp.vdot(leaf, jnp.ones_like(leaf), precision="highest")
    return leaf.sum() if leaf.ndim else leaf


def dot(left: Point, right: Point) -> Array:
    products = jax.tree.leaves(jax.tree.map(operator.mul, left, right))
    return functools.reduce(operator.add, map(_sum_leaf, products))


def squared_norm(point: Point) -> Array:
    return dot(point, point)


def l1_norm(point: Point) -> Array:
    """Return the sum of absolute values, which underflows later than a sum of squares."""
    return functools.reduce(operator.add, (_sum_leaf(abs(x)) for x in jax.tree.leaves(point)))


def is_true_everywhere(predicate: Callable[..., Array], *points: Point) -> Array:
    """Return whether `predicate` is true for each coordinate of `points`."""
    flags = jax.tree.leaves(jax.tree.map(predicate, *points))
    return functools.reduce(operator.and_, (flag.all() for flag in flags))


def zeros_like(point: Point) -> Point:
    return jax.tree.map(jnp.zeros_like, point)


def get_dtype(point: Point) -> np.dtype:
    return jax.tree.leaves(point)[0].dtype


def get_epsilon(point: Point) -> float:
    return float(jnp.finfo(get_dtype(point)).eps)


def make_generic_direction(like: Point, seed: int = 0) -> Point:
    """Return fixed values of magnitude 1/2 to 1, unlikely to match any symmetry of a function."""
    rng = np.random.default_rng(seed)

    def draw_leaf(leaf: Array) -> np.ndarray:
        signs = rng.choice([-1, 1], leaf.shape)
        return np.asarray(signs * rng.uniform(0.5, 1, leaf.shape), leaf.dtype)

    return jax.tree.map(draw_leaf, like)


class _PairMatrix(NamedTuple):
    xx: Array
    xy: Array
    yx: Array
    yy: Array

    def shift_diagonal(self, shift: ArrayLike) -> _PairMatrix:
        return self._replace(xx=self.xx + shift, yy=self.yy + shift)

    def scale_diagonal(self, factor: float) -> _PairMatrix:
        return self._replace(xx=factor * self.xx, yy=factor * self.yy)

    def make_solver(self) -> Callable[[Point], Point]:
        inverse = 1 / (self.xx * self.yy - self.xy * self.yx)
        xx, xy, yx, yy = self
        # Multiplying by `inverse` last lets the other operations overlap with the division.
        return lambda b: (inverse * (yy * b[0] - xy * b[1]), inverse * (xx * b[1] - yx * b[0]))

    def is_positive(self) -> Array:
        return (self.xx > 0) & (self.xx * self.yy > self.xy * self.yx)

    def compute_pivots(self) -> Point:
        return self.xx, self.yy - self.xy * (self.yx / self.xx)

    def norm(self) -> Array:
        return fast_maximum(abs(self.xx) + abs(self.xy), abs(self.yx) + abs(self.yy))

    def compute_term_sizes(self, point: Point, floor: Array) -> Point:
        x, y = map(abs, point)
        xx, xy, yx, yy = map(abs, self)
        return xx * (x + floor) + xy * y, yx * x + yy * (y + floor)


def _is_small(matrix: Array) -> bool:
    return len(matrix) <= get_limits().max_eliminated_rows


def _multiply_vector(matrix: Array, vector: Array) -> Array:
    """Return `matrix @ vector`, in a form that XLA fuses with adjacent operations."""
    return (matrix * vector[None]).sum(axis=1)


@jax.jit
def _invert_matrix(matrix: Array) -> Array:
    """Invert by Gauss-Jordan elimination with partial pivoting, from [A, I] to [I, A^-1]."""
    size = len(matrix)
    index = np.arange(size, dtype=np.uint32)[:, None]

    def eliminate_column(rows: Array, k: Array) -> tuple[Array, None]:
        column = rows[:, k, None]
        pivot_index = jnp.argmax(jnp.where(index >= k, abs(column), -1)).astype(k.dtype)
        pivot_row = rows[None, pivot_index] / column[None, pivot_index]
        # Row k moves to the index of the pivot row.
        rows, column = (jnp.where(index == pivot_index, x[None, k], x) for x in (rows, column))
        return jnp.where(index == k, pivot_row, rows - column * pivot_row), None

    rows = jnp.concatenate([matrix, jnp.eye(size, dtype=matrix.dtype)], axis=1)
    return jax.lax.scan(eliminate_column, rows, jnp.arange(size, dtype=jnp.uint32))[0][:, size:]


@jax.jit
def _compute_pivots(matrix: Array) -> Array:
    """Return the pivots of elimination without row swaps; NaN after one that is not positive."""

    def eliminate_column(remainder: Array, k: Array) -> tuple[Array, Array]:
        pivot = remainder[k, k]
        pivot_row = remainder[None, k] / jnp.where(pivot > 0, pivot, jnp.nan)
        return remainder - remainder[:, k, None] * pivot_row, pivot

    return jax.lax.scan(eliminate_column, matrix, jnp.arange(len(matrix), dtype=jnp.uint32))[1]


class _DenseMatrix(NamedTuple):
    entries: Array

    def shift_diagonal(self, shift: ArrayLike) -> _DenseMatrix:
        identity = jnp.eye(len(self.entries), dtype=self.entries.dtype)
        return _DenseMatrix(self.entries + shift * identity)

    def scale_diagonal(self, factor: float) -> _DenseMatrix:
        on_diagonal = np.eye(len(self.entries), dtype=bool)
        return _DenseMatrix(jnp.where(on_diagonal, factor * self.entries, self.entries))

    def make_solver(self) -> Callable[[Point], Point]:
        if _is_small(self.entries):
            solve_flat = functools.partial(_multiply_vector, _invert_matrix(self.entries))
        else:
            factors = jax.scipy.linalg.lu_factor(self.entries)
            solve_flat = functools.partial(jax.scipy.linalg.lu_solve, factors)

        def solve(b: Point) -> Point:
            flat, unravel = ravel_pytree(b)
            return unravel(solve_flat(flat))

        return solve

    def is_positive(self) -> Array:
        return (self.compute_pivots() > 0).all()

    def compute_pivots(self) -> Point:
        """Return the curvature in each coordinate after minimising over the preceding ones.

        All are positive if and only if the matrix is positive definite; otherwise they are invalid.
        """
        if _is_small(self.entries):
            return _compute_pivots(self.entries)
        return jnp.diagonal(jnp.linalg.cholesky(self.entries)) ** 2

    def norm(self) -> Array:
        """Return the infinity norm, which bounds the magnitude of the eigenvalues."""
        return abs(self.entries).sum(axis=1).max()

    def compute_term_sizes(self, point: Point, floor: Array) -> Point:
        """Return `abs(matrix) @ abs(point)`, the scale of the rounding error of `matrix @ point`.

        In the diagonal terms, `floor` is added to the magnitude of the coordinate.
        """
        flat, unravel = ravel_pytree(point)
        return unravel(abs(self.entries) @ abs(flat) + abs(jnp.diagonal(self.entries)) * floor)


Matrix = _PairMatrix | _DenseMatrix


def compute_jacobian(
    function: Callable[[Point], Point], point: Point, max_columns: float = math.inf
) -> Matrix:
    """Return the Jacobian of `function` at `point`, computed `max_columns` columns at a time."""
    if type(point) is tuple and [getattr(part, "shape", None) for part in point] == [(), ()]:
        x, y = point
        # One coordinate at a time keeps the other's tangent a symbolic zero.
        _, (xx, yx) = jax.jvp(lambda x: function((x, y)), (x,), (jnp.ones_like(x),))
        _, (xy, yy) = jax.jvp(lambda y: function((x, y)), (y,), (jnp.ones_like(y),))
        return _PairMatrix(xx, xy, yx, yy)
    flat, unravel = ravel_pytree(point)

    def evaluate_flat(vector: Array) -> Array:
        return ravel_pytree(function(unravel(vector)))[0]

    size = len(flat)
    if size <= max_columns:
        return _DenseMatrix(jax.jacfwd(evaluate_flat)(flat))
    # Zero padding makes the batches equal, as `lax.map` would compile a remainder separately.
    batch_count = math.ceil(size / max_columns)
    batch_size = math.ceil(size / batch_count)
    basis = jnp.eye(batch_count * batch_size, size, dtype=flat.dtype)
    columns = jax.lax.map(
        lambda tangent: jax.jvp(evaluate_flat, (flat,), (tangent,))[1], basis, batch_size=batch_size
    )
    return _DenseMatrix(columns[:size].T)
