import numpy as np
import optax
import pytest

import jaxdag as jd

PAIR = jd.LinearSEM.from_weights([[0, 1], [0, 0]])
OUTSIDE = np.array([[0, 1.5], [1.5, 0]])  # of log-det's domain
MOMENTUM = jd.HeavyBall([0.01, 0.02], [0.5, 0.2], steps=[3, 5])
NOISY = jd.Optax(optax.noisy_sgd(0.01, key=0), steps=5)


def compute_expected_start(problem, start):
    """Return the start with a zero diagonal, scaled into log-det's domain for s = 1."""
    if problem is not PAIR:
        return start
    W = start * (1 - np.eye(2))
    if np.abs(W).sum() > 1e12:  # The run is DIVERGED at its start, which is not scaled.
        return W
    is_inside = np.abs(np.linalg.eigvals(W * W)).max() < 1
    return W if is_inside else W / np.sqrt(2 * (W * W).sum(axis=1).max())


@pytest.mark.parametrize(
    ("problem", "start", "method", "previous"),
    [
        (PAIR, OUTSIDE, MOMENTUM, OUTSIDE),
        (PAIR, OUTSIDE / 3, MOMENTUM, 2 * OUTSIDE),
        (PAIR, OUTSIDE / 3 + np.eye(2), MOMENTUM, OUTSIDE * np.nan),
        (PAIR, OUTSIDE * 1e200, MOMENTUM, OUTSIDE),
        (jd.Bivariate(0.5), [np.nan, 1], None, None),
        (jd.Bivariate(0.5), [0.1, 1], None, None),
        (jd.Bivariate(0.5), [2, 2], jd.GradientDescent(10.0), None),
        (jd.Bivariate(0.5), [0.1, 1], NOISY, None),
    ],
)
def test_each_stage_ends_where_it_does_in_solve(problem, start, method, previous):
    arguments = problem, [0.1, 0.01], start, method
    stage_points = jd.solve(*arguments, previous=previous, keep_stages=True).stages[0]
    path = jd.trajectory(*arguments, previous=previous)
    np.testing.assert_allclose(path.point[0], compute_expected_start(problem, start), rtol=1e-15)
    for stage, expected in enumerate(stage_points):
        np.testing.assert_allclose(path.point[path.stage <= stage][-1], expected, rtol=1e-9)


def test_the_points_are_the_steps_of_the_method_at_a_doubling_stride():
    method = jd.GradientDescent(1e-3, steps=5000)
    path = jd.trajectory(jd.Objective(lambda z: z @ z / 2), 1.0, [1.0], method, dense_steps=512)
    steps = np.rint(np.log(path.point[:, 0]) / np.log(1 - 1e-3))
    np.testing.assert_array_equal(np.diff(steps)[:1536], np.repeat([1, 2, 4], 512))
    assert steps[-1] == 5000
