import numpy as np

import jaxdag as jd
from tests.oracles import build_model_covariance, compute_gradient


def test_the_branches_are_stationary_and_two_meet_at_tau():
    left, right = jd.plot_bifurcation(jd.Bivariate(-1)).axes
    endpoints = []
    for x_line, y_line in zip(left.lines[:3], right.lines, strict=False):
        rows = np.stack([*x_line.get_data(), y_line.get_ydata()])
        mu, *point = rows[:, np.isfinite(rows[1])]
        np.testing.assert_allclose(
            compute_gradient(point, build_model_covariance(-1), mu), 0, atol=1e-12
        )
        endpoints.append([mu[-1], point[0][-1], point[1][-1]])
    np.testing.assert_allclose(endpoints[1], endpoints[2], 1e-3)
    np.testing.assert_allclose(endpoints[1][0], 0.0166327, 1e-5)
