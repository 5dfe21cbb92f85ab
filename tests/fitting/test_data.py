import numpy as np
import pandas as pd
import pytest

import jaxdag as jd

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 3)), columns=list("abc"))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            FRAME.assign(z=FRAME.a.where(FRAME.index != 4) ** 2),
            "'z', in 1 of 50 .* row 5.*--drop-inc",
        ),
        (FRAME.assign(z=pd.array([None, *range(49)], "Int64")), "missing from column 'z'"),
        (FRAME.assign(z=np.inf), "infinite in column 'z'"),
        (np.ma.masked_greater(FRAME.to_numpy(), 1), "missing from columns 0, 1, 2"),
        (FRAME.assign(z=0), "constant in column 'z'"),
        (FRAME.assign(z=[0.1 + 0.2, 0.3] * 25), "constant in column 'z'"),
        (FRAME.assign(z=FRAME.b), "'z' duplicates, up to units, 'b'"),
        (FRAME.assign(z=FRAME.a - 2 * FRAME.c + 1), "'z' is collinear with 'a', 'c'"),
        (FRAME.assign(z=FRAME.a + FRAME.b).astype("float32"), "'z' is collinear with 'a', 'b'"),
        (FRAME.assign(z="high"), "'z' holds 'high'"),
        (FRAME.assign(z=FRAME.a * 1j), "'z' holds '.*j"),
        (FRAME.assign(z=pd.date_range("2020", periods=50)), "'z' holds '2020-01-01"),
        (FRAME.set_axis(list("aab"), axis=1), "Two columns are named 'a'"),
        (pd.concat([FRAME, FRAME.sum().to_frame().T]), "row 51 of 51 equals the total"),
        (FRAME.assign(z=pd.Categorical([10, 20, 30, 40, 50] * 10)), "'z' has 5 unordered categ"),
        (FRAME.assign(**{"Unnamed: 0": FRAME.a**2}), "'Unnamed: 0' .* is not a row index"),
        (FRAME[:4], "Too few rows: 3 columns need at least 5"),
        (FRAME[["a"]], "2 to 1000 columns"),
        (np.zeros((2, 1001)), "2 to 1000 columns"),
        (FRAME.cov(), "covariance.*samples=N"),
        (FRAME.a, "must be a table"),
        ("data.csv", "must be a table"),
    ],
)
def test_bad_tables_name_the_cause(table, message):
    with pytest.raises(ValueError, match=message):
        jd.fit(table)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"required": [("a", "b"), ("b", "c"), ("c", "a")]}, "cycle: 'a' -> 'b' -> 'c' -> 'a'"),
        ({"required": [("a", "a")]}, "cycle"),
        ({"required": [("a", "b")], "forbidden": [("a", "b")]}, "both required and forbidden"),
        ({"forbidden": [("a", "q")]}, "'q', which is not a column"),
        ({"forbidden": ("a", "b")}, "list of .source, target. pairs"),
        ({"forbidden": [{"a", "b"}]}, "list of .source, target. pairs"),
        ({"model": "equal"}, "Unknown model"),
        ({"model": "auto"}, "was removed.* Leave model out"),
        ({"samples": 50}, "must be a covariance"),
        ({"penalty": 0}, "positive"),
    ],
)
def test_bad_options_name_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        jd.fit(FRAME, **options)


def test_numbers_of_any_type_are_accepted():
    frame = FRAME.assign(a=FRAME.a > 0, b=(9 * FRAME.b).astype(int), c=FRAME.c.astype(str))
    frame["z"] = frame.b + FRAME.a
    pd.testing.assert_frame_equal(jd.fit(frame).weights, jd.fit(frame.astype(float)).weights)
    assert frame.c.dtype.kind != "f"


def test_ordered_and_binary_categories_are_numbers():
    dose = pd.Categorical(np.digitize(FRAME.a, [-1, 0, 1]) ** 2, ordered=True)
    frame = FRAME.assign(dose=dose, treated=pd.Categorical(FRAME.b > 0))
    pd.testing.assert_frame_equal(jd.fit(frame).weights, jd.fit(frame.astype(float)).weights)


def test_too_few_complete_rows_name_the_columns_with_missing_values():
    frame = FRAME.assign(a=FRAME.a[:20], c=FRAME.c[18:])
    with pytest.raises(ValueError, match=r"2 of 50.*30 in column 'a', 18 in column 'c'\."):
        jd.fit(frame, drop_incomplete=True)


def test_covariance_rows_are_aligned_with_its_columns():
    covariance = FRAME.assign(c=FRAME.sum(axis=1)).cov()
    expected = jd.fit(covariance, samples=500).weights
    assert jd.fit(covariance.loc[list("cab")], samples=500).weights.equals(expected)
    with pytest.raises(ValueError, match=r"missing \['c'\], unexpected \['z'\]"):
        jd.fit(covariance.rename(index={"c": "z"}), samples=500)


def test_incomplete_rows_can_be_dropped():
    frame = FRAME.assign(z=FRAME.sum(axis=1) + FRAME.a**2)
    incomplete = frame.astype({"b": object})
    incomplete.loc[3, "a"], incomplete.loc[7, "b"] = np.nan, "*"
    result = jd.fit(incomplete, drop_incomplete=True)
    assert result.samples == 48
    pd.testing.assert_frame_equal(result.weights, jd.fit(frame.drop([3, 7])).weights)


@pytest.mark.parametrize(
    ("matrix", "samples", "message"),
    [
        ([[1, 0.5], [0.4, 1]], 50, "symmetric"),
        ([[1, np.nan], [0.4, 1]], 50, "finite"),
        ([[1, 2], [2, 1]], 50, "not positive definite"),
        ([[1, 2], [2, 4]], 50, "duplicates"),
        (np.eye(3), 4, "at least 5"),
        (np.eye(3), 10.5, "number of observations"),
        (np.eye(3), "many", "number of observations"),
    ],
)
def test_bad_covariances_name_the_cause(matrix, samples, message):
    with pytest.raises(ValueError, match=message):
        jd.fit(matrix, samples=samples)
