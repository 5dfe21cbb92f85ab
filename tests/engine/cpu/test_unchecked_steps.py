import numpy as np
import pytest

import jaxdag as jd

A, MU, MOMENTUM, RUNS = 0.5, 0.005, 0.6, 2000


def run_numpy_heavy_ball(starts, step_size, budget):
    """Each run stops at the end of its budget, or at its first point beyond 1e12."""
    point, velocity, steps = starts.copy(), np.zeros_like(starts), np.zeros(RUNS, int)
    while (active := (steps < budget) & (abs(point).sum(axis=1) <= 1e12)).any():
        x, y = point[active].T
        gradient = np.stack([MU * (x - A) + x * y * y, MU * ((A * A + 1) * y - A) + y * x * x], 1)
        velocity[active] = MOMENTUM * velocity[active] - step_size[active, None] * gradient
        point[active] += velocity[active]
        steps[active] += 1
    return point, steps


@pytest.mark.parametrize("min_budget", [0, 599])
def test_each_run_ends_at_the_step_that_spends_its_budget_or_diverges(min_budget):
    random = np.random.default_rng(0)
    starts, budget = random.uniform(-1, 1, (RUNS, 2)), random.integers(min_budget, 600, RUNS)
    step_size = random.choice([0.1, 1000], RUNS, p=[0.9, 0.1])
    method = jd.HeavyBall(step_size[:, None], MOMENTUM, steps=budget[:, None])
    solution = jd.solve(jd.Bivariate(A), MU, starts, method)
    point, steps = run_numpy_heavy_ball(starts, step_size, budget)
    assert 100 < (steps < budget).sum() < 300
    np.testing.assert_array_equal(solution.steps, steps)
    np.testing.assert_allclose(solution.point, point, 1e-8)
    assert (solution.outcome[steps < budget] == jd.Outcome.DIVERGED).all()


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_sweep_may_vary_the_budget(dtype):
    method = jd.GradientDescent(0.05, steps=jd.Grid([0, 10, 333]))
    result = jd.sweep(jd.Bivariate(A), MU, method=method, runs=RUNS, dtype=dtype)
    np.testing.assert_array_equal(result["mean_steps"], [0, 10, 333])
