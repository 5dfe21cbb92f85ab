"""A mergeable table of distinct minima, for problems whose optimum is unknown."""

from typing import NamedTuple

import numpy as np

MAX_MINIMA = 1000


class Minima(NamedTuple):
    """A row per minimum, mu and cell of a sweep.

    Within a cell and mu, rows are sorted by value and then by coordinates. Until a sweep has
    found a minimum, a row with zero `runs` holds the `value_upper_bound`.
    """

    cell: np.ndarray
    mu: np.ndarray
    point: np.ndarray
    value: np.ndarray
    """Of g."""
    runs: np.ndarray
    point_error: np.ndarray
    """Points that agree within their errors are one minimum."""
    value_error: np.ndarray
    """Values that agree within their errors tie."""
    problem: np.ndarray
    """The index of the problem, if a grid varies the problem's parameters."""
    value_upper_bound: np.ndarray
    """A value that g fell below in a run of this problem and mu that ended in no minimum."""

    def take(self, rows: np.ndarray) -> Minima:
        return Minima(*(column[rows] for column in self))

    def select_reached(self) -> Minima:
        """Drop the rows that only hold a `value_upper_bound`."""
        return self.take(self.runs > 0)

    @property
    def is_global(self) -> np.ndarray:
        """Whether no run of its problem and mu, in any cell, ended lower beyond `value_error`."""
        is_lowest = self._is_tied_with_lowest(self._combine_with_mu(self.problem))
        return is_lowest & (self.value.astype(float) - self.value_error <= self.value_upper_bound)

    def _combine_with_mu(self, indices: np.ndarray) -> np.ndarray:
        """Return an integer key for each row's pair (index, mu), in lexicographic order."""
        mus, mu_index = np.unique(self.mu, return_inverse=True)
        return indices * len(mus) + mu_index

    def _is_tied_with_lowest(self, keys: np.ndarray) -> np.ndarray:
        distinct, group = np.unique(keys, return_inverse=True)
        lowest = np.full(len(distinct), np.inf)
        np.minimum.at(lowest, group, self.value.astype(float) + self.value_error)
        return self.value.astype(float) - self.value_error <= lowest[group]


def propagate_upper_bounds(minima: Minima) -> Minima:
    """Give each row the lowest `value_upper_bound` of its problem and mu; drop redundant rows."""
    if np.isposinf(minima.value_upper_bound).all():
        return minima
    distinct, group = np.unique(minima._combine_with_mu(minima.problem), return_inverse=True)
    order = np.lexsort((minima.value_upper_bound, group))
    lowest = order[np.searchsorted(group[order], np.arange(len(distinct)))]
    is_kept = minima.runs > 0
    is_kept[lowest[np.bincount(group, minima.runs) == 0]] = True
    return minima._replace(value_upper_bound=minima.value_upper_bound[lowest][group]).take(is_kept)


def merge_minima(tables: list[Minima]) -> Minima:
    """Join tables, and keep the `MAX_MINIMA` lowest minima of each cell.

    A dropped minimum that ties with its cell's lowest adds its runs to the cell's first row, so
    the count of global runs stays exact even on a continuum of minima.
    """
    joined = Minima(*map(np.concatenate, zip(*tables, strict=True)))
    table, _ = group_minima(propagate_upper_bounds(joined))
    first = np.searchsorted(table.cell, table.cell)
    is_dropped = np.arange(len(first)) - first >= MAX_MINIMA
    is_transferred = is_dropped & table._is_tied_with_lowest(table.cell)
    np.add.at(table.runs, first[is_transferred], table.runs[is_transferred])
    return table.take(~is_dropped)


def group_minima(minima: Minima) -> tuple[Minima, np.ndarray]:
    """Merge rows that are the same minimum. Also return the new row index of each input row."""
    if not len(minima.runs):
        return minima, np.zeros(0, int)
    setting = minima._combine_with_mu(minima.cell)
    points, errors = (c.reshape(len(c), -1) for c in (minima.point, minima.point_error))
    label = setting
    for centre, error in zip(points.T, errors.T, strict=True):
        label = _split_labels(label, centre, error)

    # The point with the smallest error represents each minimum.
    order = np.lexsort((errors.sum(axis=1), label))
    best = order[np.flatnonzero(np.diff(label[order], prepend=-1))]
    distinct = minima.take(best)._replace(runs=np.bincount(label, minima.runs).astype(np.int64))
    value_rank = _split_labels(setting[best], distinct.value, distinct.value_error)
    ranking = np.argsort(value_rank, kind="stable")
    return distinct.take(ranking), np.argsort(ranking)[label]


def _split_labels(label: np.ndarray, centre: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Return new labels that split each `label` into components of overlapping intervals."""
    row_count = len(label)
    # Scan the sorted endpoints of all intervals; on a tie, lower endpoints come first.
    order = np.lexsort((np.append(centre - error, centre + error), np.tile(label, 2)))
    is_lower = order < row_count
    depth = np.cumsum(np.where(is_lower, 1, -1))
    closed_count = np.cumsum(depth == 0)
    component = np.empty(row_count, int)
    component[order[is_lower]] = closed_count[is_lower]
    return component
