"""What Deng et al. 2023 prove about the flow, and the cone. No run here relies on a theorem."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import jaxdag as jd
from jaxdag import schedules, theory

RUNS, STAGES = 64, 40
generators = st.integers(0, 2**31).map(np.random.default_rng)


def solve_flow(a, schedule, starts, horizon=None):
    if horizon is None:  # one shape, so one compilation
        schedule = np.broadcast_to(schedule, (RUNS, STAGES))
    method = jd.GradientFlow(horizon, certify=False)
    return jd.solve(jd.Bivariate(a), schedule, starts, method).point


def draw_weights(rng, low=0.2):
    return np.exp(rng.uniform(np.log(low), np.log(5), RUNS))


def draw_mu0(rng, a):
    low, high = a * a / (4 * (a * a + 1) ** 3), a * a / 4
    return low + rng.uniform(0, 0.9, RUNS) * (high - low)


def draw_starts(rng):
    return rng.normal(size=(RUNS, 2)) * 10 ** rng.uniform(-2, 1.5, (RUNS, 1))


def assert_at_the_best_dag(points, a):
    np.testing.assert_allclose(points, np.c_[a, 0 * a], atol=1e-9, rtol=0)


@given(generators)
def test_theorem1_algorithm2_finds_the_best_dag_from_anywhere(rng):
    a = draw_weights(rng) * rng.choice([-1, 1], RUNS)
    schedule = schedules.algorithm2(a, draw_mu0(rng, a), STAGES)
    assert_at_the_best_dag(solve_flow(a, schedule, draw_starts(rng)), a)


@given(generators, st.sampled_from([np.sqrt(5 / 27), 0.02]))
def test_corollary1_algorithm3_needs_no_a_even_below_its_printed_bound(rng, min_a):
    a, schedule = draw_weights(rng, min_a), schedules.algorithm3(STAGES)
    assert_at_the_best_dag(solve_flow(a, schedule, draw_starts(rng)), a)


@given(generators)
def test_lemma4_any_slower_decay_than_algorithm4_works(rng):
    a = draw_weights(rng, 0.5)
    mu = [draw_mu0(rng, a)]
    a_hat = np.sqrt(4 * mu[0] + rng.uniform(0.5, 1, RUNS) * (a * a - 4 * mu[0]))
    for _ in range(STAGES - 1):
        fastest = (2 / a_hat) ** (2 / 3) * mu[-1] ** (4 / 3)
        mu.append(np.maximum(fastest * (mu[-1] / fastest) ** rng.uniform(0, 0.5, RUNS), 1e-12))
    assert_at_the_best_dag(solve_flow(a, np.transpose(mu), np.zeros((RUNS, 2))), a)


@given(generators)
def test_the_fastest_admitted_decay_starts_each_stage_in_region_b(rng):
    a = draw_weights(rng)
    mu = schedules.lower_end(a, draw_mu0(rng, a), STAGES)
    previous_minima = theory.corners(a[:, None], mu[:, :-1])[..., 0, :]
    inside = theory.in_region_b(previous_minima, a[:, None], mu[:, 1:])
    assert inside[mu[:, 1:] < jd.tau(jd.Bivariate(a))[:, None]].all()
    assert_at_the_best_dag(solve_flow(a, mu, draw_starts(rng)), a)


@given(generators)
def test_lemma2_region_b_is_invariant_and_leads_to_the_global_minimum(rng):
    a = draw_weights(rng)
    mu = jd.tau(jd.Bivariate(a)) * 10 ** rng.uniform(-4, -0.01, RUNS)
    best, saddle, _ = jd.stationary_points(jd.Bivariate(a), mu).point.transpose(1, 0, 2)
    starts = saddle + rng.random((RUNS, 2)) ** 3 * (np.c_[a, 0 * a] - saddle)
    intermediate = solve_flow(
        a, mu[:, None], starts, 10 ** rng.uniform(-3, 1, (RUNS, 1)) / mu[:, None]
    )
    assert theory.in_region_b(intermediate, a, mu).all()
    np.testing.assert_allclose(solve_flow(a, mu[:, None], starts), best, 1e-9)


@given(generators)
def test_the_cone_is_invariant_and_leads_to_the_global_minimum_at_any_mu(rng):
    a, mu, x = draw_weights(rng), 10 ** rng.uniform(-8, 0, (RUNS, 1)), abs(draw_starts(rng)[:, 0])
    starts = np.c_[x, x * np.clip(rng.uniform(-2, 2, RUNS), -1, 1)]  # half are on its edges
    x, y = solve_flow(a, mu, starts, 10 ** rng.uniform(-4, 1, (RUNS, 1)) / mu).T
    assert (x >= abs(y)).all()
    best = jd.stationary_points(jd.Bivariate(a), mu[:, 0]).point[:, 0]
    np.testing.assert_allclose(solve_flow(a, mu, starts), best, 1e-9)


@given(generators)
def test_after_one_stage_above_tau_no_schedule_ends_spurious(rng):
    a = draw_weights(rng)
    schedule = np.full((RUNS, STAGES), 1e-12)
    schedule[:, 0] = jd.tau(jd.Bivariate(a)) * (1 + 10 ** rng.uniform(-3, 1, RUNS))
    assert_at_the_best_dag(solve_flow(a, schedule, draw_starts(rng)), a)
