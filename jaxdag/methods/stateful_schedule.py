"""Schedules that set more than mu, and that may depend on a run's results."""

from typing import ClassVar, NamedTuple

from jax import Array
from jaxtyping import PyTree

from jaxdag.core.schedule import ScheduleLike
from jaxdag.core.tree_linalg import Point
from jaxdag.core.validation import Validated
from jaxdag.problems.base import Stage

type ScheduleState = PyTree[Array]
"""A schedule's state for one run."""


class Review(NamedTuple):
    """A schedule's decision after one attempt at a stage.

    Attributes:
        memory: The schedule's next state.
        again: Whether the stage is attempted again.
        undo: If so, whether the next attempt begins at this one's start point, not its end point.

    Example:
        >>> import jaxdag as jd
        >>> jd.schedules.Review(memory=(), again=True, undo=False).again
        True
    """

    memory: ScheduleState
    again: Array
    undo: Array


class Steering(Validated):
    """A schedule with a state for each run. A subclass overrides `adjust`, and may override more.

    Its parameters are batched like a method's: a scalar, one per stage, or (N, 1) for one per run.
    API functions extract `mu`, and store the rest as the method's `steering`.

    Args:
        mu: Any plain schedule.

    Example:
        >>> import jaxdag as jd
        >>> class Halved(jd.schedules.Steering):
        ...     def adjust[M](self, memory, stage, method):
        ...         return stage._replace(mu=stage.mu / 2), method
        >>> jd.solve(jd.Bivariate(0.5), Halved(0.02), [1, 0]).point.round(2)
        array([[0.48, 0.02]])
    """

    mu: ScheduleLike

    REPEATS: ClassVar[bool] = False
    """Whether `review` is called after each attempt at a stage."""
    EXPECTED_ATTEMPTS: ClassVar[int] = 1
    """The typical number of attempts per stage, from which the engine estimates a job's cost."""

    def init(self, stage: Stage, point: Point) -> ScheduleState:
        """Return one run's state before its first stage."""
        return ()

    def adjust[M](self, memory: ScheduleState, stage: Stage, method: M) -> tuple[Stage, M]:
        """Return the stage to minimise next, and the method for it.

        It must be elementwise, as each parameter may have the runs on its first axis.
        """
        return stage, method

    def review(self, memory: ScheduleState, stage: Stage, end: Point, status: Array) -> Review:
        """Assess one run's attempt, which ended with `status`. `stage` is not adjusted."""
        raise NotImplementedError

    def get_final_stage(
        self, memory: ScheduleState, stage: Stage, method: object, end: Point
    ) -> Stage:
        """Return the stage that defines a run's outcome and value, given its final `memory`."""
        return self.adjust(memory, stage, method)[0]
