"""A stage's Jacobian by forward mode, in constant memory for any number of steps.

Under `vmap`, the runs become lanes of the engine's step kernel.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from jaxdag.core.tree_linalg import Point
from jaxdag.engine.cancellation import CancellationFlag
from jaxdag.engine.devices import select_backend
from jaxdag.engine.kernels import Block
from jaxdag.engine.lane_fusion import to_shared_leaf
from jaxdag.engine.plan import stagger_width
from jaxdag.engine.stages import Progress, StageTask
from jaxdag.engine.stepping import ExitCondition, LoopState, step_until
from jaxdag.methods.base import Carry, State, get_carry
from jaxdag.tracing import compilation

Inputs = tuple[StageTask, Progress, Point | None]
"""The arguments of `StageTask.init_state`."""
type Tangents = PyTree[Array | None]
"""A tangent of `Inputs`, with None for each leaf that is not differentiated."""
Pushforward = Callable[[Tangents], tuple[Point, Carry]]
"""The linear map from such tangents to those of the stage's final point and carry."""

# Jitted so that the directions share one trace.
_init_state = compilation.jit(lambda inputs: inputs[0].init_state(*inputs[1:]))
_advance = compilation.jit(StageTask.advance, static_argnums=3)


def run_to_end(
    task: StageTask | _TaskWithTangents, loop_state: LoopState[Any], flag: CancellationFlag
) -> LoopState[Any]:
    return step_until(lambda carry: task.advance(*carry), loop_state, flag, ExitCondition())


class _TaskWithTangents(NamedTuple):
    """A task and its tangent per direction. Its state pairs the method's state with tangents."""

    task: StageTask
    tangents: list[Tangents]

    def advance(self, pair: tuple[State, Any], status: Array, steps: int = 1) -> tuple[Any, Array]:
        def advance_state(task: StageTask, state: State) -> Any:
            return _advance(task, state, status, steps)

        directions = zip(self.tangents, pair[1], strict=True)
        jvps = [eqx.filter_jvp(advance_state, (self.task, pair[0]), d) for d in directions]
        return _merge_jvps(jvps)


def _merge_jvps(results: list[Any]) -> tuple[Any, Array]:
    """Merge JVPs into one state, its tangent per direction with explicit zeros, and one status."""
    state, status = results[0][0]
    zeros = jax.tree.map(jnp.zeros_like, eqx.filter(state, eqx.is_inexact_array))
    return (state, [eqx.combine(tangent, zeros) for _, (tangent, _) in results]), status


def _generate_basis(tangents: Tangents) -> Iterator[Tangents]:
    """Yield a unit tangent for each differentiated scalar, with None in the other leaves."""
    leaves, structure = jax.tree.flatten(tangents)
    for index, leaf in enumerate(leaves):
        for unit in jnp.eye(leaf.size, dtype=leaf.dtype):
            basis = [unit.reshape(leaf.shape) if i == index else None for i in range(len(leaves))]
            yield jax.tree.unflatten(structure, basis)


def linearize(
    inputs: Inputs, tangents: Tangents, flag: CancellationFlag
) -> tuple[State, Array, Pushforward]:
    """Return the final state and status, and the linear map for the structure of `tangents`."""
    directions = list(_generate_basis(tangents))
    loop_state = _merge_jvps([eqx.filter_jvp(_init_state, (inputs,), (d,)) for d in directions])
    task = _TaskWithTangents(inputs[0], [direction[0] for direction in directions])
    (state, columns), status = _run_with_tangents(task, loop_state, flag)

    def push_forward(tangents: Tangents) -> tuple[Point, Carry]:
        weights = ravel_pytree(tangents)[0]
        return jax.tree.map(
            lambda *entries: sum(w * entry for w, entry in zip(weights, entries, strict=True)),
            *((column.point, get_carry(column)) for column in columns),
        )

    return state, status, push_forward


_run_with_tangents = jax.custom_batching.custom_vmap(run_to_end)


@_run_with_tangents.def_vmap
def _run_as_block(
    run_count: int,
    batched: list[PyTree[bool]],
    task: PyTree,
    loop_state: LoopState[Any],
    flag: CancellationFlag,
) -> tuple[LoopState[Any], PyTree[bool]]:
    width, backend = stagger_width(run_count), select_backend(jax.default_backend())

    def to_lanes(leaf: Array, is_batched: bool) -> Array:
        if not is_batched:
            return jnp.broadcast_to(leaf, (width, *leaf.shape))
        return jnp.pad(leaf, [(0, width - run_count)] + [(0, 0)] * (leaf.ndim - 1), "edge")

    def to_lanes_or_shared(leaf: Array, is_batched: bool) -> Array:
        return to_lanes(leaf, is_batched) if is_batched else to_shared_leaf(leaf)

    task = jax.tree.map(to_lanes_or_shared, task, batched[0])
    loop_state = jax.tree.map(to_lanes, loop_state, batched[1])
    final = backend.step_without_unrolling(Block(task, *loop_state), flag, ExitCondition())
    return jax.tree.map(lambda leaf: leaf[:run_count], final), jax.tree.map(lambda _: True, final)
