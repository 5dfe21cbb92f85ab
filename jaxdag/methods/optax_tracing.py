"""Tracing and analysis of an optax optimiser's `init` and `update`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jaxtyping import ArrayLike, Int

from jaxdag.core import tree_linalg
from jaxdag.core.tree_linalg import Point
from jaxdag.core.validation import is_traced
from jaxdag.tracing.jaxpr_analysis import find_dependencies, is_elementwise
from jaxdag.tracing.jaxpr_fingerprint import TracedProgram
from jaxdag.tracing.traced_function import TracedFunction, replace_fields

Leaves = list[Array]
"""The leaves of an optimiser's state."""


class TracedOptimizer(eqx.Module):
    """An optimiser's traced `init` and `update`."""

    init: TracedFunction
    update: TracedFunction | None
    """None for an optimiser that calls g itself, as a line search does."""
    _program: TracedProgram | None = eqx.field(static=True)
    """Such an optimiser's update with a placeholder for g, which serves as its fingerprint."""
    is_noisy: bool = eqx.field(static=True)
    is_elementwise: bool = eqx.field(static=True, default=False)
    """If True, it takes packed points. If False, it takes the user's array."""
    is_clock: tuple[bool, ...] = eqx.field(static=True, default=())
    """For each state leaf, whether it depends only on itself, as Adam's `count` does."""

    def step(
        self, gradient: Point, leaves: Leaves, point: Point, g: Callable[[Point], Array]
    ) -> tuple[Point, Leaves]:
        """Return the update of `point`, and the next state leaves."""
        if self._program is not None:
            return self._program.function(gradient, leaves, point, g(point), g=g)
        assert self.update is not None
        return self.update(gradient, leaves, point, g(point))


def trace_optimizer(optimizer: Any, array: ShapeDtypeStruct, point: Point) -> TracedOptimizer:
    """Trace `optimizer` on the packed `point` if it is elementwise, and otherwise on `array`."""
    try:
        traced = _trace_on_point(optimizer, array)
    except Exception as error:  # Optimisers raise different exceptions for a missing argument.
        name = getattr(optimizer.update, "__qualname__", type(optimizer).__name__).split(".")[0]
        raise ValueError(
            f"the optimizer {name} cannot work here. It must update one "
            "array from its gradient, and may ask for value, grad and value_fn. It raised "
            f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        ) from error
    if traced.is_noisy and not any(map(_is_key, traced.init.results)):
        raise ValueError(
            "the optimizer draws random numbers, but its state holds no key, so all runs would get "
            "the same noise. Keep the key in its state, as optax.add_noise does"
        )
    if traced.update is None:
        return traced
    constants, structure = jax.tree.flatten(traced)
    trace_packed = _trace_packed.__wrapped__ if is_traced(constants) else _trace_packed
    return trace_packed(structure, tuple(constants), array, point) or traced


@functools.lru_cache(maxsize=8)
def _trace_packed(
    structure: Any, constants: tuple[float, ...], array: ShapeDtypeStruct, point: Point
) -> TracedOptimizer | None:
    """Return the optimiser traced on the packed `point`, or None if it would differ there."""
    traced, value = jax.tree.unflatten(structure, constants), ShapeDtypeStruct((), array.dtype)
    with jax.enable_x64(True):
        if not is_elementwise(_run_first_step, traced, array, value):
            return None
        # One that reads the array's shape fails on the packed point, or has other constants there.
        try:
            packed = _trace_on_point(traced.init._program.function.args[0], point)
        except TypeError, ValueError, IndexError:
            return None
        if packed.update is None or packed.update._program.floats != traced.update._program.floats:
            return None
        is_clock = _find_clock_leaves(packed, point, value)
        return replace_fields(packed, is_elementwise=True, is_clock=is_clock)


def _run_first_step(traced: TracedOptimizer, array: Array, value: Array) -> tuple[Point, Leaves]:
    return traced.step(array, traced.init(array), array, lambda _: value)


def _find_clock_leaves(
    traced: TracedOptimizer, point: Point, value: ShapeDtypeStruct
) -> tuple[bool, ...]:
    """Return `is_clock`. It is empty unless the leaves are scalars, which step in one kernel."""
    if any(leaf.ndim for leaf in jax.tree.leaves(point)):
        return ()

    def step_leaves(leaves: Leaves, point: Point, value: Array) -> Leaves:
        return traced.step(point, leaves, point, lambda _: value)[1]

    init_inputs = find_dependencies(lambda point: traced.init(point), point)
    step_inputs = find_dependencies(step_leaves, traced.init.results, point, value)
    return tuple(
        not init_inputs[leaf] and step_inputs[leaf] == {leaf} for leaf in range(len(step_inputs))
    )


class _NeedsFunctionError(Exception):
    """Raised when an optimiser calls g during tracing."""


def _reject_call(*_: Any, **__: Any) -> Array:
    raise _NeedsFunctionError


def _trace_on_point(optimizer: Any, point: Point) -> TracedOptimizer:
    init = TracedFunction.trace(functools.partial(_call_init, optimizer), point, only_last=0)
    value = ShapeDtypeStruct((), tree_linalg.get_dtype(point))
    examples = point, init.results, point, value
    try:
        # Each constant made an argument slows a step. The last of a leaf is the learning rate.
        update = TracedFunction.trace(
            functools.partial(_update_leaves, optimizer), *examples, only_last=2
        )
    except _NeedsFunctionError:
        search = functools.partial(_update_leaves, optimizer, g=tree_linalg.squared_norm)
        program, _ = TracedProgram.trace(search, examples)
        return TracedOptimizer(init, None, program, program.is_random)
    return TracedOptimizer(init, update, None, update._program.is_random)


def _call_init(optimizer: Any, point: Point) -> Leaves:
    return [jnp.asarray(leaf) for leaf in jax.tree.leaves(optimizer.init(point))]


def _update_leaves(
    optimizer: Any,
    gradient: Point,
    leaves: Leaves,
    point: Point,
    value: Array,
    g: Callable[[Point], Array] = _reject_call,
) -> tuple[Point, Leaves]:
    structure = jax.tree.structure(jax.eval_shape(lambda point: optimizer.init(point), point))
    state = jax.tree.unflatten(structure, leaves)
    update, state = _call_update(optimizer, (gradient, state, point), value, g)
    if jax.tree.map(jnp.shape, update) != jax.tree.map(jnp.shape, point):
        raise ValueError(
            "its update has another shape than the point, as with per-example gradients"
        )

    def cast_like(new: Array, old: Array) -> Array:
        return jnp.broadcast_to(jnp.asarray(new, old.dtype), old.shape)

    return jax.tree.map(cast_like, (update, jax.tree.leaves(state)), (point, leaves))


def _call_update(
    optimizer: Any, arguments: tuple[Any, ...], value: Array, g: Callable[..., Array]
) -> Any:
    """Try each set of extra arguments, as optimisers do not declare which they need or forbid."""
    errors = []
    for extras in ({"value": value, "grad": arguments[0], "value_fn": g}, {}, {"obj_fn": g}):
        try:
            return optimizer.update(*arguments, **extras)
        except (TypeError, ValueError) as error:
            errors.append(error)
    raise next((error for error in errors if "keyword" not in str(error)), errors[0])


def _is_key(leaf: Array | ShapeDtypeStruct) -> bool:
    is_legacy = leaf.dtype == np.uint32 and leaf.shape[-1:] == (2,)
    return is_legacy or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


class NoiseStream(NamedTuple):
    """The uint32 values that are folded into an optimiser's key, to differ by run and stage."""

    seed: tuple[ArrayLike, ArrayLike]
    run: tuple[ArrayLike, ArrayLike] = (np.uint32(0), np.uint32(0))
    stage: ArrayLike = np.uint32(0)

    @classmethod
    def with_seed(cls, seed: int) -> NoiseStream:
        return cls(_split_int64(np.int64(seed)))

    def with_indices(self, index: Int[np.ndarray | Array, "*runs"], stages: int) -> NoiseStream:
        return NoiseStream(
            self.seed, _split_int64(index[..., None]), np.arange(stages, dtype=np.uint32)
        )

    def fold_into(self, leaves: Leaves) -> Leaves:
        def fold(key: Array) -> Array:
            if key.ndim > (key.dtype == np.uint32):
                return jax.vmap(fold)(key)
            return functools.reduce(jax.random.fold_in, jax.tree.leaves(self), key)

        return [fold(leaf) if _is_key(leaf) else leaf for leaf in leaves]


def _split_int64(number: Any) -> tuple[ArrayLike, ArrayLike]:
    return (number >> 32).astype(np.uint32), number.astype(np.uint32)
