import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxdag as jd
from jaxdag.engine.job import make_job
from jaxdag.tuning import hyperparameters

RAW = st.lists(st.floats(-1e6, 1e6), min_size=3, max_size=3).map(np.array)


def build_job(schedule, method):
    return make_job(jd.Bivariate(1.0), schedule, [0, 0], method, None, np.dtype(float))


def apply_raw(raw, method):
    learner = hyperparameters.apply_to_learner(raw, jd.Learner(1.0, method))
    return learner.schedule, learner.method


@given(RAW, RAW, RAW)
def test_any_raw_numbers_are_admissible(mu, momentum, size):
    raw = {"mu": mu, "momentum": momentum, "step_size": size}
    schedule, method = apply_raw(raw, jd.HeavyBall(steps=5))
    assert np.all((schedule >= 1e-100) & (schedule <= 1e30))
    assert np.all((method.momentum >= 0) & (method.momentum < 1))
    assert np.all((method.step_size.scale > 0) & np.isfinite(method.step_size.scale))


@given(RAW)
def test_the_total_horizon_is_kept(raw):
    horizon = apply_raw({"horizon": raw}, jd.GradientFlow(10))[1].horizon
    assert horizon.sum() == pytest.approx(30) and np.all(horizon >= 0)


def test_tuning_starts_from_the_given_numbers():
    method = jd.HeavyBall(momentum=[0.2, 0.9], steps=5)
    raw = hyperparameters.compute_initial_raw(
        [build_job([0.3, 0.1], method)], ["mu", "momentum", "step_size"]
    )
    schedule, start = apply_raw(raw, method)
    np.testing.assert_allclose(schedule, [0.3, 0.1])
    np.testing.assert_allclose(start.momentum, [0.2, 0.9])
    np.testing.assert_allclose(start.step_size.scale, [1, 1.8 * 0.1])


def test_a_schedule_that_differs_between_runs_starts_from_its_geometric_mean():
    raw = hyperparameters.compute_initial_raw(
        [build_job([[1, 0.1], [4, 0.001]], jd.GradientDescent(steps=5))], ["mu"]
    )
    np.testing.assert_allclose(np.exp(raw["mu"]), [2, 0.01])


@given(RAW, RAW)
def test_a_methods_rules_bound_its_numbers_and_its_steps_keep_their_sum(raw, steps):
    names = dict.fromkeys(["damping", "penalty", "relaxation"], raw)
    _, method = apply_raw(names | {"steps": steps}, jd.ADMM(steps=[5, 10, 20]))
    assert np.all((method.damping > 0) & (method.damping <= 1) & (method.relaxation < 2))
    assert method.is_valid() and method.steps.sum() == 35 and method.steps.dtype.kind == "i"


@pytest.mark.parametrize(
    ("method", "rate"),
    [(jd.Optax.named("adam", 0.02, steps=5), 0.02), (jd.Optax(optax.adam(0.02), steps=5), 1)],
)
def test_an_optimisers_rate_starts_as_given_and_means_the_same_in_a_job(method, rate):
    job = build_job([0.3, 0.1], method)
    raw = hyperparameters.compute_initial_raw([job], ["step_size"])
    np.testing.assert_allclose(np.exp(raw["step_size"]), rate)

    doubled = {"step_size": raw["step_size"] + np.log(2)}
    expected = jd.solve(job.problem, job.schedule, [0, 0], jd.Optax(optax.adam(0.04), steps=5))
    for tuned_method in (
        apply_raw(doubled, method)[1],
        hyperparameters.apply_to_job(doubled, job).method,
    ):
        point = jd.solve(job.problem, job.schedule, [0, 0], tuned_method).point
        np.testing.assert_allclose(point, expected.point, rtol=1e-9)
