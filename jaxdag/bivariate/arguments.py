"""Validation and broadcasting of the arguments of the two-node formulas."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxdag.bivariate.two_node_model import TwoNodeModel
from jaxdag.core import validation
from jaxdag.core.precision import wrap_numpy_or_traced
from jaxdag.core.validation import Rule
from jaxdag.methods.heavy_ball import MOMENTUM

# The argument types inside a formula. Its callers may pass numbers, lists or NumPy arrays.
Reals = Float[jax.Array, "..."]
Points = Float[jax.Array, "... 2"]

RULES = {
    "a": TwoNodeModel.RULES["a"],
    "mu": validation.MU,
    "mu0": validation.MU,
    "floor": validation.NOT_NEGATIVE,
    "eps": Rule("finite", np.isfinite),
    "beta": validation.FRACTION,
    "delta": validation.FRACTION,
    "distance": validation.POSITIVE,
    "smoothness": validation.POSITIVE,
    "step_size": validation.POSITIVE,
    "tol": validation.POSITIVE,
    "momentum": MOMENTUM,
}


def validate_argument(name: str, value: Any) -> Any:
    """Return `value` as floats, validated against `RULES[name]` if that exists."""
    value = validation.to_floats(value, name)
    if name in RULES:
        validation.validate_range(name, value, RULES[name])
    if name == "point" and np.shape(value)[-1:] != (2,):
        raise ValueError(f"point must have (x, y) on its last axis; got shape {np.shape(value)}")
    return value


def wrap_formula(function: Callable[..., Any]) -> Callable[..., Any]:
    """Validate a JAX function's arguments by name and let them broadcast.

    The result is NumPy float64, or traced. Keyword-only arguments are passed unchanged.
    """
    signature = inspect.signature(function)

    @wrap_numpy_or_traced
    @functools.wraps(function)
    def call_with_broadcasting(*args: Any, **kwargs: Any) -> Any:
        with jax.numpy_rank_promotion("allow"):
            return function(*args, **kwargs)

    @functools.wraps(function)
    def validate_and_call(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        for name, value in arguments.items():
            if signature.parameters[name].kind != inspect.Parameter.KEYWORD_ONLY:
                arguments[name] = validate_argument(name, value)
        return call_with_broadcasting(**arguments)

    return validate_and_call
