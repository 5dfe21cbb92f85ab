import collections
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.sparse.csgraph import connected_components

import jaxdag as jd
from jaxdag.graphs import frequencies

FORK = np.array([[0, 1, 0.5], [0, 0, 0], [0, 0, 0]])
ADAM = jd.Optax.named("adam", steps=1000)


def prune_to_dag(weights):
    """Drop the smallest edges one by one."""
    magnitude = np.where(abs(weights) > 0.3, abs(weights), 0) * (1 - np.eye(len(weights)))
    while connected_components(magnitude, connection="strong")[0] < len(weights):
        magnitude[magnitude == magnitude[magnitude > 0].min()] = 0
    return magnitude > 0


def make_solution(points, edges, scores, outcome=jd.Outcome.UNRANKED):
    zeros = np.zeros(len(points))
    outcome = np.broadcast_to(outcome, len(points)).astype(np.int8)
    metrics = {"edges": np.array(edges, float), "score": np.array(scores, float)}
    parts = points, outcome, zeros, zeros, zeros, points, zeros
    return jd.Solution(*parts, metrics=metrics, of_one_graph_problem=True)


def test_the_runs_of_one_problem_are_listed_by_graph(monkeypatch):
    starts = np.random.default_rng(0).uniform(-2, 2, (200, 3, 3))
    starts[0] = np.nan
    with monkeypatch.context() as patch:
        patch.setattr("jaxdag.problems.solution.list_graphs", None)  # The table is computed lazily.
        solution = jd.solve(jd.LinearSEM.from_weights(FORK), 0.01, starts, ADAM)
    minima = solution.minima
    graphs = [prune_to_dag(point) for point in solution.point[1:]]
    counts = collections.Counter(graph.tobytes() for graph in graphs)

    assert len(counts) == minima.distinct > 3
    assert dict(zip((g.tobytes() for g in minima.graph), minima.runs, strict=True)) == counts
    assert solution.minimum[0] == -1
    assert (minima.graph[solution.minimum[1:]] == graphs).all()
    assert (np.diff(minima.score) >= 0).all()
    assert (minima.graph[0] == (FORK != 0)).all() and minima.is_global[0]
    interval = stats.binomtest(minima.runs[0], 200).proportion_ci(method="wilson")
    assert (minima.share_low[0], minima.share_high[0]) == pytest.approx(interval)
    assert (pickle.loads(pickle.dumps(solution)).minima.runs == minima.runs).all()

    several = jd.LinearSEM.from_weights([FORK, FORK.T])
    assert jd.solve(several, 0.01, starts[1], ADAM).minima is None


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(2, 7), st.integers(0, 30), st.integers(0, 99))
def test_each_run_has_the_graph_of_its_metrics_even_with_cycles_and_ties(nodes, runs, seed):
    random = np.random.default_rng(seed)
    points = random.choice([0, 0, 0.3, -0.5, 0.5, 1, 2], (runs, nodes, nodes))
    graphs = np.array([prune_to_dag(point) for point in points]).reshape(points.shape)
    solution = make_solution(points, graphs.sum(axis=(1, 2)), random.random(runs))
    assert (solution.minima.graph[solution.minimum] == graphs).all()


def test_truncated_table_keeps_best_and_most_frequent_graphs_and_estimates_the_rest():
    probabilities = 1 / np.arange(1, 2**15 + 1)
    probabilities /= probabilities.sum()
    groups = np.random.default_rng(0).choice(len(probabilities), 20_000, p=probabilities)
    points = np.zeros((len(groups), 6, 6))
    points[:, *np.triu_indices(6, 1)] = groups[:, None] >> np.arange(15) & 1
    minima = make_solution(points, points.sum(axis=(1, 2)), -groups).minima

    assert len(minima.runs) == frequencies.MAX_GRAPHS < minima.distinct == len(set(groups))
    assert (minima.score[0], minima.runs[-1]) == (-groups.max(), np.count_nonzero(groups == 0))
    assert minima.unseen == pytest.approx(np.delete(probabilities, groups).sum(), abs=0.01)


def test_runs_that_all_fail_list_nothing():
    solution = make_solution(np.zeros((2, 3, 3)), [np.nan] * 2, [np.nan] * 2, jd.Outcome.DIVERGED)
    assert solution.minima.graph.shape == (0, 3, 3)
    assert solution.minimum.tolist() == [-1, -1]
    assert solution.minima.unseen == 1  # Any graph would be new.
