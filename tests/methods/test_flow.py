import diffrax
import numpy as np
import pytest

import jaxdag as jd
from jaxdag import Outcome
from tests.oracles import (
    build_model_covariance,
    get_column,
    get_labels,
    load_reference,
    pad_rows,
    solve_scipy_flow,
)

both_modes = pytest.mark.parametrize(
    "method", [jd.GradientFlow(), jd.GradientFlow(certify=False)], ids=["certified", "plain"]
)


def solve_cases(cases, method, **options):
    mu = (
        pad_rows(cases, "mu")
        if isinstance(cases[0]["mu"], list)
        else get_column(cases, "mu")[:, None]
    )
    problem = jd.Bivariate(get_column(cases, "a"))
    return jd.solve(problem, mu, get_column(cases, "x0", "y0"), method, **options)


@both_modes
def test_limits_match_the_reference(method):
    cases = load_reference("flow")
    solution = solve_cases(cases, method)
    np.testing.assert_array_equal(solution.outcome, get_labels(cases))
    np.testing.assert_allclose(solution.point, get_column(cases, "x", "y"), 1e-9)
    assert solution.converged.all()


@both_modes
def test_every_stage_matches_the_reference(method):
    cases = load_reference("homotopy")
    solution = solve_cases(cases, method, keep_stages=True)
    np.testing.assert_array_equal(solution.outcome, get_labels(cases))
    expected = np.stack([pad_rows(cases, "x"), pad_rows(cases, "y")], axis=-1)
    np.testing.assert_allclose(solution.stages, expected, 1e-9)


@both_modes
def test_a_start_on_a_stationary_point_stays_there(method):
    cases = [case | {"x0": case["x"], "y0": case["y"]} for case in load_reference("landscape")]
    solution = solve_cases(cases, method)
    np.testing.assert_array_equal(solution.outcome, get_labels(cases))
    np.testing.assert_allclose(solution.point, get_column(cases, "x", "y"), 1e-9)


@both_modes
def test_newton_finishes_at_the_right_point_for_any_a_and_mu(method):
    rng = np.random.default_rng(0)
    a = 10 ** rng.uniform(-4, 4, 20_000)
    near_tau = 1 + rng.choice([-1, 1], 10_000) * 10 ** rng.uniform(-5, -0.1, 10_000)
    mu = jd.tau(jd.Bivariate(a)) * np.append(near_tau, 10 ** rng.uniform(-12, 8, 10_000))
    points = jd.stationary_points(jd.Bivariate(a), mu).point
    for start, row in ((np.c_[2 * a, a], 0), (np.c_[0 * a, 2 * a / (a * a + 1)], 2)):
        solution = jd.solve(jd.Bivariate(a), mu[:, None], start, method)
        spurious = ~np.isnan(points[:, 2, 0]) & (row == 2)
        np.testing.assert_array_equal(solution.outcome, spurious)
        expected = np.where(spurious[:, None], points[:, 2], points[:, 0])
        np.testing.assert_allclose(solution.point, expected, 1e-6)


@both_modes
def test_labels_agree_with_a_tight_tolerance(method):
    rng = np.random.default_rng(1)
    problem = jd.Bivariate(rng.uniform(0.2, 3, 200_000))
    mu = np.maximum(
        jd.tau(problem) * rng.uniform(0, 1, 200_000) ** rng.choice([1, 9], 200_000), 1e-10
    )
    starts = rng.uniform(-2, 2, (200_000, 2))
    tight = jd.solve(problem, mu[:, None], starts, jd.GradientFlow(certify=False, rtol=1e-7))
    assert (jd.solve(problem, mu[:, None], starts, method).outcome != tight.outcome).sum() < 2


@both_modes
def test_a_slow_run_is_not_reported_as_converged(method):
    solution = jd.solve(jd.Bivariate(0.5), 1e-10, [[1.9, 0], [-1, 0], [0, -1]], method)
    np.testing.assert_allclose(solution.point, [[0.5, 0], [0, 0.4], [0.5, 0]], atol=1e-8)


def test_a_finite_horizon_matches_the_reference():
    cases = [case for case in load_reference("effort") if case["horizon"]]
    is_active = (
        np.arange(pad_rows(cases, "mu").shape[1]) < np.c_[[len(case["mu"]) for case in cases]]
    )
    method = jd.GradientFlow(horizon=get_column(cases, "horizon")[:, None] * is_active)
    solution = solve_cases(cases, method, keep_stages=True)
    expected = np.stack([pad_rows(cases, "x"), pad_rows(cases, "y")], axis=-1)
    np.testing.assert_allclose(solution.stages, expected, atol=1e-7, rtol=0)
    np.testing.assert_array_equal(solution.outcome, get_labels(cases, "basin"))


def test_converged_says_whether_a_budget_was_enough():
    method = jd.GradientFlow(horizon=[[1.0], [1e5]])
    solution = jd.solve(jd.Bivariate(0.5), 0.005, [0.1, 1.0], method)
    assert solution.converged.tolist() == [False, True]
    assert solution.outcome.tolist() == [Outcome.SPURIOUS] * 2


@pytest.mark.parametrize("solver", [diffrax.Tsit5(), diffrax.Kvaerno3(), diffrax.Euler()])
def test_diffrax_solvers_reach_the_same_limits(solver):
    cases = [case for case in load_reference("flow") if case["mu"] > 3e-3 and case["a"] < 2][:30]
    solution = solve_cases(cases, jd.GradientFlow(certify=False, solver=solver, rtol=1e-5))
    np.testing.assert_allclose(solution.point, get_column(cases, "x", "y"), 1e-9)


@pytest.mark.parametrize("solver", [diffrax.KenCarp3(), diffrax.HalfSolver(diffrax.EulerHeun())])
def test_a_solver_for_other_equations_is_rejected_by_name(solver):
    with pytest.raises(ValueError, match=r"KenCarp3|EulerHeun"):
        jd.GradientFlow(solver=solver)


def test_the_step_limit_keeps_the_last_point():
    method = jd.GradientFlow(certify=False, max_steps=4)
    solution = jd.solve(jd.Bivariate(0.5), [0.005, 0.001], [-2.0, 1.0], method)
    assert (solution.outcome[0], solution.converged[0]) == (Outcome.UNFINISHED, False)
    assert solution.steps[0] == 4
    x, y = solution.point[0]
    assert 0 < y < 0.9
    assert x * x - y * y == pytest.approx(3, abs=0.05)  # nearly conserved while mu is small


def test_float32_is_an_explicit_choice():
    cases = [case for case in load_reference("flow") if not case["near_separatrix"]]
    solution = solve_cases(cases, None, dtype="float32")
    assert solution.point.dtype == np.float32
    np.testing.assert_array_equal(solution.outcome, get_labels(cases))
    np.testing.assert_allclose(solution.point, get_column(cases, "x", "y"), 1e-3)


def test_a_trajectory_follows_the_flow():
    path = jd.trajectory(jd.Bivariate(0.5), [0.04, 0.001], [-1.0, 2.0])
    assert len(path.point) > 50
    assert abs(np.diff(path.point, axis=0)).max() < 0.2
    first_limit = solve_scipy_flow(build_model_covariance(0.5), 0.04, [-1.0, 2.0])
    np.testing.assert_allclose(path.point[path.stage == 0][-1], first_limit, 1e-7)
    assert (path.point[0].tolist(), path.mu[-1]) == ([-1, 2], 0.001)


@pytest.mark.parametrize("a", [1e-8, -1e-7, 1e-5])
def test_flows_within_rounding_of_tau_end_on_no_saddle(a):
    problem, starts = jd.Bivariate(a), np.random.default_rng(1).uniform(-2, 2, (2000, 2))
    tau = float(jd.tau(problem))
    for offset in (-1e-15, 0, 1e-15):
        solution = jd.solve(problem, tau * (1 + offset), starts)
        assert set(solution.outcome.tolist()) == {Outcome.GLOBAL, Outcome.SPURIOUS}
    # Above tau, g has one stationary point.
    assert (jd.solve(problem, tau * (1 + 1e-10), starts).outcome == Outcome.GLOBAL).all()
