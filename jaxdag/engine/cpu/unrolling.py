"""Rewrite a function of small arrays as arithmetic on their elements.

Slices, transposes and the like then cost nothing, and the remainder vectorises over lanes.
"""

import bisect
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend import core
from jaxtyping import PyTree

from jaxdag.tracing.jaxpr_analysis import ELEMENTWISE, REDUCTIONS
from jaxdag.tracing.jaxpr_interpreter import interpret_jaxpr, split_scan_inputs

_Ints = Sequence[int]
_Params = tuple[tuple[str, Hashable], ...]


def _broadcast(x: np.ndarray, shape: _Ints, broadcast_dimensions: _Ints, **_: object) -> np.ndarray:
    new_axes = tuple(axis for axis in range(len(shape)) if axis not in broadcast_dimensions)
    return np.broadcast_to(np.expand_dims(x, new_axes), shape)


def _reshape(x: np.ndarray, new_sizes: _Ints, dimensions: _Ints | None, **_: object) -> np.ndarray:
    return x.transpose(dimensions or range(x.ndim)).reshape(new_sizes)


def _slice(
    x: np.ndarray, start_indices: _Ints, limit_indices: _Ints, strides: _Ints | None
) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim, strict=True))]


def _pad(x: np.ndarray, value: np.ndarray, padding_config: Sequence[_Ints]) -> np.ndarray:
    for axis, (low, high, interior) in enumerate(padding_config):
        x = np.insert(x, np.repeat(np.arange(1, x.shape[axis]), interior), value, axis)
        x = np.insert(x, [0] * max(low, 0) + [x.shape[axis]] * max(high, 0), value, axis)
        x = x.take(np.arange(max(-low, 0), x.shape[axis] - max(-high, 0)), axis)
    return x


# Operations that only move elements are applied to the value indices, and emit no operation.
_LAYOUT_RULES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "optimization_barrier": lambda *xs: xs,
    "pad": _pad,
    "reshape": _reshape,
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
    "xla_metadata_value": lambda x, **_: x,
}
_MAX_SCAN_LENGTH = 16  # Of a loop that is unrolled.
_IDENTITY_ELEMENTS = {"add": 0, "add_any": 0, "mul": 1}


class Operation(NamedTuple):
    """One operation on the scalars with the indices `inputs`."""

    primitive: core.Primitive
    inputs: tuple[int, ...]
    params: _Params


class _CannotUnrollError(Exception):
    """The function is too large, or uses an operation with no rule here."""


class _Tape:
    """Deduplicated scalar values. An array is represented by a NumPy array of value indices."""

    def __init__(self, input_count: int, limit: int) -> None:
        self.values: list[Any] = [None] * input_count
        self.indices: dict[Hashable, int] = {}
        self.limit = limit
        self.group_ends: list[int] = []

    def intern_value(self, key: Hashable, value: Operation | np.generic) -> int:
        if key not in self.indices:
            if len(self.values) > self.limit:
                raise _CannotUnrollError
            self.indices[key] = len(self.values)
            self.values.append(value)
        return self.indices[key]

    def intern_constant(self, value: np.generic) -> int:
        return self.intern_value((value.dtype, value.tobytes()), value)

    def add_array(self, value: Any, aval: Any) -> np.ndarray:
        if isinstance(value, jax.core.Tracer) or aval.size > self.limit:
            raise _CannotUnrollError
        elements = np.asarray(value, aval.dtype).ravel()
        return np.reshape([self.intern_constant(x) for x in elements], aval.shape)

    def emit_scalar(self, primitive: core.Primitive, params: _Params, *inputs: int) -> int:
        """Return the index of an operation's result, after constant folding and deduplication."""
        name = primitive.name
        known = {n: self.values[n] for n in inputs if isinstance(self.values[n], np.generic)}
        if name in _IDENTITY_ELEMENTS:  # Frequent in diagonals and in the derivatives of slices.
            for operand, other in (inputs, inputs[::-1]):
                if known.get(other) == _IDENTITY_ELEMENTS[name]:
                    return operand
        if name == "div" and known.get(inputs[0]) == 0 and known.get(inputs[1], 0) > 0:
            return inputs[0]
        if name == "convert_element_type" and known:
            dtype: Any = dict(params)["new_dtype"]
            return self.intern_constant(known[inputs[0]].astype(dtype))
        if name == "select_n" and inputs[0] in known:
            return inputs[1 + int(known[inputs[0]])]
        operation = Operation(primitive, inputs, params)
        return self.intern_value(operation, operation)

    def emit_map(self, primitive: core.Primitive, *arrays: Any, **params: Any) -> np.ndarray:
        emit = functools.partial(self.emit_scalar, primitive, tuple(params.items()))
        return np.asarray(np.frompyfunc(emit, len(arrays), 1)(*arrays), int)

    def reduce(self, primitive: core.Primitive, x: np.ndarray, axes: _Ints) -> np.ndarray:
        x = np.moveaxis(x, axes, range(len(axes)))
        rows = x.reshape(-1, *x.shape[len(axes) :])
        return functools.reduce(functools.partial(self.emit_map, primitive), rows)

    def emit_dot(self, equation: core.JaxprEqn, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Multiply matrices or vectors of one dtype, contracting one axis."""
        (left_axes, right_axes), (batch, _) = equation.params["dimension_numbers"]
        types = {value.aval.dtype for value in (*equation.invars, *equation.outvars)}  # type: ignore[attr-defined]
        if batch or len(left_axes) != 1 or len(types) != 1:
            raise _CannotUnrollError
        left, right = np.moveaxis(left, left_axes, 0), np.moveaxis(right, right_axes, 0)
        left = left.reshape(left.shape + (1,) * (right.ndim - 1))
        terms = [self.emit_map(lax.mul_p, *pair) for pair in zip(left, right, strict=True)]
        result = self.reduce(lax.add_p, np.array(terms), (0,))
        self.group_ends.append(len(self.values))
        return result

    def take_static_slice(self, x: np.ndarray, *starts: np.ndarray, sizes: _Ints) -> np.ndarray:
        """Apply a dynamic slice whose start is a constant, as it is in an unrolled loop."""
        values = [self.values[int(start)] for start in starts]
        if not all(isinstance(value, np.generic) for value in values):
            raise _CannotUnrollError
        first = np.clip(np.array(values, int), 0, np.subtract(x.shape, sizes))
        return x[tuple(map(slice, first, first + sizes, strict=True))]

    def scan(self, equation: core.JaxprEqn, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """Unroll every iteration of a scan."""
        constants, carry, scanned = split_scan_inputs(equation, inputs)
        carry_count, rows = len(carry), []
        for iteration in range(equation.params["length"]):
            arguments = [*constants, *carry, *(x[iteration, ...] for x in scanned)]
            outputs = interpret_jaxpr(
                equation.params["jaxpr"], arguments, self.apply, self.add_array
            )
            carry = outputs[:carry_count]
            rows.append(outputs[carry_count:])
            self.group_ends.append(len(self.values))
        return [*carry, *map(np.stack, zip(*rows, strict=True))]

    def apply(self, equation: core.JaxprEqn, inputs: list[np.ndarray]) -> list[np.ndarray]:
        name, params = equation.primitive.name, equation.params
        if name in _LAYOUT_RULES:
            result = _LAYOUT_RULES[name](*inputs, **params)
        elif name in ELEMENTWISE:
            result = self.emit_map(equation.primitive, *inputs, **params)
        elif name in REDUCTIONS and inputs[0].size:
            result = self.reduce(REDUCTIONS[name], inputs[0], params["axes"])
        elif name == "dot_general":
            result = self.emit_dot(equation, *inputs)
        elif name == "dynamic_slice":
            result = self.take_static_slice(*inputs, sizes=params["slice_sizes"])
        elif name == "scan" and not params["reverse"] and 0 < params["length"] <= _MAX_SCAN_LENGTH:
            result = self.scan(equation, inputs)
        else:
            raise _CannotUnrollError(name)
        results = result if equation.primitive.multiple_results else [result]
        return [np.asarray(indices) for indices in results]


class ScalarProgram(NamedTuple):
    """Values 0, 1, ... are the elements of the argument's leaves, in order."""

    operations: dict[int, Operation]
    constants: dict[int, Any]
    outputs: list[int]
    """The value index of each element of the result."""


def unroll(
    function: Callable[[PyTree], PyTree], argument: PyTree, limit: int
) -> ScalarProgram | None:
    """Return `function` as at most `limit` scalar operations, or None if that is not possible."""
    arrays, input_count = [], 0
    for leaf in jax.tree.leaves(argument):
        arrays.append(input_count + np.arange(leaf.size).reshape(leaf.shape))
        input_count += leaf.size
    tape = _Tape(input_count, 3 * limit)  # Some of the values will be dead.
    try:
        results = interpret_jaxpr(
            jax.make_jaxpr(function)(argument), arrays, tape.apply, tape.add_array
        )
    except _CannotUnrollError:
        return None
    outputs = [index for result in results for index in result.ravel().tolist()]
    live = _order_operations(tape.values, outputs).items()
    # Finish each matrix product or scan iteration before the next, which reads all of its results.
    operations = dict(sorted(live, key=lambda item: bisect.bisect(tape.group_ends, item[0])))
    constants = {n: x for n, x in enumerate(tape.values) if isinstance(x, np.generic)}
    return ScalarProgram(operations, constants, outputs) if len(operations) <= limit else None


def _order_operations(values: list[Any], outputs: list[int]) -> dict[int, Operation]:
    """Return the live operations depth first, output by output, to minimise simultaneous values."""
    ordered: dict[int, Operation] = {}
    stack = [(index, False) for index in reversed(outputs)]
    while stack:
        index, ready = stack.pop()
        if ready:
            ordered[index] = values[index]
        elif index not in ordered and isinstance(values[index], Operation):
            stack.append((index, True))
            stack += [(source, False) for source in sorted(values[index].inputs, reverse=True)]
    return ordered
