"""A loop inside one GPU kernel.

XLA launches kernels for each loop iteration, and takes minutes to compile a hundred unrolled steps.
But it compiles a `lax.reduce_window` as one kernel, in which each thread loops over its window. So
each lane's values are broadcast along a window, and each application of the reducer is one step.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxdag.core.tree_linalg import select
from jaxdag.engine import window_order
from jaxdag.engine.lane_fusion import vmap_lanes

type _Operands = tuple[Array, PyTree, PyTree]


def repeat_in_kernel[Constants, State](
    step: Callable[[Constants, State], State], count: int, constants: Constants, state: State
) -> State:
    """Apply `state = step(constants, state)` `count` times in each lane, which has only scalars."""
    if not window_order.supports_left_fold():
        return jax.lax.fori_loop(0, count, lambda _, x: vmap_lanes(step)(constants, x), state)
    lane_count = len(jax.tree.leaves(state)[0])

    def broadcast_to_window(leaf: Array) -> Array:
        return jnp.broadcast_to(jnp.reshape(leaf, (-1, 1)), (lane_count, count))

    def reduce_step(accumulator: _Operands, element: _Operands) -> _Operands:
        (started, _, latest), (is_lane, constants, initial) = accumulator, element
        return started | is_lane, constants, step(constants, select(started, latest, initial))

    # The flag distinguishes a lane's values from the reduction's initial zeros.
    windows = jax.tree.map(broadcast_to_window, (True, constants, state))
    zeros = jax.tree.map(lambda leaf: jnp.zeros((), leaf.dtype), windows)
    # With an even number of results, XLA would give each thread several lanes, and spill them.
    padding = ((0, 1), (0, 0))
    _, _, last = jax.lax.reduce_window(windows, zeros, reduce_step, (1, count), padding=padding)
    return jax.tree.map(lambda leaf: leaf[:lane_count, 0], last)
