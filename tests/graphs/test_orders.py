import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxdag as jd
from tests import sem_oracles as oracle


@given(nodes=st.integers(2, 6), seed=st.integers(0, 999))
def test_the_exact_optimum_agrees_with_brute_force(nodes, seed):
    covariance = oracle.draw_covariance(nodes, seed)
    weights, score = jd.exact_optimum(jd.LinearSEM(covariance))
    residuals = np.eye(nodes) - weights
    assert not np.linalg.matrix_power(weights != 0, nodes).any()
    assert score == pytest.approx(oracle.compute_min_score(covariance), rel=1e-12)
    assert score == pytest.approx(np.trace(residuals.T @ covariance @ residuals) / 2, rel=1e-12)


@pytest.mark.parametrize("nodes", [2, 5, 9, 16])
def test_with_equal_noise_it_is_the_true_graph(nodes):
    truth = jd.graphs.erdos_renyi(nodes, 1.5, nodes)
    for problem in jd.LinearSEM(oracle.compute_covariance(truth)), jd.LinearSEM.from_weights(truth):
        optimum = jd.exact_optimum(problem)
        np.testing.assert_allclose(problem.covariance, oracle.compute_covariance(truth), atol=1e-9)
        np.testing.assert_allclose(optimum.weights, truth, rtol=1e-8)  # so zeros are exact
        assert optimum.score == pytest.approx(nodes / 2)


@pytest.mark.x64
@pytest.mark.parametrize("nodes", [2, 6, 11])
def test_stacked_and_traced_covariances_have_their_own_optima(nodes):
    stack = np.array([oracle.draw_covariance(nodes, seed) for seed in range(4)])
    optimum = jd.exact_optimum(jd.LinearSEM(stack))
    if nodes < 7:
        np.testing.assert_allclose(optimum.score, list(map(oracle.compute_min_score, stack)))

    @jax.jit
    def find_optima(covariances):
        return jd.LinearSEM(covariances).with_traced_functions(float)

    singular, indefinite = np.ones((nodes, nodes)), 2 - np.eye(nodes)
    covariances = np.array([*stack, singular, indefinite])
    traced = find_optima(covariances)
    np.testing.assert_allclose(traced.optimum[:4], optimum.weights, atol=1e-11)
    assert np.isnan(traced.optimum[4]).all() and np.isinf(traced.optimum[5]).all()
    assert ("callback" in find_optima.lower(covariances).as_text()) == (nodes > 10)


def test_a_search_on_more_than_20_nodes_is_rejected():
    with pytest.raises(ValueError, match="limited to 20 nodes"):
        jd.exact_optimum(jd.LinearSEM(np.eye(21)))
    with pytest.raises(ValueError, match="limited to 20 nodes"):
        jd.solve(jd.LinearSEM(np.eye(21), search=True), 0.1, np.zeros((21, 21)))
    with pytest.raises(ValueError, match="singular"):
        jd.exact_optimum(jd.LinearSEM(np.ones((3, 3))))
