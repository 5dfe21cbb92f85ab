"""A job's plan on a CPU or a GPU, reduced until its traced program fits in memory."""

import functools
import math
from collections.abc import Callable

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct
from jaxtyping import PyTree

from jaxdag.engine.cancellation import NEVER_CANCELLED
from jaxdag.engine.chunks import get_classify_function, run_chunk_stages
from jaxdag.engine.devices import Workers
from jaxdag.engine.job import Job
from jaxdag.engine.metrics import Metrics, compute_chunk_metrics
from jaxdag.engine.plan import MIN_FILLS, Plan, Workload, floor_power_of_two
from jaxdag.tracing import compilation
from jaxdag.tracing.memory import estimate_peak_bytes
from jaxdag.tracing.traced_function import get_shapes, has_user_code

# The fraction of the free memory that a plan may use, as estimated from its jaxpr. The rest is for
# what the jaxpr does not show: XLA's copies and padding, and its libraries' workspace.
_MEMORY_FRACTION = 0.5
# Multiples of one evaluation's memory: for a run's state and gradient, for each column of the
# Hessians that are live together, and for the gradients that `has_unresolved_minima` samples.
_STATE_FACTOR, _HESSIAN_COLUMN_FACTOR, _LINE_PROBE_FACTOR = 16, 8, 142


def choose_plan(
    job: Job,
    metrics: Metrics,
    workers: Workers,
    dtype: np.dtype,
    workload: Workload,
    keep_stages: bool = False,
    bytes_to_draw: Callable[[int], int] = lambda run_count: 0,
) -> Plan:
    """Return the fastest plan that fits. `bytes_to_draw(n)` is the memory to sample n runs.

    Raises:
        ValueError: If a chunk of one run does not fit.
    """
    free_bytes = workers.bytes_per_thread
    budget = min(_MEMORY_FRACTION * free_bytes, workers.backend.MAX_CHUNK_BYTES)
    plan = workers.backend.create_plan(job, dtype, workload, keep_stages)
    if plan.backend.ESTIMATES_MEMORY:
        if _is_estimate_within(budget, plan, job, metrics, bytes_to_draw):
            return plan
        # Unused rows cost as much memory as runs do, so a small job gets a plan of its own.
        runs_per_thread = max(1, workload.runs / workload.threads)
        if runs_per_thread <= plan.capacity / 2:
            plan = _resize_plan(plan, 2 ** math.ceil(math.log2(runs_per_thread)), min_fills=1)
            if _is_estimate_within(budget, plan, job, metrics, bytes_to_draw):
                return plan

    while True:
        required = max(bytes_to_draw(plan.capacity), count_chunk_bytes(plan, job, metrics))
        if required <= budget:
            return plan
        if plan.capacity == 1:
            _validate_run_memory(required, free_bytes, plan, job, workload)
            return plan
        plan = _resize_plan(plan, floor_power_of_two(plan.capacity * budget / required), MIN_FILLS)


def _resize_plan(plan: Plan, capacity: int, min_fills: int) -> Plan:
    width = min(plan.width, floor_power_of_two(capacity / min_fills))
    interleaves = plan.interleaves and width == plan.width
    return plan._replace(capacity=capacity - capacity % width, width=width, interleaves=interleaves)


def _validate_run_memory(
    required: int, bytes_per_thread: int, plan: Plan, job: Job, workload: Workload
) -> None:
    if plan.backend.USES_HOST_MEMORY:
        total = bytes_per_thread * workload.threads
        concurrency = max(1, math.ceil(min(workload.threads, workload.runs)))
        available = total / concurrency
        if required <= total:
            hint = f"{concurrency} runs are concurrent. Set threads={total // required}"
        elif job.problem.judge.follows_flow:
            hint = (
                f"Classifying its end point forms Hessians of {math.prod(job.problem.shape):,} "
                "parameters. Use less data, or a Problem whose judge is Unranked() with a "
                "first-order method"
            )
        else:
            hint = "Use less data or fewer parameters"
    else:
        available, hint = _MEMORY_FRACTION * bytes_per_thread, 'Use device="cpu" (--device cpu)'
    if required > available:
        raise ValueError(
            f"one run needs about {required / 1e9:.3g} GB of memory, and {available / 1e9:.3g} GB "
            f"is available to it. {hint}"
        )


def _is_estimate_within(
    budget: float, plan: Plan, job: Job, metrics: Metrics, bytes_to_draw: Callable[[int], int]
) -> bool:
    """Check an upper estimate from existing jaxprs, so that most jobs need no further trace."""
    problem, programs = job.problem, compilation.list_programs((job, metrics))
    if has_user_code(problem) and not compilation.list_programs(problem):
        return False
    size = math.prod(problem.shape)
    evaluation_bytes = size * plan.dtype.itemsize + sum(p.total_bytes for p in programs)
    hessian_factor = _HESSIAN_COLUMN_FACTOR * size
    factor = plan.capacity * _STATE_FACTOR
    if problem.judge.follows_flow or job.method.finds_limit:
        line_factor = 0 if problem.step_controller.knows_minima else _LINE_PROBE_FACTOR
        factor += plan.capacity * (hessian_factor + line_factor)
    elif programs or job.method.FORMS_HESSIAN:  # A default step size may come from the Hessian.
        factor += plan.width * hessian_factor
    # A sweep has already traced the sampling of two runs.
    can_draw = bytes_to_draw(2) * plan.capacity <= budget or bytes_to_draw(plan.capacity) <= budget
    return factor * evaluation_bytes <= budget and can_draw


def count_chunk_bytes(plan: Plan, job: Job, metrics: Metrics) -> int:
    """Return the bytes of a chunk's arguments plus the peak of `_process_chunk`."""

    def with_rows(leaf: ShapeDtypeStruct, ndim: int) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((plan.capacity, *leaf.shape[leaf.ndim - ndim :]), leaf.dtype)

    def to_chunk_shape(leaf: ShapeDtypeStruct, ndim: int) -> ShapeDtypeStruct:
        return with_rows(leaf, ndim) if leaf.ndim > ndim else leaf

    ndims, job = job.get_unbatched_ndims(), get_shapes(job)
    # Even a point that all runs share gets a row for each.
    point_ndims = ndims.starts, ndims.previous
    starts, previous = jax.tree.map(with_rows, (job.starts, job.previous), point_ndims)
    chunk = jax.tree.map(to_chunk_shape, job, ndims)._replace(starts=starts, previous=previous)
    with jax.enable_x64(True), plan.backend.use_for_tracing():
        traced = _process_chunk.trace(plan, chunk, metrics, 1).jaxpr
    argument_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(chunk))
    return argument_bytes + estimate_peak_bytes(traced)


@functools.partial(compilation.jit, static_argnums=0)
def _process_chunk(plan: Plan, chunk: Job, metrics: Metrics, count: Array) -> PyTree[Array]:
    """Combine `run_chunk` and `compute_chunk_metrics` in one trace."""
    arguments = count, count, NEVER_CANCELLED
    last, mu, points, final_stage = run_chunk_stages(plan, chunk, *arguments)
    classify_chunk = get_classify_function(chunk.method)
    solution = classify_chunk(plan, chunk.problem, mu, final_stage, last, *arguments)
    solution = solution if points is None else solution.with_stages(points)
    return last, solution, compute_chunk_metrics(plan, metrics, solution, chunk.problem, count)
