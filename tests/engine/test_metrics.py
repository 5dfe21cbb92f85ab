import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdag as jd
from tests import metric_oracles as oracle

METHOD = jd.GradientDescent(0.01, steps=3)


def test_each_run_of_solve_uses_its_truth_threshold_and_last_stage_parameters():
    truths = np.stack([jd.graphs.erdos_renyi(25, 1, seed, high=0.9) for seed in range(5)])
    thresholds = np.linspace(0.1, 0.5, 5)
    problem = jd.LinearSEM.from_weights(truths, "expm", threshold=thresholds, l1=[0.2, 0.1])
    starts = truths + np.random.default_rng(0).normal(0, 0.15, truths.shape)
    starts[4] = np.nan
    metrics = {
        "penalty": lambda solution, problem: problem.l1 * abs(solution.stages[0]).sum(),
        "per_node": lambda solution, problem: solution.metrics["shd"] / problem.nodes,
    }
    solution = jd.solve(problem, [1, 0.5], starts, METHOD, metrics=metrics, keep_stages=True)
    for run in range(4):
        end, covariance = solution.point[run], problem.covariance[run]
        expected = oracle.compute_run_metrics(end, truths[run], covariance, thresholds[run])
        expected["penalty"] = 0.1 * abs(solution.stages[run, 0]).sum()
        expected["per_node"] = expected["shd"] / 25
        assert {name: x[run] for name, x in solution.metrics.items()} == pytest.approx(expected)
    assert np.isnan([values[4] for values in solution.metrics.values()]).all()


@pytest.mark.slow
def test_a_metric_receives_the_minima_of_an_objective_as_unranked():
    problem = jd.Objective(lambda z: (z[0] ** 2 - 1) ** 2 + z[0] / 4, size=1)
    metrics = {"outcome_seen": lambda solution, problem: solution.outcome}
    solution = jd.solve(problem, 1.0, [[-1], [1]], metrics=metrics)
    assert solution.outcome.tolist() == [jd.Outcome.GLOBAL, jd.Outcome.SPURIOUS]
    assert (solution.metrics["outcome_seen"] == jd.Outcome.UNRANKED).all()


def test_the_metrics_of_one_run_can_be_differentiated_in_float32():
    problem = jd.LinearSEM([[1, 2], [2, 5]], search=False)
    metrics = {"weight": lambda solution, problem: solution.point[0, 1]}

    def compute_metrics(weight):
        start, method = jnp.array([[0, weight], [0, 0]]), jd.GradientDescent(0.5, steps=1)
        return jd.homotopy(problem, 0.2, start, method, metrics=metrics, dtype="float32").metrics

    # The step takes w to 0.9 w + 0.2, and the other weight stays below the threshold.
    values, derivatives = jax.jvp(compute_metrics, (1.0,), (1.0,))
    assert values == pytest.approx({"weight": 1.1, "edges": 1, "score": (2 + 0.9**2) / 2})
    assert derivatives == pytest.approx({"weight": 0.9, "edges": 0, "score": -0.9 * 0.9})


@pytest.mark.parametrize(
    "override",
    [
        {"metric_bounds": property(lambda self: {"size": (0, 1)})},
        {"compute_metrics": lambda self, point: {"size": point.sum()}},
    ],
    ids=["bounds", "values"],
)
def test_a_metric_needs_both_its_bounds_and_its_value(override):
    problem = type("Incomplete", (jd.Bivariate,), override)(0.5)
    with pytest.raises(ValueError, match=r"\['size'\] to both metric_bounds and compute_metrics"):
        jd.sweep(problem, 0.1, runs=2)
