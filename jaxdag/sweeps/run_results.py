"""The per-run results of a chunk on the host, and the selection of example runs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxdag.core.outcome import Outcome
from jaxdag.statistics.example_runs import EXAMPLE_COUNT, NO_MINIMUM, ExampleRuns

# Any other metric is a loss.
_BETTER_IF_HIGHER = ("tpr", "exact", "varsortability")
_MAX_FLOAT = np.finfo(float).max


class RunResults(NamedTuple):
    """Every array has the shape (cells, runs)."""

    outcome: np.ndarray
    metrics: list[np.ndarray]
    """NaN where the run failed or the metric is undefined."""
    value_bounds: tuple[np.ndarray, np.ndarray] | None
    """Bounds on g. Only if the optimum is unknown, so that every minimum is still GLOBAL."""
    group: np.ndarray | None
    """Within its cell. Only in a comparison that has bins or scramblings."""

    def rank_outcomes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the outcomes with only each cell's lowest minimum GLOBAL, and its value bounds."""
        if self.value_bounds is None:
            return self.outcome, np.tile(NO_MINIMUM, (len(self.outcome), 1))
        at_minimum = self.outcome == Outcome.GLOBAL.value
        low, high = (np.where(at_minimum, bound, np.inf) for bound in self.value_bounds)
        is_higher = at_minimum & (low > high.min(axis=1, keepdims=True))
        lowest = np.stack([low.min(axis=1), high.min(axis=1)], axis=1)
        return np.where(is_higher, Outcome.SPURIOUS.value, self.outcome), lowest

    def select_example_runs(
        self, first_run: int, names: Sequence[str], outcomes: np.ndarray
    ) -> ExampleRuns:
        """Select the first runs of the `outcomes` that occur, and the worst by metric `names`."""
        outcome, lowest = self.rank_outcomes()
        examples = ExampleRuns.empty(len(outcome), len(names))._replace(lowest_bounds=lowest)
        if self.value_bounds is not None:
            outcomes = np.union1d(outcomes, Outcome.SPURIOUS)
        is_other = outcome[:, None] != outcomes.astype(outcome.dtype)[:, None]
        examples.first_runs[:, outcomes] = first_run + _find_smallest(is_other, True)[..., 1]
        if names:
            scores = np.stack(self.metrics, axis=1, dtype=float)
            scores *= [[1 if name in _BETTER_IF_HIGHER else -1] for name in names]
            np.nan_to_num(scores, copy=False, nan=np.inf, posinf=_MAX_FLOAT, neginf=-_MAX_FLOAT)
            examples.worst_runs[:] = _find_smallest(scores, np.inf)
            examples.worst_runs[..., 1] += first_run
        return examples


def _find_smallest(scores: np.ndarray, sentinel: float) -> np.ndarray:
    """Return each row's `EXAMPLE_COUNT` smallest scores as (score, index). Overwrites `scores`.

    Ties go to the lower index. A score equal to `sentinel`, the maximum, gets an infinite index.
    """
    rows = scores.reshape(-1, scores.shape[-1])
    row, smallest = np.arange(len(rows)), np.empty((len(rows), EXAMPLE_COUNT, 2))
    for rank in range(EXAMPLE_COUNT):  # A few passes are much faster than sorting.
        index = rows.argmin(axis=1)
        smallest[:, rank, 0], smallest[:, rank, 1] = rows[row, index], index
        rows[row, index] = sentinel
    smallest[smallest[..., 0] == sentinel] = np.inf
    return smallest.reshape(*scores.shape[:-1], EXAMPLE_COUNT, 2)
