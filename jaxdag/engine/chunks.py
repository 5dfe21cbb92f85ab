"""The compiled program for one chunk of runs.

Its arrays have a fixed capacity, and the run count and stage count are arguments, so one
compilation serves every N and every shared schedule.
"""

import functools
import math
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdag.core.precision import cast
from jaxdag.engine.cancellation import CancellationFlag, get_cancellation_flag
from jaxdag.engine.classification import classify
from jaxdag.engine.executables import compile_function
from jaxdag.engine.job import Job
from jaxdag.engine.lane_fusion import to_shared_leaf, vmap_lanes
from jaxdag.engine.lanes import LaneDriver
from jaxdag.engine.plan import Plan
from jaxdag.engine.stages import Progress, project_start, run_stages
from jaxdag.engine.user_code import get_unbatched_ndims
from jaxdag.methods.base import Method
from jaxdag.problems.base import Problem, Stage
from jaxdag.problems.solution import Solution
from jaxdag.tracing.traced_function import replace_fields

_STAGE_PADDING = 64  # Shared schedules of up to this length run on one compiled program.


def pad_stage_axis(leaf: np.ndarray, stages: int) -> np.ndarray:
    """Repeat the last value of a shared per-stage leaf, up to a multiple of `_STAGE_PADDING`."""
    length = math.ceil(stages / _STAGE_PADDING) * _STAGE_PADDING
    return leaf[np.minimum(np.arange(length), len(leaf) - 1)] if np.ndim(leaf) == 1 else leaf


def pad_stages(job: Job, plan: Plan) -> Job:
    if plan.keep_stages:
        return job
    pad = functools.partial(pad_stage_axis, stages=job.stages)
    # A warm start's stage count is its schedule's length, so its leaves are not padded.
    method = jax.tree.map(pad, replace_fields(job.method, warm_start=None))
    method = replace_fields(method, warm_start=job.method.warm_start)
    problem = job.problem.map_staged(pad)
    return job._replace(problem=problem, schedule=pad(job.schedule), method=method)


class ChunkSolver(Protocol):
    """Solves one chunk on a worker thread. It is picklable, and need not be traceable."""

    def __call__(
        self, plan: Plan, chunk: Job, run_count: int, stage_count: int, needs_points: bool, /
    ) -> Solution:
        """Solve the first `run_count` runs, possibly 0, over the first `stage_count` stages.

        The per-run leaves of `chunk` and of the result have `plan.capacity` rows. The result has
        the problem's metrics. Without `needs_points`, `point`, `limit` and `value` may be empty.
        """


def run_chunk(
    plan: Plan, chunk: Job, run_count: int, stage_count: int, needs_points: bool = True
) -> Solution:
    """Solve a chunk. This is the `ChunkSolver` that `solve`, `sweep` and `replay` share."""
    arguments = run_count, stage_count, get_cancellation_flag()
    last, mu, points, final_stage = compile_function(run_chunk_stages, plan)(chunk, *arguments)
    # Classification is a separate program, so that all methods share its gradient flow.
    classify_chunk = compile_function(get_classify_function(chunk.method, needs_points), plan)
    solution = classify_chunk(chunk.problem, mu, final_stage, last, *arguments)
    # Copying an Equinox module takes as long as a hundred runs.
    return solution if points is None else solution.with_stages(points)


def _to_lane_layout(plan: Plan, problem: Problem) -> Problem:
    def convert_leaf(leaf: Array, ndim: int) -> Array:
        return to_shared_leaf(leaf) if leaf.ndim == ndim else leaf

    return jax.tree.map(convert_leaf, cast(problem, plan.dtype), get_unbatched_ndims(problem))


def _cast_chunk(plan: Plan, chunk: Job) -> Job:
    return cast(chunk, plan.dtype)._replace(problem=_to_lane_layout(plan, chunk.problem))


def project_starts(plan: Plan, chunk: Job) -> tuple[Array, Array]:
    """Apply `project_start` to each run of a chunk. The starts keep their dtype."""
    job = _cast_chunk(plan, chunk).chain[0]
    starts, is_rescaled = vmap_lanes(project_start)(job.problem.select_stage(0), job.starts)
    return starts.astype(chunk.starts.dtype), is_rescaled


def run_chunk_stages(
    plan: Plan, chunk: Job, run_count: Array, stage_count: Array, flag: CancellationFlag
) -> tuple[Progress, Array, Array | None, Stage | None]:
    """Return the results of `run_stages`, with the run axis first and the last mu in second."""
    job, driver = _cast_chunk(plan, chunk), LaneDriver(plan, jnp.int32(run_count), flag)
    last, points, final_stage = run_stages(driver, job, stage_count, plan.keep_stages)
    points = None if points is None else points.swapaxes(0, 1)
    return last, job.schedule[..., stage_count - 1], points, final_stage


def _classify_chunk(
    plan: Plan,
    problem: Problem,
    mu: Array,
    final_stage: Stage | None,
    last: Progress,
    run_count: Array,
    stage_count: Array,
    flag: CancellationFlag,
    at_limit: bool,
    with_points: bool = True,
) -> Solution:
    if final_stage is None:
        final_stage = Stage(_to_lane_layout(plan, problem).select_stage(stage_count - 1), mu)
    solution = classify(LaneDriver(plan, jnp.int32(run_count), flag), final_stage, last, at_limit)
    if with_points:
        return solution
    empty_fields = {name: getattr(solution, name)[:0] for name in ("point", "limit", "value")}
    return replace_fields(solution, **empty_fields)


_classify_limits = functools.partial(_classify_chunk, at_limit=True)
_classify_points = functools.partial(_classify_chunk, at_limit=False)
_classify_limits_without_points = functools.partial(_classify_limits, with_points=False)


def get_classify_function(method: Method, needs_points: bool = True) -> Callable[..., Solution]:
    """Return the classification program. Only flows are fast enough to gain by omitting points."""
    if not method.finds_limit:
        return _classify_points
    return _classify_limits if needs_points else _classify_limits_without_points
