import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxdag as jd
from tests.oracles import get_column, load_reference

ROWS = {"global": 0, "saddle": 1, "spurious": 2}


def test_tau_matches_the_reference():
    cases = load_reference("landscape", "tau")
    np.testing.assert_allclose(
        jd.tau(jd.Bivariate(get_column(cases, "a"))), get_column(cases, "tau"), 1e-13
    )


def test_points_match_the_reference():
    cases = load_reference("landscape")
    points = jd.stationary_points(jd.Bivariate(get_column(cases, "a")), get_column(cases, "mu"))
    index = np.arange(len(cases)), [ROWS[case["label"]] for case in cases]
    np.testing.assert_allclose(points.point[index], get_column(cases, "x", "y"), 1e-9)
    np.testing.assert_allclose(
        points.eigenvalues[index], get_column(cases, "eig_min", "eig_max"), 1e-9
    )
    np.testing.assert_allclose(points.value[index], get_column(cases, "g"), 1e-9)
    above = get_column(cases, "mu_over_tau") > 1
    assert (points.kind[above] == ["minimum", "absent", "absent"]).all()
    assert (points.kind[~above] == ["minimum", "saddle", "minimum"]).all()


@given(st.floats(0.05, 20), st.floats(0.001, 0.99))
def test_r_and_t_have_extrema_at_their_turning_points(a, fraction):
    mu = fraction * a * a / (4 * (a * a + 1) ** 3)
    for function, turning_points in ((jd.r, jd.r_turning_points), (jd.t, jd.t_turning_points)):
        lower, upper = turning_points(a, mu)
        nearby = np.array([0.9999, 1, 1.0001])
        assert np.argmin(function(lower * nearby, a, mu)) == 1
        assert np.argmax(function(upper * nearby, a, mu)) == 1


def test_points_and_tau_can_be_differentiated():
    def compute_summary(a):
        return jd.stationary_points(jd.Bivariate(a), 0.005).point.sum() + jd.tau(jd.Bivariate(a))

    derivative = (compute_summary(0.5 + 1e-6) - compute_summary(0.5 - 1e-6)) / 2e-6
    assert jax.jit(jax.grad(compute_summary))(0.5) == pytest.approx(derivative, rel=1e-6)
