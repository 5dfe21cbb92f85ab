"""A method's steps as kernels over a block of lanes."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import Array

from jaxdag.core.outcome import Status
from jaxdag.core.tree_linalg import select
from jaxdag.engine.lane_fusion import fuse_lanes, get_lane_shapes, vmap_lanes
from jaxdag.engine.stages import Progress, StageTask
from jaxdag.engine.stepping import LoopState, StepFunction
from jaxdag.methods.base import State
from jaxdag.tracing import compilation
from jaxdag.tracing.jaxpr_analysis import count_scalar_operations


class Block(NamedTuple):
    """The lanes that are stepped together. Inside a kernel, it is one of those lanes."""

    task: StageTask
    state: State
    status: Array


# Both are jitted so that each is traced once, regardless of the call count and the block width.
@functools.partial(compilation.jit, static_argnums=1)
def advance_lane(lane: Block, steps: int) -> LoopState[State]:
    return lane.task.advance(lane.state, lane.status, steps)


@compilation.jit
def _try_fast_path(task: StageTask, progress: Progress) -> tuple[Progress, Array]:
    state, status = task.advance(*task.init_state(progress, None), fast_path=True)
    pending = status == Status.RUNNING
    return select(pending, progress, progress.with_stage_result(state, status)), pending


def count_step_operations(block: Block) -> int | None:
    return count_scalar_operations(lambda lane: advance_lane(lane, 1), get_lane_shapes(block))


def apply_twice[Form](step: StepFunction[Form]) -> StepFunction[Form]:
    """Compose `step` with itself: two kernels per iteration swap buffers, where one would copy."""
    return lambda loop_state: step(step(loop_state))


def build_block_step(
    task: StageTask, map_lanes: Callable[..., Callable[[Block], LoopState[State]]], step_count: int
) -> StepFunction[State]:
    """Return a function that takes `step_count` steps in every lane, mapped by `map_lanes`."""
    kernel = map_lanes(lambda lane: advance_lane(lane, step_count))

    def step(loop_state: LoopState[State]) -> LoopState[State]:
        state, status = loop_state
        if hasattr(state, "clock") and task.method.is_synchronous:
            # LLVM hoists the work on a shared scalar out of the loop over lanes.
            clock = jax.tree.map(lambda leaf: leaf[0] if leaf.ndim == 1 else leaf, state.clock)
            state = state._replace(clock=clock)
        return kernel(Block(task, state, status))

    return step


def run_fast_path(task: StageTask, progress: Progress) -> tuple[Progress, Array]:
    """Return the progress after the fast path, and a mask of the lanes that it did not finish."""
    fusible = count_scalar_operations(_try_fast_path, *get_lane_shapes((task, progress)))
    return (fuse_lanes if fusible else vmap_lanes)(_try_fast_path)(task, progress)
