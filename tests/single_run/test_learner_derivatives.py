"""Derivatives by a learner's per-stage hyperparameters, against central differences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdag as jd

PROBLEM = jd.LinearSEM.from_weights(jd.graphs.erdos_renyi(4, 1, seed=1))
COTANGENT = np.random.default_rng(0).normal(size=(4, 4))
SHARED = {"mu": [0.3, 0.05], "l1": [0.1, 0.04], "s": [1.2, 0.9]}


def make_adam(mu, l1, s, rate):
    return jd.Learner(mu, jd.Optax(optax.adam(rate), steps=15), l1=l1, s=s)


def make_admm(mu, l1, s, **parameters):
    return jd.Learner(mu, jd.ADMM(steps=8, **parameters), l1=l1, s=s)


ADMM_PARAMETERS = {
    "penalty": [2.0, 3.0],
    "damping": [0.6, 0.3],
    "relaxation": [1.4, 1.1],
    "scaling": [0.3, 0.2],
    "concavity": [1.0, 2.0],
    "balance": [2.0, 3.0],
    "balance_rate": [0.1, 0.2],
}
OUTSIDE = {"mu": [30, 1.0], "s": [0.2, 0.25]}  # ADMM's weights leave this domain immediately.


@functools.cache
def jit_value_and_grad(learner):
    def project_solution(parameters):
        return jnp.vdot(COTANGENT, jd.homotopy(PROBLEM, learner(**parameters)).point)

    return jax.jit(jax.value_and_grad(project_solution))


@pytest.mark.x64
@pytest.mark.parametrize(
    ("learner", "overrides"),
    [
        pytest.param(make_adam, {"rate": 0.03}, id="adam"),
        pytest.param(make_admm, ADMM_PARAMETERS, id="admm", marks=pytest.mark.slow),
        pytest.param(
            make_admm, ADMM_PARAMETERS | OUTSIDE, id="admm outside", marks=pytest.mark.slow
        ),
    ],
)
def test_each_partial_derivative_agrees_with_differences(learner, overrides):
    parameters = {name: np.array(value) for name, value in (SHARED | overrides).items()}
    evaluate = jit_value_and_grad(learner)
    _, gradient = evaluate(parameters)
    for name, values in parameters.items():
        for index in np.ndindex(values.shape):
            offset = np.zeros_like(values)
            offset[index] = 1e-7
            upper, lower = (
                float(evaluate(parameters | {name: np.array(values + d)})[0])
                for d in (offset, -offset)
            )
            assert float(gradient[name][index]) == pytest.approx(
                (upper - lower) / 2e-7, rel=1e-4, abs=1e-7
            )
        assert np.abs(gradient[name]).max() > 1e-6, name


@pytest.mark.x64
@pytest.mark.slow
def test_a_converged_stage_with_l1_agrees_with_differences():
    problem = jd.LinearSEM.from_weights(jd.graphs.erdos_renyi(5, 1.4, seed=1))

    def compute_squared_norm(parameters):
        mu, l1 = parameters
        learner = jd.Learner(mu * jnp.array([1, 0.1]), jd.ADMM(tol=1e-11), l1=l1)
        return (jd.homotopy(problem, learner).point ** 2).sum()

    evaluate, parameters = jax.jit(jax.value_and_grad(compute_squared_norm)), np.array([1.0, 0.1])
    offsets = 1e-5 * np.eye(2)
    differences = [
        (evaluate(parameters + offset)[0] - evaluate(parameters - offset)[0]) / 2e-5
        for offset in offsets
    ]
    np.testing.assert_allclose(evaluate(parameters)[1], differences, rtol=1e-4)
