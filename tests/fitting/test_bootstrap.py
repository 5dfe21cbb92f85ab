import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxdag as jd
from jaxdag.fitting import bootstrap

ROWS = 200
# Two columns are adjacent if their correlation lowers the BIC by more than its penalty, 2 log n.
MIN_CORRELATION = np.sqrt(1 - ROWS ** (-2 / ROWS))


def draw_pair():
    """Return two weakly correlated columns with heavy tails."""
    rng = np.random.default_rng(0)
    x = rng.standard_t(5, ROWS)
    return np.column_stack([x, 0.25 * x + abs(x) ** 0.5 * rng.normal(size=ROWS)])


def test_the_frequency_is_that_of_scipys_bootstrap():
    result = jd.fit(draw_pair(), bootstrap=1000).bootstrap
    reference = stats.bootstrap(
        draw_pair().T, lambda x, y, axis: stats.pearsonr(x, y, axis=axis)[0], paired=True, rng=0
    )
    expected = (abs(reference.bootstrap_distribution) > MIN_CORRELATION).mean()
    assert 0.1 < expected < 0.95
    assert result.frequency[0, 1] == pytest.approx(expected, abs=0.05)
    assert result.undirected[1, 0] == result.frequency[0, 1]
    assert not result.directed.any()


def test_a_covariance_is_resampled_as_gaussian_rows_would_be():
    covariance = [[1, 0.5], [0.5, 4]]
    rows = np.random.default_rng(0).multivariate_normal([0, 0], covariance, (5000, ROWS))
    expected = (abs(stats.pearsonr(rows[..., 0], rows[..., 1], axis=1)[0]) > MIN_CORRELATION).mean()
    result = jd.fit(covariance, samples=ROWS, bootstrap=1000).bootstrap
    assert result.frequency[0, 1] == pytest.approx(expected, abs=0.05)


@pytest.fixture
def table():
    """Return rows with a collider a -> c <- b, an undirected d - e and a weak edge c -> f."""
    weights = np.zeros((6, 6))
    weights[0, 2], weights[1, 2], weights[3, 4], weights[2, 5] = 1, 1, 1, 0.1
    return pd.DataFrame(jd.graphs.simulate(weights, 500, seed=0), columns=list("abcdef"))


def test_directions_are_counted_only_where_a_resample_decides_them(table, tmp_path):
    result = jd.fit(table, bootstrap=40)
    assert result.weights.equals(jd.fit(table).weights)
    edges = result.edges.set_index(["source", "target"])
    assert edges.loc[("a", "c"), "forward"] > 0.8
    assert result.bootstrap.undirected.loc["d", "e"] > 0.8
    np.testing.assert_allclose(edges.forward + edges.backward + edges.undecided, edges.frequency)
    assert result.summary.endswith("frequencies from 40 resamples")
    for _ in range(2):
        result.to_csv(tmp_path / "edges.csv")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "edges.csv"), result.edges, False)
    assert '(100%)", frequency="1", forward=' in result.to_dot()
    assert jd.fit(table, bootstrap=40, tiers=["e", "d"]).bootstrap.directed.loc["e", "d"] == 1


def test_only_the_seed_changes_the_frequencies(table, monkeypatch):
    def compute_frequency(frame, **options):
        frequencies = jd.fit(frame, bootstrap=30, **options).bootstrap.frequency
        return frequencies.loc[table.columns, table.columns]

    baseline = compute_frequency(table)
    assert not baseline.equals(compute_frequency(table, seed=1))
    assert baseline.equals(compute_frequency(table.iloc[:, ::-1] * [1, -50, 1e-3, 1, 7, 1]))
    monkeypatch.setattr(bootstrap, "_MIN_PARALLEL_SECONDS", 0)
    assert baseline.equals(compute_frequency(table, threads=2))


@pytest.mark.parametrize("model", ["free-variance", "equal-variance"])
def test_a_column_that_is_constant_in_a_resample_has_no_edge_there(model):
    table = pd.DataFrame(np.eye(300, 12), columns=[f"event_{index}" for index in range(12)])
    table["response"] = table["event_0"] + np.random.default_rng(1).normal(0, 0.05, 300)
    result = jd.fit(table.iloc[:, 4:], bootstrap=5, model=model)
    assert result.bootstrap.resamples == 5
    frequency = jd.fit(table, bootstrap=60, model=model).bootstrap.frequency
    # A given row is in a resample with probability 1 - 1/e.
    assert frequency.loc["event_0", "response"] == pytest.approx(1 - 1 / np.e, abs=0.2)


def test_collinear_resamples_name_a_column():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(32, 30))).add_prefix("gene_")
    with pytest.raises(ValueError, match=r"collinear with others, last column 'gene_\d+'"):
        jd.fit(table, bootstrap=5)


@pytest.mark.parametrize("count", [-1, 2.5, True, "many", 10**9, np.nan])
def test_the_number_of_resamples_is_checked(table, count):
    with pytest.raises(ValueError, match="bootstrap must be an integer"):
        jd.fit(table, bootstrap=count)
