import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdag import graphs


@pytest.mark.parametrize("draw", [graphs.erdos_renyi, graphs.scale_free])
@given(nodes=st.integers(1, 12), density=st.integers(0, 4), seed=st.integers(0, 999))
def test_graphs_are_acyclic_and_repeatable(draw, nodes, density, seed):
    weights = draw(nodes, density, seed)
    assert not np.linalg.matrix_power(weights != 0, nodes).any()
    sizes = np.abs(weights[weights != 0])
    assert ((sizes >= 0.5) & (sizes <= 2)).all()
    np.testing.assert_array_equal(weights, draw(nodes, density, seed))


def test_edge_counts_and_hubs():
    even, hubs = graphs.erdos_renyi(300, 2, 0) != 0, graphs.scale_free(300, 2, 0) != 0
    assert (even.sum(), hubs.sum()) == (600, 597)
    assert hubs.sum(0).max() > 2 * even.sum(0).max()


@given(nodes=st.integers(1, 40), density=st.integers(0, 4), seed=st.integers(0, 999))
def test_hubs_sets_which_degree_is_bounded(nodes, density, seed):
    expected = np.minimum(np.arange(nodes), density)
    child_counts = (graphs.scale_free(nodes, density, seed) != 0).sum(axis=1)
    parent_counts = (graphs.scale_free(nodes, density, seed, hubs="parents") != 0).sum(axis=0)
    np.testing.assert_array_equal(np.sort(child_counts), expected)
    np.testing.assert_array_equal(np.sort(parent_counts), expected)


@pytest.mark.parametrize(
    ("nodes", "density", "mean", "deviation"),
    [(8, 1, 4.18, 1.22), (20, 4, 15.88, 1.47), (50, 2, 23.25, 4.5)],
)
def test_largest_in_degree_matches_igraph(nodes, density, mean, deviation):
    """The moments are from 20,000 draws of igraph's `Graph.Barabasi(n, m, directed=True)`."""
    rng, count = np.random.default_rng(0), 200
    largest = [(graphs.scale_free(nodes, density, rng) != 0).sum(0).max() for _ in range(count)]
    assert abs(np.mean(largest) - mean) < 4 * deviation / np.sqrt(count)


@given(nodes=st.integers(1, 250), data=st.data())
def test_simulate_rejects_a_cycle_of_any_length(nodes, data):
    weights = np.eye(nodes, k=1) / 2
    assert graphs.simulate(weights, 3, 0).shape == (3, nodes)
    weights[data.draw(st.integers(0, nodes - 1)), 0] = 1e-9
    with pytest.raises(ValueError, match=r"must be a DAG; nodes \[0"):
        graphs.simulate(weights, 3, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": [[0, 1, 0], [0, 0, 1]]}, "weights must be a square matrix"),
        ({"weights": [[0, np.nan], [0, 0]]}, "weights must be finite"),
        ({"rows": 2.5}, "rows must be an integer"),
        ({"noise_scale": -1}, "noise_scale must be finite and not negative"),
        ({"noise_scale": [1, 2, 3]}, "noise_scale must be one number or 2"),
    ],
)
def test_simulate_names_an_invalid_argument(arguments, message):
    with pytest.raises(ValueError, match=message):
        graphs.simulate(**{"weights": [[0, 1], [0, 0]], "rows": 5} | arguments)


@pytest.mark.parametrize("noise", ["gaussian", "uniform", "exponential", "gumbel"])
def test_data_has_the_model_moments(noise):
    data = graphs.simulate([[0, 2], [0, 0]], 100_000, 0, noise=noise, noise_scale=[1, 3])
    np.testing.assert_allclose(np.cov(data.T), [[1, 2], [2, 13]], rtol=0.04)
    np.testing.assert_allclose(data.mean(0), 0, atol=0.04)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="nodes=0"):
        graphs.erdos_renyi(0)
    with pytest.raises(ValueError, match="Unknown noise"):
        graphs.simulate([[0]], 5, noise="pink")
