"""A change to `STORED_KEYS` changes files and random streams, so it needs a migration step."""

import inspect
from typing import NamedTuple

import equinox as eqx
import pytest

import jaxdag as jd
from jaxdag.bivariate.model import Units
from jaxdag.core.parameters import Parameter
from jaxdag.methods.base import Method
from jaxdag.problems.base import Problem
from jaxdag.storage import schema, serialization

METHOD_KEYS = "steering warm_start"
GRAPH_KEYS = (
    "nodes edges_per_node acyclicity low high samples noise noise_ratio standardize loss l1 s "
    "threshold diagonal search explicit_settings"
)
STORED_KEYS = {
    "admm": f"{METHOD_KEYS} penalty damping steps tol max_steps sweeps relaxation scaling "
    "concavity balance balance_rate relative l1_follows_rows restarts",
    "algorithm6": f"{METHOD_KEYS} beta printed max_steps",
    "augmented_lagrangian": "mu h_tol max_penalty",
    "bivariate": "a units",
    "curvature": "scale",
    "erdos_renyi": GRAPH_KEYS,
    "flow": f"{METHOD_KEYS} horizon certify solver rtol max_steps",
    "gd": f"{METHOD_KEYS} step_size steps tol max_steps",
    "grid": "values",
    "guarded_adam": f"{METHOD_KEYS} step_size steps rtol check_every beta1 beta2 backtracks",
    "hbgd": f"{METHOD_KEYS} step_size momentum steps tol max_steps",
    "hbppa": f"{METHOD_KEYS} step_size momentum steps tol max_steps",
    "linear_sem": "covariance acyclicity loss l1 s samples truth threshold diagonal search "
    "names explicit_settings known_optimum",
    "loguniform": "low high",
    "normal": "mean std",
    "objective": "fit penalty size scale",
    "optax": f"{METHOD_KEYS} steps tol max_steps subgradient step_size",
    "orthant_lbfgs": f"{METHOD_KEYS} rtol tol steps memory",
    "retrying": "mu",
    "scale_free": f"{GRAPH_KEYS} hubs",
    "uniform": "low high",
    "units": "scale cause_variance swapped",
}


def test_every_built_in_class_has_its_pinned_name_and_keys():
    registered = serialization.PROBLEMS | serialization.METHODS | serialization.STEERINGS
    candidates = [*registered.values(), *(getattr(jd, name) for name in jd.__all__)]
    classes = {jd.Curvature, Units, *serialization.STEERINGS.values()} | {
        cls
        for cls in filter(inspect.isclass, candidates)
        if issubclass(cls, Problem | Method | Parameter)
    }
    keys = {serialization.get_class_name(cls): schema.get_keys(cls).values() for cls in classes}
    assert {name: " ".join(words) for name, words in keys.items()} == STORED_KEYS


def test_named_tuple_round_trips_under_its_declared_keys():
    class Row(NamedTuple):
        row_count: int
        cache: str = "empty"

    schema.declare_keys(Row, "rows -")
    assert schema.to_table(Row(3, "full")) == {"rows": 3}
    assert Row(**schema.to_fields(Row, {"rows": 3, "removed": 1})) == Row(3)
    with pytest.raises(TypeError, match="one key for each field"):
        schema.declare_keys(Row, "rows")


def test_declared_key_names_the_setting_and_its_random_stream():
    class Renamed(eqx.Module):
        new_name: float

    class Subclass(Renamed):
        own_field: float

    schema.declare_keys(Renamed, "old_name")
    instance = Subclass(jd.Uniform(0, 1), 2.0)
    assert list(serialization.name_parameters(instance, None, None)) == ["old_name"]
    table = serialization.serialize_value(instance)
    assert list(table) == ["name", "old_name", "own_field"]
    assert eqx.tree_equal(
        serialization.build_object(table, {"subclass": Subclass}, "problem"), instance
    )
