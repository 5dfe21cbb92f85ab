"""What Sun et al. 2019 prove about heavy ball."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxdag as jd
from jaxdag import Outcome, theory
from jaxdag.experiments.escape import TWO_WELLS, TWO_WELLS_SMOOTHNESS
from tests.oracles import compute_hessian, compute_value, get_column, load_reference

parametrize_proximal = pytest.mark.parametrize("proximal", [False, True], ids=["hbgd", "hbppa"])
METHODS = {False: jd.HeavyBall, True: jd.ProximalHeavyBall}
A, MU, BOX = 0.5, 0.015, 0.7
L = MU * (A * A + 1) + 3 * BOX**2  # bounds the Hessian of g while |x|, |y| <= BOX


def test_the_reference_steps_are_admissible_and_the_limits_are_the_papers():
    for name, proximal in (("hbgd", False), ("hbppa", True)):
        cases = [
            case for case in load_reference("descent", "heavy_ball") if case["algorithm"] == name
        ]
        bound, momentum, size = get_column(cases, "L", "beta", "gamma").T
        assert (size < theory.largest_step(bound, momentum, proximal=proximal)).all()
    assert theory.largest_step(4, [0, 0.25, 0.75]).tolist() == [0.25, 0.375, 0.125]
    assert theory.largest_step(4, [0.25, 0.5], proximal=True).tolist() == [0.25, 0]


@parametrize_proximal
@given(st.floats(0.01, 0.98), st.floats(0.05, 0.99), st.integers(0, 2**31))
def test_the_lyapunov_function_decreases_at_its_rate(proximal, momentum, fraction, seed):
    momentum /= 1 + proximal
    size = fraction * theory.largest_step(L, momentum, proximal=proximal)
    start, offset = np.random.default_rng(seed).uniform(-0.4, 0.4, (2, 2))
    previous = start + (1 - momentum) * size * offset / 10
    method = METHODS[proximal](size, momentum, steps=np.arange(60)[:, None])
    later = jd.solve(jd.Bivariate(A), MU, start, method, previous=previous).point
    path = np.vstack([previous, later])
    assert abs(path).max() <= BOX

    squared_updates = np.sum(np.diff(path, axis=0) ** 2, axis=1)
    energy = theory.lyapunov(jd.Bivariate(A), MU, path, size, momentum)
    np.testing.assert_allclose(
        energy, compute_value(later.T, A, MU) + momentum / (2 * size) * squared_updates
    )
    rate = theory.lyapunov_rate(L, size, momentum, proximal=proximal)
    assert rate > 0 and (np.diff(energy) <= -rate * squared_updates[1:] + 1e-16).all()


@parametrize_proximal
@given(st.floats(0.01, 0.99), st.floats(0.05, 3), st.integers(0, 2))
def test_the_spectrum_is_the_lifted_jacobians_and_only_the_saddle_repels(proximal, beta, size, row):
    matrix, one = compute_hessian(theory.corners(A, MU)[row], A, MU), np.eye(2)
    inverse = np.linalg.inv(one + size * matrix)
    top = [(1 + beta) * one - size * matrix, -beta * one]
    lifted = np.block(
        [[(1 + beta) * inverse, -beta * inverse] if proximal else top, [one, 0 * one]]
    )
    spectrum = theory.lifted_spectrum(np.linalg.eigvalsh(matrix), size, beta, proximal=proximal)
    np.testing.assert_allclose(np.poly(spectrum.ravel()), np.poly(lifted), atol=1e-12)
    assert (abs(spectrum[:, 0]).max() > 1) == (row == 1)


@parametrize_proximal
def test_only_a_pair_of_starts_on_the_stable_manifold_ends_at_the_saddle(proximal):
    rng, runs = np.random.default_rng(0), 20_000  # the saddles benchmark runs a million
    momentum = rng.uniform(0.01, 0.49 if proximal else 0.8, (runs, 1))
    size = theory.largest_step(TWO_WELLS_SMOOTHNESS, momentum, proximal=proximal)
    method = METHODS[proximal](size * rng.uniform(0.3, 0.99, (runs, 1)), momentum)
    starts, previous = rng.uniform(-2, 2, (2, runs, 2))
    starts[0, 1] = previous[0, 1] = 0  # all but this pair, on the stable manifold y = 0
    solution = jd.solve(TWO_WELLS, 1.0, starts, method, previous=previous)
    assert np.flatnonzero(solution.outcome != Outcome.GLOBAL).tolist() == [0]
    assert solution.outcome[0] == Outcome.SADDLE and abs(solution.point[0]).max() < 1e-7
    assert np.hypot(solution.point[1:, 0], abs(solution.point[1:, 1]) - 1).max() < 1e-7


@parametrize_proximal
def test_on_g_random_starts_miss_the_saddle_and_its_stable_manifold_leads_to_it(proximal):
    method = METHODS[proximal](0.9 * theory.largest_step(L, 0.45, proximal=proximal), 0.45)
    starts = np.random.default_rng(1).uniform(-0.5, 0.5, (20_000, 2))
    solution = jd.solve(jd.Bivariate(A), MU, starts, method)
    assert set(solution.outcome) == {Outcome.GLOBAL, Outcome.SPURIOUS}

    # The manifold is where the two basins meet, so bracket it along a line.
    bracket = [0.0, 0.5]
    for _ in range(10):
        line = np.c_[np.linspace(*bracket, 65), np.full(65, 0.5)]
        solution = jd.solve(jd.Bivariate(A), MU, line, method)
        first = np.argmax(solution.outcome != Outcome.SPURIOUS)
        bracket = line[first - 1 : first + 1, 0]
    assert solution.outcome[first] == Outcome.SADDLE
    np.testing.assert_allclose(solution.point[first], theory.corners(A, MU)[1], 1e-6)
