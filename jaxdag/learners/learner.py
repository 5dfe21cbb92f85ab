"""`Learner`, and its expansion into a problem, a schedule, start points and a method."""

import annotationlib
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxdag.core import validation
from jaxdag.core.parameters import Distribution, Number, is_parameter
from jaxdag.core.schedule import ScheduleLike, as_schedule
from jaxdag.methods.base import Method
from jaxdag.methods.default_method import choose_default_method
from jaxdag.methods.stateful_schedule import Steering
from jaxdag.methods.warm_start import NUMERIC_SETTINGS, STATIC_SETTINGS, WarmStart
from jaxdag.problems.base import Problem, ProblemDistribution
from jaxdag.problems.sem.model import DEFAULT_SETTINGS, align_points
from jaxdag.tracing.traced_function import replace_fields

OVERRIDES = tuple(DEFAULT_SETTINGS)


@dataclasses.dataclass(frozen=True, eq=False)
class Learner:
    """A schedule, a method and the function that they minimise. It is passed as `schedule`.

    A setting replaces the problem's default. If the problem was given another value explicitly,
    that is an error, unless the setting is among `defaults`. Use `dataclasses.replace` to change
    a field.

    Args:
        schedule: Values of mu, or a `schedules.Steering`, which has a state.
        method: Minimises each stage.
        loss, acyclicity, l1, s, threshold, diagonal: As in `LinearSEM`, so `l1` and `s` may have
            a value for each stage.
        start: Where runs begin unless `starts` is passed: a point, a distribution, or
            another learner, which runs first on the same data. Default: the empty graph.
        defaults: The settings that yield to a problem's explicit ones, with their values. One
            whose field holds another object, as after `dataclasses.replace`, is dropped from it.

    Example:
        >>> import jaxdag as jd
        >>> learner = jd.Learner([1, 0.01], jd.GradientDescent(), l1=0.1)
        >>> jd.solve(jd.LinearSEM([[1, 2], [2, 5]]), learner).point[0].round(1)
        array([[0. , 1.9],
               [0. , 0. ]])
    """

    schedule: ScheduleLike | Steering
    method: Method
    _: dataclasses.KW_ONLY
    loss: str | Callable[[Array, Array], Array] | None = None
    acyclicity: str | Callable[[Array], Array] | None = None
    l1: Number | None = None
    s: Number | None = None
    start: ArrayLike | Distribution | Learner | None = None
    threshold: Number | None = None
    diagonal: bool | None = None
    defaults: Mapping[str, object] = dataclasses.field(default_factory=dict, repr=False)
    label: dict[str, object] | None = dataclasses.field(default=None, init=False, repr=False)
    """The factory's `name` and arguments, for an unmodified result of `jaxdag.learners`."""

    def __post_init__(self) -> None:
        if not isinstance(self.method, Method):
            raise ValueError(
                f"method must be a method such as HeavyBall(); got {self.method!r:.80}"
            )
        for name in ("l1", "threshold"):
            value = validation.to_floats(getattr(self, name), name)
            validation.validate_range(name, value, validation.NOT_NEGATIVE)
        _reject_callable(self.start, "start")
        defaults = {name: x for name, x in self.defaults.items() if getattr(self, name) is x}
        object.__setattr__(self, "defaults", defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickle does not preserve the identity of floats, by which `defaults` are recognised."""
        vars(self).update(state, defaults={name: state[name] for name in state["defaults"]})

    def with_defaults(self, **defaults: object) -> Learner:
        """Return a copy in which each setting that is None has its value from `defaults`."""
        defaults = {name: x for name, x in defaults.items() if getattr(self, name) is None}
        fields: dict[str, Any] = {"defaults": {**self.defaults, **defaults}, **defaults}
        return dataclasses.replace(self, **fields)

    def with_label(self, name: str, **arguments: object) -> Learner:
        """Record the `name` and `arguments` of the factory in `jaxdag.learners` that made it."""
        object.__setattr__(self, "label", {"name": name, **arguments})
        return self


class JobArguments(NamedTuple):
    """An API function's arguments after `expand_learner`."""

    problem: Any
    """A `Problem`, or a `ProblemDistribution` if it was given one."""
    schedule: ScheduleLike
    starts: Any
    """Points or a distribution, the number 0 for the empty graph, or None if none were given."""
    method: Method | None


def expand_learner(
    problem: Problem | ProblemDistribution,
    schedule: ScheduleLike | Steering | Learner,
    starts: Any = None,
    method: Method | None = None,
) -> JobArguments:
    """Expand a `Learner` or a `Steering` into `JobArguments`. Other schedules are unchanged."""
    _reject_callable(schedule, "schedule")
    if isinstance(schedule, Learner):
        if method is not None:
            raise ValueError(
                "a learner has its own method; leave method out, or use "
                "dataclasses.replace(learner, method=...)"
            )
        _reject_conflicts(problem, schedule)
        return _expand_learner(problem, schedule, starts)
    if isinstance(schedule, Steering):
        method = choose_default_method(problem, is_steered=True) if method is None else method
        if isinstance(method, Method):  # The caller rejects any other type.
            method = replace_fields(method, steering=replace_fields(schedule, mu=None))
        schedule = schedule.mu
    return JobArguments(problem, schedule, align_points(problem, starts, "starts"), method)


def _expand_learner(problem: Any, learner: Learner, starts: Any) -> JobArguments:
    """Apply the learner's settings, and convert a learner in its `start` to a `WarmStart`."""
    configured, method = _apply_settings(problem, learner), learner.method
    if starts is None and isinstance(learner.start, Learner):
        first = _expand_learner(problem, learner.start, None)
        assert first.method is not None
        schedule = as_schedule(first.schedule, first.problem)
        settings = _get_warm_start_settings(first.problem, configured)
        warm_start = WarmStart.create(schedule, first.method, settings)
        method = replace_fields(method, warm_start=warm_start)
        starts = first.starts
    elif starts is None:
        starts = 0.0 if learner.start is None else learner.start
        if isinstance(problem, Problem) and isinstance(starts, int | float) and starts == 0:
            starts = np.zeros(problem.shape)
    return expand_learner(configured, learner.schedule, starts, method)


def _get_warm_start_settings(first: object, last: object) -> dict[str, object]:
    """Return the settings of `first` that differ from those of `last`, or that `tune` may vary."""
    staged = getattr(first, "STAGED", ())
    return {
        name: value
        for name in (*NUMERIC_SETTINGS, *STATIC_SETTINGS)
        if (value := getattr(first, name, None)) is not getattr(last, name, None) or name in staged
    }


def _apply_settings(problem: Any, learner: Learner) -> Any:
    """Replace the problem's fields. A learner's default does not replace an explicit setting."""
    explicit = getattr(problem, "explicit_settings", ())
    fields = {
        name: value
        for name in OVERRIDES
        if (value := getattr(learner, name)) is not None
        and not (name in explicit and name in learner.defaults)
    }
    if not fields or not isinstance(problem, Problem | ProblemDistribution):
        return problem
    field_names = {field.name for field in dataclasses.fields(problem)}
    if unknown := [name for name in fields if name not in field_names]:
        raise ValueError(
            f"the learner sets {', '.join(unknown)}, which a {type(problem).__name__} "
            "does not have. Use it on a LinearSEM or on random graphs"
        )
    if (replace := getattr(problem, "replace", None)) is None:
        return dataclasses.replace(problem, **fields)
    if "explicit_settings" not in field_names:
        return replace(**fields)
    return replace_fields(replace(**fields), explicit_settings=explicit)


def _reject_conflicts(problem: Any, learner: Learner) -> None:
    """Raise a ValueError if both set one setting explicitly, to different values."""
    for name in getattr(problem, "explicit_settings", ()):
        if (value := getattr(learner, name)) is None or name in learner.defaults:
            continue
        # `replace` converts the learner's value as the problem's was, so the two compare.
        values = getattr(problem, name), getattr(problem.replace(**{name: value}), name)
        if not _are_equal(*values):
            raise ValueError(
                f"the problem sets {name}={_format_setting(values[0])} and the learner sets "
                f"{name}={_format_setting(values[1])}; set {name} on only one of them"
            )


def _are_equal(first: Any, second: Any) -> bool:
    if first is second or validation.is_traced((first, second)):
        return first is second
    if is_parameter(first) or is_parameter(second):
        return bool(eqx.tree_equal(first, second))
    # One number equals a list that repeats it for every stage.
    is_comparable = np.shape(first) == np.shape(second) or 1 in (np.size(first), np.size(second))
    return is_comparable and bool(np.all(np.asarray(first) == np.asarray(second)))


def _format_setting(value: object) -> str:
    if is_parameter(value):
        return f"{type(value).__name__}(...)"
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return f"{0 if value is None else value!r:.60}"  # A problem stores l1=0 as None.


def _reject_callable(value: object, parameter: str) -> None:
    """Raise a ValueError for a function or a class, with the call to write if it is a factory."""
    if not (inspect.isroutine(value) or inspect.isclass(value)):
        return
    name = value.__name__
    if inspect.isclass(value):
        is_factory = issubclass(value, Learner | Steering)
    else:
        annotations = annotationlib.get_annotations(value, format=annotationlib.Format.STRING)
        is_factory = annotations.get("return") in ("Learner", "jd.Learner", "Schedule")
    if not is_factory:
        raise ValueError(
            f"{parameter} got the callable {name}, which jaxdag cannot run as a learner; pass a "
            f"Learner such as learners.fast(){', or values of mu' * (parameter == 'schedule')}"
        )
    signature = inspect.signature(value, annotation_format=annotationlib.Format.STRING)
    required = [key for key, item in signature.parameters.items() if item.default is item.empty]
    raise ValueError(
        f"{parameter} got the factory {name} instead of its result; "
        f"write {name}({', '.join(required)})"
    )
