"""The loop that steps a run, or a block of runs, until they finish."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdag.core.outcome import Status
from jaxdag.engine.cancellation import CancellationFlag

type LoopState[Form] = tuple[Form, Array]
"""The state of some runs, in any representation, and their `Status`."""
type StepFunction[Form] = Callable[[LoopState[Form]], LoopState[Form]]


class ExitCondition(NamedTuple):
    """When to leave the loop although runs are still active. By default, never."""

    max_active_count: ArrayLike = 0
    """Exit once at most this many runs are active."""
    budget: ArrayLike | None = None
    """Also exit once the total cost of the iterations reaches this value."""
    cost: Callable[[Array], ArrayLike] = lambda active_count: 1
    """The cost of an iteration, from the number of runs that are active after it."""


def step_until[Form](
    step: StepFunction[Form], state: LoopState[Form], flag: CancellationFlag, until: ExitCondition
) -> LoopState[Form]:
    """Apply `step` until all runs have finished, `until` is met, or `flag` is set."""

    def iterate(loop: tuple[LoopState[Form], Array, Array]) -> tuple[LoopState[Form], Array, Array]:
        state, _, cost = loop
        state = step(state)
        active = _count_active(state)
        return state, active, cost + until.cost(active)

    def should_continue(loop: tuple[LoopState[Form], Array, Array]) -> Array:
        _, active, cost = loop
        in_budget = True if until.budget is None else cost < until.budget
        return (active > until.max_active_count) & in_budget & flag.should_continue(active + cost)

    initial = state, _count_active(state), jnp.int32(0)
    return jax.lax.while_loop(should_continue, iterate, initial)[0]


def step_until_with_fused_test[Form](
    step: StepFunction[Form], state: LoopState[Form], until: ExitCondition
) -> LoopState[Form]:
    """Do `step_until` on a GPU, where summing the costs would add a kernel launch per iteration.

    Its iterations are so long that it exits once a single one costs half of `until.budget`.
    """

    def test_exit(state: LoopState[Form]) -> tuple[LoopState[Form], Array]:
        active = _count_active(state)
        in_budget = True if until.budget is None else jnp.less(2 * until.cost(active), until.budget)
        return state, (active > until.max_active_count) & in_budget

    def iterate(loop: tuple[LoopState[Form], Array]) -> tuple[LoopState[Form], Array]:
        return test_exit(step(loop[0]))  # In the loop body, the test is fused with the count.

    return jax.lax.while_loop(lambda loop: loop[1], iterate, test_exit(state))[0]


def _count_active[Form](state: LoopState[Form]) -> Array:
    return jnp.sum(state[1] == Status.RUNNING, dtype=jnp.int32)
