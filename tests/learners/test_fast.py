import numpy as np
import pytest

import jaxdag as jd
from tests import sem_oracles

NODES, GRAPHS = 20, 200
TRUTHS = np.array([jd.graphs.erdos_renyi(NODES, 4, seed=seed) for seed in range(GRAPHS)])


def sample_covariances(rows):
    noise = np.random.default_rng(0).standard_normal((GRAPHS, rows, NODES))
    return np.array([np.cov(x.T, bias=True) for x in noise @ np.linalg.inv(np.eye(NODES) - TRUTHS)])


def learn_weights(covariances, **settings):
    return jd.solve(jd.LinearSEM(covariances), jd.learners.fast(**settings)).point


def count_wrong_entries(weights):
    return ((abs(weights) > 0.3) != (TRUTHS != 0)).sum(axis=(1, 2))


def test_it_finds_the_truth_of_a_population():
    weights = learn_weights(np.array(list(map(sem_oracles.compute_covariance, TRUTHS))))
    assert (count_wrong_entries(weights) == 0).mean() > 0.95
    assert np.median(abs(weights - TRUTHS).max(axis=(1, 2))) < 0.1


@pytest.mark.parametrize("effort", [1, 4])
def test_it_outperforms_dagma_on_dense_graphs(effort):
    # The package `dagma` has a mean SHD of about 6 on such graphs.
    assert count_wrong_entries(learn_weights(sample_covariances(1000), effort=effort)).mean() < 1


@pytest.mark.parametrize("factor", [1e-6, 3.7, 1e5])
def test_the_unit_of_the_data_changes_no_edge(factor):
    covariances = sample_covariances(200)
    weights, scaled = learn_weights(covariances), learn_weights(factor**2 * covariances)
    np.testing.assert_array_equal(abs(scaled) > 0.3, abs(weights) > 0.3)
    np.testing.assert_allclose(scaled, weights, rtol=1e-5, atol=1e-5)  # ADMM amplifies rounding.


def test_fewer_rows_than_nodes_give_finite_weights():
    solution = jd.solve(jd.LinearSEM(sample_covariances(10)), jd.learners.fast())
    assert (solution.outcome == jd.Outcome.UNRANKED).all()
    assert np.isfinite(solution.point).all()


def sample_tables(nodes, rows, count):
    truths = [jd.graphs.erdos_renyi(nodes, 2, seed=500 + seed) for seed in range(count)]
    return [(w, jd.graphs.simulate(w, rows, seed, noise="gumbel")) for seed, w in enumerate(truths)]


@pytest.mark.slow
def test_with_few_rows_it_outperforms_dagma_in_every_api_function():
    # The package `dagma` has a mean SHD of about 13 on such graphs.
    fast, error_counts = jd.learners.fast(), []
    for truth, rows in sample_tables(NODES, 50, 48):
        graph = abs(jd.solve(jd.LinearSEM.from_data(rows), fast).point[0]) > 0.3
        np.testing.assert_array_equal(jd.fit(rows, learner=fast).adjacency, graph)
        error_counts.append((graph != (truth != 0)).sum())
    assert np.mean(error_counts) < 10
    result = jd.sweep(jd.ErdosRenyi(NODES, 2, samples=jd.Grid([50, 1000])), fast, runs=32)
    assert (result["mean_shd"].values < [10, 1]).all()


@pytest.mark.slow
def test_no_large_graph_with_parent_hubs_ends_far_from_its_truth(tmp_path):
    graphs = jd.ScaleFree(100, 4, samples=1000, hubs="parents")
    jd.sweep(graphs, jd.learners.fast(), runs=128, seed=1, records=tmp_path / "runs.npy")
    records = np.load(tmp_path / "runs.npy")
    assert records["shd"].max() <= 15
    assert 0 < (records["steps_taken"] > 80).mean() < 0.25


@pytest.mark.parametrize("rows", [20, 50, 1000])
def test_small_graphs_seldom_restart(rows):
    solution = jd.solve(jd.LinearSEM(sample_covariances(rows), samples=rows), jd.learners.fast())
    assert (solution.steps > 80).mean() < 0.01


def test_with_fewer_rows_than_nodes_it_outperforms_the_empty_graph():
    for truth, rows in sample_tables(80, 60, 2):
        graph = abs(jd.solve(jd.LinearSEM.from_data(rows), jd.learners.fast()).point[0]) > 0.3
        assert (graph != (truth != 0)).sum() < np.count_nonzero(truth) / 2


def test_from_a_thousand_rows_on_their_number_changes_nothing():
    covariances = sample_covariances(1000)
    problem = jd.LinearSEM(covariances, samples=np.geomspace(1000, 1e9, GRAPHS))
    np.testing.assert_allclose(
        jd.solve(problem, jd.learners.fast()).point, learn_weights(covariances)
    )


@pytest.mark.parametrize("samples", [1, np.nan, "few", [[50]], jd.Grid([50, 100])])
def test_a_bad_number_of_rows_raises(samples):
    with pytest.raises(ValueError, match="samples"):
        jd.LinearSEM(np.eye(2), samples=samples)


@pytest.mark.parametrize("correlation", [1, 0.5])
@pytest.mark.parametrize("pairs", [1, NODES // 2])
def test_tied_nodes_get_one_edge(pairs, correlation):
    [weights] = learn_weights(np.kron(np.eye(pairs), [[1, correlation], [correlation, 1]]))
    edges = (weights > 0.3).astype(int)
    np.testing.assert_array_equal(edges + edges.T, np.kron(np.eye(pairs), [[0, 1], [1, 0]]))


def test_the_order_of_standardised_columns_changes_no_edge():
    covariances = sample_covariances(1000)
    deviations = np.sqrt(np.diagonal(covariances, axis1=1, axis2=2))[..., None]
    correlations = covariances / deviations / deviations.mT
    graphs = abs(learn_weights(correlations)) > 0.3
    mirrored = abs(learn_weights(correlations[:, ::-1, ::-1]))[:, ::-1, ::-1] > 0.3
    assert (graphs == mirrored).all(axis=(1, 2)).mean() > 0.95


def test_a_root_with_far_more_noise_keeps_its_chain():
    chain = np.zeros((NODES, NODES))
    chain[0, 1], chain[1, 2] = 1.5, -1.5
    scales = np.ones((GRAPHS, NODES, 1))
    scales[:, 0, 0] = np.linspace(1, 8, GRAPHS)
    effects = scales * np.linalg.inv(np.eye(NODES) - chain)
    adjacency = abs(learn_weights(effects.mT @ effects)) > 0.3
    assert (adjacency | adjacency.mT)[:, chain != 0].all()


@pytest.mark.parametrize("effort", [0, -1, float("nan"), "much", [1, 2]])
def test_a_bad_effort_raises(effort):
    with pytest.raises(ValueError, match="effort"):
        jd.learners.fast(effort)
