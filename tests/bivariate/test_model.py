import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxdag as jd
from tests.oracles import build_model_covariance, solve_scipy_flow

COVARIANCES = [[[0.01, 0.01], [0.01, 0.02]], [[9.0, -2.0], [-2.0, 4.0]], [[300, -40], [-40, 900]]]


@given(st.floats(-5, 5).filter(lambda a: abs(a) > 1e-3), st.floats(-3, 3), st.floats(-3, 3))
def test_f_and_h_follow_their_definitions(a, x, y):
    weights = np.array([[0, x], [y, 0]])
    residual = np.eye(2) - weights
    problem = jd.Bivariate(a)
    fit = np.trace(residual.T @ build_model_covariance(a) @ residual) / 2
    penalty = np.trace(np.linalg.matrix_power(np.eye(2) + weights**2 / 2, 2)) - 2
    assert problem.f((x, y)) == pytest.approx(fit)
    assert problem.h((x, y)) == pytest.approx(penalty, abs=1e-12)


@pytest.mark.parametrize("covariance", COVARIANCES)
def test_a_covariance_flows_as_scipy_does_in_its_own_units(covariance):
    covariance = np.array(covariance, float)
    problem = jd.Bivariate.from_covariance(covariance)
    mu = 0.3 * jd.tau(problem)
    starts = np.random.default_rng(0).uniform(-1, 1, (12, 2))
    expected = np.array([solve_scipy_flow(covariance, mu, start) for start in starts])
    solution = jd.solve(problem, mu, starts)
    np.testing.assert_allclose(solution.point, expected, rtol=1e-7)
    cause = np.argmin(np.diag(covariance))
    is_causal = abs(expected[:, cause]) > abs(expected[:, 1 - cause])
    assert 0 < is_causal.sum() < 12
    np.testing.assert_array_equal(solution.outcome == jd.Outcome.GLOBAL, is_causal)


@pytest.mark.parametrize("covariance", COVARIANCES)
def test_algorithm2_follows_the_units_of_the_data(covariance):
    problem, cause = jd.Bivariate.from_covariance(covariance), np.argmin(np.diag(covariance))
    best = np.eye(2)[cause] * covariance[0][1] / covariance[cause][cause]
    solution = jd.solve(problem, jd.schedules.algorithm2(), [[0, 1], [1, 0], [0, -1], [-1, 0]])
    np.testing.assert_allclose(solution.point, np.tile(best, (4, 1)), atol=1e-9)
    np.testing.assert_allclose(problem.optimum, best)


def test_a_negative_weight_mirrors_the_points():
    starts = np.random.default_rng(1).uniform(-2, 2, (20, 2))
    expected = [solve_scipy_flow(build_model_covariance(-0.7), 0.004, start) for start in starts]
    solution = jd.solve(jd.Bivariate(-0.7), 0.004, starts)
    np.testing.assert_allclose(solution.point, expected, rtol=1e-7)
    np.testing.assert_array_equal(solution.outcome, [abs(y) > abs(x) for x, y in expected])


def test_data_is_centred():
    noise = np.random.default_rng(2).normal(size=(100_000, 2))
    data = np.c_[noise[:, 0], -1.5 * noise[:, 0] + noise[:, 1]] + 40
    np.testing.assert_allclose(jd.Bivariate.from_data(data).optimum, [-1.5, 0], atol=0.02)


@pytest.mark.parametrize(
    ("build_problem", "message"),
    [
        (lambda: jd.Bivariate(0), "no edge"),
        (lambda: jd.Bivariate("big"), "a must be a number"),
        (lambda: jd.Bivariate.from_covariance([[1, 2], [2, 1.5]]), "positive definite"),
        (lambda: jd.Bivariate.from_covariance([[1, 0.5], [0.5, 1]]), "equal variances"),
        (lambda: jd.Bivariate.from_covariance([[1, 0], [0, 2]]), "no edge"),
        (lambda: jd.Bivariate.from_covariance([[1, 0.1], [0.5, 2]]), "symmetric"),
        (lambda: jd.Bivariate.from_covariance(np.eye(3)), "2 x 2"),
        (lambda: jd.Bivariate.from_data([[1, 2], [np.nan, 1], [0, 0]]), "missing"),
    ],
)
def test_invalid_problems_are_rejected(build_problem, message):
    with pytest.raises(ValueError, match=message):
        build_problem()
