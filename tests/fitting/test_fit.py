import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdag as jd
from jaxdag import graphs

# a -> c <- b, c -> d is decided by its collider; e -> f only by equal noise variances.
WEIGHTS = np.zeros((6, 6))
WEIGHTS[[0, 1, 2, 4], [2, 2, 3, 5]] = 1.5, -1, 0.8, 1.2
DAG = WEIGHTS != 0
CLASS = DAG.copy()
CLASS[5, 4] = True
X = graphs.simulate(WEIGHTS, 2000, 0)


def is_acyclic(weights):
    return not np.linalg.matrix_power(np.asarray(weights) != 0, len(weights)).any()


def regress_node(data, node, parents):
    centred = data - data.mean(0)
    coefficients = np.linalg.lstsq(centred[:, parents], centred[:, node])[0]
    return coefficients, np.sum((centred[:, node] - centred[:, parents] @ coefficients) ** 2)


@pytest.mark.parametrize("draw_graph", [graphs.erdos_renyi, graphs.scale_free])
@pytest.mark.parametrize("noise", ["gaussian", "uniform", "exponential"])
def test_equal_variances_give_the_dag(draw_graph, noise):
    weights = draw_graph(30, 3, 1)
    result = jd.fit(graphs.simulate(weights, 3000, 2, noise=noise), model="equal-variance")
    assert result.model == "equal-variance"
    assert result.adjacency[weights != 0].all()
    assert result.adjacency[weights == 0].sum() <= 1  # one false edge is within chance


def test_a_large_graph_with_unequal_variances_is_found():
    weights = graphs.erdos_renyi(40, 2, 3)
    data = graphs.simulate(weights, 3000, 4, noise_scale=np.geomspace(0.5, 2, 40))
    result = jd.fit(data)
    assert result.adjacency[weights != 0].all()
    assert len(result.edges) == np.count_nonzero(weights)


@settings(max_examples=30)
@given(st.integers(0, 999), st.sampled_from([2, 3, 7, 12, 18]), st.booleans())
def test_units_and_the_order_of_columns_never_change_the_fit(seed, nodes, as_covariance):
    rng = np.random.default_rng(seed)
    data = graphs.simulate(graphs.erdos_renyi(nodes, min(2, (nodes - 1) / 2), rng), 100, rng)
    table = pd.DataFrame(np.arcsinh(data)).add_prefix("x")
    units = rng.choice([-1, 1], nodes) * 10 ** rng.uniform(-40, 40, nodes)
    changed = ((table + 3) * units).iloc[:, rng.permutation(nodes)]
    first, second = (
        jd.fit(frame.cov(), samples=100) if as_covariance else jd.fit(frame)
        for frame in (table, changed)
    )
    pd.testing.assert_frame_equal(second.adjacency.loc[first.names, first.names], first.adjacency)
    restored = second.weights.loc[first.names, first.names] * units[:, None] / units
    np.testing.assert_allclose(restored, first.weights, rtol=1e-7)


@pytest.mark.parametrize(("model", "graph"), [("free-variance", CLASS), ("equal-variance", DAG)])
def test_a_covariance_gives_the_same_fit_as_its_rows(model, graph):
    result = jd.fit(np.cov(X.T), samples=len(X), model=model)
    np.testing.assert_array_equal(result.adjacency, graph)
    np.testing.assert_allclose(result.weights[:2, 2], regress_node(X, 2, [0, 1])[0])


@pytest.mark.parametrize(
    "data",
    [
        X,
        X / X.std(0),
        (X - X.min(0)) / np.ptp(X, axis=0),
        X * [3, 1, 0.1, 7, 2, 0.5],
        X * [1e-120, 1, 1e120, 1, 1e60, 1],
        graphs.simulate(WEIGHTS, 2000, 0, noise_scale=[1, 1, 1, 1, 2, 1]),
    ],
)
def test_any_scales_give_the_equivalence_class(data):
    result = jd.fit(data)
    assert result.model == "free-variance"
    np.testing.assert_array_equal(result.adjacency, CLASS)
    assert is_acyclic(result.weights)


@pytest.mark.parametrize(("unit", "mean"), [(1e-200, 0), (1e200, 0), (1, 1e6), (-3, 5)])
def test_a_common_unit_and_means_change_nothing(unit, mean):
    result = jd.fit(X * unit + mean, model="equal-variance")
    np.testing.assert_array_equal(result.adjacency, DAG)
    np.testing.assert_allclose(result.weights[:2, 2], regress_node(X, 2, [0, 1])[0], rtol=1e-8)


def test_weights_are_in_the_units_of_the_data():
    data = X * [3, 1, 0.1, 7, 2, 0.5]
    np.testing.assert_allclose(jd.fit(data).weights[:2, 2], regress_node(data, 2, [0, 1])[0])


def test_two_nodes_and_no_edges():
    assert jd.fit(X[:, [5, 4]] * [0.5, 1]).adjacency.tolist() == [[False, True], [True, False]]
    assert jd.fit(X[:, [5, 4]], model="equal-variance").adjacency.tolist() == [[0, 0], [1, 0]]
    empty = jd.fit(X[:, [0, 1, 4]])
    assert not empty.adjacency.any()
    assert empty.edges.empty


def test_a_weak_chain_has_no_decided_direction():
    chain = np.diag([0.12, 0.12], 1)
    result = jd.fit(graphs.simulate(chain, 3000, 1), model="equal-variance")
    assert result.model == "equal-variance"
    np.testing.assert_array_equal(result.adjacency, (chain + chain.T) != 0)


def test_frames_keep_their_names_and_values():
    frame = pd.DataFrame(X, columns=list("abcdef")).reset_index(names="Unnamed: 0")
    before = frame.copy()
    result = jd.fit(frame, model="equal-variance")
    pd.testing.assert_frame_equal(frame, before)
    assert list(result.weights.index) == list(result.adjacency.columns) == list("abcdef")
    assert list(result.edges["source"] + result.edges["target"]) == ["ac", "bc", "cd", "ef"]


def test_arrays_are_not_written_to():
    data = X + 1
    data.flags.writeable = False
    np.testing.assert_array_equal(jd.fit(data).adjacency, CLASS)


def test_the_order_of_columns_does_not_matter():
    data = np.tanh(graphs.simulate(graphs.erdos_renyi(12, 3, 0), 200, 0) / 3)
    reversed_fit = jd.fit(data[:, ::-1])
    np.testing.assert_allclose(reversed_fit.weights[::-1, ::-1], jd.fit(data).weights)


def test_stated_equal_variances_can_be_refuted():
    assert "against" not in jd.fit(X, model="equal-variance").summary
    assert "against" in jd.fit(X * [2, 1, 1, 1, 1, 1], model="equal-variance").summary
    assert np.isnan(jd.fit(X).equal_variance_p)
    with pytest.raises(ValueError, match="are normalised"):
        jd.fit(X / X.std(0), model="equal-variance")


@pytest.mark.parametrize("options", [{"required": [(5, 4)]}, {"forbidden": [(4, 5)]}])
def test_a_constraint_orients_an_edge(options):
    adjacency = jd.fit(X / X.std(0), **options).adjacency
    assert adjacency[5, 4]
    assert not adjacency[4, 5]


@given(
    st.integers(0, 999),
    st.sampled_from(["equal-variance", "free-variance"]),
    st.sampled_from([8, 17]),
)
def test_constraints_hold_for_any_data(seed, model, nodes):
    rng = np.random.default_rng(seed)
    data = graphs.simulate(graphs.erdos_renyi(nodes, 2, rng), rng.choice([nodes + 2, 300]), rng)
    required = graphs.erdos_renyi(nodes, 0.7, rng) != 0
    forbidden = (rng.random((nodes, nodes)) < 0.3) & ~required
    edges = {"required": np.argwhere(required), "forbidden": np.argwhere(forbidden)}
    result = jd.fit(data, model=model, **edges)
    assert is_acyclic(result.weights)
    assert result.weights[required].all()
    assert not result.adjacency[forbidden | required.T].any()
    assert result.adjacency[result.weights != 0].all()


@pytest.mark.parametrize("write", [jd.Fit.to_csv, jd.Fit.to_dot])
def test_only_earlier_output_is_replaced(write, tmp_path):
    result, path, user_text = jd.fit(X), tmp_path / "graph", "digraph {\n  a -> b;\n}\n"
    path.write_text(user_text)
    with pytest.raises(ValueError, match="overwrite=True"):
        write(result, path)
    assert path.read_text() == user_text
    write(result, path, overwrite=True)
    full_text = path.read_text()
    write(jd.fit(X[:, :3]), path)
    assert len(path.read_text()) < len(full_text)


def test_a_wide_table_of_noise_gets_few_edges():
    # At 2 log n, chance would link 19,900 * P(chi-squared > 11.4) = 15 pairs.
    assert len(jd.fit(np.random.default_rng(0).normal(size=(300, 200))).edges) <= 6
