"""Run a range with every contender of a comparison, and pair the results by run index."""

import threading
from typing import NamedTuple

import jax
import numpy as np

from jaxdag.core.outcome import Outcome
from jaxdag.engine.executables import use_buffer_pool
from jaxdag.engine.plan import Plan
from jaxdag.statistics.accumulator import SUM_NAMES
from jaxdag.statistics.moments import compute_moments
from jaxdag.statistics.paired_statistics import PairedStatistics
from jaxdag.sweeps.chunk_runner import ChunkRange, ChunkRunner, ChunkStatistics
from jaxdag.sweeps.run_results import RunResults


class PairedResult(NamedTuple):
    """The statistics of one range. Cell indices are those of the result, contender-major."""

    span: ChunkRange
    chunks: list[ChunkStatistics]
    cells: np.ndarray | None = None
    pairs: PairedStatistics | None = None
    """Of those `cells`. Both are None outside a comparison."""


class PairedRunner:
    """The runners of one part, one per contender. Any thread or process can run it."""

    def __init__(self, runners: list[ChunkRunner]) -> None:
        self.runners = runners
        self.compile_seconds: dict[object, np.ndarray] = {}
        """For each thread and its device, the seconds that it took to compile each contender."""

    def run_range(self, span: ChunkRange) -> PairedResult:
        if self.runners[0].contender is None:
            return PairedResult(span, [self.runners[0].compute_statistics(span)])
        compile_seconds = self._compile_once(span)
        chunks, pairs, first = [], [], None
        for index, runner in enumerate(self.runners):
            with use_buffer_pool(index):
                new_chunks, results, seconds = _run_contender(runner, span)
            first = results if first is None else first
            paired = self._pair_results(results, first)
            paired.compile_seconds[:] = compile_seconds[index]
            pairs.append(paired._replace(seconds=seconds))
            chunks += new_chunks
        cells = np.concatenate([runner.first_cell + span.cells for runner in self.runners])
        merged = PairedStatistics(*map(np.concatenate, zip(*pairs, strict=True)))
        return PairedResult(span, chunks, cells, merged)

    def _compile_once(self, span: ChunkRange) -> np.ndarray:
        """Compile before any run is timed, and return the seconds per contender."""
        thread = threading.get_ident(), jax.config.jax_default_device  # type: ignore[attr-defined]
        if thread not in self.compile_seconds:
            seconds = self.compile_seconds[thread] = np.zeros(len(self.runners))
            # Threads begin with different contenders, so that they compile in parallel.
            for index in np.roll(range(len(seconds)), 1 - len(self.compile_seconds)).tolist():
                with use_buffer_pool(index):
                    seconds[index] = self.runners[index].compile_programs(span)
        return self.compile_seconds[thread]

    def _pair_results(self, results: RunResults, first: RunResults) -> PairedStatistics:
        cells, groups = len(results.outcome), self.runners[0].groups.size
        pairs = PairedStatistics.empty(cells, groups, len(results.metrics))
        if results is first:
            return pairs
        group = np.arange(cells)[:, None] * groups + (0 if results.group is None else results.group)
        outcome, lowest = results.rank_outcomes()
        first_outcome, first_lowest = first.rank_outcomes()
        key = group * len(Outcome) ** 2 + (outcome * len(Outcome) + first_outcome)
        pairs.joint.ravel()[:] = np.bincount(key.ravel(), minlength=pairs.joint.size)
        pairs.lowest_bounds[:] = np.stack([lowest, first_lowest], axis=1)
        if results.metrics:
            groups_present, moments = _compute_difference_moments(results, first)
            pairs.moments[:, groups_present] = moments
        return pairs

    @property
    def largest_runner(self) -> ChunkRunner:
        """The runner with the largest capacity, which fits every range."""
        return max(self.runners, key=lambda runner: runner.plan.capacity)

    @property
    def sizing_plan(self) -> Plan:
        """The plan that sizes the ranges. With the minimum `width`, few runs use all threads."""
        width = min(runner.plan.width for runner in self.runners)
        return self.largest_runner.plan._replace(width=width)


@np.errstate(invalid="ignore", over="ignore")  # A user's metric may be infinite.
def _compute_difference_moments(
    results: RunResults, first: RunResults
) -> tuple[np.ndarray, np.ndarray]:
    """Return the non-empty groups, and their `Moments` of shape (cells, groups, metrics, 5)."""
    pairs = zip(results.metrics, first.metrics, strict=True)
    values = np.stack([np.subtract(*pair, dtype=float) for pair in pairs], axis=1)
    groups, sizes = np.zeros(1, int), np.array([values.shape[-1]])
    if results.group is not None:  # A run has the same group in every cell.
        order = np.argsort(results.group[0], kind="stable")
        groups, sizes = np.unique(results.group[0], return_counts=True)
        values = values[..., order]
    return groups, compute_moments(values, sizes).swapaxes(1, 2)


def _run_contender(
    runner: ChunkRunner, span: ChunkRange
) -> tuple[list[ChunkStatistics], RunResults, np.ndarray]:
    """Return one contender's statistics, its results for `span`, and the seconds per cell."""
    # Split `span` into parts that fit this contender's capacity, with their indices in the result.
    chunks, indices, seconds = [], [], np.zeros(len(span.cells))
    for part in runner.split_runs(np.arange(len(seconds)), 0, span.runs, runner.plan.capacity):
        subrange = ChunkRange(span.cells[part.cells], span.first_run + part.first_run, part.runs)
        chunks.append(chunk := runner.compute_statistics(subrange))
        indices.append((part.cells, slice(part.first_run, part.first_run + part.runs)))
        # A chunk's time is divided among its cells by steps. The 1 avoids a division by zero.
        steps = 1 + chunk.sums[..., SUM_NAMES.index("steps")].sum(axis=(1, 2))
        seconds[part.cells] += chunk.seconds * steps / steps.sum()

    def join_blocks(*blocks: np.ndarray) -> np.ndarray:
        if len(blocks) == 1:
            return blocks[0]
        joined = np.empty((len(span.cells), span.runs), blocks[0].dtype)
        for index, block in zip(indices, blocks, strict=True):
            joined[index] = block
        return joined

    results = jax.tree.map(join_blocks, *(chunk.results for chunk in chunks))
    return [chunk._replace(results=None) for chunk in chunks], results, seconds
