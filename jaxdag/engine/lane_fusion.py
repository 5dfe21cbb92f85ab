"""Two ways to apply a function to every lane.

A leaf has the lanes on its first axis. A value that all lanes share is stored once: a scalar as it
is, and an array with a first axis of length one.
"""

import collections
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxdag.engine import window_order

_Slot = tuple[str, int]


def get_lane_shapes[Tree](lanes: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), lanes)


def to_shared_leaf(leaf: Array) -> Array:
    """Convert one run's value to a leaf that all lanes share."""
    return leaf[None] if leaf.ndim else leaf


def is_shared(leaf: Array, lanes: int) -> bool:
    return leaf.ndim == 0 or len(leaf) < lanes


def vmap_lanes[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Apply `jax.vmap` over the lanes. Every leaf of the result has a value per lane."""

    def map_lanes(*arguments: PyTree[Array]) -> Result:
        lanes = max(len(leaf) for leaf in jax.tree.leaves(arguments) if leaf.ndim)

        def squeeze_shared(leaf: Array) -> Array:
            return leaf[0] if leaf.ndim and is_shared(leaf, lanes) else leaf

        axes = jax.tree.map(lambda leaf: None if is_shared(leaf, lanes) else 0, arguments)
        return jax.vmap(function, axes)(*jax.tree.map(squeeze_shared, arguments))

    return map_lanes


def fuse_lanes(function: Callable[..., Any]) -> Callable[..., Any]:
    """Do `vmap_lanes` as one vectorised loop on a CPU, for a function of scalars.

    Under `vmap`, XLA's CPU back end emits a loop per output, and each recomputes most of the
    others. It never splits the body of a variadic `lax.reduce_window`, so `function` is that body,
    with a window of one lane. Each slot of the operation has an operand, an initial value and a
    result of one dtype. They carry a per-lane argument, a shared argument and an output.
    """
    if not window_order.supports_left_fold():
        return vmap_lanes(function)

    def map_lanes(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        result_shapes = jax.eval_shape(function, *get_lane_shapes(arguments))
        shapes, result_structure = jax.tree.flatten(result_shapes)
        arrays = _assign_slots([leaf for leaf in leaves if leaf.ndim])
        scalars = _assign_slots([leaf for leaf in leaves if not leaf.ndim])
        result_slots = _assign_slots(shapes)

        def run_lane(initial: dict[_Slot, Array], lane: dict[_Slot, Array]) -> dict[_Slot, Array]:
            per_lane, shared = map(lane.get, arrays), map(initial.get, scalars)
            inputs = [next(per_lane if leaf.ndim else shared) for leaf in leaves]
            outputs = function(*jax.tree.unflatten(structure, inputs))
            return lane | dict(zip(result_slots, jax.tree.leaves(outputs), strict=True))

        def get_dummy_operand(dtype: str) -> Array:
            """Return an operand that is never read. An existing array costs nothing."""
            return arrays.get((dtype, 0), next(iter(arrays.values()))).astype(dtype)

        operands = {slot: get_dummy_operand(slot[0]) for slot in scalars | result_slots} | arrays
        initial = {slot: jnp.zeros((), slot[0]) for slot in operands} | scalars
        results = jax.lax.reduce_window(operands, initial, run_lane, window_dimensions=(1,))
        return jax.tree.unflatten(result_structure, [results[slot] for slot in result_slots])

    return map_lanes


def _assign_slots(values: list[Any]) -> dict[_Slot, Any]:
    counters: dict[str, Any] = collections.defaultdict(itertools.count)
    return {(value.dtype.name, next(counters[value.dtype.name])): value for value in values}
