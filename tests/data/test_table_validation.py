import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdag.data.table_validation import compute_covariance

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(9, 3)), columns=list("abc"))


def test_the_covariance_is_centred_and_over_n():
    np.testing.assert_allclose(
        compute_covariance((FRAME + 5).to_numpy().tolist()), FRAME.cov(ddof=0)
    )


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (FRAME.assign(y="low", z="high"), "'y' holds 'low' in data row 1; column 'z' holds 'high'"),
        (FRAME.assign(y=[*"12*456789"], z=np.nan), "missing from columns 'y', 'z'"),
        (FRAME.cov(), "looks like a covariance"),
        (FRAME.cov().to_numpy(), "looks like a covariance"),
        (FRAME.cov()[["a", "b"]], "looks like a covariance"),
        (FRAME[:3], "Too few rows"),
        (FRAME[["a"]], "2 or more columns"),
    ],
)
def test_bad_tables_name_the_cause(table, message):
    with pytest.raises(ValueError, match=message):
        compute_covariance(table)


def draw_table(seed, rows=60, columns=3):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(rng.normal([0, 20, -3][:columns], [1, 5, 2][:columns], (rows, columns)))


@pytest.mark.parametrize("columns", [2, 3])
@pytest.mark.parametrize("decimals", [2, 4, 15])
@pytest.mark.parametrize("summaries", [["mean"], ["sum"], ["sum", "mean"], ["sum", "std", "max"]])
def test_summary_rows_are_rejected_at_any_rounding(summaries, decimals, columns):
    for seed in range(5):
        exact = draw_table(seed, columns=columns)
        with pytest.raises(ValueError, match=r"row 6[12] .*equals the (total|mean)"):
            compute_covariance(pd.concat([exact, exact.agg(summaries)]).round(decimals))


def test_summaries_are_detected_with_missing_values_counters_and_integers():
    incomplete = draw_table(0).mask(np.eye(60, 3, dtype=bool))
    ratings = pd.DataFrame(np.random.default_rng(0).integers(1, 6, (90, 3)))
    for frame in incomplete, ratings, 1e200 * draw_table(0):
        with_mean = pd.concat([frame, frame.agg(["mean"]).round(2)]).set_axis(list("abc"), axis=1)
        for variant in with_mean, with_mean.assign(t=np.arange(len(with_mean))):
            with pytest.raises(ValueError, match=f"row {len(with_mean)} .*equals the mean"):
                compute_covariance(variant)
    with pytest.raises(ValueError, match=r"row 6\d \('\w+'\) of 68 equals the"):
        compute_covariance(pd.concat([draw_table(0), draw_table(0).describe()]))


STATISTICS = ["sum", "mean", "std", "var", "sem", "count", "min", "max"]


@pytest.mark.parametrize("statistic", STATISTICS)
@pytest.mark.parametrize("index", [0, 137, 300])
@pytest.mark.parametrize("offset", [0, 50])
def test_a_summary_row_is_named_at_any_index(statistic, index, offset):
    rng = np.random.default_rng(index)
    frame = pd.DataFrame(offset + rng.normal(size=(300, 6)) @ rng.normal(size=(6, 6))).round(3)
    rows = np.insert(frame.to_numpy(), index, frame.agg(statistic).round(3), axis=0)
    with pytest.raises(ValueError, match=f"Data row {index + 1} of 301"):
        compute_covariance(rows)


@given(st.lists(st.sampled_from(STATISTICS[:6]), min_size=2, unique=True), st.integers(0, 80))
def test_a_block_of_summary_rows_is_named_at_any_index(statistics, index):
    frame = pd.DataFrame(np.random.default_rng(index).normal(size=(80, 4)))
    with pytest.raises(ValueError, match="Data row") as error:
        compute_covariance(pd.concat([frame[:index], frame.agg(statistics), frame[index:]]))
    assert any(f"({name!r})" in str(error.value) for name in statistics)


def test_a_total_of_rows_that_are_not_in_the_table_is_named():
    rows = np.random.default_rng(0).normal(30, 4, (400, 5))
    with pytest.raises(ValueError, match="Data row 101 of 201 lies far outside"):
        compute_covariance(np.insert(rows[:200], 100, rows.sum(axis=0), axis=0))


@pytest.mark.parametrize("row_count", [7, 40, 600])
def test_heavy_tails_and_rare_indicators_are_accepted(row_count):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        shape = row_count, 4
        indicators = np.column_stack([np.eye(*shape), rng.normal(size=row_count)])
        chain = rng.standard_cauchy(shape).cumsum(axis=1)
        for rows in chain, np.exp(2 * rng.normal(size=shape).cumsum(axis=1)), indicators:
            np.testing.assert_allclose(compute_covariance(rows), np.cov(rows.T, bias=True))


def test_observations_are_not_classified_as_summaries():
    for seed in range(300):
        compute_covariance(draw_table(seed, 12 + seed, 2 + seed % 2).round(seed % 3))
    ratings = np.random.default_rng(0).integers(1, 6, (200, 30))
    compute_covariance(np.vstack([ratings, np.full(30, 3)]))


@pytest.mark.parametrize("first", [0, 1])
def test_a_counter_is_a_variable_only_if_it_has_a_name(first):
    with_counter = np.column_stack([first + np.arange(9), FRAME])
    with pytest.raises(ValueError, match=r"first column .* counts the rows.*--ignore 0"):
        compute_covariance(with_counter)
    assert compute_covariance(pd.DataFrame(with_counter, columns=list("tabc"))).shape == (4, 4)


@pytest.mark.parametrize("index", [0, 17, 40])
@pytest.mark.parametrize("row_count", [40, 201])
def test_a_row_of_medians_is_rejected(row_count, index):
    rows = np.random.default_rng(row_count).lognormal(size=(row_count, 5))
    with pytest.raises(ValueError, match=f"Data row {index + 1} .* equals the median"):
        compute_covariance(np.insert(rows, index, np.median(rows, axis=0), axis=0))
