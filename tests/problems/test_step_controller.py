import jax.numpy as jnp
import numpy as np
import pytest

import jaxdag as jd


@pytest.mark.slow
@pytest.mark.parametrize("size", [1e6, 1e9])
@pytest.mark.parametrize("large", ["everything", "weights", "offset"])
def test_huber_regression_on_large_numbers_reaches_its_minimum(large, size):
    rng = np.random.default_rng(0)
    design, noise, weights = rng.normal(size=(200, 2)), rng.standard_t(3, 200), rng.normal(size=2)
    y = {
        "everything": size * (design @ weights + noise),
        "weights": size * design @ weights + noise,
        "offset": size + design @ weights + noise,
    }[large]

    def compute_huber_loss(z):
        residual = abs(design @ z - y)
        return jnp.where(residual <= 1, residual**2 / 2, residual - 0.5).sum()

    solution = jd.solve(jd.Objective(compute_huber_loss), 1.0, rng.normal(size=(4, 2)))
    assert (solution.outcome == jd.Outcome.GLOBAL).all()
    assert solution.steps.max() < 10_000
    # The loss is convex, so a point where its gradient is 0 is the minimum.
    gradient = np.clip(solution.point @ design.T - y, -1, 1) @ design
    np.testing.assert_allclose(gradient, 0, atol=1e-12 * size)
