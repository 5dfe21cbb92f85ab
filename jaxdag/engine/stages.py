"""The loop over stages, shared by single runs and batches."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxdag.core import validation
from jaxdag.core.outcome import Status
from jaxdag.core.tree_linalg import Point, l1_norm, select, subtract
from jaxdag.engine.job import Job
from jaxdag.methods.base import Carry, Method, State, get_carry, with_carry
from jaxdag.methods.stateful_schedule import ScheduleState, Steering
from jaxdag.problems.base import Problem, Stage
from jaxdag.tracing.traced_function import replace_fields

MAX_POINT_NORM = 1e12


class Progress(NamedTuple):
    """The state that a run carries from one stage to the next."""

    point: Point
    status: Array
    steps: Array
    carry: Carry = ()

    def with_stage_result(self, state: State, status: Array) -> Progress:
        """Return the progress after one more stage, which ended with `state` and `status`."""
        return Progress(state.point, status, self.steps + state.steps, get_carry(state))


class _ScheduleStates(NamedTuple):
    """A stateful schedule's current state, and its state during the latest attempt."""

    current: ScheduleState
    attempted: ScheduleState


_StageCarry = tuple[Progress, _ScheduleStates, Array | None]


class StageTask(NamedTuple):
    """One stage of one run."""

    stage: Stage
    method: Method

    def init_state(self, progress: Progress, previous: Point | None) -> tuple[State, Array]:
        """Return the method's initial state and status. A run that has failed is unchanged."""
        stage, point = self.stage, progress.point
        state = self.method.init(stage, point, point if previous is None else previous)
        state = with_carry(state, progress.carry)
        valid = validation.get_mu_rule(stage.mu.dtype).predicate(stage.mu)
        valid &= stage.problem.is_valid() & self.method.is_valid()
        status = jnp.where(valid, self._get_status(state), Status.INVALID)
        status = jnp.where(progress.status >= Status.DIVERGED, progress.status, status)
        failed = ~valid | (progress.status >= Status.DIVERGED)
        return state._replace(point=select(failed, point, state.point)), status

    def advance(
        self, state: State, status: Array, steps: int = 1, fast_path: bool = False
    ) -> tuple[State, Array]:
        """Take `steps` steps, with the method's `fast_path_step` if `fast_path` is set.

        A finished run keeps its point, step count, status and carry. Other fields are undefined.
        """
        step = (fast_path and self.method.fast_path_step) or self.method.step
        result = Progress(state.point, status, state.steps, get_carry(state))
        for _ in range(steps):
            # Stepping unconditionally keeps the stopping test from delaying the next step.
            state = step(self.stage, state)
            latest = Progress(state.point, self._get_status(state), state.steps, get_carry(state))
            result = select(result.status == Status.RUNNING, latest, result)
        state = state._replace(point=result.point, steps=result.steps)
        return with_carry(state, result.carry), result.status

    def _get_status(self, state: State) -> Array:
        bounded = l1_norm(state.point) <= MAX_POINT_NORM
        return jnp.where(bounded, self.method.done(self.stage, state), jnp.int32(Status.DIVERGED))


class Driver(Protocol):
    """Applies single-run operations to each of its runs."""

    @property
    def runs(self) -> Array | int:
        """The run count. Any further rows are padding."""

    def map_runs[Result](self, function: Callable[..., Result], *arguments: PyTree) -> Result:
        """Call `function` on each run's part of the arguments."""

    def minimise(self, task: StageTask, progress: Progress, previous: Point | None) -> Progress:
        """Initialise the task, advance it until it finishes, and add its steps to `progress`."""


def _init_progress(problem: Problem, start: Array, previous: Array | None) -> Progress:
    point = problem.pack(start)
    norm = l1_norm(point if previous is None else (point, problem.pack(previous)))
    status = jnp.where(norm <= MAX_POINT_NORM, Status.CONVERGED, Status.DIVERGED)
    status = jnp.where(jnp.isfinite(norm), status, Status.INVALID).astype(jnp.int32)
    point = select(status == Status.CONVERGED, problem.project_into_domain(point), point)
    return Progress(point, status, jnp.zeros_like(status, int))


def project_start(problem: Problem, start: Array) -> tuple[Array, Array]:
    """Return the point at which a run from `start` begins, and whether projection moved it."""
    point = _init_progress(problem, start, None).point
    return problem.unpack(point), l1_norm(subtract(point, problem.pack(start))) > 0


def _continue_warm_start(problem: Problem, last_stage: Stage, end: Progress) -> Progress:
    """Start `problem` at `end`, keeping the step count and any failure of the warm start."""
    progress = _init_progress(problem, last_stage.problem.unpack(end.point), None)
    value = Stage.value(*jax.lax.stop_gradient((last_stage, end.point)))
    status = jnp.where(jnp.isfinite(value), progress.status, Status.DIVERGED)
    status = jnp.where(end.status >= Status.DIVERGED, end.status, status)
    return Progress(progress.point, status, end.steps)


def _init_carry(task: StageTask, progress: Progress) -> Carry:
    return task.method.first_carry(task.stage, progress.point)


def _pack_point(problem: Problem, point: Array) -> Point:
    return problem.project_into_domain(problem.pack(point))


def unpack_point(problem: Problem, point: Point) -> Array:
    return problem.unpack(point)


class Loops(NamedTuple):
    """The loop primitives for the stages, for the attempts at one stage, and for the restarts."""

    fori_loop: Callable[..., Any]
    while_loop: Callable[..., Any]
    restart_loop: Callable[..., Any]


def _run_bounded_loop[Tree](
    count: int, condition: Callable[[Tree], Array], body: Callable[[Array, Tree], Tree], carry: Tree
) -> Tree:
    """Run a while loop of at most `count` iterations that supports reverse-mode differentiation."""

    def iterate(index: Array, carry: Tree) -> Tree:
        return jax.lax.cond(condition(carry), body, lambda _, carry: carry, index, carry)

    return jax.lax.fori_loop(0, count, iterate, carry)


_TRACED_LOOPS = Loops(jax.lax.fori_loop, jax.lax.while_loop, _run_bounded_loop)


class _Attempt(NamedTuple):
    """A run's state between the attempts at one stage of a stateful schedule."""

    progress: Progress
    states: _ScheduleStates
    again: Array
    """Whether the run has another attempt at this stage."""


def _init_states(steering: Steering, stage: Stage, progress: Progress) -> _ScheduleStates:
    state = steering.init(stage, progress.point)
    return _ScheduleStates(state, state)


def _get_final_stage(task: StageTask, state: ScheduleState, end: Progress) -> Stage:
    steering, method = task.method.steering, replace_fields(task.method, steering=None)
    assert steering is not None
    return steering.get_final_stage(state, task.stage, method, end.point)


def _mask_finished(retry: _Attempt) -> Progress:
    """Set `status` to INVALID where `again` is False, so that the driver skips those runs."""
    status = jnp.where(retry.again, retry.progress.status, Status.INVALID)
    return retry.progress._replace(status=status)


def _review_attempt(steering: Steering, stage: Stage, retry: _Attempt, end: Progress) -> _Attempt:
    attempted = retry.states.current
    state, again, undo = steering.review(attempted, stage, end.point, end.status)
    again &= (end.status != Status.RUNNING) & (end.status != Status.INVALID)  # RUNNING: cancelled
    reverted = retry.progress._replace(steps=end.steps)
    progress = select(again & undo, reverted, end)
    updated = _Attempt(progress, _ScheduleStates(state, attempted), again)
    return select(retry.again, updated, retry)


def _run_attempts(
    driver: Driver,
    task: StageTask,
    progress: Progress,
    states: _ScheduleStates,
    previous: Point | None,
    loops: Loops,
) -> tuple[Progress, _ScheduleStates]:
    """Run one stage, with as many attempts as the method's `steering` requests for each run."""
    steering = task.method.steering
    if steering is None:
        return driver.minimise(task, progress, previous), states

    def adjust_task(state: ScheduleState) -> StageTask:
        method = replace_fields(task.method, steering=None)
        return StageTask(*steering.adjust(state, task.stage, method))

    if not steering.REPEATS:
        return driver.minimise(adjust_task(states.current), progress, previous), states

    def run_attempt(retry: _Attempt) -> _Attempt:
        end = driver.minimise(adjust_task(retry.states.current), _mask_finished(retry), previous)
        return driver.map_runs(_review_attempt, steering, task.stage, retry, end)

    # The rows that pad a chunk are never stepped, so they must not request attempts.
    is_run = jnp.arange(progress.status.size).reshape(progress.status.shape) < driver.runs
    first = _Attempt(progress, states, is_run & (progress.status < Status.DIVERGED))
    last = loops.while_loop(lambda retry: retry.again.any(), run_attempt, first)
    return last.progress, last.states


def _needs_restart(task: StageTask, end: Progress, attempt: Array) -> Array:
    is_unconverged = task.method.needs_restart(task.stage, end.point, end.carry, attempt)
    return is_unconverged & (end.status == Status.BUDGET_SPENT)


def _run_with_restarts(
    driver: Driver,
    run_schedule: Callable[[Array | int, _StageCarry], _StageCarry],
    last_task: StageTask,
    initial: _StageCarry,
    loops: Loops,
) -> _StageCarry:
    """Run all stages from `initial`, and again for the runs that `needs_restart` selects.

    The steps of all attempts add up.
    """
    if not last_task.method.max_restarts:
        return run_schedule(0, initial)

    def run_attempt(attempt: Array, state: tuple[_StageCarry, Array]) -> tuple[_StageCarry, Array]:
        (end, states, points), is_pending = state
        # The driver skips a run whose status is INVALID.
        skipped = end._replace(status=jnp.full_like(end.status, Status.INVALID))
        start = driver.map_runs(select, is_pending, initial[0]._replace(steps=end.steps), skipped)
        new_end, new_states, new_points = run_schedule(attempt, (start, *initial[1:]))
        end, states = driver.map_runs(select, is_pending, (new_end, new_states), (end, states))
        if points is not None and new_points is not None:
            point_axes = range(1 + is_pending.ndim, points.ndim)
            points = select(jnp.expand_dims(is_pending, (0, *point_axes)), new_points, points)
        frozen = jax.lax.stop_gradient((last_task, end))
        is_pending &= driver.map_runs(_needs_restart, *frozen, attempt)
        return (end, states, points), is_pending

    state = initial, initial[0].status < Status.DIVERGED
    count = last_task.method.max_restarts + 1
    return loops.restart_loop(count, lambda state: state[1].any(), run_attempt, state)[0]


def run_stages(
    driver: Driver,
    job: Job,
    stages: int | Array,
    keep_stages: bool = False,
    loops: Loops = _TRACED_LOOPS,
) -> tuple[Progress, Array | None, Stage | None]:
    """Run any warm start, then the first `stages` stages of a job cast to its working dtype.

    Returns:
        The final progress; with `keep_stages`, the end point of every stage, stage axis first; and
        the stage on which to classify each run, or None if that is the schedule's last stage.
    """
    problem = job.problem.select_stage(0)
    if (first_job := job.warm_start_job) is None:
        progress = driver.map_runs(_init_progress, problem, job.starts, job.previous)
    else:
        end, _, last_stage = run_stages(driver, first_job, first_job.stages, loops=loops)
        if last_stage is None:
            last_problem = first_job.problem.select_stage(first_job.stages - 1)
            last_stage = Stage(last_problem, first_job.schedule[..., -1])
        progress = driver.map_runs(_continue_warm_start, problem, last_stage, end)
        job = job._replace(method=replace_fields(job.method, warm_start=None), previous=None)
    parameters = jax.tree.map(lambda leaf: jnp.atleast_1d(leaf).T, (job.schedule, job.method))

    def get_task(k: Array | int) -> StageTask:
        mu, method = jax.tree.map(lambda leaf: leaf[0] if len(leaf) == 1 else leaf[k], parameters)
        return StageTask(Stage(job.problem.select_stage(k), mu), method)

    def run_stage(attempt: Array | int, k: Array, loop: _StageCarry) -> _StageCarry:
        progress, states, points = loop
        task = get_task(k)
        if job.method.max_restarts:
            task = task._replace(method=task.method.scale_budget(attempt))
        last_point = None if previous is None else select(k == 0, previous, progress.point)
        progress, states = _run_attempts(driver, task, progress, states, last_point, loops)
        if points is not None:
            points = points.at[k].set(driver.map_runs(unpack_point, problem, progress.point))
        return progress, states, points

    previous = None if job.previous is None else driver.map_runs(_pack_point, problem, job.previous)
    points = jnp.zeros((job.stages, *job.starts.shape), job.starts.dtype) if keep_stages else None
    first, states = get_task(0), _ScheduleStates((), ())
    if job.method.CARRIES:
        progress = progress._replace(carry=driver.map_runs(_init_carry, first, progress))
    if job.method.steering is not None:
        states = driver.map_runs(_init_states, first.method.steering, first.stage, progress)

    def run_schedule(attempt: Array | int, loop: _StageCarry) -> _StageCarry:
        return loops.fori_loop(0, stages, functools.partial(run_stage, attempt), loop)

    progress, states, points = _run_with_restarts(
        driver, run_schedule, get_task(stages - 1), (progress, states, points), loops
    )
    final_stage = None
    # Runs that are ranked against each other must be classified on the same function.
    if job.method.steering is not None and not problem.judge.compares_runs:
        final_stage = driver.map_runs(
            _get_final_stage, get_task(stages - 1), states.attempted, progress
        )
    return progress._replace(carry=()), points, final_stage
