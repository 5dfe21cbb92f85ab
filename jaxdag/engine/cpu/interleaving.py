"""Apply a function of small matrices to lanes that lie on the last axis of each array.

Under `vmap` the lanes come first, so XLA's innermost loops run along the rows of a small matrix,
which are too short for vector instructions. Here they run along the lanes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jaxtyping import PyTree

from jaxdag.tracing.compilation import call_in_one_kernel
from jaxdag.tracing.jaxpr_analysis import ELEMENTWISE, REDUCTIONS
from jaxdag.tracing.jaxpr_interpreter import (
    bind_equation,
    interpret_jaxpr,
    list_equations,
    split_scan_inputs,
)

_MAX_TERMS = 32  # In an unrolled sum.
_FUSIBLE_PRIMITIVES = ELEMENTWISE | {
    *("broadcast_in_dim", "concatenate", "dynamic_slice", "reshape", "slice", "squeeze", "unstack")
}


class _Value(NamedTuple):
    array: Array
    has_lanes: bool = True


def move_lanes_last[Tree](tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1) if leaf.ndim else leaf, tree)


def move_lanes_first[Tree](tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0) if leaf.ndim else leaf, tree)


def call_interleaved[Tree](function: Callable[[PyTree], Tree], argument: PyTree) -> Tree:
    """Compute `vmap_lanes(function)(argument)`, with the lane axis last in argument and result."""
    leaves = jax.tree.leaves(argument)
    lanes = max(leaf.shape[-1] for leaf in leaves if leaf.ndim)

    def wrap_leaf(leaf: Array) -> _Value:
        if leaf.shape[-1:] == (lanes,):
            return _Value(leaf)
        return _Value(leaf.reshape(leaf.shape[:-1]), has_lanes=False)

    lane = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[:-1], leaf.dtype), argument)
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(lane)
    results = _Interleaver(lanes).evaluate(traced, [wrap_leaf(leaf) for leaf in leaves])
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


class _Interleaver(NamedTuple):
    lanes: int

    def evaluate(self, traced: core.ClosedJaxpr, arguments: Sequence[_Value]) -> list[Array]:
        def wrap_constant(value: Any, aval: Any) -> _Value:
            return _Value(jnp.asarray(value, aval.dtype), has_lanes=False)

        return list(
            map(self.broadcast, interpret_jaxpr(traced, arguments, self.apply, wrap_constant))
        )

    def broadcast(self, value: _Value, shape: Sequence[int] | None = None) -> Array:
        """Return `value` broadcast to `(*shape, lanes)`."""
        array = value.array if value.has_lanes else value.array[..., None]
        shape = array.shape[:-1] if shape is None else shape
        return jnp.broadcast_to(array, (*shape, self.lanes))

    def apply(self, equation: core.JaxprEqn, inputs: list[_Value]) -> list[_Value]:
        if equation.primitive.name == "xla_metadata_value":  # It marks a call that is inlined here.
            return inputs
        if any(value.has_lanes for value in inputs):
            return [_Value(result) for result in self.apply_batched(equation, inputs)]
        results = bind_equation(equation, [value.array for value in inputs])
        return [_Value(result, has_lanes=False) for result in results]

    def apply_batched(self, equation: core.JaxprEqn, inputs: list[_Value]) -> list[Array]:
        """Use a rule where `vmap` would move the lane axis first or be slow, else use `vmap`."""
        name, params, first = equation.primitive.name, equation.params, inputs[0].array
        shapes = [getattr(result.aval, "shape", ()) for result in equation.outvars]
        if name in ELEMENTWISE:
            return bind_equation(equation, [self.broadcast(value, shapes[0]) for value in inputs])
        if name == "broadcast_in_dim":
            axes = (*params["broadcast_dimensions"], len(shapes[0]))
            return [lax.broadcast_in_dim(first, (*shapes[0], self.lanes), axes)]
        if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
            return [first.reshape(*shapes[0], self.lanes)]
        if name == "concatenate":
            return bind_equation(equation, [self.broadcast(value) for value in inputs])
        if name == "dynamic_slice" and not any(start.has_lanes for start in inputs[1:]):
            starts = [start.array for start in inputs[1:]]
            return [lax.dynamic_slice(first, [*starts, 0 * starts[0]], (*shapes[0], self.lanes))]
        if name in REDUCTIONS and first.size:
            for axis in sorted(params["axes"], reverse=True):
                first = _reduce_rows(REDUCTIONS[name], jnp.moveaxis(first, axis, 0))
            return [first]
        if name == "dot_general" and _is_simple_product(equation):
            return [_multiply_operands(equation, *map(self.broadcast, inputs))]
        if name == "scan":
            return self.scan(equation, inputs)
        in_axes = [-1 if value.has_lanes else None for value in inputs]
        mapped = jax.vmap(lambda *arrays: bind_equation(equation, arrays), in_axes, out_axes=-1)
        return mapped(*(value.array for value in inputs))

    def scan(self, equation: core.JaxprEqn, inputs: list[_Value]) -> list[Array]:
        constants, carried, scanned = split_scan_inputs(equation, inputs)
        body = equation.params["jaxpr"]

        def scan_body(carry: list[Array], arrays: list[Array]) -> tuple[list[Array], list[Array]]:
            rows = [value._replace(array=row) for value, row in zip(scanned, arrays, strict=True)]
            results = self.evaluate(body, [*constants, *map(_Value, carry), *rows])
            return results[: len(carry)], results[len(carry) :]

        def run_scan() -> tuple[Array, ...]:
            last, stacked = lax.scan(
                scan_body,
                [self.broadcast(value) for value in carried],
                [value.array for value in scanned],
                length=equation.params["length"],
                reverse=equation.params["reverse"],
            )
            return *last, *stacked

        names = {operation.primitive.name for operation in list_equations(body)}
        return list(call_in_one_kernel(run_scan) if names <= _FUSIBLE_PRIMITIVES else run_scan())


def _is_simple_product(equation: core.JaxprEqn) -> bool:
    """Return whether `equation` multiplies two vectors, or two small matrices, of one dtype."""
    (axes, _), (batch, _) = equation.params["dimension_numbers"]
    types: list[Any] = [value.aval for value in (*equation.invars, *equation.outvars)]
    left, right, result = types
    if batch or len(axes) != 1 or not left.size or not left.dtype == right.dtype == result.dtype:
        return False
    if result.dtype == bool:  # `lax.add` does not accept booleans.
        return False
    is_small = left.shape[axes[0]] <= _MAX_TERMS
    return left.ndim == right.ndim == 1 or (left.ndim == right.ndim == 2 and is_small)


def _multiply_operands(equation: core.JaxprEqn, left: Array, right: Array) -> Array:
    """Multiply vectors, or matrices as a sum of outer products, which XLA fuses into one loop."""
    if left.ndim == 2:
        return _reduce_rows(lax.add_p, left * right)
    ((left_axis,), (right_axis,)), _ = equation.params["dimension_numbers"]
    # Without the barriers, XLA would recompute each factor and the product at every use.
    left, right = lax.optimization_barrier((left, right))
    columns, rows = _unstack_axis(left, left_axis), _unstack_axis(right, right_axis)
    terms = [column[:, None] * row[None] for column, row in zip(columns, rows, strict=True)]
    return lax.optimization_barrier(functools.reduce(lax.add, terms))


def _reduce_rows(combine: core.Primitive, array: Array) -> Array:
    """Reduce the first axis by unrolling, since XLA's reduction would take one lane at a time."""
    if len(array) <= _MAX_TERMS:
        return lax.optimization_barrier(functools.reduce(combine.bind, _unstack_axis(array, 0)))
    groups = math.isqrt(len(array))
    grouped, rest = jnp.split(array, [len(array) - len(array) % groups])
    partial = _reduce_rows(combine, grouped.reshape(groups, -1, *array.shape[1:]))
    return functools.reduce(combine.bind, _unstack_axis(rest, 0), _reduce_rows(combine, partial))


def _unstack_axis(array: Array, axis: int) -> list[Array]:
    return [lax.index_in_dim(array, i, axis, keepdims=False) for i in range(array.shape[axis])]
