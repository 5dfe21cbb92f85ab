import numpy as np
import pandas as pd
import pytest

import jaxdag as jd
from jaxdag.fitting.edge_constraints import build_edge_masks

NAMES = ["age", "x1", "x2", "x*", "y[1]", "y1"]


def list_forbidden(forbidden=(), tiers=(), required=(), names=NAMES):
    matrix, _ = build_edge_masks(pd.Index(names), forbidden, required, tiers)
    return {(names[i], names[j]) for i, j in np.argwhere(matrix)}


@pytest.mark.parametrize(
    ("key", "sources"),
    [
        ("*", NAMES[1:]),
        ("x?", ["x1", "x2", "x*"]),
        ("x[12]", ["x1", "x2"]),
        ("x*", ["x*"]),
        ("x**", ["x1", "x2", "x*"]),
        ("y[1]", ["y[1]"]),
    ],
)
def test_a_column_name_takes_priority_over_a_pattern(key, sources):
    assert list_forbidden([(key, "age")]) == {(source, "age") for source in sources}


def test_patterns_and_tiers_accept_column_indices():
    assert list_forbidden([("*", 0)], names=[0, 1, 2]) == {(1, 0), (2, 0)}
    assert list_forbidden(tiers=[range(2), 2], names=[0, 1, 2, 3]) == {(2, 0), (2, 1)}


def test_later_tiers_cause_no_earlier_ones_and_the_rest_are_free():
    expected = {("x1", "age"), ("x2", "age"), ("y1", "age"), ("y1", "x1"), ("y1", "x2")}
    assert list_forbidden(tiers=["age", ["x1", "x2"], {"y1"}]) == expected
    names = ["age", "x1", "x2", "y1"]
    assert list_forbidden(tiers=[["age"], ["*"], ["y?"]], names=names) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"forbidden": [("z*", "age")]}, "pattern 'z.', which matches no column"),
        ({"required": [("*", "age")]}, "names '.', which is not a column"),
        ({"forbidden": [("*", "age")], "required": [("x1", "age")]}, "required and forbidden"),
        ({"tiers": ["age", "x1"], "required": [("x1", "age")]}, "against the order of the tiers"),
        ({"tiers": [["x?"], ["?1"]]}, "'x1' is in tiers 1 and 2"),
        ({"tiers": [["age"], ["sex"]]}, "Tier 2 names 'sex'"),
        ({"tiers": "age"}, "Give tiers as a list"),
    ],
)
def test_invalid_constraints_name_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        list_forbidden(**options)


@pytest.mark.parametrize("model", ["free-variance", "equal-variance"])
def test_true_tiers_recover_a_large_graph_and_false_ones_are_enforced(model):
    truth = np.triu(jd.graphs.erdos_renyi(24, 3, seed=1))
    data = jd.graphs.simulate(truth, 5000, seed=1)
    np.testing.assert_array_equal(jd.fit(data, tiers=range(24), model=model).adjacency, truth != 0)
    backwards = jd.fit(data, tiers=[range(12, 24), range(12)], model=model).adjacency
    assert backwards[12:, :12].any()
    assert not backwards[:12, 12:].any()
