"""A generic jaxpr interpreter."""

from collections.abc import Callable, Container, Sequence
from typing import Any

from jax.extend import core

CALLS = frozenset({"jit", "custom_jvp_call"})
CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})


def interpret_jaxpr[Value](
    jaxpr: core.Jaxpr,
    arguments: Sequence[Value],
    apply: Callable[[core.JaxprEqn, list[Value]], Sequence[Value]],
    constant: Callable[[Any, Any], Value],
    inlined: Container[str] = CALLS,
) -> list[Value]:
    """Evaluate a jaxpr on values of any type.

    Args:
        jaxpr: The result of `jax.make_jaxpr`.
        arguments: A value for each of its inputs.
        apply: Computes the results of one equation from its inputs.
        constant: Converts a constant and its abstract value to a `Value`.
        inlined: The names of the call primitives whose inner equations are interpreted.

    Returns:
        A value for each of its outputs.
    """
    env = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
        env[variable] = constant(value, variable.aval)

    def read_atom(atom: core.Var | core.Literal) -> Value:
        return constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else env[atom]

    for equation in jaxpr.eqns:
        inputs = [read_atom(atom) for atom in equation.invars]
        results: Sequence[Value]
        if equation.primitive.name in inlined:
            inner = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            results = interpret_jaxpr(inner, inputs, apply, constant, inlined)
        else:
            results = apply(equation, inputs)
        env.update(zip(equation.outvars, results, strict=True))
    return [read_atom(atom) for atom in jaxpr.outvars]


def list_equations(traced: core.Jaxpr) -> list[core.JaxprEqn]:
    """Return the equations of `traced`, with its calls inlined."""
    equations = []

    def record_equation(equation: core.JaxprEqn, inputs: list[None]) -> list[None]:
        equations.append(equation)
        return [None] * len(equation.outvars)

    interpret_jaxpr(
        traced, [None] * len(traced.in_avals), record_equation, lambda value, aval: None
    )
    return equations


def split_scan_inputs[Value](
    equation: core.JaxprEqn, inputs: list[Value]
) -> tuple[list[Value], list[Value], list[Value]]:
    """Split a scan's `inputs` into constants, carry and scanned arrays.

    Only the scanned arrays have a different shape inside the body.
    """
    body = equation.params["jaxpr"]

    def count_same_shapes(outside: Sequence[Any], inside: Sequence[Any]) -> int:
        return sum(x.aval.shape == y.shape for x, y in zip(outside, inside, strict=True))

    unscanned_count = count_same_shapes(equation.invars, body.in_avals)
    const_count = unscanned_count - count_same_shapes(equation.outvars, body.out_avals)
    return inputs[:const_count], inputs[const_count:unscanned_count], inputs[unscanned_count:]


def bind_equation(equation: core.JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    """Apply the primitive of `equation` to `inputs`."""
    primitive = equation.primitive
    results = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]
