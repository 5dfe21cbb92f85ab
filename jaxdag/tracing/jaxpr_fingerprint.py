"""A trace of a user's code as a flat list of operations, with a digest for comparison."""

import contextlib
import hashlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import PyTree

from jaxdag.tracing.jaxpr_interpreter import CUSTOM_DERIVATIVES, bind_equation, interpret_jaxpr
from jaxdag.tracing.memory import sum_array_bytes
from jaxdag.tracing.private_api import copy_numpy_constants

# A custom derivative rule may itself call one, and methods take second derivatives.
_RULE_DEPTH = 2
_trace_version = jax.make_user_context(None)

ConstantSelector = Callable[[list[Any]], list[bool]]
"""Maps a program's floating-point constants to flags for those that become arguments."""


@contextlib.contextmanager
def isolate_trace_cache(version: Hashable) -> Iterator[None]:
    """Trace the current state of a user's code, bypassing JAX's caches.

    JAX caches the trace of each inner `jit` or loop body; in this block the cache key includes
    `version`. JAX also caches each NumPy array in the precision in which it was first read.
    """
    with copy_numpy_constants(), _trace_version(version):
        yield


class _FlatJaxpr:
    """A jaxpr with its inner `jit` calls inlined, and an integer index for each value."""

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        self.jaxpr = jaxpr
        self.types: list[Any] = []
        self.constants: dict[int, Any] = {}
        self.operations: list[tuple[core.JaxprEqn, list[int], list[int]]] = []
        """Each equation with the indices of its inputs and outputs."""
        self.inputs = [self._add_value(None, aval) for aval in jaxpr.in_avals]
        self.outputs = interpret_jaxpr(
            jaxpr, self.inputs, self._add_equation, self._add_value, {"jit"}
        )
        self.floats = {value for value in self.constants.values() if isinstance(value, float)}

    def _add_value(self, constant: object, aval: jax.core.AbstractValue) -> int:
        if constant is not None:
            self.constants[len(self.types)] = constant
        self.types.append(aval)
        return len(self.types) - 1

    def _add_equation(self, equation: core.JaxprEqn, inputs: list[int]) -> list[int]:
        outputs = [self._add_value(None, variable.aval) for variable in equation.outvars]
        self.operations.append((equation, inputs, outputs))
        return outputs

    def extract_constants(self, select: ConstantSelector) -> dict[int, Any]:
        """Remove and return the constants that `select` flags, and all tracers, by index.

        The operands of `pow` remain, as XLA has much faster code when they are constant. So do
        float32 divisors, as in optax's schedules, so that they round as in the user's own `jit`.
        """
        retained = set()
        for equation, inputs, _ in self.operations:
            if equation.primitive.name == "pow":
                retained.update(inputs)
            elif equation.primitive.name == "div" and self.types[inputs[1]].dtype == np.float32:
                retained.add(inputs[1])
        traced = [i for i, value in self.constants.items() if isinstance(value, jax.core.Tracer)]
        floats = [i for i in self.constants if jnp.issubdtype(self.types[i].dtype, jnp.floating)]
        floats = [i for i in floats if i not in retained and i not in traced]
        flags = select([self.constants[index] for index in floats])
        selected = [index for index, flag in zip(floats, flags, strict=True) if flag]
        return {index: self.constants.pop(index) for index in sorted(traced + selected)}

    def encode_tokens(self, depth: int) -> Iterator[Any]:
        """Yield all that determines the results: bytes, and objects that have no encoding."""
        types = [(getattr(aval, "shape", ""), getattr(aval, "dtype", "")) for aval in self.types]
        yield repr((types, self.inputs, self.outputs, list(self.constants))).encode()
        yield from _encode_value(list(self.constants.values()), depth)
        for equation, inputs, outputs in self.operations:
            yield repr((equation.primitive.name, inputs, outputs)).encode()
            params = {key: value for key, value in equation.params.items() if key != "name"}
            if equation.primitive.name in CUSTOM_DERIVATIVES:
                rule = depth and _trace_derivative(equation)
                params = {"value": params["call_jaxpr"], "rule": rule}
                yield from _encode_value(params, max(depth - 1, 0))
            else:
                yield from _encode_value(params, depth)


def _trace_derivative(equation: core.JaxprEqn) -> core.Jaxpr | None:
    """Return the jaxpr of a custom derivative, which JAX would otherwise trace lazily."""
    const_count = equation.params["num_consts"]

    def differentiate(*operands: Any) -> Any:
        def call_primitive(primals: Any) -> Any:
            results = bind_equation(equation, [*operands[:const_count], *primals])
            return eqx.filter(results, eqx.is_inexact_array)

        primals = operands[const_count:]
        if equation.primitive.name == "custom_jvp_call":
            tangents = eqx.filter(primals, eqx.is_inexact_array)
            return eqx.filter_jvp(call_primitive, (primals,), (tangents,))
        results, pullback = eqx.filter_vjp(call_primitive, primals)
        return pullback(results)

    try:
        return jax.make_jaxpr(differentiate)(*(atom.aval for atom in equation.invars))
    except Exception:  # Some rules exist only to forbid a derivative, each with its own error.
        return None


def _encode_value(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, core.Jaxpr):
        yield from _FlatJaxpr(value).encode_tokens(depth)
    elif isinstance(value, dict):
        yield from _encode_value(sorted(value.items()), depth)
    elif isinstance(value, list | tuple):
        yield b"[%d" % len(value)
        for item in value:
            yield from _encode_value(item, depth)
    elif isinstance(value, jax.core.Tracer):
        raise ValueError(
            "a class, a line search or a custom derivative rule closes over a value that jit, vmap "
            "or grad is tracing. Make that value a field or an argument"
        )
    elif isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        with jax.core.eval_context():
            yield np.asarray(jax.random.key_data(value)).tobytes()
    elif isinstance(value, jax.Array | np.ndarray):
        yield np.asarray(value).tobytes()
    elif " at 0x" in repr(value):
        yield value if isinstance(value, Hashable) else id(value)
    else:
        yield repr(value).encode()


class _TraceInputs(NamedTuple):
    function: Callable[..., Any]
    examples: Any
    select: ConstantSelector | None
    matmul_precision: str | None
    """JAX's default during the trace, which enters the digest."""


class TracedProgram:
    """A function of arrays, traced once. Programs with the same operations compare equal.

    Attributes:
        function: The function that was traced.
        floats: The Python floats that it reads.
        total_bytes: The size of all the arrays that it computes.
        is_random: Whether it draws random numbers.
        examples: The shapes and dtypes of its arguments.
        results: The shapes and dtypes of its results.
        digest: A hash of its operations, its custom derivative rules and its remaining constants.
            It does not depend on names, addresses or the process.
    """

    def __init__(
        self, flat: _FlatJaxpr, extracted: list[int], results: PyTree, source: _TraceInputs
    ) -> None:
        self._flat, self._extracted, self._source = flat, extracted, source
        self.function, self.examples, self.results = source.function, source.examples, results
        self.floats, self.total_bytes = flat.floats, sum_array_bytes(flat.jaxpr)
        self.constant_shapes = [flat.types[index].shape for index in extracted]
        tokens = list(flat.encode_tokens(_RULE_DEPTH))
        text = b"\0".join(token if isinstance(token, bytes) else b"?" for token in tokens)
        self.is_random = b"random_bits" in text
        self.digest = hashlib.sha256(text).hexdigest()
        # In an executable program, objects with no encoding, such as callbacks, are in the key.
        is_executable = source.select is not None
        objects = [token for token in tokens if is_executable and not isinstance(token, bytes)]
        self._key = self.digest, jax.tree.structure((source.examples, results)), *objects
        self._hash = hash(self._key)

    @classmethod
    def trace(
        cls, function: Callable[..., Any], examples: Any, select: ConstantSelector | None = None
    ) -> tuple[TracedProgram, list[Any]]:
        """Return the program and the constants that `select` extracted from it.

        With `select=None`, the program serves only for comparison and is not executed.
        """
        x64 = any(leaf.dtype == np.float64 for leaf in jax.tree.leaves(examples))
        # By default a GPU multiplies float32 matrices with 10 bits.
        precision = contextlib.nullcontext() if x64 else jax.default_matmul_precision("highest")
        with jax.enable_x64(x64), precision, isolate_trace_cache(object()):
            traced, results = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*examples)
            flat = _FlatJaxpr(traced)
            extracted = {} if select is None else flat.extract_constants(select)
            source = _TraceInputs(function, examples, select, jax.default_matmul_precision.value)
            program = cls(flat, list(extracted), results, source)
        return program, list(extracted.values())

    def __call__(self, constants: list[Any], *arguments: Any) -> Any:
        flat, env = self._flat, dict(self._flat.constants)
        values = [*constants, *jax.tree.leaves(arguments)]
        for index, value in zip(self._extracted + flat.inputs, values, strict=True):
            aval = flat.types[index]
            if jnp.shape(value) != aval.shape:
                raise ValueError(f"expected an array of shape {aval.shape}; got {jnp.shape(value)}")
            env[index] = jnp.asarray(value, aval.dtype)
        for equation, inputs, outputs in flat.operations:
            results = bind_equation(equation, [env[index] for index in inputs])
            env.update(zip(outputs, results, strict=True))
        results = [jnp.asarray(env[i], flat.types[i].dtype) for i in flat.outputs]
        return jax.tree.unflatten(jax.tree.structure(self.results), results)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TracedProgram) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return _retrace_program, (self._source, self.digest)


def _retrace_program(source: _TraceInputs, digest: str) -> TracedProgram:
    with jax.default_matmul_precision(source.matmul_precision):
        program, _ = TracedProgram.trace(source.function, source.examples, source.select)
    if program.digest != digest:
        raise ValueError(
            f"jaxpr digest mismatch: expected {digest}, got {program.digest} on the Dask worker; "
            "use the same JAX version, user modules and global values on all workers"
        )
    return program
