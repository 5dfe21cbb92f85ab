"""Arithmetic on (d, d) matrices for the losses and the acyclicity functions."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdag.tracing import compilation
from jaxdag.tracing.platforms import get_limits


def identity_like(matrix: Array | np.ndarray) -> np.ndarray:
    return np.eye(matrix.shape[-1], dtype=matrix.dtype)


def matmul[Matrix: (Array, np.ndarray)](left: Matrix, right: Matrix) -> Matrix:
    """Return `left @ right` at full precision, also in float32 on a GPU. NumPy in, NumPy out."""
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
        return left @ right
    return jnp.matmul(left, right, precision="highest")


@jax.jit  # Halves of one size are traced once.
def invert_shifted(matrix: Array, s: Array) -> tuple[Array, Array]:
    """Return (s I - A)^-1 for a nonnegative matrix A, and s minus each pivot.

    The spectral radius of A is below s exactly if all pivots are positive. Then no rows need to be
    swapped and only the pivots are differences, so small entries stay accurate. Otherwise
    the inverse is NaN.
    """
    if len(matrix) <= get_limits().max_swept_nodes:
        walks, loops = compilation.call_in_one_kernel(_sum_walks, matrix, s)
        diagonal = jnp.where(np.eye(len(matrix), dtype=bool), 1 / s, 0)
        return diagonal + walks * (1 / s**2), loops
    half = len(matrix) // 2
    upper, lower = matrix[:half, half:], matrix[half:, :half]
    first, first_loops = invert_shifted(matrix[:half, :half], s)
    top, left = matmul(first, upper), matmul(lower, first)
    second, second_loops = invert_shifted(matrix[half:, half:] + matmul(lower, top), s)
    bottom_left = matmul(second, left)
    top_row = [first + matmul(top, bottom_left), matmul(top, second)]
    inverse = jnp.block([top_row, [bottom_left, second]])
    return inverse, jnp.concatenate([first_loops, second_loops])


class _RankOneUpdate(NamedTuple):
    """A rank-one update: the walks through one pivot node are `incoming * outgoing`."""

    incoming: Array
    outgoing: Array
    """Includes any number of initial loops at the node."""
    loop: Array


_Carry = tuple[Array, list[_RankOneUpdate]]


def _compute_updates(walks: Array, s: Array, nodes: Array | np.ndarray) -> list[_RankOneUpdate]:
    """Return the update for each of `nodes`, whose walks may also pass the preceding ones."""
    updates: list[_RankOneUpdate] = []
    for node in nodes:
        get_slice = functools.partial(lax.dynamic_slice_in_dim, start_index=node, slice_size=1)
        incoming, outgoing = get_slice(walks, axis=1), get_slice(walks, axis=0)
        for earlier in updates:
            incoming += earlier.incoming * get_slice(earlier.outgoing, axis=1)
            outgoing += get_slice(earlier.incoming, axis=0) * earlier.outgoing
        loop = get_slice(outgoing, axis=1)
        loop_factor = 1 / jnp.where(loop < s, s - loop, jnp.nan)
        updates.append(_RankOneUpdate(incoming, outgoing * loop_factor, loop[0]))
    return updates


def _apply_updates(walks: Array, updates: list[_RankOneUpdate]) -> tuple[Array, Array]:
    for update in updates:
        walks += update.incoming * update.outgoing
    return walks, jnp.concatenate([update.loop for update in updates])


def _sum_walks(matrix: Array, s: Array) -> tuple[Array, Array]:
    """Return the weight of all walks between two nodes, and of each node's loops as a pivot.

    This is Kleene's algorithm. Unlike Gauss-Jordan elimination it treats all entries equally, so
    it vectorises. Each iteration eliminates two nodes, which halves the passes over memory.
    """
    nodes = np.arange(len(matrix) + 2, dtype=np.uint32)  # An unrolled step needs constants.
    odd = len(matrix) % 2
    walks = matrix
    if odd:
        walks, first_loop = _apply_updates(matrix, _compute_updates(matrix, s, nodes[:1]))
    pairs = nodes[odd:].reshape(-1, 2)

    # Each iteration computes the next one's updates, so that XLA can update the walks in place.
    def eliminate(carry: _Carry, next_pair: Array | np.ndarray) -> tuple[_Carry, Array]:
        walks, loops = _apply_updates(*carry)
        return (walks, _compute_updates(walks, s, next_pair)), loops

    carry = walks, _compute_updates(walks, s, pairs[0])
    (walks, _), loops = lax.scan(eliminate, carry, pairs[1:])
    return walks, jnp.append(first_loop, loops) if odd else loops.ravel()
