"""Many steps of a fixed budget, with one stopping test after all of them.

Testing a run after each step, and saving the point at which it ended, costs more than a cheap step.
A run with a fixed budget can end early only by diverging. So a block first takes unchecked steps,
and a lane that may have diverged is rolled back, to repeat them with tests.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxdag.core.outcome import Status
from jaxdag.core.tree_linalg import get_dtype, l1_norm, select
from jaxdag.engine.lane_fusion import fuse_lanes
from jaxdag.engine.stages import MAX_POINT_NORM, StageTask
from jaxdag.engine.stepping import LoopState
from jaxdag.methods.base import State
from jaxdag.methods.descent import Descent
from jaxdag.tracing import compilation

# Each step depends on the previous one. A processor overlaps the steps of different lanes only if a
# kernel is short, so more steps per kernel would be slower.
_STEPS_PER_KERNEL = 2
_STEPS_PER_ITERATION = 2 * _STEPS_PER_KERNEL
_MAX_ITERATIONS = 64  # Bounds the work that a rollback discards.

_UncheckedState = tuple[State, Array]
"""A state, and the sum of the L1 norms of the points that led to it."""


def can_run_unchecked(task: object) -> bool:
    """Return whether only its step count ends `task`. A forward-mode task is no `StageTask`."""
    method = task.method if isinstance(task, StageTask) else None
    if not isinstance(method, Descent) or type(method).done is not Descent.done:
        return False
    return method.has_fixed_budget and not method.is_synchronous


def run_unchecked_steps(task: StageTask, lanes: LoopState[State]) -> LoopState[State]:
    """Step a block until a run is near the end of its budget. No run ends."""
    assert isinstance(task.method, Descent)
    state, status = lanes
    running = status == Status.RUNNING
    remaining = jnp.min(task.method.steps - state.steps, where=running, initial=2**31 - 1)
    # A sweep's grid or distribution gives the budget as a float.
    count = jnp.minimum((remaining - 1) // _STEPS_PER_ITERATION, _MAX_ITERATIONS).astype(jnp.int32)

    def iterate(_: Array, carry: _UncheckedState) -> _UncheckedState:
        # Two kernels swap buffers between them, where one would need copies.
        return fuse_lanes(_take_steps)(task, fuse_lanes(_take_steps)(task, carry))

    initial = state, jnp.zeros_like(status, get_dtype(state.point))
    final = jax.lax.fori_loop(0, count, iterate, initial)
    return fuse_lanes(_commit_if_valid)(task, lanes, final), status


@compilation.jit
def _take_steps(task: StageTask, carry: _UncheckedState) -> _UncheckedState:
    state, norm_sum = carry
    for _ in range(_STEPS_PER_KERNEL):
        state = task.method.step(task.stage, state)
        norm_sum += l1_norm(state.point)
    return state, norm_sum


def _commit_if_valid(task: StageTask, before: LoopState[State], after: _UncheckedState) -> State:
    (state, status), (stepped, norm_sum) = before, after
    valid = (status == Status.RUNNING) & (task.method.done(task.stage, stepped) == Status.RUNNING)
    return select(valid & (norm_sum <= MAX_POINT_NORM), stepped, state)
