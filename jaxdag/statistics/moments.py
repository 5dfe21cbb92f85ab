"""The mergeable summary of a metric: five numbers, independent of the run count."""

from typing import NamedTuple

import numpy as np

EMPTY_MOMENTS = np.array([0, 0, 0, np.inf, -np.inf])


class Moments(NamedTuple):
    """A named view of the last axis of an array."""

    runs: np.ndarray
    total: np.ndarray
    scatter: np.ndarray
    """The sum of squares about the mean. Squares about zero would lose it to rounding."""
    minimum: np.ndarray
    maximum: np.ndarray

    @classmethod
    def from_array(cls, array: np.ndarray) -> Moments:
        return cls(*np.moveaxis(array, -1, 0))

    @property
    def mean(self) -> np.ndarray:
        """0 where there are no runs."""
        return self.total / np.maximum(self.runs, 1)


@np.errstate(invalid="ignore", over="ignore")
def compute_moments(values: np.ndarray, group_sizes: np.ndarray) -> np.ndarray:
    """Return the `Moments` of consecutive groups along the last axis of `values`, excluding NaN.

    The result has the shape (..., groups, 5). Each of `group_sizes` must be positive.
    """
    is_defined = ~np.isnan(values)

    def reduce_groups(reduction: np.ufunc, terms: np.ndarray, neutral: float) -> np.ndarray:
        masked = terms if is_defined.all() else np.where(is_defined, terms, neutral)
        return reduction.reduceat(masked, group_sizes.cumsum() - group_sizes, axis=-1)

    runs, total = reduce_groups(np.add, np.ones_like(values), 0), reduce_groups(np.add, values, 0)
    mean = np.repeat(total / np.maximum(runs, 1), group_sizes, axis=-1)
    scatter = reduce_groups(np.add, (values - mean) ** 2, 0)
    extremes = reduce_groups(np.minimum, values, np.inf), reduce_groups(np.maximum, values, -np.inf)
    return np.stack([runs, total, scatter, *extremes], axis=-1)


@np.errstate(invalid="ignore", over="ignore")  # A user's metric may be infinite.
def pool_moments(array: np.ndarray, axis: int) -> np.ndarray:
    """Return the moments of the union of the samples along `axis`, which must not be negative."""
    parts = Moments.from_array(array)
    runs, total = parts.runs.sum(axis), parts.total.sum(axis)
    offsets = parts.mean - np.expand_dims(total / np.maximum(runs, 1), axis)
    scatter = (parts.scatter + parts.runs * offsets**2).sum(axis)
    extremes = parts.minimum.min(axis), parts.maximum.max(axis)
    return np.stack([runs, total, scatter, *extremes], axis=-1)
