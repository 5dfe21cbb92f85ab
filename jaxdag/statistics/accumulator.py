"""The accumulated statistics of a sweep. Each cell holds runs 0 to n - 1, with no gaps."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from jaxdag.core.outcome import Outcome
from jaxdag.statistics.example_runs import ExampleRuns
from jaxdag.statistics.minima import Minima, merge_minima
from jaxdag.statistics.moments import EMPTY_MOMENTS, pool_moments
from jaxdag.statistics.paired_statistics import PairedStatistics

SUM_NAMES = ("count", "converged", "distance", "steps", "rescaled")
"""The last is NaN where it is not counted: for a problem without a domain, and in format 2."""

RunRange = tuple[np.ndarray, int, int]
"""Cell indices, the index of their first missing run, and the exclusive end index."""


@dataclasses.dataclass
class SweepAccumulator:
    sums: np.ndarray
    """Of shape (cells, groups, outcomes, len(SUM_NAMES))."""
    stopped: np.ndarray
    """Whether each cell has stopped at the requested precision."""
    moments: np.ndarray
    """Of shape (cells, groups, metrics, 5): the `Moments` over the runs that did not fail."""
    example_runs: ExampleRuns
    minima: Minima | None = None
    pairs: PairedStatistics | None = None
    """Only in a comparison."""
    plans: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    @classmethod
    def empty(
        cls, cells: int, groups: int, metrics: int = 0, is_paired: bool = False
    ) -> SweepAccumulator:
        return cls(
            np.zeros((cells, groups, len(Outcome), len(SUM_NAMES))),
            np.zeros(cells, bool),
            np.tile(EMPTY_MOMENTS, (cells, groups, metrics, 1)),
            ExampleRuns.empty(cells, metrics),
            pairs=PairedStatistics.empty(cells, groups, metrics) if is_paired else None,
        )

    @property
    def run_counts(self) -> np.ndarray:
        """The number of runs in each cell."""
        return self.sums[..., 0].sum(axis=(1, 2)).astype(np.int64)

    def add(
        self,
        cells: np.ndarray,
        sums: np.ndarray,
        moments: np.ndarray | None,
        minima: Minima | None,
        example_runs: ExampleRuns,
    ) -> None:
        if minima is not None:
            self.minima = merge_minima([minima] if self.minima is None else [self.minima, minima])
        if moments is not None:
            self.moments[cells] = pool_moments(np.stack([self.moments[cells], moments]), axis=0)
        self.example_runs.add(cells, example_runs)
        self.sums[cells] += sums

    def find_missing_ranges(self, runs: int) -> list[RunRange]:
        """Return, in run order, the ranges that bring every active cell to `runs` runs."""
        counts = self.run_counts
        is_active = ~self.stopped & (counts < runs)
        bounds = itertools.pairwise([*np.unique(counts[is_active]).tolist(), runs])
        return [
            (np.flatnonzero(is_active & (counts <= first)), first, end) for first, end in bounds
        ]

    def count_outcomes(self) -> np.ndarray:
        """Return counts by cell, group and outcome. Only the lowest `minima` count as GLOBAL."""
        counts = self.sums[..., 0].copy()
        if self.minima is not None:
            runs = self.minima.runs * self.minima.is_global
            global_counts = np.bincount(self.minima.cell, runs, counts[..., 0].size)
            global_counts = global_counts.reshape(counts.shape[:2])
            counts[..., Outcome.SPURIOUS] = counts[..., Outcome.GLOBAL] - global_counts
            counts[..., Outcome.GLOBAL] = global_counts
        return counts

    def has_lower_minimum(self) -> np.ndarray:
        """Return whether each cell has no GLOBAL run, so that its lowest minimum is spurious."""
        return self.count_outcomes()[..., Outcome.GLOBAL].sum(axis=1) == 0
