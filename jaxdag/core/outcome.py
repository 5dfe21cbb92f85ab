"""The outcome of a run and the status of a stage."""

from enum import IntEnum


class Outcome(IntEnum):
    """The label of a run. DIVERGED, UNFINISHED and INVALID are failures, and never a basin.

    Example:
        >>> import jaxdag as jd
        >>> jd.Outcome(1).name
        'SPURIOUS'
    """

    GLOBAL = 0
    SPURIOUS = 1
    SADDLE = 2
    DIVERGED = 3
    """The point exceeded 1e12, or it or g became NaN."""
    UNFINISHED = 4
    """The step limit was reached, or a flow was still moving when its gradient vanished."""
    INVALID = 5
    """An input of this run was not finite, or was outside its range."""
    UNRANKED = 6
    """The run did not fail, but its basin could not be determined."""


OUTCOME_NAMES = [outcome.name.lower() for outcome in Outcome]
FAILURES = [Outcome.DIVERGED, Outcome.UNFINISHED, Outcome.INVALID]


class Status:
    """The status of a stage. Python integers are weakly typed, so they keep an array's dtype."""

    RUNNING = -1
    CONVERGED = 0
    BUDGET_SPENT = 1
    SADDLE = Outcome.SADDLE.value
    DIVERGED = Outcome.DIVERGED.value
    UNFINISHED = Outcome.UNFINISHED.value
    INVALID = Outcome.INVALID.value
