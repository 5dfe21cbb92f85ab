import numpy as np
import pytest
from scipy.optimize import minimize

import jaxdag as jd
from jaxdag import Outcome
from tests.oracles import (
    build_model_covariance,
    compute_gradient,
    get_column,
    get_labels,
    load_reference,
    pad_rows,
)

HEAVY_BALLS = {"hbgd": jd.HeavyBall, "hbppa": jd.ProximalHeavyBall}


def test_a_fixed_number_of_steps_matches_the_reference():
    cases = [case for case in load_reference("effort") if case["steps"]]
    a, mu = get_column(cases, "a"), pad_rows(cases, "mu")
    is_active = np.arange(mu.shape[1]) < np.c_[[len(case["mu"]) for case in cases]]
    steps = get_column(cases, "steps")[:, None] * is_active
    method = jd.GradientDescent(1 / (mu * (a * a + 1)[:, None] + 3 * (a * a)[:, None]), steps)
    solution = jd.solve(
        jd.Bivariate(a), mu, get_column(cases, "x0", "y0"), method, keep_stages=True
    )
    expected = np.stack([pad_rows(cases, "x"), pad_rows(cases, "y")], axis=-1)
    np.testing.assert_allclose(solution.stages, expected, atol=1e-7, rtol=0)
    np.testing.assert_array_equal(solution.outcome, get_labels(cases, "basin"))
    np.testing.assert_array_equal(solution.steps, steps.sum(axis=1))


@pytest.mark.parametrize("name", HEAVY_BALLS)
def test_heavy_ball_iterates_and_limits_match_the_reference(name):
    cases = [case for case in load_reference("descent", "heavy_ball") if case["algorithm"] == name]
    mu, step_size, momentum = (get_column(cases, key)[:, None] for key in ("mu", "gamma", "beta"))

    def run_method(**stopping):
        method = HEAVY_BALLS[name](step_size, momentum, **stopping)
        problem, start = jd.Bivariate(get_column(cases, "a")), get_column(cases, "w_start")
        return jd.solve(problem, mu, start, method, previous=get_column(cases, "w_prev"))

    for steps in (1, 10, 100):
        expected = get_column(cases, f"after_{steps}")
        np.testing.assert_allclose(run_method(steps=steps).point, expected, atol=1e-11, rtol=0)
    solution = run_method(tol=1e-11 * mu)
    np.testing.assert_array_equal(solution.outcome, get_labels(cases))
    np.testing.assert_allclose(solution.point, get_column(cases, "x", "y"), 1e-9)


@pytest.mark.parametrize(
    "method",
    [
        jd.GradientDescent(),
        *(jd.HeavyBall(momentum=momentum) for momentum in (0, 0.5, 0.9, 0.99)),
        *(jd.ProximalHeavyBall(momentum=momentum) for momentum in (0.4, 0.9)),
    ],
)
def test_default_steps_are_stable_at_large_points(method):
    rng = np.random.default_rng(0)
    starts = rng.normal(size=(300, 2)) * 10 ** rng.uniform(-2, 1.3, (300, 1))
    solution = jd.solve(jd.Bivariate(0.5), 0.015, starts, method)
    assert solution.converged.all()
    residual = compute_gradient(solution.point.T, build_model_covariance(0.5), 0.015)
    assert abs(residual).max() < 1e-9


@pytest.mark.parametrize("kind", [jd.GradientDescent, jd.HeavyBall])
def test_by_default_a_run_follows_the_papers_schedule_to_its_floor(kind):
    a = np.array([0.5, 0.5, 3.0])
    arguments = jd.Bivariate(a), jd.schedules.algorithm2(stages=20), [[0, 1], [-2, 2], [1, 1]]
    solution = jd.solve(*arguments, kind())
    assert (solution.outcome == Outcome.GLOBAL).all()
    np.testing.assert_allclose(solution.point, np.c_[a, 0 * a], atol=1e-3)
    assert (solution.converged <= (solution.distance < 1e-6)).all()


def test_a_limit_that_the_user_sets_is_a_failure():
    solution = jd.solve(jd.Bivariate(0.5), 1e-9, [1, 0.1], jd.GradientDescent(max_steps=100))
    assert solution.outcome == Outcome.UNFINISHED


def test_a_sweep_resumes_unless_its_limit_on_steps_would_act_otherwise(tmp_path):
    def sweep(name, runs, **stopping):
        method = jd.GradientDescent(**stopping)
        return jd.sweep(jd.Bivariate(0.5), 0.1, method=method, runs=runs, out=tmp_path / name)

    sweep("budget.nc", 10, steps=5, max_steps=10**7)
    assert sweep("budget.nc", 20, steps=5)["count"].sum() == 20
    sweep("open.nc", 10, max_steps=10**7)
    with pytest.raises(ValueError, match="max_steps is 10000000 in the file"):
        sweep("open.nc", 20)


def test_a_step_that_is_too_long_is_counted_as_diverged():
    method = jd.HeavyBall(0.5, 0.5)
    solution = jd.solve(jd.Bivariate(0.5), [0.005, 0.004], [[3, 3], [0.4, 0.1]], method)
    assert solution.outcome.tolist() == [Outcome.DIVERGED, Outcome.GLOBAL]
    assert (solution.steps[0], solution.converged[0]) == (4, False)


def test_the_tolerance_is_tested_before_the_first_step():
    assert jd.solve(jd.Bivariate(0.5), 0.005, [0.4, 0.0], jd.GradientDescent(tol=1)).steps == 0


def test_momentum_is_reset_between_stages():
    covariance, point = build_model_covariance(0.5), np.array([1.0, -0.5])
    for mu, momentum in ((0.1, 0.3), (0.01, 0.7)):
        before = point
        for _ in range(5):
            change = momentum * (point - before) - 0.2 * compute_gradient(point, covariance, mu)
            before, point = point, point + change
    method = jd.HeavyBall(0.2, [0.3, 0.7], steps=5)
    np.testing.assert_allclose(
        jd.solve(jd.Bivariate(0.5), [0.1, 0.01], [1, -0.5], method).point[0], point
    )


def test_the_prox_is_a_minimum_where_its_objective_is_not_convex():
    starts = np.random.default_rng(1).uniform(-6, 6, (20, 2))
    method = jd.ProximalHeavyBall(2.0, steps=1)
    for start, end in zip(
        starts, jd.solve(jd.Bivariate(0.5), 0.005, starts, method).point, strict=True
    ):

        def compute_objective(z, start=start):
            x, y = z
            fit = ((1 - 0.5 * y) ** 2 + y * y + (0.5 - x) ** 2 + 1) / 2
            return 2.0 * (0.005 * fit + x * x * y * y / 2) + np.sum((z - start) ** 2) / 2

        assert compute_objective(end) < compute_objective(start)
        np.testing.assert_allclose(
            minimize(compute_objective, end + 1e-3, tol=1e-10).x, end, atol=1e-5
        )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jd.GradientDescent(step_size=-1), "step_size"),
        (lambda: jd.GradientDescent(steps=2.5), "steps must be an integer"),
        (lambda: jd.HeavyBall(momentum=1), "momentum"),
        (lambda: jd.HeavyBall(jd.Curvature(0)), "scale"),
        (lambda: jd.Optax("adam"), "optimizer"),
    ],
)
def test_bad_methods_are_rejected(make, message):
    with pytest.raises(ValueError, match=message):
        make()
