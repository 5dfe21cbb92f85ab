import time

import jax.numpy as jnp
import numpy as np
import pytest

import jaxdag as jd
from jaxdag.tuning import training, tune

# One step from the origin moves x to mu / 10.
ONE_STEP = jd.Bivariate(1.0), 1.0, [0, 0], jd.GradientDescent(0.1, steps=1)
SMALL = {"iterations": 150, "batch": 400, "runs": 400}


def compute_quadratic(solution, problem):
    return (solution.point[0] - 0.5) ** 2


def compute_step_loss(solution, problem):
    return jnp.floor(50 * abs(solution.point[0] - 0.5))


def test_a_piecewise_constant_loss_is_smoothed_and_minimised():
    result = jd.tune(*ONE_STEP, loss=compute_step_loss, **SMALL)
    assert result.gradient == "smoothed" and result.loss_after.mean == 0
    assert result.schedule == pytest.approx([5], abs=0.2)


def test_a_smooth_loss_is_differentiated_by_default():
    chosen, forced = (
        jd.tune(*ONE_STEP, loss=compute_quadratic, gradient=g, **SMALL)
        for g in ("auto", "smoothed")
    )
    assert (chosen.gradient, forced.gradient) == ("exact", "smoothed")
    assert chosen.schedule == pytest.approx([5], rel=0.002)
    assert forced.schedule == pytest.approx([5], rel=0.06)


def test_the_budget_of_time_ends_the_iterations(monkeypatch):
    monkeypatch.setattr(time, "monotonic", iter(range(100)).__next__)
    assert list(training.Budget(10**6, deadline=4).iterate_fractions()) == [0, 0.25, 0.5, 0.75]
    assert list(training.Budget(2, deadline=np.inf).iterate_fractions()) == [0, 0.5]


def test_the_default_budget_is_500_iterations_or_five_minutes(monkeypatch):
    def list_fractions(durations, iterations=None):
        monkeypatch.setattr(time, "monotonic", lambda: sum(durations[: len(fractions)]))
        fractions = []
        for fraction in tune._build_budget(iterations, None).iterate_fractions():
            fractions.append(fraction)
        return fractions

    by_count = [iteration / 500 for iteration in range(500)]
    assert list_fractions([1, 30] + [0.2] * 498) == by_count  # A stall changes nothing.
    assert list_fractions([60] * 500) == pytest.approx([0, 0.002, 0.004, 0.2, 0.6])
    assert list_fractions([60] * 500, iterations=500) == by_count


@pytest.mark.slow
def test_a_derivative_that_is_nan_is_not_followed():
    def compute_nan_gradient_loss(solution, problem):
        x = solution.point[0]
        return jnp.where(x > 0, (x - 0.5) ** 2, jnp.sqrt(-x))

    result = jd.tune(*ONE_STEP, loss=compute_nan_gradient_loss, **SMALL)
    assert result.gradient == "smoothed" and result.schedule == pytest.approx([5], rel=0.06)
