"""The trajectory of one run, step by step, for plotting."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxdag.core import validation
from jaxdag.core.outcome import Status
from jaxdag.core.precision import cast
from jaxdag.core.schedule import ScheduleLike
from jaxdag.core.tree_linalg import Point
from jaxdag.engine.cancellation import CancellationFlag, get_cancellation_flag, raise_if_cancelled
from jaxdag.engine.devices import choose_workers
from jaxdag.engine.job import make_job
from jaxdag.engine.solve import Points
from jaxdag.engine.stages import Loops, Progress, StageTask, project_start, run_stages, unpack_point
from jaxdag.engine.stepping import ExitCondition, LoopState, step_until
from jaxdag.engine.user_code import trace_method
from jaxdag.learners.learner import Learner
from jaxdag.methods.base import Method, State
from jaxdag.methods.stateful_schedule import Steering
from jaxdag.methods.warm_start import map_methods
from jaxdag.problems.base import Problem
from jaxdag.single_run.homotopy import validate_single_run
from jaxdag.tracing import compilation
from jaxdag.tracing.traced_function import replace_fields

_POINTS_PER_CALL = 256
_get_jitted = functools.lru_cache(maxsize=16)(compilation.jit)


class Trajectory(NamedTuple):
    """The M points that one run visits."""

    point: Float[np.ndarray, "points ..."]
    """(M, ...): the start, inside the problem's domain, and the points after it."""
    stage: Int[np.ndarray, " points"]
    """(M,): the stage that each point belongs to. Those of a start learner come first."""
    mu: Float[np.ndarray, " points"]
    """(M,): its mu."""


@compilation.jit
def _record_points(
    task: StageTask, loop_state: LoopState[State], stride: int, flag: CancellationFlag
) -> tuple[LoopState[State], Array]:
    """Return the next points, `stride` steps apart, beginning with the current one."""

    def advance_stride(loop_state: LoopState[State], _: None) -> tuple[LoopState[State], Array]:
        until = ExitCondition(budget=stride)
        next_state = step_until(
            lambda loop_state: task.advance(*loop_state), loop_state, flag, until
        )
        return next_state, task.stage.problem.unpack(loop_state[0].point)

    return jax.lax.scan(advance_stride, loop_state, length=_POINTS_PER_CALL)


class _Recorder(NamedTuple):
    """The driver for a single run that records its points."""

    dense_steps: int
    stages: list[list[np.ndarray]]
    """The points of each stage so far, with those of all its attempts."""
    runs: int = 1

    # These loops are not traced, as the number of points is not known in advance.
    def fori_loop[Tree](
        self, first: int, end: int, body: Callable[[int, Tree], Tree], carry: Tree
    ) -> Tree:
        for k in range(first, end):
            self.stages.append([])
            carry = body(k, carry)
        return carry

    def while_loop[Tree](
        self, condition: Callable[[Tree], Array], body: Callable[[Tree], Tree], carry: Tree
    ) -> Tree:
        while condition(carry):
            carry = body(carry)
        return carry

    def restart_loop[Tree](
        self,
        count: int,
        condition: Callable[[Tree], Array],
        body: Callable[[int, Tree], Tree],
        carry: Tree,
    ) -> Tree:
        """Keep only the points of the last attempt."""
        first_index = len(self.stages)
        for attempt in range(count):
            del self.stages[first_index:]
            if not condition(carry := body(attempt, carry)):
                break
        return carry

    def map_runs[Tree](self, function: Callable[..., Tree], *arguments: object) -> Tree:
        return _get_jitted(function)(*arguments)

    def minimise(self, task: StageTask, progress: Progress, previous: Point | None) -> Progress:
        loop_state = self.map_runs(StageTask.init_state, task, progress, previous)
        points: list[Array] = []
        while loop_state[1] == Status.RUNNING:
            raise_if_cancelled()
            stride = 2 ** (len(points) * _POINTS_PER_CALL // self.dense_steps)
            loop_state, recorded = _record_points(task, loop_state, stride, get_cancellation_flag())
            points.append(recorded)
        final_point = self.map_runs(unpack_point, task.stage.problem, loop_state[0].point)
        self.stages[-1].extend(np.concatenate([*points, np.asarray(final_point)[None]]))
        return progress.with_stage_result(*loop_state)


def trajectory(
    problem: Problem,
    schedule: ScheduleLike | Steering | Learner,
    start: Points | None = None,
    method: Method | None = None,
    *,
    previous: Points | None = None,
    dense_steps: int = 2048,
) -> Trajectory:
    """Return the points that one run visits, with a flow's shortcuts disabled.

    Args:
        problem: The problem, with the parameters of one run.
        schedule: One mu, or one for each of K stages, or a `Learner`.
        start: One point. A learner has its own.
        method: Its parameters may be scalars or (K,). Default: as in `sweep`.
        previous: Heavy ball's point before the start. Default: the start, so zero velocity.
        dense_steps: Each stage records about this many first steps, then as many again at twice
            the spacing, and so on, so that millions of steps need little memory.

    Returns:
        The points as NumPy arrays, each with its stage and mu. Each stage ends as in `solve`.

    Example:
        >>> import jaxdag as jd
        >>> path = jd.trajectory(jd.Bivariate(0.5), [0.1, 0.01], [1, 0])
        >>> path.point[[0, -1]].round(2).tolist(), path.mu[[0, -1]].tolist()
        ([[1.0, 0.0], [0.48, 0.02]], [0.1, 0.01])
    """
    dense_steps = validation.validate_count(dense_steps, "dense_steps", 1, 10**8)
    job = validate_single_run(make_job(problem, schedule, start, method, previous, np.dtype(float)))
    full_method = map_methods(
        lambda m: replace_fields(m.without_shortcuts(), steering=m.steering), job.method
    )
    job = job._replace(method=trace_method(full_method, job.problem, float))
    stages: list[list[np.ndarray]] = []
    recorder, workers = _Recorder(dense_steps, stages), choose_workers(threads=1)
    loops = Loops(recorder.fori_loop, recorder.while_loop, recorder.restart_loop)
    inputs = job.chain[0].problem.select_stage(0), job.chain[0].starts
    used_start, _ = workers.call(lambda: recorder.map_runs(project_start, *cast(inputs, float)))
    workers.call(lambda: run_stages(recorder, cast(job, float), job.stages, loops=loops))

    points = np.array([np.asarray(used_start, float), *itertools.chain(*stages)])
    stage = np.append(0, np.repeat(np.arange(len(stages)), [len(rows) for rows in stages]))
    is_repeated = np.isclose(points[1:], points[:-1], rtol=0, atol=0, equal_nan=True)
    is_new = np.append(True, ~is_repeated.reshape(len(is_repeated), -1).all(axis=1))
    mus = np.concatenate([np.asarray(link.schedule, float) for link in job.chain])
    return Trajectory(points[is_new], stage[is_new], mus[stage[is_new]])
