import functools

import numpy as np
import pytest
import xarray as xr

import jaxdag as jd
from tests.oracles import build_model_covariance, compute_gradient, load_reference, solve_scipy_flow

OUTCOMES = ["global", "unranked", "spurious"]


@pytest.mark.parametrize("grid", [[1e-5, 0.1], [0.1, 1e-5]])
def test_the_flow_loses_success_at_tau(grid):
    case = next(case for case in load_reference("landscape", "tau") if case["a"] == 0.5)
    critical = jd.critical_value(jd.Bivariate(0.5), jd.Grid(grid), runs=200)
    assert critical.name == "mu" and critical.fails < case["tau"] < critical.succeeds
    assert critical.value == pytest.approx(case["tau"], rel=1e-6)


def test_the_minimum_step_count_is_an_integer():
    def is_success(steps):
        point = np.array([0.0, 1.0])
        for mu in (0.04, 0.001):
            for _ in range(int(steps)):
                point = point - 0.5 * compute_gradient(point, build_model_covariance(0.5), mu)
        x, y = solve_scipy_flow(build_model_covariance(0.5), 0.001, point)
        return x > y

    method = jd.GradientDescent(0.5, steps=jd.Grid([1, 1000]))
    critical = jd.critical_value(jd.Bivariate(0.5), [0.04, 0.001], [0, 1], method)
    assert critical.succeeds == critical.fails + 1 == round(critical.succeeds)
    assert is_success(critical.succeeds) and not is_success(critical.fails)


@pytest.mark.parametrize(
    ("mu", "share", "message"),
    [
        (0.01, 1, "exactly one number must be a grid"),
        (jd.Grid([0.1, 0.2]), 1, "every mu on the grid"),
        (jd.Grid([0.001, 0.002]), 1, "no mu on the grid"),
        (jd.Grid([0.001, 0.1]), 95, "share must be"),
    ],
)
def test_invalid_input_is_rejected(mu, share, message):
    with pytest.raises(ValueError, match=message):
        jd.critical_value(jd.Bivariate(0.5), mu, share=share, runs=200)


@pytest.mark.parametrize(("share", "expected"), [(0.9, 0.25), (0.6, None), (0.3, 0.75)])
def test_unranked_runs_count_as_neither_success_nor_failure(share, expected, monkeypatch):
    def sweep(problem, grid, *_, **__):
        """Between 0.25 and 0.75, four of ten runs are global and four are unranked."""
        counts = np.array([[0, 0, 10], [4, 4, 2], [10, 0, 0]])
        count = counts[2 - np.digitize(grid.values, [0.25, 0.75])]
        count = xr.DataArray(count, {"mu": grid.values, "outcome": OUTCOMES})
        return xr.Dataset({"count": count, "converged": count.sum("outcome")})

    monkeypatch.setattr("jaxdag.landscape.critical_value.sweep", sweep)
    search = functools.partial(jd.critical_value, jd.Bivariate(1), jd.Grid([0.1, 1]), share=share)
    if expected is None:
        with pytest.raises(ValueError, match="4 of 10 runs that are unranked"):
            search()
    else:
        assert search().value == pytest.approx(expected, rel=1e-5)
