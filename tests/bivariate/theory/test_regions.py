"""Lemmas 1, 3 and 5, Corollary 3 and Algorithm 7 of Deng et al. 2023."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.polynomial import Polynomial

import jaxdag as jd
from jaxdag import theory
from tests.oracles import (
    build_model_covariance,
    compute_gradient,
    compute_hessian,
    compute_value,
    get_column,
    load_reference,
)

weights, fractions, seeds = st.floats(0.1, 5), st.floats(0.01, 0.98), st.integers(0, 2**31)


def find_real_zeros(a, mu, eps=0.0):
    """Return (x, y) at the zeros of r_eps, by increasing y, from the roots of its numerator."""
    y, e = Polynomial([0, 1]), eps / mu
    roots = ((a + e - (a * a + 1) * y) * (y * y + mu) ** 2 - mu * (a - e) ** 2 * y).roots()
    y = np.sort(roots[roots.imag == 0].real)
    return np.c_[mu * (a - e) / (mu + y * y), y]


@given(weights, fractions)
def test_lemma1_there_are_three_stationary_points_below_tau_and_one_above(a, fraction):
    tau = jd.tau(jd.Bivariate(a))
    assert tau < a * a / (4 * (a * a + 1) ** 3)
    assert len(find_real_zeros(a, tau / fraction)) == 1
    points = find_real_zeros(a, tau * fraction)
    min_eigenvalues = [
        np.linalg.eigvalsh(compute_hessian(point, a, tau * fraction))[0] for point in points
    ]
    assert np.sign(min_eigenvalues).tolist() == [1, -1, 1]
    assert ((points > 0) & (points < theory.region_a(a)[None])).all()


@given(weights, fractions, fractions)
def test_lemma3_the_saddle_is_separated_from_the_global_minimum(a, fraction, other_fraction):
    mu = jd.tau(jd.Bivariate(a)) * np.array([fraction, other_fraction])
    (x, y), (x_saddle, y_saddle), _ = theory.corners(a, mu).transpose(1, 2, 0)
    assert (y_saddle > np.sqrt(mu)).all() and (y < jd.r_turning_points(a, mu)[0]).all()
    assert x_saddle.max() < x.min()


@given(st.floats(-5, 5).filter(lambda a: abs(a) > 0.01), st.floats(-8, 1), seeds)
def test_lemma5_bounds_the_hessian_on_region_a(a, log_mu, seed):
    mu, fractions = 10**log_mu, np.append(np.random.default_rng(seed).random((20, 2)), [[1, 1]], 0)
    norms = [
        np.linalg.norm(compute_hessian(fraction * theory.region_a(a), a, mu), 2)
        for fraction in fractions
    ]
    assert max(norms) <= theory.lemma5_bound(a, mu)
    assert theory.lemma5_bound(a, mu) == pytest.approx(mu * (a * a + 1) + 3 * a * a)


def test_without_eps_the_corners_are_the_reference_points():
    cases = load_reference("landscape")
    rows = [["global", "saddle", "spurious"].index(case["label"]) for case in cases]
    corners = theory.corners(-get_column(cases, "a"), get_column(cases, "mu"))[
        np.arange(len(cases)), rows
    ]
    np.testing.assert_allclose(-corners, get_column(cases, "x", "y"), 1e-9)


@given(weights, st.floats(0.01, 3), st.floats(-0.6, 0.6))
def test_the_corners_are_the_roots_of_the_quintic(a, ratio, fraction):
    mu = ratio * jd.tau(jd.Bivariate(a))
    corners, expected = (
        theory.corners(a, mu, fraction * a * mu),
        find_real_zeros(a, mu, fraction * a * mu),
    )
    np.testing.assert_allclose(corners[: len(expected)], expected, 1e-6)
    assert np.isnan(corners[len(expected) :]).all()


@given(weights, fractions, st.floats(0.05, 1), seeds)
def test_corollary3_the_stopping_region_splits(a, fraction, beta_fraction, seed):
    mu, rng = fraction * jd.tau(jd.Bivariate(a)), np.random.default_rng(seed)
    eps = beta_fraction * theory.largest_beta(a) * a * mu
    y = np.geomspace(mu / a / 10, 2 * a, 4000)
    points = np.c_[(mu * a + rng.uniform(-2, 2, 4000) * eps) / (mu + y * y), y]
    gradient = compute_gradient(points.T, build_model_covariance(a), mu)
    inside = theory.in_stopping_region(points, a, mu, eps)
    np.testing.assert_array_equal(inside, abs(gradient).max(axis=0) <= eps)
    first, second, _ = theory.corners(a, mu, eps)
    x, y = points[inside].T
    assert ((x >= first[0]) & (y <= first[1]) | (x <= second[0]) & (y >= second[1])).all()
    assert second[1] >= np.sqrt(mu)


def test_region_b_is_the_box_below_the_saddle():
    _, (x, y), _ = find_real_zeros(0.5, 0.005)
    points = np.array([[0.5, 0], [1.01 * x, 0.99 * y], [0.99 * x, 0], [0.5, 1.01 * y], [0.51, 0]])
    for sign in (1, -1):
        assert theory.in_region_b(sign * points, sign * 0.5, 0.005).tolist() == [1, 1, 0, 0, 0]
    assert not theory.in_region_b(points, 0.5, 0.03).any()


@given(weights, st.floats(0.01, 0.9), fractions, fractions)
def test_algorithm7_descends_to_the_global_minimum(a, fraction, along, across):
    mu = fraction * jd.tau(jd.Bivariate(a))
    best, saddle, _ = find_real_zeros(a, mu)
    x = saddle[0] + along * (best[0] - saddle[0])
    y = across * np.sqrt(mu * (a - x) / x) + (1 - across) * mu * a / (mu * (a * a + 1) + x * x)
    path = theory.algorithm7([x, y], a, mu, steps=300)
    assert (np.diff(compute_value(path.T, a, mu)) <= 1e-14 * mu).all()
    np.testing.assert_allclose(path[[0, -1]], [[x, y], best], 1e-7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.corners(0.5, -1), "mu must be positive"),
        (lambda: theory.in_region_b([1, 2, 3], 0.5, 0.005), "point must have"),
        (lambda: theory.algorithm7([0.3, 0.05], 0.5, 0.005, steps=-1), "steps"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()
