"""One run, as a pure JAX function."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.backend import get_default_device
from jax.typing import DTypeLike

from jaxdag.core.precision import cast, resolve_float_dtype
from jaxdag.core.schedule import ScheduleLike
from jaxdag.core.tree_linalg import Point
from jaxdag.engine.cancellation import NEVER_CANCELLED, CancellationFlag, get_cancellation_flag
from jaxdag.engine.classification import classify
from jaxdag.engine.devices import Workers
from jaxdag.engine.job import Job, make_job
from jaxdag.engine.metrics import MetricFunctions, Metrics
from jaxdag.engine.plan import Workload
from jaxdag.engine.sizing import choose_plan
from jaxdag.engine.solve import Points
from jaxdag.engine.stages import Progress, StageTask, run_stages
from jaxdag.learners.learner import Learner
from jaxdag.methods.base import Method
from jaxdag.methods.stateful_schedule import Steering
from jaxdag.problems.base import Problem, Stage
from jaxdag.problems.solution import Solution
from jaxdag.single_run.derivatives import as_stationary, run_stage, stop_gradient_if_failed
from jaxdag.single_run.reverse_mode import CheckpointTree, choose_checkpoint_tree
from jaxdag.tracing import compilation


class SingleRunDriver(NamedTuple):
    """The driver for a single run."""

    tree: CheckpointTree
    flag: CancellationFlag = NEVER_CANCELLED

    @property
    def runs(self) -> int:
        return 1

    def map_runs[Result](self, function: Callable[..., Result], *arguments: object) -> Result:
        return function(*arguments)

    def minimise(self, task: StageTask, progress: Progress, previous: Point | None) -> Progress:
        return run_stage((task, progress, previous), self.flag, tree=self.tree)


def validate_single_run(job: Job) -> Job:
    """Return `job`, or raise `ValueError` if any of its inputs has a run axis."""
    if per_run := list(job.get_run_counts()):
        raise ValueError(
            f"{per_run[0]} has a value per run, but this is one run. Use solve or jax.vmap"
        )
    return job


def homotopy(
    problem: Problem,
    schedule: ScheduleLike | Steering | Learner,
    start: Points | None = None,
    method: Method | None = None,
    *,
    previous: Points | None = None,
    keep_stages: bool = False,
    metrics: MetricFunctions | None = None,
    dtype: DTypeLike = "float64",
) -> Solution:
    """Minimise g for each mu in order, from one start. `jit`, `vmap` and `grad` apply.

    A stage with a budget (`steps` or `horizon`) is differentiated through its steps. One without
    is differentiated implicitly at its stationary point, which does not depend on earlier stages.
    A failed run's derivatives are zero.

    For many runs with no derivatives, `solve` is much faster than `vmap`.

    Args:
        problem: The problem, with the parameters of one run.
        schedule: One mu, or one for each of K stages, or a `Learner`.
        start: One point. A learner has its own.
        method: Its parameters may be scalars or (K,). Default: as in `sweep`.
        previous: Heavy ball's point before the start. Default: the start, so zero velocity.
        keep_stages: Also return the final point of every stage.
        metrics: By name, JAX functions of one run's `(solution, problem)` that return a number.
            Their values are added to `Solution.metrics`.
        dtype: "float64", for which JAX's x64 mode must be on, or "float32".

    Returns:
        A `Solution` of JAX arrays, with no axis for the runs.

    Example:
        >>> import jaxdag as jd
        >>> solution = jd.homotopy(jd.Bivariate(0.5), 0.01, [1, 0], dtype="float32")
        >>> [round(float(weight), 2) for weight in solution.point]
        [0.48, 0.02]
    """
    dtype = resolve_float_dtype(dtype)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            'homotopy computes in float64: call jax.config.update("jax_enable_x64", True) first, '
            'or pass dtype="float32"'
        )
    job = validate_single_run(make_job(problem, schedule, start, method, previous, dtype))
    driver = SingleRunDriver(choose_checkpoint_tree(job.method))
    metric_set = Metrics.create(metrics, job.problem, dtype, job.stages if keep_stages else None)

    def compute_solution(flag: CancellationFlag) -> Solution:
        solution, _ = run_job(job, driver, dtype, keep_stages, flag)
        if not metric_set.functions:
            return solution
        final_problem = cast(job.problem, dtype).select_stage(job.stages - 1)
        return dataclasses.replace(
            solution, metrics=metric_set.compute_for_run(solution, final_problem)
        )

    if compilation.is_under_transformation():
        with compilation.mark_user_program():
            return compute_solution(NEVER_CANCELLED)

    # Outside a transformation, run on a worker thread, so that Ctrl-C can cancel the run.
    x64 = jax.enable_x64.value

    def run_blocking() -> Solution:
        with jax.enable_x64(x64):
            return jax.block_until_ready(compute_solution(get_cancellation_flag()))

    workers = Workers((get_default_device(),), threads=1)
    if workers.backend.USES_HOST_MEMORY:  # Raise an error before the host runs out of memory.
        choose_plan(job, metric_set, workers, dtype, Workload(runs=1), keep_stages)
    return workers.call(run_blocking)


@functools.partial(compilation.jit, static_argnums=(1, 2, 3))
def run_job(
    job: Job,
    driver: SingleRunDriver,
    dtype: np.dtype,
    keep_stages: bool,
    flag: CancellationFlag = NEVER_CANCELLED,
) -> tuple[Solution, jax.Array]:
    """Return the solution of a validated `job`, and its `Status`, which needs no classification."""
    driver = driver._replace(flag=flag)
    job = cast(job, dtype)
    problem, method = job.problem.select_stage(job.stages - 1), job.method
    final, stage_points, final_stage = run_stages(driver, job, job.stages, keep_stages)
    stage = stop_gradient_if_failed(final, final_stage or Stage(problem, job.schedule[-1]))
    solution = classify(driver, stage, final, method.finds_limit)
    if problem.judge.follows_flow and not method.finds_limit:
        limit = as_stationary(stage, final._replace(point=problem.pack(solution.limit)))
        solution = dataclasses.replace(solution, limit=problem.unpack(limit))
    return stop_gradient_if_failed(final, solution).with_stages(stage_points), final.status
