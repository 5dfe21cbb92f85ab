"""Draw, solve and reduce the chunks of a sweep on the device."""

import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jaxdag.engine.cancellation import CancellationFlag, get_cancellation_flag
from jaxdag.engine.chunks import ChunkSolver, pad_stages, project_starts, run_chunk
from jaxdag.engine.devices import Workers
from jaxdag.engine.executables import compile_function
from jaxdag.engine.job import Job
from jaxdag.engine.metrics import Metrics
from jaxdag.engine.plan import Plan, Workload
from jaxdag.engine.sizing import choose_plan
from jaxdag.problems import ranking
from jaxdag.problems.base import Problem
from jaxdag.problems.graph import GraphProblem
from jaxdag.problems.solution import Solution
from jaxdag.statistics.accumulator import SUM_NAMES
from jaxdag.statistics.example_runs import ExampleRuns
from jaxdag.statistics.minima import Minima, merge_minima
from jaxdag.storage.records import EncodedRows, encode_rows
from jaxdag.sweeps import reductions
from jaxdag.sweeps.groups import Groups
from jaxdag.sweeps.placeholders import Placeholder
from jaxdag.sweeps.run_results import RunResults
from jaxdag.sweeps.specification import Specification, draw_job
from jaxdag.tracing import compilation
from jaxdag.tracing.memory import estimate_peak_bytes

_MAX_GROUPS_PER_CHUNK = 1024
_MAX_RECORDED_NODES = 20  # Records of larger graphs have no column for each weight.
_jitted_draw_job = compilation.jit(draw_job, static_argnums=4)


class ChunkRange(NamedTuple):
    """The runs of one chunk: the same range of run indices in each of `cells`."""

    cells: np.ndarray
    first_run: int
    runs: int

    @property
    def size(self) -> int:
        return len(self.cells) * self.runs


class DrawnChunk(NamedTuple):
    job: Job
    """Its `starts` are those that the runs use, inside the problem's domain."""
    group: Array
    is_rescaled: Array | np.ndarray | None
    """Whether each drawn start lay outside the domain. None if the problem has no domain."""


class ChunkStatistics(NamedTuple):
    cells: np.ndarray
    """The chunk's cell indices in the result."""
    sums: np.ndarray
    """Of shape (cells, groups, outcomes, len(SUM_NAMES))."""
    moments: np.ndarray | None
    """Only if there are metrics: their `Moments`, of shape (cells, groups, metrics, 5)."""
    minima: Minima | None
    """Only for a problem whose optimum is unknown. Its `cell` indexes the groups of all cells."""
    example_runs: ExampleRuns
    rows: EncodedRows | None
    """Only if records were requested."""
    results: RunResults | None
    """Only in a comparison, until they are paired."""
    seconds: float
    """Only in a comparison: the solve time, excluding sampling and reductions."""


def get_example_job(specification: Specification, dtype: np.dtype) -> Job:
    """Return the shapes and dtypes of a job with two runs."""
    index: Any = np.zeros(2, int)
    with jax.enable_x64(True):
        return _jitted_draw_job.eval_shape(specification.template, index, index, index, dtype)


def _estimate_draw_bytes(specification: Specification, dtype: np.dtype, runs: int) -> int:
    index = jax.ShapeDtypeStruct((runs,), np.int64)
    with jax.enable_x64(True):
        traced = _jitted_draw_job.trace(specification.template, index, index, index, dtype)
    return estimate_peak_bytes(traced.jaxpr.jaxpr)


class ChunkRunner(NamedTuple):
    """Computes the statistics of a `ChunkRange`. Stateless, so any thread or process can run it."""

    specification: Specification
    groups: Groups
    metrics: Metrics
    plan: Plan
    stages: int
    record_format: str | None
    compares_runs: bool
    """The attribute of the same name of the problem's outcome classifier."""
    contender: int | None = None
    """Its index in a comparison."""
    solver: ChunkSolver = run_chunk

    @classmethod
    def create(
        cls,
        specification: Specification,
        groups: Groups,
        metrics: Metrics,
        workers: Workers,
        runs: float,
        dtype: np.dtype,
        record_format: str | None = None,
    ) -> ChunkRunner:
        """Plan for `runs` runs over all cells, which decides how much compile time is justified."""
        job, method = get_example_job(specification, dtype), specification.template.method
        workload = Workload.from_method(runs, workers.threads, method, job.stages)
        estimate_bytes = functools.partial(_estimate_draw_bytes, specification, dtype)
        plan = choose_plan(job, metrics, workers, dtype, workload, bytes_to_draw=estimate_bytes)
        compares_runs = job.problem.judge.compares_runs
        return cls(specification, groups, metrics, plan, job.stages, record_format, compares_runs)

    @property
    def max_cell_count(self) -> int:
        """The maximum number of cells in a chunk."""
        return max(1, _MAX_GROUPS_PER_CHUNK // self.groups.size) if self.specification.grids else 1

    @property
    def first_cell(self) -> int:
        """The index of this contender's first cell in the result, which is contender-major."""
        return (self.contender or 0) * math.prod(self.specification.shape)

    @property
    def _needs_points(self) -> bool:
        return self.compares_runs or bool(self.metrics.names) or self.record_format is not None

    def split_runs(
        self, cells: np.ndarray, first_run: int, end: int, size: int
    ) -> Iterator[ChunkRange]:
        """Yield ranges of at most `size` runs, as full as possible, each cell's in run order."""
        runs = end - first_run

        def count_cells_per_chunk(length: int) -> int:
            return min(size // length, self.max_cell_count)

        def count_chunks(length: int) -> int:
            return math.ceil(runs / length) * math.ceil(len(cells) / count_cells_per_chunk(length))

        # Splitting a cell's runs into a few more parts than necessary may need fewer chunks.
        min_parts = math.ceil(runs / size)
        lengths = [math.ceil(runs / parts) for parts in range(min_parts, min_parts + 8)]
        length = min(lengths, key=count_chunks)
        cell_count = count_cells_per_chunk(length)
        for run in range(first_run, end, length):
            for first in range(0, len(cells), cell_count):
                yield ChunkRange(cells[first : first + cell_count], run, min(length, end - run))

    def draw_chunk(self, span: ChunkRange, runs: int) -> DrawnChunk:
        """Draw a chunk whose first `runs` runs are those of `span`. Call it on a worker thread."""
        template = self.specification.template
        inputs = template, self.groups, self._pad_cells(span), runs, get_cancellation_flag()
        chunk, group = compile_function(_draw_chunk, self.plan)(*inputs)
        if type(chunk.problem).project_into_domain is Problem.project_into_domain:
            return DrawnChunk(chunk, group, None)
        is_zero = isinstance(template.starts, np.ndarray) and not template.starts.any()
        if is_zero and chunk.problem.HAS_ZERO_IN_DOMAIN:  # Saves a learner one compilation.
            return DrawnChunk(chunk, group, np.zeros(self.plan.capacity, bool))
        starts, is_rescaled = compile_function(project_starts, self.plan)(chunk)
        return DrawnChunk(chunk._replace(starts=starts), group, is_rescaled)

    def solve_chunk(self, chunk: Job, runs: int, needs_points: bool = True) -> Solution:
        solution = self.solver(self.plan, chunk, runs, self.stages, needs_points)
        if not self.metrics.functions:
            return solution
        # A metric gets the same solution in a replay as in the sweep, which keeps no stages.
        unstaged = solution.with_stages(None)
        measured = self.metrics.add_to_solution(unstaged, chunk.problem, self.plan, self.stages)
        return measured.with_stages(solution.stages)

    def compile_programs(self, span: ChunkRange) -> float:
        """Compile the programs by solving zero runs, and return the elapsed seconds."""
        start_time = time.perf_counter()
        jax.block_until_ready(self.solve_chunk(self.draw_chunk(span, 0).job, 0, self._needs_points))
        return time.perf_counter() - start_time

    def compute_statistics(self, span: ChunkRange) -> ChunkStatistics:
        """Draw, solve and reduce the runs of `span`. Call it on a worker thread."""
        drawn, is_timed = self.draw_chunk(span, span.size), self.contender is not None
        start_time = _get_time_when_ready(drawn.job) if is_timed else 0.0
        solution = self.solve_chunk(drawn.job, span.size, self._needs_points)
        seconds = _get_time_when_ready(solution) - start_time if is_timed else 0.0
        return self._reduce_runs(span, drawn, solution, seconds)

    def _reduce_runs(
        self, span: ChunkRange, drawn: DrawnChunk, solution: Solution, seconds: float
    ) -> ChunkStatistics:
        plan, cell_count, is_contender = self.plan, len(span.cells), self.contender is not None
        chunk, group, is_rescaled = drawn
        trim = functools.partial(plan.backend.trim_solution, plan=plan, run_count=span.size)
        minima = moments = rows = None
        if self.compares_runs and self.specification.draws_problem:
            solution = ranking.mark_unranked(jax.device_get(solution))
        elif self.compares_runs:
            host_solution = _copy_first_rows(trim(solution), span.size)
            minima = self._collect_minima(span, chunk, host_solution, group)
        like = np.empty((self.max_cell_count, self.groups.size, 0))

        def reduce_by_cell(reduction: Callable[..., Array], *columns: object) -> np.ndarray:
            arguments = *columns, solution.outcome, group, like, span.size
            return np.asarray(compile_function(reduction, plan)(*arguments))[:cell_count].copy()

        summands = [getattr(solution, name) for name in SUM_NAMES[1:-1]]
        summands += [] if is_rescaled is None else [is_rescaled]
        totals = reduce_by_cell(reductions.compute_sums, summands)
        sums = np.full((*totals.shape[:-1], len(SUM_NAMES)), np.nan)
        sums[..., : totals.shape[-1]] = totals
        if self.metrics.names:
            columns = [solution.metrics[name] for name in self.metrics.names]
            moments = reduce_by_cell(reductions.compute_moments, columns)
        are_ranked = minima is None
        if self.record_format is not None:
            rows = self._build_rows(span, chunk, trim(solution), are_ranked)
        if plan.backend.USES_HOST_MEMORY or is_contender or self.metrics.names or not are_ranked:
            results = self._collect_results(span, trim(solution), group, are_ranked)
            outcomes = np.flatnonzero(sums[..., 0].any(axis=(0, 1)))
            examples = results.select_example_runs(span.first_run, self.metrics.names, outcomes)
        else:  # Only the first run indices are needed, so the per-run arrays stay on the GPU.
            indices = reduce_by_cell(reductions.find_first_indices)
            first = indices + (span.first_run - span.runs * np.arange(cell_count))[:, None, None]
            results, examples = None, ExampleRuns.empty(cell_count, 0)._replace(first_runs=first)
        cells, results = self.first_cell + span.cells, results if is_contender else None
        return ChunkStatistics(cells, sums, moments, minima, examples, rows, results, seconds)

    def _collect_results(
        self, span: ChunkRange, solution: Solution, group: Array, are_ranked: bool
    ) -> RunResults:
        def reshape_by_cell(column: Array | np.ndarray | None) -> np.ndarray:
            return np.asarray(column)[: span.size].reshape(len(span.cells), -1).copy()

        bounds = local_group = None
        if not are_ranked:
            value = reshape_by_cell(solution.value).astype(float)
            error = reshape_by_cell(solution.value_error)
            with np.errstate(invalid="ignore"):  # A failed run's value may be infinite.
                bounds = value - error, value + error
        if self.contender is not None and self.groups.size > 1:
            local_group = reshape_by_cell(group) % self.groups.size
        metrics = [reshape_by_cell(solution.metrics[name]) for name in self.metrics.names]
        return RunResults(reshape_by_cell(solution.outcome), metrics, bounds, local_group)

    def _pad_cells(self, span: ChunkRange) -> ChunkRange:
        padding = np.zeros(self.max_cell_count - len(span.cells), int)
        return span._replace(cells=np.append(span.cells, padding))

    def _build_rows(
        self, span: ChunkRange, chunk: Job, solution: Solution, are_ranked: bool
    ) -> EncodedRows:
        assert self.record_format is not None
        evaluate = compile_function(_evaluate_numbers, self.plan)
        numbers = evaluate(self.specification.numbers, self._pad_cells(span))
        run = np.tile(np.arange(span.runs) + span.first_run, len(span.cells))
        starts = chunk.starts if self._should_record_points(chunk) else None
        numbers, starts, solution = _copy_first_rows((numbers, starts, solution), span.size)
        numbers = self.specification.get_grid_values(np.repeat(span.cells, span.runs)) | numbers
        if self.contender is not None:
            numbers = {"contender": np.full(span.size, self.contender)} | numbers
        return encode_rows(self.record_format, run, numbers, starts, solution, are_ranked)

    def _should_record_points(self, chunk: Job) -> bool:
        problem = chunk.problem
        is_large = isinstance(problem, GraphProblem) and problem.nodes > _MAX_RECORDED_NODES
        # Over a grid of nodes, the rows would not all have the same columns.
        return not is_large and self.specification.max_node_count is None

    def _collect_minima(
        self, span: ChunkRange, chunk: Job, solution: Solution, group: Array
    ) -> Minima:
        last_mu = np.asarray(chunk.schedule)[..., self.stages - 1]
        mu = np.broadcast_to(last_mu, self.plan.capacity)[: span.size]
        if np.ptp(mu.reshape(len(span.cells), -1), axis=1).any():
            raise ValueError(
                "the minima of an Objective can be ranked only at one final mu per cell, but it "
                f"varies from {mu.min():g} to {mu.max():g}; replace its distribution with a Grid"
            )
        cell_of_run, local_group = np.divmod(_copy_first_rows(group, span.size), self.groups.size)
        cell = span.cells[cell_of_run]
        problem = cell // self.specification.cells_per_problem
        key = (self.first_cell + cell) * self.groups.size + local_group
        return merge_minima([ranking.collect_minima(solution, key, mu, problem)])


def _get_time_when_ready(arrays: PyTree[Array]) -> float:
    jax.block_until_ready(arrays)
    return time.perf_counter()


def _copy_first_rows(tree: PyTree[Array], runs: int) -> PyTree[np.ndarray]:
    """Return host copies of the first `runs` rows, which outlive the chunk's buffers."""
    return jax.tree.map(lambda leaf: np.asarray(leaf)[:runs].copy(), tree)


def _locate_runs(plan: Plan, span: ChunkRange) -> tuple[Array, Array]:
    """Return, for each position in a chunk, its index in `span.cells` and its run index."""
    position = jnp.arange(plan.capacity, dtype=jnp.int32)
    cell_of_run = jnp.zeros_like(position)
    if len(span.cells) > 1:
        # Floating-point division vectorises, and integer division does not.
        cell_of_run = ((position.astype(float) + 0.5) / span.runs).astype(jnp.int32)
        cell_of_run = jnp.minimum(cell_of_run, len(span.cells) - 1)
    return cell_of_run, span.first_run + position.astype(int) - cell_of_run.astype(int) * span.runs


def _draw_chunk(
    plan: Plan, template: Job, groups: Groups, span: ChunkRange, runs: Array, stop: CancellationFlag
) -> tuple[Job, Array]:
    cell_of_run, index = _locate_runs(plan, span)
    job = draw_job(template, jnp.asarray(span.cells), cell_of_run, index, plan.dtype, runs, stop)
    return pad_stages(job, plan), cell_of_run * groups.size + groups.assign_runs(index)


def _evaluate_numbers(plan: Plan, numbers: dict[str, Placeholder], span: ChunkRange) -> PyTree:
    cells = jnp.asarray(span.cells)
    return {name: x.evaluate(cells, *_locate_runs(plan, span)) for name, x in numbers.items()}
