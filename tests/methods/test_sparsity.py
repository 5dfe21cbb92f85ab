import numpy as np
import pytest

import jaxdag as jd
from jaxdag.problems.base import Problem
from jaxdag.problems.classifiers import Unranked
from tests.learners.loops import sample_covariance

COVARIANCE = sample_covariance(4, seed=3)


def solve_lasso(S, l1):
    """Regress each node on all others, by coordinate descent."""
    W = np.zeros_like(S)
    for _ in range(3000):
        for i in range(len(S)):
            correlation = S[i] - S[i] @ W + S[i, i] * W[i]
            W[i] = np.sign(correlation) * np.maximum(abs(correlation) - l1, 0) / S[i, i]
            W[i, i] = 0
    return W


@pytest.mark.parametrize(
    "method",
    [
        jd.GradientDescent(),
        jd.HeavyBall(momentum=0.8),
        jd.Optax.named("adam", 0.01, max_steps=100_000),
        pytest.param(jd.Optax.named("lbfgs", max_steps=10_000), marks=pytest.mark.slow),
        jd.OrthantLBFGS(rtol=0, tol=1e-7),
    ],
    ids=["gd", "hbgd", "adam", "lbfgs", "orthant"],
)
def test_a_first_order_method_converges_to_the_lasso_with_its_exact_zeros(method):
    l1 = np.array([0.05, 0.3, 1.0])
    problem = jd.LinearSEM(COVARIANCE, lambda W: 0 * W.sum(), l1=l1[:, None])
    solution = jd.solve(problem, 0.5, np.random.default_rng(0).normal(size=(3, 4, 4)), method)
    expected = np.array([solve_lasso(COVARIANCE, weight) for weight in l1])
    assert solution.converged.all()
    np.testing.assert_allclose(solution.point, expected, atol=1e-5)
    np.testing.assert_array_equal(solution.point == 0, expected == 0)


class MaskedLasso(Problem):
    shape, judge, l1_penalty = (4,), Unranked(), np.array([1.0, 1, 0, 0])

    def f(self, point):
        return ((point - np.array([0.5, -3, 0.5, -3])) ** 2).sum() / 2

    def h(self, point):
        return 0 * point.sum()


@pytest.mark.parametrize("method", [jd.GradientDescent(0.5), jd.OrthantLBFGS(rtol=0, tol=1e-9)])
def test_a_coordinate_with_zero_l1_weight_is_not_penalised(method):
    solution = jd.solve(MaskedLasso(), 1.0, [-1, 1, -1, 1], method)
    np.testing.assert_allclose(solution.point[0], [0, -2, 0.5, -3], atol=1e-6)
    assert solution.value[0] == pytest.approx((0.25 + 1) / 2 + 2)


class ScaledLasso(MaskedLasso):
    l1: float

    @property
    def l1_penalty(self):
        return self.l1 * MaskedLasso.l1_penalty


def test_an_l1_penalty_computed_from_a_field_may_vary_by_run():
    l1 = np.array([0.25, 1, 2])
    solution = jd.solve(ScaledLasso(l1), 1.0, np.zeros((3, 4)))
    np.testing.assert_allclose(solution.point[:, 1], l1 - 3, atol=1e-4)
    metrics = {"second": lambda solution, problem: solution.point[1]}
    result = jd.sweep(ScaledLasso(jd.Grid(l1)), 1.0, runs=2, metrics=metrics)
    np.testing.assert_allclose(result["mean_second"], l1 - 3, atol=1e-4)


@pytest.mark.parametrize("method", [jd.GradientFlow(), jd.ProximalHeavyBall()])
def test_a_method_that_needs_smoothness_rejects_l1_by_name(method):
    with pytest.raises(ValueError, match=f"{type(method).__name__} needs a smooth"):
        jd.solve(jd.LinearSEM(COVARIANCE, l1=0.1), 1, np.zeros((4, 4)), method)
