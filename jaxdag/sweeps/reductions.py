"""Sums, moments and first runs by cell and group, as programs for a chunk.

In each, `like` is an empty array whose shape gives the cell and group counts. `group` indexes
the groups of all cells, and only the first `runs` runs are included.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdag.core.outcome import FAILURES, Outcome
from jaxdag.engine.plan import Plan
from jaxdag.statistics.example_runs import EXAMPLE_COUNT


class _Reduction(NamedTuple):
    combine: Callable[[Array, Array], Array]
    scatter: Callable[..., Array]
    neutral: float


_SUM = _Reduction(jax.lax.add, jax.ops.segment_sum, 0.0)
_MIN = _Reduction(jax.lax.min, jax.ops.segment_min, np.inf)
_MAX = _Reduction(jax.lax.max, jax.ops.segment_max, -np.inf)


def compute_sums(
    plan: Plan, columns: Sequence[Array], outcome: Array, group: Array, like: Array, runs: Array
) -> Array:
    """Return the count and the sum of each column, of shape (cells, groups, outcomes, sums)."""
    cells, groups, _ = like.shape
    bins = cells * groups * len(Outcome)
    key = jnp.where(_make_positions(plan) < runs, group * len(Outcome) + outcome, bins)
    totals = _reduce_by_key(plan, _SUM, [jnp.ones(plan.capacity), *columns], key, bins)
    return totals.reshape(cells, groups, len(Outcome), -1)


def compute_moments(
    plan: Plan, columns: Sequence[Array], outcome: Array, group: Array, like: Array, runs: Array
) -> Array:
    """Return the `Moments` of each column in each group, excluding failed runs and NaN values."""
    cells, groups, _ = like.shape
    is_included = (_make_positions(plan) < runs) & ~jnp.isin(outcome, np.array(FAILURES, np.int8))
    key = jnp.where(is_included, group, cells * groups)

    def reduce_defined(reduction: _Reduction, terms: Sequence[Array]) -> Array:
        masked = [
            jnp.where(jnp.isnan(column), reduction.neutral, term)
            for column, term in zip(columns, terms, strict=True)
        ]
        return _reduce_by_key(plan, reduction, masked, key, cells * groups)

    size = reduce_defined(_SUM, [jnp.ones(plan.capacity)] * len(columns))
    total = reduce_defined(_SUM, columns)
    means = (total / jnp.maximum(size, 1)).T
    squares = [(column - mean[group]) ** 2 for column, mean in zip(columns, means, strict=True)]
    extremes = reduce_defined(_MIN, columns), reduce_defined(_MAX, columns)
    stacked = jnp.stack([size, total, reduce_defined(_SUM, squares), *extremes], axis=-1)
    return stacked.reshape(cells, groups, len(columns), -1)


def find_first_indices(plan: Plan, outcome: Array, group: Array, like: Array, runs: Array) -> Array:
    """Return the first positions of each outcome, or inf, as (cells, outcomes, EXAMPLE_COUNT)."""
    cells, groups, _ = like.shape
    bins, position = cells * len(Outcome), _make_positions(plan)
    key = jnp.where(position < runs, group // groups * len(Outcome) + outcome, bins)
    indices = [jnp.full(bins, -1.0)]
    for _ in range(EXAMPLE_COUNT):
        remaining_key = jnp.where(position > indices[-1].at[key].get(mode="clip"), key, bins)
        indices.append(_reduce_by_key(plan, _MIN, [position], remaining_key, bins)[:, 0])
    return jnp.stack(indices[1:], axis=-1).reshape(cells, len(Outcome), EXAMPLE_COUNT)


def _make_positions(plan: Plan) -> Array:
    return jnp.arange(plan.capacity, dtype=jnp.int32)


def _reduce_by_key(
    plan: Plan, reduction: _Reduction, columns: Sequence[Array], key: Array, bins: int
) -> Array:
    """Reduce each column over the runs with each `key` below `bins`, to shape (bins, columns)."""
    columns = [column.astype(float) for column in columns]
    if bins <= plan.backend.MAX_MASKED_BINS:
        return _reduce_with_masks(reduction, columns, key, bins)
    addresses = min(plan.capacity, plan.backend.SCATTER_ADDRESSES)
    copies = 2 ** (max(1, addresses // bins).bit_length() - 1)
    address = key * copies + (_make_positions(plan) & (copies - 1))
    partial = reduction.scatter(_stack_columns(columns), address, bins * copies)
    partial = partial.reshape(bins, copies, -1)
    return jax.lax.reduce(partial, reduction.neutral, reduction.combine, [1])


def _reduce_with_masks(reduction: _Reduction, columns: list[Array], key: Array, bins: int) -> Array:
    """Reduce with one mask per key. A GPU reads the runs once, with no atomic contention."""
    masked = [jnp.where(key == k, x, reduction.neutral) for k in range(bins) for x in columns]

    def combine(left: list[Array], right: list[Array]) -> list[Array]:
        return list(map(reduction.combine, left, right, strict=True))

    totals = jax.lax.reduce(masked, [reduction.neutral] * len(masked), combine, [0])
    return jnp.stack(totals).reshape(bins, -1)


def _stack_columns(columns: list[Array]) -> Array:
    """Compute `jnp.stack(columns, axis=1)` with selects, which are several times faster on CPU."""
    column_index, rows = jnp.arange(len(columns))[None], columns[0][:, None]
    for index, column in enumerate(columns[1:], 1):
        rows = jnp.where(column_index == index, column[:, None], rows)
    return rows
