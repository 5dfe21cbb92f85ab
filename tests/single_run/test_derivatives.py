"""Derivatives of `homotopy` against finite differences and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdag as jd
from tests.oracles import build_model_covariance, compute_gradient, solve_scipy_flow

ADAM = optax.adam(0.02)
METHODS = {
    "gd": lambda size, momentum: jd.GradientDescent(size, steps=30),
    "hbgd": lambda size, momentum: jd.HeavyBall(jd.Curvature(size), momentum, steps=[40, 7]),
    "hbppa": lambda size, momentum: jd.ProximalHeavyBall(size, momentum, steps=12),
    "adam": lambda size, momentum: jd.Optax(ADAM, steps=20),
    "horizon": lambda size, momentum: jd.GradientFlow(horizon=40 * size, rtol=1e-10),
    "limit": lambda size, momentum: jd.GradientFlow(),
    "tolerance": lambda size, momentum: jd.HeavyBall(size, momentum, tol=1e-14),
}
pytestmark = pytest.mark.x64
# Columns: a, two values of mu, the step size or horizon, the momentum and the start.
PARAMETERS = np.array(
    [[0.8, 0.2, 0.05, 0.2, 0.4, 0.3, 0.9], [-1.2, 0.1, 0.03, 0.1, 0.3, -1.0, 0.4]]
)


def compute_differences(function, point, step=1e-6):
    offsets = step * np.eye(len(point))
    return np.stack(
        [(function(point + d) - function(point - d)) / (2 * step) for d in offsets], axis=-1
    )


def make_bivariate_run(name):
    def compute_outputs(z):
        solution = jd.homotopy(
            jd.Bivariate(z[0]), z[1:3], z[5:], METHODS[name](z[3], z[4]), keep_stages=True
        )
        return jnp.concatenate(
            [solution.point, solution.stages[0], solution.limit, solution.distance[None]]
        )

    return compute_outputs


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.slow
def test_reverse_mode_under_vmap_agrees_with_differences(name):
    run = make_bivariate_run(name)
    actual = jax.jit(jax.vmap(jax.jacrev(run)))(PARAMETERS)
    for parameters, jacobian in zip(PARAMETERS, actual, strict=True):
        np.testing.assert_allclose(
            jacobian, compute_differences(run, parameters), rtol=1e-5, atol=2e-7
        )


@pytest.mark.parametrize(("name", "mode"), [("hbgd", jax.jacfwd), ("limit", jax.jacrev)])
def test_a_single_run_agrees_with_differences(name, mode):
    run = make_bivariate_run(name)
    expected = compute_differences(run, PARAMETERS[0])
    np.testing.assert_allclose(mode(run)(PARAMETERS[0]), expected, rtol=1e-5, atol=2e-7)


def test_the_derivative_by_the_horizon_is_the_velocity():
    def compute_point(horizon):
        return jd.homotopy(jd.Bivariate(0.5), 0.05, [1.0, 1.5], jd.GradientFlow(horizon)).point

    covariance = build_model_covariance(0.5)
    velocity = -compute_gradient(
        solve_scipy_flow(covariance, 0.05, [1.0, 1.5], 7.0), covariance, 0.05
    )
    np.testing.assert_allclose(jax.jit(jax.jacfwd(compute_point))(7.0), velocity, rtol=1e-5)


def test_second_derivatives_of_a_minimum():
    # The minimum of mu (z - 1)^2 / 2 + z^2 / 2 is mu / (1 + mu).
    problem = jd.Objective(lambda z: (z[0] - 1) ** 2 / 2, lambda z: z[0] ** 2 / 2)
    second = jax.hessian(lambda mu: jd.homotopy(problem, mu, [3.0]).point[0])(0.5)
    assert second == pytest.approx(-2 / 1.5**3)


CHAIN = jd.Objective(
    lambda z: jnp.sum((z - 1) ** 2), lambda z: jnp.sum((z[1:] * z[:-1]) ** 2), size=12
)
WIDE_START = np.linspace(-0.9, 1.3, 12)


@pytest.mark.parametrize(
    "method",
    [
        lambda size: jd.HeavyBall(jd.Curvature(size), steps=1100),
        lambda size: jd.GradientFlow(4 * size, solver=jd.Rodas3(), rtol=1e-7, max_steps=1000),
    ],
    ids=["hbgd", "horizon"],
)
@pytest.mark.slow
def test_many_parameters_are_differentiated_from_checkpoints(method):
    @jax.jit
    def compute_loss(z):
        return jnp.sum(jnp.sin(jd.homotopy(CHAIN, z[:2], z[3:], method(z[2] / 50)).point))

    runs = np.array([[0.3, 0.1, 0.2, *WIDE_START], [0.2, 0.05, 0.4, *-WIDE_START]])
    runs = np.vstack([runs, [0.3, 0.1, 0.2, *np.full(12, np.nan)]])
    actual = jax.jit(jax.grad(lambda runs: jax.vmap(compute_loss)(runs).sum()))(runs)
    for parameters, gradient in zip(runs[:2], actual, strict=False):
        np.testing.assert_allclose(
            gradient, compute_differences(compute_loss, parameters), rtol=1e-4, atol=1e-6
        )
    assert not actual[2].any()


def test_failed_runs_leave_shared_gradients_unchanged():
    def compute_total_loss(shared, starts, used):
        def compute_loss(start):
            method = jd.GradientDescent(shared[2], steps=40)
            solution = jd.homotopy(jd.Bivariate(shared[3]), shared[:2], start, method)
            return solution.point.sum() + solution.value + solution.distance, solution.outcome

        losses, outcomes = jax.vmap(compute_loss)(starts)
        return jnp.where(used, losses, 0).sum(), outcomes

    shared = np.array([0.2, 0.05, 0.1, 0.5])
    gradient = jax.jit(jax.grad(compute_total_loss, has_aux=True))
    valid_starts = np.array([[0.3, 0.9], [1.0, -0.2], [0.1, 0.1], [0.2, 0.5]])
    failing_starts = np.array([*valid_starts[:2], [300, 900], [np.nan, 0]])
    expected, _ = gradient(shared, valid_starts, np.array([True, True, False, False]))
    actual, outcomes = gradient(shared, failing_starts, np.ones(4, bool))
    assert outcomes[2:].tolist() == [jd.Outcome.DIVERGED, jd.Outcome.INVALID]
    assert np.abs(expected).min() > 1e-3
    np.testing.assert_array_equal(actual, expected)


def test_a_gradient_in_float32():
    def compute_point(z):
        method = METHODS["hbgd"](z[3], z[4])
        return jd.homotopy(jd.Bivariate(z[0]), z[1:3], z[5:], method, dtype="float32").point

    with jax.enable_x64(False):
        actual = jax.jit(jax.jacrev(compute_point))(PARAMETERS[0])
    expected = compute_differences(make_bivariate_run("hbgd"), PARAMETERS[0])[:2]
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5)
