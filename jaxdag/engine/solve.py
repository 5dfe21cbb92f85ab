"""`solve`: N explicitly specified runs, in chunks on all cores."""

import dataclasses
import math
import threading
from collections.abc import Sequence

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Float

from jaxdag.core import validation
from jaxdag.core.precision import resolve_float_dtype
from jaxdag.core.schedule import ScheduleLike
from jaxdag.engine.chunks import pad_stages, run_chunk
from jaxdag.engine.devices import Device, choose_workers
from jaxdag.engine.job import Job, make_job
from jaxdag.engine.metrics import MetricFunctions, Metrics
from jaxdag.engine.plan import Workload, choose_chunk_size
from jaxdag.engine.sizing import choose_plan
from jaxdag.learners.learner import Learner
from jaxdag.methods.base import Method
from jaxdag.methods.stateful_schedule import Steering
from jaxdag.problems import ranking
from jaxdag.problems.base import Problem
from jaxdag.problems.sem.model import get_node_names
from jaxdag.problems.solution import Solution

MAX_RESULT_NUMBERS = 2 * 10**9

type Points = Float[ArrayLike, "..."] | Sequence[object]
"""One point of the problem's shape, or several along a first axis, as an array or nested lists."""


def solve(
    problem: Problem,
    schedule: ScheduleLike | Steering | Learner,
    starts: Points | None = None,
    method: Method | None = None,
    *,
    previous: Points | None = None,
    keep_stages: bool = False,
    metrics: MetricFunctions | None = None,
    dtype: DTypeLike = "float64",
    device: Device = None,
    threads: int | None = None,
    chunk_size: int | None = None,
) -> Solution:
    """Run N homotopies of K stages each, on all cores.

    Args:
        problem: Its parameters may have one value per run, such as `a` of shape (N,).
        schedule: One mu, (K,) or (N, K), or a `Learner`.
        starts: One point or N. A learner has its own.
        method: Its parameters may be scalars, (K,), (N, 1) or (N, K). Default: as in `sweep`.
        previous: Heavy ball's point before the start. Default: the start (zero momentum).
        keep_stages: Also return the end point of every stage.
        metrics: By name, JAX functions of one run's `(solution, problem)` that return a number.
            Their values are added to `Solution.metrics`.
        dtype: "float64" or "float32".
        device: "cpu", "gpu", "gpu:1" or a `jax.Device`. Default: all of JAX's local devices.
        threads: Default: one per core, or two per GPU.
        chunk_size: The maximum run count that a thread takes at once. It never changes a result.

    Returns:
        A `Solution` of NumPy arrays, with one row per run.

    Example:
        >>> import jaxdag as jd
        >>> solution = jd.solve(jd.Bivariate(0.5), 0.01, [[1, 0], [0, 1]])
        >>> [jd.Outcome(outcome).name for outcome in solution.outcome]
        ['GLOBAL', 'SPURIOUS']
    """
    if validation.is_traced((problem, method)) or isinstance(starts, jax.core.Tracer):
        raise ValueError("solve returns NumPy arrays; under jit, vmap or grad use homotopy")
    dtype, workers = resolve_float_dtype(dtype), choose_workers(device, threads)
    job = make_job(problem, schedule, starts, method, previous, dtype)
    runs, stages = _count_runs(job), job.stages
    if runs * math.prod(job.problem.shape) * (2 + keep_stages * stages) > MAX_RESULT_NUMBERS:
        raise ValueError(f"the points of {runs:,} runs exceed 16 GB; use sweep, or fewer runs")
    run_metrics = Metrics.create(metrics, job.problem, dtype, stages if keep_stages else None)
    workload = Workload.from_method(runs, workers.threads, job.method, stages)
    plan = choose_plan(job, run_metrics, workers, dtype, workload, keep_stages)
    size = choose_chunk_size(runs, plan, workers.threads, chunk_size)
    job, results = pad_stages(_broadcast_runs(job, runs), plan), _ResultBuffer(runs)
    ndims = job.get_unbatched_ndims()

    def solve_chunk(offset: int) -> None:
        count = min(size, runs - offset)
        rows = plan.backend.count_transferred_rows(plan, count)
        chunk = _slice_chunk(job, ndims, offset, count, rows)
        chunk = plan.backend.pad_chunk(chunk, ndims, plan, count)
        solution = run_chunk(plan, chunk, count, stages)
        if run_metrics.functions:
            solution = run_metrics.add_to_solution(solution, chunk.problem, plan, stages)
        results.write(offset, count, plan.backend.trim_solution(solution, plan, count))

    list(workers.map(solve_chunk, range(0, max(runs, 1), size)))
    last_mu = job.schedule[..., stages - 1]
    solution = dataclasses.replace(results.solution, names=get_node_names(problem))
    return ranking.attach_minima(solution, job.problem, not job.has_problem_per_run, last_mu)


class _ResultBuffer:
    """Arrays with a row for every run, into which the threads copy their chunks."""

    solution: Solution

    def __init__(self, runs: int) -> None:
        self.runs, self.lock = runs, threading.Lock()

    def write(self, offset: int, count: int, chunk: Solution) -> None:
        def allocate_rows(leaf: jax.Array) -> np.ndarray:
            return np.empty((self.runs, *leaf.shape[1:]), leaf.dtype)

        with self.lock:  # The first chunk to finish determines the shapes and dtypes.
            if not hasattr(self, "solution"):
                self.solution = jax.tree.map(allocate_rows, chunk)
        for rows, leaf in zip(jax.tree.leaves(self.solution), jax.tree.leaves(chunk), strict=True):
            rows[offset : offset + count] = np.asarray(leaf)[:count]


def _count_runs(job: Job) -> int:
    counts = job.get_run_counts()
    distinct = set(counts.values()) - {1}
    if len(distinct) > 1:
        formatted = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise ValueError(f"the arguments disagree on the number of runs: {formatted}")
    return distinct.pop() if distinct else 1


def _broadcast_runs(job: Job, run_count: int) -> Job:
    """Broadcast the points, and every other per-run leaf, to views with `run_count` rows."""

    def broadcast_leaf(leaf: np.ndarray, ndim: int) -> np.ndarray:
        return np.broadcast_to(leaf, (run_count, *leaf.shape[1:])) if np.ndim(leaf) > ndim else leaf

    shape, points = (-1, *job.problem.shape), (job.starts, job.previous)
    starts, previous = jax.tree.map(lambda leaf: leaf.reshape(shape), points)
    job = job._replace(starts=starts, previous=previous)
    return jax.tree.map(broadcast_leaf, job, job.get_unbatched_ndims())


def _slice_chunk(job: Job, ndims: Job, offset: int, count: int, capacity: int) -> Job:
    """Return the job of `count` runs from index `offset`, padded to `capacity` rows."""

    def slice_rows(leaf: np.ndarray, ndim: int) -> np.ndarray:
        if np.ndim(leaf) <= ndim:
            return leaf
        # Rows past `count` are ignored, so the next chunk's serve as padding.
        window = leaf[offset : offset + capacity]
        if len(window) == capacity:
            return window
        padded = np.zeros((capacity, *leaf.shape[1:]), leaf.dtype)
        padded[:count] = window[:count]
        return padded

    return jax.tree.map(slice_rows, job, ndims)
