"""The statistics of a comparison that pair each run with the first contender's."""

from typing import NamedTuple

import numpy as np

from jaxdag.core.outcome import Outcome
from jaxdag.statistics.example_runs import NO_MINIMUM, has_lower_minimum
from jaxdag.statistics.moments import EMPTY_MOMENTS, pool_moments


class PairedStatistics(NamedTuple):
    """In a pair of axes or entries, the cell's contender precedes the first contender."""

    joint: np.ndarray
    """Of shape (cells, groups, outcomes, outcomes): the count of each pair of outcomes."""
    moments: np.ndarray
    """Of shape (cells, groups, metrics, 5): of the differences, where neither run failed."""
    lowest_bounds: np.ndarray
    """Of shape (cells, 2, 2): both contenders' `ExampleRuns.lowest_bounds`."""
    seconds: np.ndarray
    """For each cell, the time that threads spent on its runs."""
    compile_seconds: np.ndarray
    """For each cell, the longest that a thread spent on compiling its programs."""

    @classmethod
    def empty(cls, cells: int, groups: int, metrics: int) -> PairedStatistics:
        return cls(
            np.zeros((cells, groups, len(Outcome), len(Outcome))),
            np.tile(EMPTY_MOMENTS, (cells, groups, metrics, 1)),
            np.tile(NO_MINIMUM, (cells, 2, 1)),
            np.zeros(cells),
            np.zeros(cells),
        )

    def add(self, cells: np.ndarray, new: PairedStatistics) -> None:
        lowest = self.lowest_bounds[cells]
        joint = demote_joint_counts(self.joint[cells], has_lower_minimum(lowest, new.lowest_bounds))
        new_joint = demote_joint_counts(new.joint, has_lower_minimum(new.lowest_bounds, lowest))
        self.joint[cells] = joint + new_joint
        self.lowest_bounds[cells] = np.minimum(lowest, new.lowest_bounds)
        self.moments[cells] = pool_moments(np.stack([self.moments[cells], new.moments]), axis=0)
        self.seconds[cells] += new.seconds
        self.compile_seconds[cells] = np.maximum(self.compile_seconds[cells], new.compile_seconds)


def demote_joint_counts(joint: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return `joint` with GLOBAL counts moved to SPURIOUS where the (cells, 2) `mask` is set."""
    if not mask.any():
        return joint
    joint = joint.copy()
    for table, cells in zip((joint, joint.swapaxes(2, 3)), mask.T, strict=True):
        table[cells, :, Outcome.SPURIOUS] += table[cells, :, Outcome.GLOBAL]
        table[cells, :, Outcome.GLOBAL] = 0
    return joint
