"""The fixed keys under which the fields of jaxdag's classes are stored.

Keys are matched to fields by position, so renaming a field changes no file, resume identity or
random stream. A field without a declared key is stored under its own name: a public keyword
argument, or a field of a user's class.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from jaxdag.bivariate.model import Units
from jaxdag.core.validation import Validated
from jaxdag.engine.plan import Plan
from jaxdag.methods.base import Method
from jaxdag.methods.optax_adapter import Optax
from jaxdag.problems.objective import Objective
from jaxdag.problems.sem.model import LinearSEM
from jaxdag.problems.sem.random_models import RandomSEM
from jaxdag.statistics.example_runs import ExampleRuns
from jaxdag.statistics.minima import Minima
from jaxdag.statistics.paired_statistics import PairedStatistics

_KEYS: dict[type, dict[str, str]] = {}
_NOT_STORED = "-"


def declare_keys(cls: type, keys: str) -> None:
    """Give each field that `cls` does not inherit a word of `keys`; "-" is not stored."""
    names = [name for name in _list_fields(cls) if name not in _list_fields(cls.__mro__[1])]
    if len(names) != len(keys.split()):
        raise TypeError(
            f"{cls.__name__} has the fields {names} but the keys {keys!r}; pass one key for each "
            "field to declare_keys, and add a migration step for stored files"
        )
    _KEYS[cls] = dict(zip(names, keys.split(), strict=True))


def get_declared_keys(cls: object) -> dict[str, str]:
    """Return the keys declared for `cls` and its base classes, by field name."""
    bases = getattr(cls, "__mro__", ())[::-1]
    return {name: key for base in bases for name, key in _KEYS.get(base, {}).items()}


def get_keys(cls: type) -> dict[str, str]:
    """Return the key of each stored field of a dataclass or a named tuple, by field name."""
    keys = {name: name for name in _list_fields(cls)} | get_declared_keys(cls)
    return {name: key for name, key in keys.items() if key != _NOT_STORED}


def to_table(instance: object, cls: type | None = None) -> dict[str, Any]:
    """Return the values of the stored fields of `cls`, by default the instance's own, by key."""
    return {key: getattr(instance, name) for name, key in get_keys(cls or type(instance)).items()}


def to_fields(cls: type, table: Mapping[str, object]) -> dict[str, Any]:
    """Return the values in `table` that belong to fields of `cls`, by field name."""
    return {name: table[key] for name, key in get_keys(cls).items() if key in table}


def iterate_leaves(
    tree: object, is_leaf: Callable[[object], bool], keys: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each node of a pytree that satisfies `is_leaf`, after the keys that lead to it."""
    if is_leaf(tree):
        yield keys, tree
        return
    declared = get_declared_keys(type(tree))
    for path, child in jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree):
        if path:
            name = jax.tree_util.keystr(path, simple=True)
            yield from iterate_leaves(child, is_leaf, (*keys, declared.get(name, name)))


def _list_fields(cls: type) -> list[str]:
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(getattr(cls, "_fields", ()))


# Specifications
declare_keys(Validated, "-")
declare_keys(Method, "steering warm_start")
declare_keys(Objective, "fit penalty size scale -")
declare_keys(Optax, "- steps tol max_steps - subgradient step_size - -")
declare_keys(Units, "scale cause_variance swapped")
declare_keys(
    LinearSEM,
    "covariance acyclicity loss l1 s samples truth threshold diagonal search names "
    "explicit_settings known_optimum -",
)
declare_keys(
    RandomSEM,
    "nodes edges_per_node acyclicity low high samples noise noise_ratio standardize loss l1 s "
    "threshold diagonal search explicit_settings",
)
# Checkpoints
declare_keys(ExampleRuns, "first worst lowest")
declare_keys(Minima, "cell mu point value runs point_error value_error problem rival")
declare_keys(PairedStatistics, "joint moments lowest seconds compile_seconds")
declare_keys(Plan, "capacity width on_cpu - keep_stages may_unroll interleaves")
