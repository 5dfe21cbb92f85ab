import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdag as jd
from jaxdag.problems.graph import GraphProblem

CHAIN = np.array([[0, 1, 0], [0, 0, 1], [0, 0, 0.0]])
# Two coefficients per edge. Their norms are 1 for 0 -> 1, 0.5 for 2 -> 1 and 0.1 for 0 -> 2.
TARGET = np.zeros((3, 3, 2))
TARGET[0, 1], TARGET[2, 1], TARGET[0, 2] = (0.6, 0.8), (0.3, -0.4), (0.1, 0)
METHOD = jd.GradientDescent(0.5, steps=100)


class GroupedEdges(GraphProblem):
    truth: jax.Array
    threshold: float = 0.3
    shape, nodes = (3, 3, 2), 3

    def to_adjacency(self, point):
        return jnp.linalg.norm(point, axis=-1)

    def f(self, point):
        return ((point - TARGET) ** 2).sum() / 2

    def h(self, point):
        return 0 * point.sum()


def test_solve_measures_and_lists_the_graph_of_a_point_that_is_no_matrix():
    solution = jd.solve(GroupedEdges(CHAIN), 1.0, np.zeros((2, 3, 3, 2)), METHOD)
    expected = {"edges": 2, "shd": 1, "tpr": 0.5, "fdr": 0.5, "exact": 0, "score": 0}
    assert {name: x[0] for name, x in solution.metrics.items()} == pytest.approx(expected)
    assert np.argwhere(solution.minima.graph[0]).tolist() == [[0, 1], [2, 1]]
    assert solution.minima.runs.tolist() == [2]


@pytest.mark.slow
def test_sweep_replay_and_plot_take_a_point_that_is_no_matrix():
    problem = GroupedEdges(CHAIN, jd.Grid([0.05, 0.3, 0.7]))
    metrics = {"largest": lambda solution, problem: problem.to_adjacency(solution.point).max()}
    result = jd.sweep(problem, 1.0, jd.Uniform(-1, 1), METHOD, runs=4, metrics=metrics)
    assert result["mean_edges"].values.tolist() == [3, 2, 1]
    np.testing.assert_allclose(result["mean_largest"], 1)
    run = jd.replay(result, 0, problem=problem, threshold=0.05)
    assert run.solution.metrics["shd"] == 2
    assert "SHD 2" in jd.plot_replay(run).get_suptitle()
