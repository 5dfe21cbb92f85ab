import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxdag as jd
from tests.oracles import build_model_covariance, load_reference, solve_scipy_flow


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("case", load_reference("basin"))
def test_basin_share_matches_the_reference(case, sign):
    corners = sign * np.array([[case["x_lo"], case["y_lo"]], [case["x_hi"], case["y_hi"]]])
    box = jd.Uniform(*np.sort(corners, axis=0))
    fraction = jd.basin_share(jd.Bivariate(sign * case["a"]), case["mu"], box)
    assert fraction == pytest.approx(case["p_global"], abs=1e-9)


@pytest.mark.parametrize(
    ("covariance", "ratio"),
    [
        (build_model_covariance(0.5), 1e-8),
        (build_model_covariance(1), 0.95),  # the lower end turns into the second quadrant
        (np.array([[90.0, -4.0], [-4.0, 20.0]]), 0.5),  # the second variable is the cause
    ],
)
def test_the_separatrix_separates_the_basins(covariance, ratio):
    problem = jd.Bivariate.from_covariance(covariance)
    mu = ratio * jd.tau(problem)
    curve = jd.separatrix(problem, mu)
    assert (np.abs(curve[[0, -1]]).max(axis=1) > 2).all()
    for k in (10, len(curve) // 3, len(curve) - 10):
        normal = (curve[k + 1] - curve[k - 1])[::-1] * [1, -1]
        offset = 1e-5 * normal * np.linalg.norm(curve[k]) / np.linalg.norm(normal)
        limits = [solve_scipy_flow(covariance, mu, curve[k] + side * offset) for side in (-1, 1)]
        assert {abs(x) > abs(y) for x, y in limits} == {True, False}


@given(
    a=st.floats(0.05, 8) | st.floats(-8, -0.05),
    ratio=st.sampled_from([1e-8, 1e-3, 0.5, 0.9, 0.999, 1.001]),
    low=st.tuples(st.floats(-1.5, 0.5), st.floats(-1.5, 0.5)),
    size=st.tuples(st.floats(0.1, 3), st.floats(0.1, 3)),
)
def test_basin_share_agrees_with_sampling(a, ratio, low, size):
    problem, box = jd.Bivariate(a), jd.Uniform(low, np.add(low, size))
    mu = ratio * jd.tau(problem)
    starts = np.random.default_rng(0).uniform(box.low, box.high, (20_000, 2))
    sampled = np.mean(jd.solve(problem, mu, starts).outcome == jd.Outcome.GLOBAL)
    assert jd.basin_share(problem, mu, box) == pytest.approx(sampled, abs=0.015)


def test_data_units_only_rescale_the_box():
    case = load_reference("basin")[5]
    a, box = case["a"], jd.Uniform(0, [case["y_hi"], case["x_hi"]])
    problem = jd.Bivariate.from_covariance(400 * build_model_covariance(a)[::-1, ::-1])
    assert jd.basin_share(problem, case["mu"] / 400, box) == pytest.approx(case["p_global"], 1e-9)


def test_a_tiny_box_around_the_saddle_is_halved():
    saddle = next(case for case in load_reference("landscape") if case["label"] == "saddle")
    centre = np.array([saddle["x"], saddle["y"]])
    box = jd.Uniform(centre * (1 - 1e-5), centre * (1 + 1e-5))
    fraction = jd.basin_share(jd.Bivariate(saddle["a"]), saddle["mu"], box)
    assert fraction == pytest.approx(0.5, abs=1e-5)


def test_there_is_no_separatrix_above_tau():
    assert jd.separatrix(jd.Bivariate(0.5), 0.03).shape == (0, 2)


@pytest.mark.parametrize(
    ("a", "mu", "box", "message"),
    [
        (0.5, [0.01, 0.001], jd.Uniform(0, 1), "one number"),
        ([0.5, 1], 0.01, jd.Uniform(0, 1), "one number"),
        (0.5, -1, jd.Uniform(0, 1), "mu must be positive"),
        (0.5, 0.01, jd.Normal(), "must be a box"),
        (0.5, 0.01, jd.Uniform([0, 1], [1, 1]), "a width and a height"),
    ],
)
def test_bad_input_is_explained(a, mu, box, message):
    with pytest.raises(ValueError, match=message):
        jd.basin_share(jd.Bivariate(a), mu, box)


def test_the_default_flow_respects_the_separatrix_just_below_tau():
    problem, box = jd.Bivariate(0.2), jd.Uniform([-0.36, -0.27], [-0.3, -0.25])
    mu = (1 - 1e-5) * jd.tau(problem)
    result = jd.basins(problem, mu, box, resolution=100)
    assert result.fraction.sel(label="global") > 0
    x, y = jd.separatrix(problem, mu).T
    above = result.y.values[:, None] > np.interp(result.x, x, y)[None]
    np.testing.assert_array_equal(result.outcome, above)
