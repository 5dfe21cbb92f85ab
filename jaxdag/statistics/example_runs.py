"""The indices of a few runs per cell, stored so that `replay` can reproduce a rare outcome.

Each list is a prefix of a total order on the runs, so it is independent of the chunking.
Indices are floats, and infinity denotes a missing entry.
"""

from typing import NamedTuple

import numpy as np

from jaxdag.core.outcome import Outcome

EXAMPLE_COUNT = 3
NO_MINIMUM = np.array([np.inf, np.inf])


def has_lower_minimum(bounds: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return whether `other` is entirely below `bounds`. Their last axis is (lower, upper)."""
    return bounds[..., 0] > other[..., 1]


class ExampleRuns(NamedTuple):
    first_runs: np.ndarray
    """Of shape (cells, outcomes, EXAMPLE_COUNT): the first runs of each outcome."""
    worst_runs: np.ndarray
    """Of shape (cells, metrics, EXAMPLE_COUNT, 2): (score, run index), by ascending score."""
    lowest_bounds: np.ndarray
    """Of shape (cells, 2). If the optimum is unknown, bounds on the lowest minimum so far.

    The runs that reached it are listed as GLOBAL until a lower minimum is found.
    """

    @classmethod
    def empty(cls, cells: int, metrics: int) -> ExampleRuns:
        first_runs = np.full((cells, len(Outcome), EXAMPLE_COUNT), np.inf)
        worst_runs = np.full((cells, metrics, EXAMPLE_COUNT, 2), np.inf)
        return cls(first_runs, worst_runs, np.full((cells, 2), np.inf))

    def add(self, cells: np.ndarray, new: ExampleRuns) -> None:
        first, new_first = self.first_runs[cells], new.first_runs
        if np.isfinite(new.lowest_bounds).any():
            lowest = self.lowest_bounds[cells]
            first = demote_examples(first, has_lower_minimum(lowest, new.lowest_bounds))
            new_first = demote_examples(new_first, has_lower_minimum(new.lowest_bounds, lowest))
            self.lowest_bounds[cells] = np.minimum(lowest, new.lowest_bounds)
        self.first_runs[cells] = _merge_indices(first, new_first)
        if new.worst_runs.size:
            merged = np.concatenate([self.worst_runs[cells], new.worst_runs], axis=2)
            order = np.lexsort((merged[..., 1], merged[..., 0]))[..., :EXAMPLE_COUNT, None]
            self.worst_runs[cells] = np.take_along_axis(merged, order, axis=2)


def demote_examples(first_runs: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Return `first_runs` with the GLOBAL runs moved to SPURIOUS where the mask `cells` is set."""
    first_runs = first_runs.copy()
    lists = first_runs[cells, Outcome.GLOBAL], first_runs[cells, Outcome.SPURIOUS]
    first_runs[cells, Outcome.SPURIOUS] = _merge_indices(*lists)
    first_runs[cells, Outcome.GLOBAL] = np.inf
    return first_runs


def _merge_indices(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.sort(np.concatenate([left, right], axis=-1))[..., :EXAMPLE_COUNT]
