"""Static analysis of a function's jaxpr, and a rewrite of its slow arithmetic."""

import collections
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jaxdag.tracing.jaxpr_interpreter import bind_equation, interpret_jaxpr, list_equations

ELEMENTWISE = {
    *("abs", "add", "add_any", "and", "convert_element_type", "copy", "cos", "div", "eq", "exp"),
    *("expm1", "ge", "gt", "integer_pow", "is_finite", "le", "log", "log1p", "logistic", "lt"),
    *("max", "min", "mul", "ne", "neg", "not", "or", "pow", "rsqrt", "select_n", "sign", "sin"),
    *("sqrt", "square", "stop_gradient", "sub", "tanh", "xor", "bitcast_convert_type"),
}
REDUCTIONS = {
    "reduce_sum": lax.add_p,
    "reduce_max": lax.max_p,
    "reduce_min": lax.min_p,
    "reduce_and": lax.and_p,
    "reduce_or": lax.or_p,
}
# A square root takes as long as about 20 other operations. With this cost, Adam gets one step per
# kernel, which is fastest for it.
_COSTS = {"sqrt": 20}


def _are_scalars(values: Iterable[core.Var | core.Literal]) -> bool:
    return all(getattr(value.aval, "shape", None) == () for value in values)


def _is_elementwise(equation: core.JaxprEqn) -> bool:
    name = equation.primitive.name
    on_scalars = name.startswith(("reduce_", "broadcast_")) and _are_scalars(equation.invars)
    return name in ELEMENTWISE or on_scalars


def is_elementwise(function: Callable[..., object], *arguments: PyTree) -> bool:
    return all(map(_is_elementwise, list_equations(jax.make_jaxpr(function)(*arguments))))


def count_scalar_operations(function: Callable[..., object], *arguments: PyTree) -> int | None:
    """Return the cost in simple operations, or None unless all are arithmetic on scalars."""
    traced = jax.make_jaxpr(function)(*arguments)
    equations = list_equations(traced)
    results = [value for equation in equations for value in equation.outvars]
    if not _are_scalars([*traced.jaxpr.invars, *traced.jaxpr.constvars, *results]):
        return None
    if not all(map(_is_elementwise, equations)):
        return None
    return sum(_COSTS.get(equation.primitive.name, 1) for equation in equations)


def find_dependencies(function: Callable[..., object], *arguments: PyTree) -> list[set[int]]:
    """Return, for each result leaf, the indices of the argument leaves that it may depend on."""

    def merge_dependencies(equation: core.JaxprEqn, inputs: list[set[int]]) -> list[set[int]]:
        return [set().union(*inputs)] * len(equation.outvars)

    traced = jax.make_jaxpr(function)(*arguments)
    leaves = [{index} for index in range(len(traced.in_avals))]
    return interpret_jaxpr(traced, leaves, merge_dependencies, lambda value, aval: set())


def call_with_fast_arithmetic[Result](
    function: Callable[..., Result], *arguments: PyTree
) -> Result:
    """Return `function(*arguments)` up to rounding, using fewer slow instructions.

    `constant ** x` becomes `exp(x * log(constant))`, which XLA vectorises. A divisor with several
    uses is inverted once.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    # An inner function that is called twice lists the same equation twice, with different inputs.
    divisions = {id(eqn): eqn for eqn in list_equations(traced) if eqn.primitive.name == "div"}
    uses = collections.Counter(id(eqn.invars[1]) for eqn in divisions.values())

    def rewrite_equation(equation: core.JaxprEqn, inputs: list[Any]) -> list[Any]:
        name = equation.primitive.name
        if name == "pow" and _is_positive_constant(inputs[0]):
            result: Any = equation.outvars[0].aval
            return [jnp.exp(math.log(inputs[0]) * inputs[1].astype(result.dtype))]
        if name == "div" and uses[id(equation.invars[1])] > 1 and _is_float(inputs[1]):
            return [inputs[0] * (1 / inputs[1])]
        return bind_equation(equation, inputs)

    # A `custom_jvp_call` is not inlined, as its derivative rule would be lost.
    leaves = jax.tree.leaves(arguments)
    results = interpret_jaxpr(traced, leaves, rewrite_equation, lambda value, aval: value, {"jit"})
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _is_float(value: ArrayLike) -> bool:
    return jnp.result_type(value).kind == "f"


def _is_positive_constant(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer) and np.ndim(value) == 0 and float(value) > 0
