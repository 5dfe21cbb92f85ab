"""The proven regions, against the flow's field and SciPy's integration of it."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import jaxdag as jd
from tests.oracles import build_model_covariance, compute_gradient, solve_scipy_flow

CASES = given(st.floats(0.1, 5), st.floats(-4, 0.5), st.integers(0, 2**31))


def sample_boundary_points(problem, mu, seed):
    """Return points just inside the boundary, where a wrong proof fails first, and regions."""
    rng = np.random.default_rng(seed)
    size = (mu * problem.a) ** (1 / 3) * 10 ** rng.uniform(-0.5, 1, (2000, 1))
    inside, outside = rng.uniform(-1, 1, (2, 2000, 2)) * size
    region = jd.trapping_region(problem, mu, inside)
    crosses = (region >= 0) & (jd.trapping_region(problem, mu, outside) != region)
    for _ in range(20):
        middle = (inside + outside) / 2
        is_inside = (jd.trapping_region(problem, mu, middle) == region)[:, None]
        inside, outside = np.where(is_inside, middle, inside), np.where(is_inside, outside, middle)
    return inside[crosses], region[crosses]


@CASES
def test_scipy_confirms_the_regions_at_their_boundaries(a, log_ratio, seed):
    problem = jd.Bivariate(a)
    mu = jd.tau(problem) * 10**log_ratio
    points, regions = sample_boundary_points(problem, mu, seed)
    assert log_ratio < 0 or jd.Outcome.SPURIOUS not in regions
    for region in set(regions):
        for point in points[regions == region][:4]:
            x, y = solve_scipy_flow(build_model_covariance(a), mu, point)
            assert (y > x) == region


@given(st.floats(0.01, 50), st.floats(-8, 0))
def test_the_flow_points_into_the_ramp_region(a, log_ratio):
    mu = jd.tau(jd.Bivariate(a)) * 10**log_ratio
    root = np.cbrt(mu * a / 0.17)
    p = root * (1 - root * (1 + 1.4 * a * a) / (3 * a))
    x = p * np.r_[-np.geomspace(1e3, 1, 200), np.linspace(-1, 0.4, 400)]
    dx, dy = -compute_gradient((x, (x + p) / 2), build_model_covariance(a), mu)
    assert p > 0 and (dy > dx / 2).all()


def test_the_regions_contain_most_starts_when_mu_is_small():
    starts = np.random.default_rng(0).uniform(-2, 2, (10000, 2))
    assert (jd.trapping_region(jd.Bivariate(0.5), 1e-6, starts) >= 0).mean() > 0.9


def test_nothing_is_proven_about_a_nan():
    points = [[np.nan, 0.3], [0.1, np.nan], [np.nan, np.nan], [5, np.nan], [-1, np.nan]]
    assert (jd.trapping_region(jd.Bivariate(1.0), 1e-3, points) == -1).all()
