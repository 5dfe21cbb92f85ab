import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxdag as jd
from jaxdag import theory
from tests.oracles import compute_value, get_column, load_reference

RUNS = 32
generators = st.integers(0, 2**31).map(np.random.default_rng)


def draw_admissible(rng):
    a = rng.uniform(0.4, 3, RUNS)
    beta = rng.uniform(0.02, 0.9, RUNS) * theory.largest_beta(a)
    delta = rng.uniform(0.05, 1, RUNS) * theory.largest_delta(a, beta)
    return a, beta, delta, rng.uniform(*theory.mu0_interval(a, beta, delta))


def test_the_formulas_match_the_reference():
    for case in load_reference("descent", "algorithm6")[::6]:
        a, beta, delta, mu = case["a"], case["beta"], case["delta"], np.array(case["mu"])
        assert theory.mu0_interval(a, beta, delta)[1] == pytest.approx(case["mu0"], rel=1e-14)
        assert (delta <= theory.largest_delta(a, beta)) == case["admissible"]
        np.testing.assert_allclose(theory.tolerance(a, beta, mu), case["eps"], 1e-14)
        np.testing.assert_allclose(theory.next_mu(a, beta, mu)[:-1], mu[1:], 1e-14)
        np.testing.assert_allclose(1 / theory.lemma5_bound(a, mu), case["eta"], 1e-14)


@given(st.floats(0.05, 10), st.floats(0.01, 0.99))
def test_the_interval_of_mu0_closes_where_the_condition_is_an_equality(a, fraction):
    assert theory.largest_delta(a, theory.largest_beta(a)) == pytest.approx(0, abs=1e-14)
    beta = fraction * theory.largest_beta(a)
    delta = theory.largest_delta(a, beta)
    assert ((1 + beta) / (1 - beta)) ** 2 == pytest.approx((1 - delta) * (a * a + 1))
    np.testing.assert_allclose(*theory.mu0_interval(a, beta, delta), 1e-10)


@given(generators)
def test_theorem4_mu_decreases_and_the_run_ends_near_the_best_dag_within_the_bounds(rng):
    a, beta, delta, mu0 = draw_admissible(rng)
    mu, _ = jd.algorithm6(a, beta, delta, mu0, stages=40, floor=0)
    assert (mu[:, 1:] <= np.maximum((1 - delta[:, None]) * mu[:, :-1], 1e-100)).all()

    # Stage K itself takes too many steps, so stop at a mu that the theorem's K must pass.
    distance = 0.1
    last = np.minimum(distance**2 / (3 * (4 - delta)), mu0)
    assert (mu0 * (1 - delta) ** theory.stage_bound(a, beta, delta, mu0, distance) <= last).all()
    method = jd.algorithm6(beta=beta[:, None], printed=True)[1]
    starts = rng.random((RUNS, 2)) * theory.region_a(a)
    schedule = np.maximum(mu, last[:, None])
    solution = jd.solve(jd.Bivariate(a), schedule, starts, method, keep_stages=True)
    assert (np.hypot(solution.point[:, 0] - a, solution.point[:, 1]) <= distance).all()
    bound = theory.step_bound(a, beta, delta, mu0, distance, solution.stages[:, 0])
    assert (solution.steps <= bound).all()


def test_the_bounds_for_figure9():
    mu0 = get_column(load_reference("descent", "algorithm6"), "mu0")[0]
    assert theory.stage_bound(2, 0.01, 0.4, mu0, 0.01) == 20
    expected = 2 * (5 * mu0 + 12) * (50.0**6 + 108_000.0**3) * compute_value((1.9, 0.1), 2, mu0)
    assert theory.step_bound(2, 0.01, 0.4, mu0, 0.01, [1.9, 0.1]) == pytest.approx(expected)


@given(generators)
def test_lemma6_descent_from_region_b_stops_near_the_global_minimum(rng):
    a, beta, _, _ = draw_admissible(rng)
    mu = rng.uniform(0.2, 0.99, RUNS) * jd.tau(jd.Bivariate(a))
    eps, bound = beta * a * mu, theory.lemma5_bound(a, mu)
    first, second, _ = theory.corners(a, mu, eps).transpose(1, 0, 2)
    starts = second + rng.random((RUNS, 2)) ** 3 * (np.c_[a, 0 * a] - second)
    method = jd.GradientDescent(1 / bound[:, None], tol=eps[:, None])
    solution = jd.solve(jd.Bivariate(a), mu[:, None], starts, method)
    assert ((solution.point[:, 0] >= first[:, 0]) & (solution.point[:, 1] <= first[:, 1])).all()
    gap = compute_value(starts.T, a, mu) - compute_value(solution.limit.T, a, mu)
    assert (solution.steps <= theory.descent_step_bound(bound, gap, eps)).all()
