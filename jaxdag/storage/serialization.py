"""Conversion of problems, schedules, starts and methods to and from JSON data.

Flags, files and a result's attributes all use this one form: an object is a table with its
`name` and its arguments, and a number may be text such as "uniform:0.2,3".
"""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any

import diffrax
import equinox as eqx
import jax
import numpy as np

from jaxdag import learners, schedules
from jaxdag.bivariate.model import Bivariate, Units
from jaxdag.bivariate.theory.homotopy_descent import Algorithm6Descent, build_algorithm6_schedule
from jaxdag.core.parameters import Grid, LogUniform, Normal, Parameter, Uniform
from jaxdag.core.schedule import Schedule, as_schedule
from jaxdag.core.validation import validate_count
from jaxdag.methods.admm import ADMM
from jaxdag.methods.descent import Curvature
from jaxdag.methods.flow import GradientFlow
from jaxdag.methods.gradient_descent import GradientDescent
from jaxdag.methods.guarded_adam import GuardedAdam
from jaxdag.methods.heavy_ball import HeavyBall
from jaxdag.methods.optax_adapter import Optax
from jaxdag.methods.orthant_lbfgs import OrthantLBFGS
from jaxdag.methods.proximal import ProximalHeavyBall
from jaxdag.methods.rosenbrock import Rodas3, Rodas4
from jaxdag.methods.warm_start import WarmStart
from jaxdag.problems.objective import Objective
from jaxdag.problems.sem.model import LinearSEM
from jaxdag.problems.sem.random_models import ErdosRenyi, ScaleFree
from jaxdag.schedules.augmented_lagrangian import AugmentedLagrangian
from jaxdag.schedules.retrying import Retrying
from jaxdag.storage import schema

Builders = dict[str, Callable[..., Any]]
Record = dict[str, Any]
"""An object as JSON data: its `name` and its arguments."""


class SharedParameter(Parameter):
    """Takes the value of the grid or distribution named `of`. Written as "same:mu0"."""

    of: str = eqx.field(static=True)

    def get_extreme_values(self) -> np.ndarray:
        return np.empty(0)


def _build_linspace(low: float, high: float, count: float) -> Grid:
    first, last = Grid([low, high]).values  # a Grid checks that they are finite numbers
    return Grid(np.linspace(first, last, validate_count(count, "a grid's size", 1, 10**7)))


def _build_logspace(low: float, high: float, count: float) -> Grid:
    first, last = Grid([low, high]).values
    if np.sign(first) * np.sign(last) <= 0:
        raise ValueError(f"logspace needs two ends of one sign, and not 0; got {low} and {high}")
    return Grid(np.geomspace(first, last, validate_count(count, "a grid's size", 1, 10**7)))


GRAPHS: Builders = {"erdos_renyi": ErdosRenyi, "scale_free": ScaleFree}
PROBLEMS: Builders = {"bivariate": Bivariate, "linear_sem": LinearSEM, **GRAPHS}
SCHEDULES: Builders = {
    "geometric": schedules.geometric,
    "algorithm2": schedules.algorithm2,
    "algorithm3": schedules.algorithm3,
    "algorithm4": schedules.algorithm4,
    "algorithm6": build_algorithm6_schedule,
    "lower_end": schedules.lower_end,
}
METHODS: Builders = {
    "flow": GradientFlow,
    "gd": GradientDescent,
    "hbgd": HeavyBall,
    "hbppa": ProximalHeavyBall,
    "algorithm6": Algorithm6Descent,
    "guarded_adam": GuardedAdam,
    "orthant_lbfgs": OrthantLBFGS,
    "admm": ADMM,
    **{name: functools.partial(Optax.named, name) for name in Optax.NAMES},
}
LEARNERS: Builders = {name: getattr(learners, name) for name in learners.__all__}
STEERINGS: Builders = {"augmented_lagrangian": AugmentedLagrangian, "retrying": Retrying}
USER_FUNCTION = "your own function"
"""The placeholder for a user's loss or acyclicity, whose name might equal a built-in one."""
DISTRIBUTIONS: Builders = {"uniform": Uniform, "loguniform": LogUniform, "normal": Normal}
_GRIDS: Builders = {"grid": Grid, "linspace": _build_linspace, "logspace": _build_logspace}
_VALUES = _GRIDS | DISTRIBUTIONS
# Forms that only the setting of that name can take.
_SPECIAL_VALUES: dict[str, Builders] = {
    "step_size": {"curvature": Curvature},
    "units": {"units": Units},
}
_NAMED_SETTINGS = ("acyclicity", "hubs", "loss", "noise", "standardize")
_SOLVERS: Builders = {"rodas3": Rodas3, "rodas4": Rodas4} | {
    name.lower(): getattr(diffrax, name)
    for name in ("Tsit5", "Dopri5", "Dopri8", "Bosh3", "Heun", "Kvaerno3", "Kvaerno4", "Kvaerno5")
}
_OTHER_CLASSES: Builders = {"objective": Objective, "curvature": Curvature, "units": Units}


def normalise_name(name: object) -> str:
    """Return `name` in lower case, with underscores for hyphens."""
    return str(name).strip().lower().replace("-", "_")


def normalise_keys(table: Record, label: str) -> Record:
    """Apply `normalise_name` to the keys of `table`, and reject duplicates."""
    keys = list(map(normalise_name, table))
    for key in keys:
        if keys.count(key) > 1:
            raise ValueError(f"{label} sets {key} twice; remove one")
    return dict(zip(keys, table.values(), strict=True))


def match_name(name: object, known: Iterable[str], label: str) -> str:
    """Return `name` as spelled in `known`, or raise a ValueError that suggests the nearest."""
    key, known = normalise_name(name), list(known)
    if key in known:
        return key
    hint = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(key, known, 1))
    raise ValueError(f"unknown {label} {name!r}.{hint} Choose from: {', '.join(known)}")


def reject_unknown_keys(table: Record, known: Collection[str], label: str) -> None:
    """Raise a ValueError that names the first key of `table` that is not spelled as in `known`."""
    for key in table:
        if key not in known:
            raise ValueError(f"unknown {label} {key!r}. Write {match_name(key, known, label)!r}")


def build_object(data: object, builders: Builders, label: str) -> Any:
    """Build the object that the table `data` describes. Other `data` goes to `parse_value`."""
    if not isinstance(data, dict):
        return parse_value(data, label)
    table = normalise_keys(data, label)
    if table.get("name") is None:
        raise ValueError(f"{label} needs a name. Choose from: {', '.join(builders)}")
    name = match_name(table.pop("name"), builders, label)
    keys = schema.get_declared_keys(builders[name])
    accepted = {
        keys.get(parameter.name, parameter.name): parameter
        for parameter in inspect.signature(builders[name]).parameters.values()
    }
    arguments = {
        match_name(key, accepted, f"setting of {name}"): item for key, item in table.items()
    }
    arguments = {key: item for key, item in arguments.items() if item is not None}
    for key, parameter in accepted.items():
        if parameter.default is parameter.empty and key not in arguments:
            raise ValueError(f"{name} needs a value for {key}")
        if key in _NAMED_SETTINGS:  # The model validates these, as a boolean may be a grid too.
            continue
        is_boolean = parameter.annotation in (bool, bool | None)
        if key in arguments and isinstance(arguments[key], bool) != is_boolean:
            kind = "true or false, without quotes" if is_boolean else "a number"
            raise ValueError(f"{key} must be {kind}; got {arguments[key]!r}")
    keywords = {accepted[key].name: parse_value(x, key) for key, x in arguments.items()}
    return builders[name](**keywords)


def build_schedule(data: object) -> Any:
    return build_object(data, SCHEDULES | _VALUES, "schedule")


def parse_value(data: object, label: str) -> Any:
    """Parse a number, a list, a table, or text: "0.5", "0.1,0.01", "grid:1,2", "uniform:0.2,3"."""
    forms = _VALUES | _SPECIAL_VALUES.get(label, {})
    if isinstance(data, dict):
        return build_object(data, forms, label)
    if not isinstance(data, str):
        return data
    if label in _NAMED_SETTINGS:
        return _parse_names(data, label)
    if label == "solver":
        return _SOLVERS[match_name(data, _SOLVERS, label)]()
    kind, colon, operands = data.rpartition(":")
    if data.strip().lower() == "curvature" and "curvature" in forms:
        return Curvature()
    if normalise_name(kind) == "same":
        return SharedParameter(normalise_name(operands))
    try:
        values = [float(part) for part in operands.split(",")]
    except ValueError:
        raise ValueError(
            f"{label} must be a number, a list such as 0.1,0.01, or a form such as uniform:0.2,3; "
            f"got {data!r}"
        ) from None
    if not colon:
        return values if len(values) > 1 else values[0]
    kind = match_name(kind, forms, f"form of {label}")
    keys = list(inspect.signature(forms[kind]).parameters)
    if kind == "grid":
        return Grid(values)
    if len(values) != len(keys):
        raise ValueError(f"{label} must look like {kind}:{','.join(keys).upper()}; got {data!r}")
    return forms[kind](*values)


def _parse_names(text: str, label: str) -> str | bool | Grid:
    """Parse a name such as "gumbel" or "true", or a grid of them such as "grid:false,true"."""
    kind, _, operands = text.partition(":")
    if normalise_name(kind) == "grid":
        values = [_parse_names(name.strip(), label) for name in operands.split(",")]
        if len(set(map(type, values))) > 1 or "" in values:
            example = "grid:false,true" if label == "standardize" else "grid:NAME,NAME"
            raise ValueError(f"a grid of {label} must look like {example}; got {text!r}")
        return Grid(values)
    return {"true": True, "false": False}.get(normalise_name(text), text)


def is_varied(value: object) -> bool:
    """Return whether `value` is a grid or a distribution that has no nested parameters."""
    return isinstance(value, Parameter) and not value.HAS_PARAMETERS


def name_parameters(problem: Any, schedule: Any, method: Any) -> dict[str, Any]:
    """Return each distinct grid and distribution, by the name of the first argument that it fills.

    If that name is taken, the part is its prefix, as in "schedule_a". A parameter of a
    start learner has the prefix "start_", once for each level of nesting.
    """
    named: dict[str, Any] = {}
    for part, tree in {"problem": problem, "schedule": schedule, "method": method}.items():
        for keys, leaf in schema.iterate_leaves(tree, is_varied):
            is_new = not any(leaf is other for other in named.values())
            if is_new and not isinstance(leaf, SharedParameter):
                name = keys[-1] if keys else "mu" if part == "schedule" else part
                name = "start_" * keys.count("warm_start") + name
                named[f"{part}_{name}" if name in named else name] = leaf
    return named


def serialize_arguments(problem: Any, schedule: Any, starts: Any, method: Any) -> dict[str, Any]:
    """Return the four parts as JSON data. A repeated grid or distribution becomes "same:NAME"."""
    schedule = as_schedule(schedule, problem)
    names = {id(leaf): name for name, leaf in name_parameters(problem, schedule, method).items()}
    seen = set()

    def replace_repeat(leaf: Any) -> Any:
        if id(leaf) in seen and id(leaf) in names:
            return SharedParameter(names[id(leaf)])
        seen.add(id(leaf))
        return leaf

    trees = problem, schedule, method
    problem, schedule, method = jax.tree.map(replace_repeat, trees, is_leaf=is_varied)
    parts = {"problem": problem, "schedule": schedule, "starts": starts, "method": method}
    return {key: serialize_value(part) for key, part in parts.items()}


def serialize_value(value: Any) -> Any:
    """Return `value` as JSON data."""
    if isinstance(value, SharedParameter):
        return f"same:{value.of}"
    if isinstance(value, Schedule):
        if value.name is None:  # numbers, a grid or a distribution
            return serialize_value(value.arguments["mu"])
        return _make_record(value.name, value.arguments | dict(value.options))
    if isinstance(value, Optax):
        name, rate = value.label or ("optax", None)
        step_size = rate if value.step_size is None else value.step_size
        settings = {"step_size": step_size, "subgradient": value.subgradient or None}
        return _make_record(name, schema.to_table(value, Optax) | settings)
    if isinstance(value, WarmStart):
        numbers = {name: 0 if x is None else x for name, x in value.numbers.items()}
        options = {name: USER_FUNCTION if callable(x) else x for name, x in value.options}
        parts = {"schedule": value.schedule, "method": value.method, **options, **numbers}
        return {key: serialize_value(item) for key, item in parts.items()}
    if isinstance(value, diffrax.AbstractSolver):
        name = get_class_name(type(value))
        is_built_in = name in _SOLVERS and eqx.tree_equal(value, _SOLVERS[name]())
        return name if is_built_in else f"custom {name}"
    if isinstance(value, eqx.Module):
        fields = schema.to_table(value)
        for key in schema.get_declared_keys(type(value)).values():
            if key in _NAMED_SETTINGS and callable(fields[key]):
                fields[key] = USER_FUNCTION
        return _make_record(get_class_name(type(value)), fields)
    if callable(value):
        return getattr(value, "__qualname__", type(value).__name__)
    return np.asarray(jax.device_get(value)).tolist()


def get_class_name(cls: type) -> str:
    """Return the stored name of a built-in class, or else its own name in lower case."""
    builders = PROBLEMS | METHODS | STEERINGS | _VALUES | _SOLVERS | _OTHER_CLASSES
    return next((name for name in builders if builders[name] is cls), cls.__name__.lower())


def _make_record(name: str, settings: dict[str, object]) -> Record:
    values = {key: serialize_value(item) for key, item in settings.items() if item is not None}
    return {"name": name} | values
