"""A hash of everything in a jaxpr that its lowering reads."""

import hashlib

import jax
import numpy as np
from jax.extend import core

from jaxdag.tracing.jaxpr_interpreter import CUSTOM_DERIVATIVES

_TRUSTED_REPR_PACKAGES = {"builtins", "jax", "jaxlib", "numpy"}


class JaxprHash:
    """The hash of a jaxpr's equations, types and constants. It is the same in every process.

    Attributes:
        digest: The SHA-256 hash.
        primitives: The primitives of all equations, including nested ones.
        is_complete: False if a value, such as a function or a tracer, cannot be hashed by value.
    """

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        self.primitives: set[core.Primitive] = set()
        self.is_complete = True
        # By object id. Each entry references its object, so that the id is not reused.
        self._descriptions: dict[int, tuple[object, str]] = {}
        self.digest = self._describe(jaxpr)
        self._descriptions.clear()

    def _describe(self, value: object) -> str:
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        if id(value) not in self._descriptions:
            self._descriptions[id(value)] = value, self._describe_object(value)
        return self._descriptions[id(value)][1]

    def _describe_object(self, value: object) -> str:
        if isinstance(value, core.Jaxpr):
            return self._hash_jaxpr(value)
        if isinstance(value, tuple | list):
            return f"{type(value).__name__}({','.join(map(self._describe, value))})"
        if isinstance(value, dict):
            return self._describe(list(value.items()))
        if isinstance(value, jax.core.Tracer):  # Leaked into a parameter; it has no value.
            self.is_complete = False
            return "?"
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return f"{value.dtype}{self._describe(jax.random.key_data(value))}"
        if isinstance(value, jax.Array | np.ndarray | np.generic | float | complex):
            array = np.asarray(value)
            return f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"
        text = repr(value)
        package = type(value).__module__.partition(".")[0]
        if package in _TRUSTED_REPR_PACKAGES and " at 0x" not in text and not callable(value):
            return text
        self.is_complete = False
        return "?"

    def _hash_jaxpr(self, jaxpr: core.Jaxpr) -> str:
        describe, inputs = self._describe, [*jaxpr.constvars, *jaxpr.invars]
        # A variable is identified by the line that defines it and its index in that line.
        locations = {variable: (0, index) for index, variable in enumerate(inputs)}

        def describe_atom(atom: core.Var | core.Literal) -> tuple[object, object]:
            if isinstance(atom, core.Literal):
                return describe(atom.aval), describe(atom.val)
            return locations[atom]

        lines: list[object] = [describe(jaxpr.consts), [describe(x.aval) for x in inputs]]
        for equation in jaxpr.eqns:
            self.primitives.add(equation.primitive)
            name, params = equation.primitive.name, equation.params
            if name in CUSTOM_DERIVATIVES:  # The derivative rules are not lowered.
                params = {"call_jaxpr": params["call_jaxpr"]}
            settings = [(key, describe(value)) for key, value in params.items()]
            operands = [describe_atom(atom) for atom in equation.invars]
            lines.append((name, operands, settings, describe(equation.ctx), len(equation.outvars)))
            for index, variable in enumerate(equation.outvars):
                locations[variable] = len(lines), index
        lines.append([describe_atom(atom) for atom in jaxpr.outvars])
        return hashlib.sha256(repr(lines).encode()).hexdigest()
