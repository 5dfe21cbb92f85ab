"""The `Schedule` type, and the conversion of a user's `schedule` argument to it."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float
from numpy.lib.mixins import NDArrayOperatorsMixin

from jaxdag.core import validation
from jaxdag.core.parameters import Parameter, has_parameters, is_parameter

MAX_STAGES = 100_000
_STATIC = {"static": True}

Mus = Float[np.ndarray | Array, "*runs stages"]
Formula = Callable[..., Mus]
"""Takes the problem, and then a schedule's `arguments` and `options` by name."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Schedule(NDArrayOperatorsMixin):
    """The values of mu, one per stage, or a formula for them. `jaxdag.schedules` makes these.

    A schedule whose values are known acts as an array of them, also under `jax.vmap` and
    `jax.grad`. One that depends on the problem, a grid or a distribution is evaluated for each run
    by the function that receives it.

    Args:
        arguments: The formula's numeric arguments by name. Without a formula, only "mu".
        formula: Computes the values for a problem. None if they are known.
        name: The name under which a file stores the formula.
        options: The formula's integer and boolean arguments, as (name, value) pairs.
        in_units: Whether the values are multiples of the problem's `mu_unit`, if it has one.
            Slices and multiples of the schedule keep this; any other result is a plain array.

    Example:
        >>> import jaxdag as jd
        >>> schedule = jd.schedules.geometric(0.4, 0.5, stages=3)
        >>> schedule
        Schedule([0.4, 0.2, 0.1])
        >>> len(schedule), 10 * schedule[1:]
        (3, array([2., 1.]))
        >>> jd.schedules.algorithm2(stages=2).values(jd.Bivariate(0.5)).round(4)
        array([0.0447, 0.04  ])
    """

    arguments: dict[str, Any]
    formula: Formula | None = dataclasses.field(default=None, metadata=_STATIC)
    name: str | None = dataclasses.field(default=None, metadata=_STATIC)
    options: tuple[tuple[str, int | None], ...] = dataclasses.field(default=(), metadata=_STATIC)
    in_units: bool = dataclasses.field(default=False, metadata=_STATIC)

    @property
    def is_known(self) -> bool:
        """Whether the values depend on no problem, grid or distribution."""
        return self.formula is None

    @property
    def is_per_run(self) -> bool:
        """Whether any argument has a run axis."""
        shared_axes = 1 if self.is_known else 0
        return any(np.ndim(leaf) > shared_axes for leaf in jax.tree.leaves(self))

    def values(self, problem: object = None) -> Mus:
        """Return mu for `problem`. Numbers must have replaced any grid or distribution."""
        if self.formula is None:
            mu = self.arguments["mu"]
        elif has_parameters((self, problem)):
            raise ValueError("a Grid or a distribution works in sweep and tune only; pass numbers")
        else:
            mu = self.formula(problem, **self.arguments, **dict(self.options))
        mu = (jnp if validation.is_traced(mu) else np).atleast_1d(mu)
        return mu * getattr(problem, "mu_unit", 1.0) if self.in_units else mu

    def evaluate(self) -> Schedule:
        """Replace the formula by its values, unless an argument is a grid or a distribution."""
        if has_parameters(self):
            return self
        return Schedule({"mu": self.values()}, in_units=self.in_units)

    def __repr__(self) -> str:
        if self.is_known and isinstance(self._array, np.ndarray):
            return f"Schedule({np.array2string(self._array, separator=', ', prefix='Schedule(')})"
        return f"Schedule({self.name or 'given'}, {self.arguments | dict(self.options)})"

    # The array protocol for known values. The mixin dispatches operators to `__array_ufunc__`.

    @property
    def _array(self) -> Any:
        if not self.is_known:
            raise TypeError(
                "this schedule has no values yet, as it depends on a problem, a Grid or a "
                "distribution. Pass it to solve or sweep, or call its .values(problem)"
            )
        mu = self.arguments["mu"]
        return mu if validation.is_traced(mu) else np.asarray(mu)

    def _with_units(self, mu: Any) -> Any:
        return Schedule({"mu": mu}, in_units=True) if self.in_units and np.ndim(mu) else mu

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array, dtype, copy=copy)

    def __jax_array__(self) -> Array:
        return jnp.asarray(self._array)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(target, Schedule) for target in options.get("out", ())):
            del options["out"]  # `schedule *= 2` rebinds the name, as it does for a JAX array.
        arrays = [value._array if isinstance(value, Schedule) else value for value in inputs]
        function: Any = getattr(jnp, ufunc.__name__) if validation.is_traced(arrays) else ufunc
        result = getattr(function, method)(*arrays, **options)
        is_multiple = ufunc is np.multiply or (ufunc is np.divide and inputs[0] is self)
        has_one_schedule = sum(isinstance(value, Schedule) for value in inputs) == 1
        return self._with_units(result) if is_multiple and has_one_schedule else result

    def __getitem__(self, index: Any) -> Any:
        return self._with_units(self._array[index])

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not self.is_known:
            raise AttributeError(f"this Schedule has no {name}; its .values(problem) are an array")
        return getattr(self._array, name)


ScheduleLike = Schedule | Parameter | ArrayLike | list[float] | tuple[float, ...]


def as_schedule(value: ScheduleLike, problem: object = None) -> Schedule:
    """Convert a `schedule` argument. Known values are scaled to the units of `problem`."""
    if isinstance(value, Schedule):
        needs_units = value.is_known and value.in_units and problem is not None
        return Schedule({"mu": value.values(problem)}) if needs_units else value
    if is_parameter(value):
        return Schedule({"mu": value}, _add_stage_axis)
    mu = validation.to_floats(value, "schedule")
    if not isinstance(mu, float | np.ndarray | Array):
        raise ValueError(
            f"schedule must be numbers, or one such as schedules.algorithm3(); got {value!r:.80}"
        )
    return Schedule({"mu": mu})


def _add_stage_axis(problem: object, mu: Array) -> Mus:
    return mu[..., None]


def validate_stage_count(stages: int | None) -> int | None:
    return None if stages is None else validation.validate_count(stages, "stages", 1, MAX_STAGES)
