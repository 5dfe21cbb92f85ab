"""The paired differences of a comparison, their intervals, and the timings."""

import numpy as np
import xarray as xr

from jaxdag.statistics.accumulator import SweepAccumulator
from jaxdag.statistics.intervals import compute_difference_interval
from jaxdag.statistics.moments import Moments, pool_moments
from jaxdag.statistics.paired_statistics import demote_joint_counts
from jaxdag.sweeps.summary import NON_FAILURES, Design, MetricBounds, split_by_scrambling

_SUFFIXES = "", "_low", "_high"


def add_differences(
    result: xr.Dataset, accumulator: SweepAccumulator, design: Design, metrics: MetricBounds
) -> xr.Dataset:
    """Return `result`, whose first dimension is `contender`, with a comparison's variables."""
    assert accumulator.pairs is not None
    contenders, cell, pairs = result.sizes["contender"], result["converged"], accumulator.pairs
    cell_count = len(accumulator.run_counts) // contenders
    alpha = design.analyses.get_alpha(accumulator.run_counts, accumulator.stopped)[:, None, None]

    def broadcast_first(array: np.ndarray) -> np.ndarray:
        """Return, for each cell, the row of the first contender's corresponding cell."""
        return np.concatenate([array[:cell_count]] * contenders)

    def estimate_difference(
        moments: np.ndarray, values: np.ndarray, bounds: np.ndarray
    ) -> np.ndarray:
        """Return the mean and its interval, of shape (3, *cell, quantities)."""
        values = pool_moments(split_by_scrambling(values, design.scramblings), axis=2)
        both = pool_moments(np.stack([values, broadcast_first(values)]), axis=0)
        moments = split_by_scrambling(moments, design.scramblings)
        columns = np.stack(compute_difference_interval(moments, both, bounds, alpha))
        has_runs = Moments.from_array(values[:cell_count]).runs > 0
        columns[:, :cell_count] = np.where(has_runs, 0, np.nan)
        return columns.reshape(3, *cell.shape, -1)

    # The lowest minimum of a cell is spurious if another contender found a lower one.
    counts, is_spurious = accumulator.count_outcomes(), accumulator.has_lower_minimum()
    mask = np.stack([is_spurious, broadcast_first(is_spurious)], axis=1)
    joint = demote_joint_counts(pairs.joint, mask)
    both = np.diagonal(joint, axis1=2, axis2=3)
    runs = counts.sum(axis=-1, keepdims=True)
    gains, losses = joint.sum(axis=3) - both, joint.sum(axis=2) - both
    moments = _compute_sign_moments(gains, losses, runs)
    values = _compute_sign_moments(counts, 0 * counts, runs)
    fractions = estimate_difference(moments, values, np.array([0.0, 1.0]))
    variables = {
        f"diff_fraction{suffix}": ((*cell.dims, "outcome"), column)
        for suffix, column in zip(_SUFFIXES, fractions, strict=True)
    }
    if metrics.names:
        columns = estimate_difference(pairs.moments, accumulator.moments, metrics.bounds[:, None])
        paired = np.concatenate([accumulator.moments[:cell_count], pairs.moments[cell_count:]])
        paired = split_by_scrambling(paired, design.scramblings)
        pair_counts = Moments.from_array(paired).runs.sum(axis=2)
        pair_counts = pair_counts.reshape(*cell.shape, -1).astype(np.int64)
        for index, name in enumerate(metrics.names):
            variables[f"pairs_{name}"] = cell.dims, pair_counts[..., index]
            for suffix, column in zip(_SUFFIXES, columns, strict=True):
                variables[f"diff_{name}{suffix}"] = cell.dims, column[..., index]
        # The runs in which neither the cell's contender nor the first one failed.
        valid_counts = joint[:, :, NON_FAILURES][..., NON_FAILURES].sum(axis=(2, 3))
        valid_counts[:cell_count] = counts[:cell_count, :, NON_FAILURES].sum(axis=-1)
        valid_counts = valid_counts.reshape(*cell.shape, -1).sum(axis=-1)
        variables["pairs"] = cell.dims, valid_counts.astype(np.int64)

    grids = [name for name in result["example_run"].dims if name not in ("outcome", "example")]
    per_run = pairs.seconds / np.where(accumulator.run_counts > 0, accumulator.run_counts, np.nan)
    shape = [result.sizes[grid] for grid in grids]
    variables["seconds_per_run"] = tuple(grids), per_run.reshape(shape)
    variables["compile_seconds"] = tuple(grids), pairs.compile_seconds.reshape(shape)
    return result.assign(variables)


def _compute_sign_moments(plus: np.ndarray, minus: np.ndarray, runs: np.ndarray) -> np.ndarray:
    """Return the `Moments` of `runs` values, of which `plus` are 1, `minus` -1 and the rest 0."""
    runs, total = np.broadcast_to(runs, plus.shape), plus - minus
    scatter = plus + minus - total**2 / np.maximum(runs, 1)
    has_zero = plus + minus < runs
    minimum = np.select([minus > 0, has_zero, plus > 0], [-1, 0, 1], np.inf)
    maximum = np.select([plus > 0, has_zero, minus > 0], [1, 0, -1], -np.inf)
    return np.stack(Moments(runs, total, scatter, minimum, maximum), axis=-1)
