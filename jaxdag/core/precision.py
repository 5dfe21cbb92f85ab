"""float64 by default, without changing any global JAX setting."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import PyTree, PyTreeDef

from jaxdag.core.parameters import has_parameters
from jaxdag.core.validation import is_traced
from jaxdag.tracing import compilation


def resolve_float_dtype(dtype: object) -> np.dtype:
    for supported in (np.dtype("float64"), np.dtype("float32")):
        if dtype in (supported.name, supported.type) or supported == dtype:
            return supported
    raise ValueError(f"dtype must be 'float64' or 'float32'; got {dtype!r}")


def get_working_dtype(leaf: ArrayLike, dtype: DTypeLike) -> DTypeLike:
    """Return the dtype of `leaf` when floats have `dtype`. Integers are int32, to match float32."""
    leaf_dtype = leaf.dtype if hasattr(leaf, "dtype") else np.result_type(leaf)
    return {"f": dtype, "i": np.int32}.get(leaf_dtype.kind, leaf_dtype)


def cast(tree: PyTree[ArrayLike], dtype: DTypeLike) -> PyTree[jax.Array]:
    """Convert each leaf to a JAX array of its working dtype."""
    return jax.tree.map(
        lambda leaf: jax.numpy.asarray(leaf).astype(get_working_dtype(leaf, dtype)), tree
    )


def wrap_numpy_or_traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` to return NumPy float64 for concrete arguments and stay traceable otherwise.

    Python integers and other objects are static; arrays and floats are not.
    """

    @functools.partial(compilation.jit, static_argnums=(0, 1))
    def call_jitted(structure: PyTreeDef, static: tuple[object, ...], arrays: list[Any]) -> Any:
        leaves = [x if array is None else array for x, array in zip(static, arrays, strict=True)]
        args, kwargs = jax.tree.unflatten(structure, leaves)
        return function(*args, **kwargs)

    def to_float64(leaf: Any) -> Any:
        return np.asarray(leaf, float) if isinstance(leaf, float) or eqx.is_array(leaf) else leaf

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_traced((args, kwargs)):
            return function(*args, **kwargs)
        if has_parameters((args, kwargs)):
            raise ValueError(f"{function.__name__} takes numbers, not a Grid or a distribution")
        leaves, structure = jax.tree.flatten(jax.tree.map(to_float64, (args, kwargs)))
        arrays, static = eqx.partition(leaves, eqx.is_array)
        with jax.enable_x64(True), jax.core.eval_context():
            results = call_jitted(structure, tuple(static), arrays)
            return jax.tree.map(lambda leaf: np.array(leaf)[()], results)

    return wrapper
