"""A homotopy that runs before another and supplies its start point."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, Self

import equinox as eqx
import numpy as np
from jax.typing import DTypeLike

from jaxdag.core.parameters import Number, is_parameter
from jaxdag.core.schedule import Schedule, ScheduleLike
from jaxdag.problems.base import Problem
from jaxdag.problems.sem import arguments
from jaxdag.tracing.traced_function import TracedFunction, replace_fields

NUMERIC_SETTINGS = ("l1", "s")
STATIC_SETTINGS = ("acyclicity", "diagonal", "loss")
_MAX_FUNCTION_SCALARS = 16


class WarmStart[M = Any](eqx.Module):
    """The expanded form of `Learner(start=another_learner)`, held in `Method.warm_start`.

    Every leaf has the shape of a method's parameter: (), (K,), (N, 1) or (N, K), where K is the
    number of stages of its own `schedule`. `M` is the type of its `method`.
    """

    schedule: ScheduleLike
    method: M
    numbers: dict[str, Number | None]
    """The values that replace the problem's `NUMERIC_SETTINGS`."""
    options: tuple[tuple[str, object], ...] = eqx.field(static=True)
    """The values that replace the problem's `STATIC_SETTINGS`; None for one in `functions`."""
    functions: dict[str, TracedFunction]

    @classmethod
    def create(cls, schedule: ScheduleLike, method: M, settings: Mapping[str, object]) -> Self:
        """Split `settings`, the fields of the problem to replace, into leaves and static data."""
        options = tuple((name, settings[name]) for name in STATIC_SETTINGS if name in settings)
        for name, value in options:
            if is_parameter(value):
                raise ValueError(
                    f"a start learner takes one value of {name}; got a {type(value).__name__}. "
                    "Make each value a contender of compare"
                )
        numbers = {
            name: arguments.validate_setting(settings[name], name)
            for name in NUMERIC_SETTINGS
            if name in settings
        }
        return cls(schedule, method, numbers, options, {})

    @property
    def stage_count(self) -> int:
        """The number of stages; 1 for a formula that has not been evaluated yet."""
        schedule = self.schedule
        if isinstance(schedule, Schedule):
            return schedule.values().shape[-1] if schedule.is_known else 1
        return np.shape(schedule)[-1]  # type: ignore[arg-type]

    def apply_settings(self, problem: Problem) -> Problem:
        """Return the problem that the warm start minimises, given that of the next homotopy."""
        return problem.override_settings(dict(self.options) | self.numbers, self.functions)

    def trace_functions(self, problem: Problem, dtype: DTypeLike) -> Self:
        """Return a copy with a user's `loss` and `acyclicity` traced, with scalar leaves only."""
        functions = {}
        for name, value in self.options:
            if callable(value) and (traced := problem.trace_setting(name, value, dtype)):
                examples = traced._program.examples
                functions[name] = TracedFunction.trace(
                    traced, *examples, only_last=_MAX_FUNCTION_SCALARS
                )
        options = tuple((name, None if name in functions else x) for name, x in self.options)
        return replace_fields(self, options=options, functions=self.functions | functions)


class _HasWarmStart(Protocol):
    @property
    def warm_start(self) -> WarmStart | None: ...


def list_methods[M: _HasWarmStart](method: M) -> list[M]:
    """Return the methods of the nested warm starts and then `method`, in execution order."""
    warm_start = method.warm_start
    return [*([] if warm_start is None else list_methods(warm_start.method)), method]


def map_methods[M: eqx.Module](function: Callable[[M], M], method: M) -> M:
    """Apply `function` to `method` and to the method of each nested warm start, one at a time."""
    if (warm_start := method.warm_start) is None:  # type: ignore[attr-defined]
        return function(method)
    warm_start = replace_fields(warm_start, method=map_methods(function, warm_start.method))
    return replace_fields(function(replace_fields(method, warm_start=None)), warm_start=warm_start)
