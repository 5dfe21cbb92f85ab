"""A user's code as data: a comparable program, and the constants that it reads.

Each API call retraces that code, so it reads the current globals, arrays and attributes. Compiled
programs and saved sweeps are identified by the code's operations, never by its name.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxdag.tracing.jaxpr_fingerprint import TracedProgram

# Each scalar is an argument of the step kernel, whose argument count is limited.
_MAX_SCALARS = 64
_LIBRARIES = {
    *("builtins", "diffrax", "equinox", "jax", "jaxdag", "jaxlib", "lineax", "numpy", "optimistix")
}


class TracedFunction(eqx.Module):
    """A traced function of arrays, as a pytree whose leaves are the constants that it reads.

    Functions that differ only in those constants compile once, and `jax.grad` applies to them.
    Exponents, integers and constants in a loop body or a custom derivative stay in the program.
    """

    _program: TracedProgram = eqx.field(static=True)
    constants: list[Any]
    """Arrays, or with `only_last` the lists of their elements."""

    @classmethod
    def trace(
        cls, function: Callable[..., Any], *examples: Any, only_last: int | None = None
    ) -> TracedFunction:
        """Trace `function` with the current values of its globals and closure.

        Args:
            function: It takes and returns pytrees of arrays, and uses `jax.numpy`.
            examples: Its arguments. Only their shapes and dtypes are used.
            only_last: If not None, only this many trailing scalars become leaves, and no arrays.
        """
        select = functools.partial(_select_constants, only_last=only_last)
        program, constants = TracedProgram.trace(function, get_shapes(examples), select)
        arrays = [value if isinstance(value, jax.Array) else np.array(value) for value in constants]
        leaves = [array if only_last is None else list(array.ravel()) for array in arrays]
        return cls(program, leaves)

    @property
    def results(self) -> Any:
        """The shapes and dtypes of the results."""
        return self._program.results

    def __call__(self, *arguments: Any) -> Any:
        def to_array(constant: Any, shape: tuple[int, ...]) -> jax.Array:
            if not isinstance(constant, list):
                return constant
            return jnp.stack(constant).reshape(shape) if shape else constant[0]

        constants = list(map(to_array, self.constants, self._program.constant_shapes, strict=True))
        return self._program(constants, *arguments)


def _select_constants(constants: list[Any], only_last: int | None) -> list[bool]:
    scalar_indices = [index for index, constant in enumerate(constants) if np.ndim(constant) == 0]
    if only_last is not None:
        return [index in scalar_indices[::-1][:only_last] for index in range(len(constants))]
    excess = set(scalar_indices[_MAX_SCALARS:])
    return [index not in excess for index in range(len(constants))]


def get_shapes(tree: Any) -> Any:
    """Return the shape and dtype of each leaf. Python numbers have 64 bits."""

    def get_shape(leaf: Any) -> jax.ShapeDtypeStruct:
        array = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
        return jax.ShapeDtypeStruct(array.shape, array.dtype)

    return jax.tree.map(get_shape, tree)


def replace_fields[Module: eqx.Module](module: Module, **fields: Any) -> Module:
    """Copy `module` with new values in `fields`, including static ones, without validation."""
    # `copy.copy` leaks: equinox retains each module that is created but not initialised.
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **fields)
    return copy


def has_user_code(value: Any) -> bool:
    """Return whether `value` or any of its fields is a user's function or of a user's class."""
    if isinstance(value, list | tuple):
        return any(map(has_user_code, value))
    module_name = getattr(value, "__module__", None) or type(value).__module__
    if module_name.partition(".")[0] not in _LIBRARIES:
        return True
    if not isinstance(value, eqx.Module):
        return False
    return any(has_user_code(getattr(value, field.name)) for field in dataclasses.fields(value))


def attach_fingerprint[Module: eqx.Module](
    module: Module, function: Callable[..., Any], *examples: Any
) -> Module:
    """Return a copy of a user's `module` whose `_program` is the trace of `function(*examples)`.

    Its methods are still called directly. `_program` is static, so a change forces recompilation.
    """
    program, _ = TracedProgram.trace(function, get_shapes(examples))
    return replace_fields(module, _program=program)


def compute_fingerprint(tree: Any) -> str | None:
    """Return a hash of the user's code in `tree` and its constants, or None if there is none."""
    tokens: list[bytes] = []

    def visit_node(node: Any) -> bool:
        if getattr(node, "_program", None) is not None:
            tokens.append(node._program.digest.encode())
        if isinstance(node, TracedFunction):
            tokens.extend(np.asarray(constant).tobytes() for constant in node.constants)
        return False

    jax.tree.leaves(tree, is_leaf=visit_node)
    return hashlib.sha256(b"".join(tokens)).hexdigest() if tokens else None
