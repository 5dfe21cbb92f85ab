import warnings

import pandas as pd
import pytest

import jaxdag as jd
from jaxdag.cli.unit_warnings import warn_about_units

ROWS = jd.graphs.simulate(jd.graphs.erdos_renyi(4, 1, seed=0), 200, seed=0)
TABLE = pd.DataFrame(ROWS, columns=list("abcd"))


@pytest.mark.parametrize(
    ("table", "learner", "message"),
    [
        (TABLE, "dagma", None),
        (TABLE * 300, "fast", None),
        (TABLE[:3], "dagma", None),
        (TABLE * 300, "notears", "dividing every column by"),
        (TABLE * [1, 1, 500, 1], "fast", "the noise of 'c'"),
        (TABLE / TABLE.std(), "golem", "scaled to one variance"),
    ],
)
def test_only_unsuitable_units_get_a_warning(table, learner, message):
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        warn_about_units(jd.LinearSEM.from_data(table), getattr(jd.learners, learner)())
    assert [message in str(warning.message) for warning in caught] == [True] * bool(message)
