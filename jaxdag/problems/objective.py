"""A problem defined by user functions of a vector."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, PyTree

from jaxdag.core import tree_linalg, validation
from jaxdag.core.tree_linalg import Point
from jaxdag.problems.base import Problem
from jaxdag.tracing.traced_function import TracedFunction, replace_fields

MAX_SIZE = 1000  # Every step forms the Hessian.
VectorFunction = Callable[[Float[Array, " size"]], Float[Array, ""]]


class Objective(Problem):
    """g = mu f + h for smooth JAX functions of a vector. Without `h`, pass 1.0 as the schedule.

    No optimum is known, so GLOBAL means a minimum that no run of the call ended below, and
    `distance` is NaN. Each API call retraces the functions, with the globals and arrays that they
    use.

    Args:
        f: The loss. It takes a vector and returns one number.
        h: The penalty, likewise. By default there is none.
        size: The length of the vector. By default it is read from the starts.
        scale: The rough size of a coordinate's range. It sets how finely coordinates near zero
            are resolved.

    Example:
        >>> import jaxdag as jd
        >>> wells = jd.Objective(lambda z: (z[0] ** 2 - 1) ** 2 + (z[1] - 3) ** 2)
        >>> jd.solve(wells, 1.0, [[-2, 0], [2, 0]]).point.round(6)
        array([[-1.,  3.],
               [ 1.,  3.]])
    """

    fit: VectorFunction | None = eqx.field(static=True)
    penalty: VectorFunction | None = eqx.field(static=True)
    size: int | None = eqx.field(static=True)
    scale: float
    functions: tuple[TracedFunction, TracedFunction | None] | None = eqx.field(repr=False)
    """The traced `fit` and `penalty`, which are None once these are set."""

    def __init__(
        self,
        f: VectorFunction,
        h: VectorFunction | None = None,
        *,
        size: int | None = None,
        scale: float = 1.0,
    ) -> None:
        if not callable(f) or not (h is None or callable(h)):
            raise ValueError(f"f and h must be functions of one vector; got {f!r:.80}, {h!r:.80}")
        self.fit, self.penalty, self.functions = f, h, None
        self.size = None if size is None else validation.validate_count(size, "size", 1, MAX_SIZE)
        self.scale = validation.validate_scalar("scale", scale, validation.POSITIVE)

    def with_point_shape(self, points: tuple[int, ...]) -> Objective:
        if self.size is not None:
            return self
        if not points:
            raise ValueError(
                "the length of the vector is unknown: pass size to Objective, or give the starts "
                "per coordinate, as in Uniform([-2, -2], [2, 2])"
            )
        return replace_fields(self, size=validation.validate_count(points[-1], "size", 1, MAX_SIZE))

    def with_traced_functions(self, dtype: DTypeLike) -> Objective:
        if self.fit is None:
            return self
        vector = jax.ShapeDtypeStruct(self.shape, dtype)
        h = None if self.penalty is None else trace_scalar_function("h", self.penalty, vector)
        f = trace_scalar_function("f", self.fit, vector)
        return replace_fields(self, fit=None, penalty=None, functions=(f, h))

    def get_unbatched_ndims(self) -> PyTree[int]:
        return jax.tree.map(np.ndim, self)

    @property
    def shape(self) -> tuple[int, ...]:
        assert self.size is not None
        return (self.size,)

    def pack(self, point: Array) -> Point:
        return (point[0], point[1]) if self.size == 2 else point

    def unpack(self, point: Point) -> Array:
        return jnp.stack(point) if self.size == 2 else point

    def f(self, point: Point) -> Array:
        return self._call_function(self.functions[0] if self.functions else self.fit, point)

    def h(self, point: Point) -> Array:
        return self._call_function(self.functions[1] if self.functions else self.penalty, point)

    def _call_function(self, function: VectorFunction | None, point: Point) -> Array:
        value = 0 if function is None else function(self.unpack(point))
        return jnp.asarray(value, tree_linalg.get_dtype(point))

    def length(self, mu: Array, point: Point) -> Array:
        return 0.1 * (self.scale + tree_linalg.l1_norm(point))


def trace_scalar_function(
    name: str, function: Callable[..., Array], *inputs: jax.ShapeDtypeStruct, usage: str = ""
) -> TracedFunction:
    """Trace the user's `function` and require a scalar result. `usage` describes the `inputs`."""
    try:
        traced = TracedFunction.trace(function, *inputs)
    except (TypeError, IndexError, ValueError) as error:
        raise ValueError(
            f"{name} must take {usage or f'a vector of length {len(inputs[0])}'} and use "
            f"jax.numpy, with jnp.where in place of if. It raised: {str(error).splitlines()[0]}"
        ) from error
    if getattr(traced.results, "shape", None) != ():
        raise ValueError(f"{name} must return one number; got {traced.results}")
    return traced
