import numpy as np
import pytest
import xarray as xr

import jaxdag as jd
from jaxdag.storage.exports import save_basin_map
from tests.oracles import build_model_covariance, compute_gradient, load_reference, solve_scipy_flow


def test_each_cell_has_the_outcome_of_its_centre():
    result = jd.basins(jd.Bivariate(1), 0.015, jd.Uniform([-2, -1], [1, 0.5]), resolution=6)
    np.testing.assert_allclose(result.x, np.arange(-1.75, 1, 0.5))
    np.testing.assert_allclose(result.y, np.arange(-0.875, 0.5, 0.25))
    final_points = np.array(
        [
            [solve_scipy_flow(build_model_covariance(1), 0.015, [x, y]) for x in result.x]
            for y in result.y
        ]
    )
    spurious = final_points[..., 1] > final_points[..., 0]
    np.testing.assert_array_equal(result.outcome, spurious)
    assert result["count"].sel(label="spurious") == spurious.sum() > 0


def test_a_map_of_several_bands_has_the_reference_fraction_and_a_smooth_boundary():
    case = load_reference("basin")[5]
    box = jd.Uniform(0, [case["x_hi"], case["y_hi"]])
    result = jd.basins(jd.Bivariate(case["a"]), case["mu"], box, resolution=1100)
    assert result.fraction.sel(label="global") == pytest.approx(case["p_global"], abs=3e-4)
    assert result.exact_flow_share == pytest.approx(case["p_global"], abs=1e-9)
    assert result.uncertainty_exponent == pytest.approx(1, abs=0.02)


def test_steps_and_divergence_match_a_numpy_loop():
    method = jd.GradientDescent(step_size=0.8, tol=1e-4)
    result = jd.basins(jd.Bivariate(0.5), 0.01, jd.Uniform(-1.9, 2.6), method, resolution=5)
    for i, j in np.ndindex(5, 5):
        point, steps = np.array([result.x[j], result.y[i]]), 0
        while np.abs(point).sum() <= 1e12:
            gradient = compute_gradient(point, build_model_covariance(0.5), 0.01)
            if np.linalg.norm(gradient) <= 1e-4:
                break
            point, steps = point - 0.8 * gradient, steps + 1
        assert result.steps[i, j] == steps
        assert (result.outcome[i, j] == jd.Outcome.DIVERGED) == (np.abs(point).sum() > 1e12)
    assert result["count"].sel(label="diverged") > 0


def test_tied_minima_of_an_objective_are_distinct_basins():
    problem = jd.Objective(lambda z: (z[0] ** 2 - 1) ** 2 + z[1] ** 2)
    result = jd.basins(problem, 1.0, jd.Uniform(-2, 3), resolution=5)
    assert (result.outcome == jd.Outcome.GLOBAL).all()
    final_points = result.minimum_point.values[result.minimum.values[0]]
    np.testing.assert_allclose(final_points[:, 0], [-1, -1, 1, 1, 1])
    assert result.basin_entropy == pytest.approx(-0.4 * np.log(0.4) - 0.6 * np.log(0.6))
    assert len(jd.plot_basins(result).axes[0].lines[0].get_xdata()) == 2


@pytest.mark.parametrize(
    ("a", "options", "message"),
    [
        (0.5, {"resolution": 10**6}, "resolution must be"),
        ([0.5, 1], {}, "a has a value per run"),
        (jd.Grid([0.5, 1]), {}, "pass numbers"),
        (0.5, {"starts": [0, 1]}, "must be a box"),
    ],
)
def test_invalid_input_is_rejected(a, options, message):
    with pytest.raises(ValueError, match=message):
        jd.basins(jd.Bivariate(a), 0.01, **options)


@pytest.mark.slow
def test_a_plane_through_an_objective_is_coloured_by_minimum(tmp_path):
    problem = jd.Objective(lambda z: ((z**2 - 1) ** 2).sum())
    plane = [2, [1, -1, 0]]
    result = jd.basins(problem, 1.0, plane=plane, origin=[0.7, 0.7, 0], resolution=6)
    # Each coordinate flows independently, to the minimum of its sign.
    x, y = np.meshgrid(result.x, result.y)
    expected = np.sign(np.stack([0.7 + y, 0.7 - y, x], axis=-1))
    np.testing.assert_allclose(result.minimum_point.values[result.minimum.values], expected)

    save_basin_map(result, tmp_path / "map.nc", False)
    axes = jd.plot_basins(xr.load_dataset(tmp_path / "map.nc")).axes[0]
    pixels = np.asarray(axes.images[0].get_array()).reshape(36, -1)
    same_colour = (pixels[:, None] == pixels).all(axis=-1)
    final_points = expected.reshape(36, 3)
    assert (same_colour == (final_points[:, None] == final_points).all(axis=-1)).all()
    assert axes.get_xlabel() == "coordinate 2"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a plane"),
        ({"plane": [(0, 1)]}, "two indices"),
        ({"plane": [(0, 1), (0, 3)]}, "index of a coordinate"),
        ({"plane": [(0, 1), (0, 1)]}, "must differ"),
        ({"plane": [(0, 1), (1, 1)]}, "own edge"),
        ({"plane": [(0, 1), (1, 0)], "origin": [1, 2]}, "origin must be"),
        ({"plane": [(0, 1), (1, 0)], "resolution": 10_000}, "resolution must be"),
    ],
)
def test_an_invalid_plane_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        jd.basins(jd.LinearSEM(np.eye(3)), 0.01, **options)


def test_the_exact_fraction_is_stored_only_if_it_applies_to_the_map():
    def map_basins(schedule, method=None):
        return jd.basins(jd.Bivariate(0.5), schedule, method=method, resolution=128)

    decreasing = map_basins([0.02, 1e-4])
    assert decreasing.exact_flow_share == pytest.approx(decreasing.fraction[0].item(), abs=0.005)
    assert "exact_flow_share" not in map_basins([0.005, 0.05]).attrs
    assert "exact_flow_share" not in map_basins(0.005, jd.GradientDescent(steps=1)).attrs
