import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxdag as jd
from jaxdag.graphs import metrics
from tests import metric_oracles as oracle

threshold_to_dag = jax.jit(metrics.threshold_to_dag)
compare = jax.jit(metrics.compare)
varsortability = jax.jit(metrics.compute_varsortability)
seeds, sizes, densities = st.integers(0, 2**32), st.sampled_from([2, 9]), st.floats(0, 4)


@given(seeds, sizes, densities, densities)
def test_random_pairs_of_graphs_match_the_definitions(seed, nodes, density, other):
    truth = jd.graphs.erdos_renyi(nodes, density, seed) != 0
    for graph in (jd.graphs.erdos_renyi(nodes, other, seed + 1) != 0, truth, truth.T):
        expected = oracle.compute_accuracy(oracle.get_edges(graph), oracle.get_edges(truth), nodes)
        actual = {name: float(value) for name, value in compare(graph, truth).items()}
        assert actual == pytest.approx(expected, rel=1e-6, nan_ok=True)


@given(seeds, sizes, st.floats(0, 1), st.sampled_from([1, 5]))
def test_smallest_edges_are_dropped_until_there_is_no_cycle(seed, nodes, density, decimals):
    rng = np.random.default_rng(seed)
    weights = rng.normal(size=(nodes, nodes)) * (rng.random((nodes, nodes)) < density)
    weights = weights.round(decimals).astype(np.float32)  # With one decimal, many tie.
    assert oracle.get_edges(threshold_to_dag(weights, 0.25)) == oracle.prune_to_dag(weights, 0.25)


def test_a_cycle_through_200_nodes_loses_only_its_smallest_edge():
    weights = np.roll(np.diag(np.random.default_rng(0).permutation(200) + 1.0), 1, axis=1)
    np.testing.assert_array_equal(threshold_to_dag(weights, 0.3), weights > 1)


@pytest.mark.parametrize("weight", [np.nan, np.inf])
def test_pruning_terminates_on_non_finite_weights(weight):
    assert not threshold_to_dag(np.full((9, 9), weight), 0.3).any()


@given(seeds, sizes, densities)
def test_varsortability_matches_a_count_of_paths(seed, nodes, density):
    truth = jd.graphs.erdos_renyi(nodes, density, seed) != 0
    variances = np.random.default_rng(seed).integers(1, 6, nodes).astype(float)
    expected = oracle.compute_varsortability(oracle.get_edges(truth), variances)
    assert varsortability(truth, variances) == pytest.approx(expected, rel=1e-6, nan_ok=True)
