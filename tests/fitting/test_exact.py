import functools
import itertools

import numpy as np
import pytest

import jaxdag as jd
from jaxdag import graphs
from jaxdag.fitting import exact

ROWS = 200


def draw_case(nodes, seed):
    """Return dense, weak, nonlinear data, for which many graphs have nearly the best score."""
    rng = np.random.default_rng(seed)
    data = graphs.simulate(0.5 * graphs.erdos_renyi(nodes, nodes / 4, rng), ROWS, rng)
    required = (graphs.erdos_renyi(nodes, 0.4, rng) != 0) & bool(seed % 2)
    forbidden = (rng.random((nodes, nodes)) < 0.3) & ~required & bool(seed % 2)
    return np.arcsinh(data), required, forbidden


def compute_rss(data, node, parents):
    design = np.column_stack([np.ones(len(data)), data[:, list(parents)]])
    return np.linalg.lstsq(design, data[:, node])[1].item()


def compute_bic(data, node, parents):
    return ROWS * np.log(compute_rss(data, node, parents)) + 2 * np.log(ROWS) * len(parents)


def sum_terms(term, weights):
    return sum(term(node, np.flatnonzero(column)) for node, column in enumerate(weights.T))


def compute_min_score(term, required, forbidden):
    """Return the minimum score over every order and every parent set, by brute force."""
    nodes = len(required)

    @functools.cache
    def minimise_term(node, earlier):
        included, excluded = (
            set(np.flatnonzero(edges[:, node])) for edges in (required, forbidden)
        )
        sets = (s for k in range(nodes) for s in itertools.combinations(earlier - excluded, k))
        return min((term(node, s) for s in sets if included <= set(s)), default=np.inf)

    orders = itertools.permutations(range(nodes))
    return min(sum(minimise_term(j, frozenset(o[:k])) for k, j in enumerate(o)) for o in orders)


@pytest.mark.parametrize("seed", range(10))
def test_no_dag_has_a_better_bic(seed):
    data, required, forbidden = draw_case(6, seed)
    weights = jd.fit(data, required=np.argwhere(required), forbidden=np.argwhere(forbidden)).weights
    term = functools.partial(compute_bic, data)
    assert sum_terms(term, weights) == pytest.approx(
        compute_min_score(term, required, forbidden), 1e-10
    )


@pytest.mark.parametrize("seed", range(4))
def test_no_dag_has_better_least_squares(seed):
    data, required, forbidden = draw_case(5, seed)
    # The shared noise variance is the geometric mean of the unbiased ones under any order.
    noise = np.prod([compute_rss(data, k, range(k)) / (ROWS - 1 - k) for k in range(5)]) ** 0.2

    def term(node, parents):
        return compute_rss(data, node, parents) / noise + 6 * len(parents)

    edges = {"required": np.argwhere(required), "forbidden": np.argwhere(forbidden)}
    weights = jd.fit(data, model="equal-variance", penalty=6, **edges).weights
    assert sum_terms(term, weights) == pytest.approx(
        compute_min_score(term, required, forbidden), 1e-10
    )


def test_twelve_columns_reach_the_best_bic():
    data, _, _ = draw_case(12, 0)
    term = functools.partial(compute_bic, data)

    @functools.cache
    def minimise_family(node, earlier):
        return min([term(node, earlier), *(minimise_family(node, earlier - {i}) for i in earlier)])

    @functools.cache
    def minimise_dag(nodes):
        subsets = {sink: nodes - {sink} for sink in nodes}
        return min(
            (minimise_dag(r) + minimise_family(sink, r) for sink, r in subsets.items()), default=0
        )

    assert sum_terms(term, jd.fit(data).weights) == pytest.approx(
        minimise_dag(frozenset(range(12))), 1e-10
    )


@pytest.mark.parametrize("seed", range(4))
def test_the_local_search_comes_within_one_edge_of_the_best(seed, monkeypatch):
    data, required, forbidden = draw_case(12, seed)
    edges = {"required": np.argwhere(required), "forbidden": np.argwhere(forbidden)}
    best = sum_terms(functools.partial(compute_bic, data), jd.fit(data, **edges).weights)
    monkeypatch.setattr(exact, "MAX_NODES", 0)
    local_score = sum_terms(functools.partial(compute_bic, data), jd.fit(data, **edges).weights)
    assert best - 1e-6 < local_score < best + 2 * np.log(ROWS)


@pytest.mark.parametrize("seed", range(4))
def test_no_dag_within_the_tiers_has_a_better_bic(seed):
    data, no_edges, _ = draw_case(6, 2 * seed)
    forbidden = no_edges.copy()
    forbidden[np.ix_([0, 3, 5], [1, 4])] = forbidden[5, [0, 3]] = forbidden[:, 2] = True
    result = jd.fit(data, tiers=[[4, 1], [0, 3], [5]], forbidden=[("*", 2)])
    term = functools.partial(compute_bic, data)
    assert sum_terms(term, result.weights) == pytest.approx(
        compute_min_score(term, no_edges, forbidden)
    )
    assert not (result.adjacency & forbidden).any()
