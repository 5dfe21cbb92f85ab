import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import jaxdag as jd
from jaxdag.problems.sem.acyclicity import logdet
from jaxdag.problems.sem.losses import LOSSES
from tests import sem_oracles as oracle

COVARIANCE, ZEROS = oracle.draw_covariance(4, 0), np.zeros((4, 4))
ONE_STEP = jd.GradientDescent(0.1, steps=1)


def compute_reference_loss(name, weights, covariance):
    residuals = np.eye(len(weights)) - weights
    variances = np.diag(residuals.T @ covariance @ residuals)
    volume = np.linalg.slogdet(residuals)[1]
    return {
        "least-squares": variances.sum() / 2,
        "likelihood-ev": len(weights) / 2 * np.log(variances.sum()) - volume,
        "likelihood-nv": np.log(variances).sum() / 2 - volume,
    }[name]


@pytest.mark.x64
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_and_its_gradient_match_the_formula(name):
    weights = np.random.default_rng(1).uniform(-1.5, 1.5, (4, 4))
    value, gradient = jax.jit(jax.value_and_grad(LOSSES[name]))(weights, COVARIANCE)
    expected = optimize.approx_fprime(
        weights.ravel(), lambda w: compute_reference_loss(name, w.reshape(4, 4), COVARIANCE)
    )
    assert float(value) == pytest.approx(
        compute_reference_loss(name, weights, COVARIANCE), rel=1e-12
    )
    np.testing.assert_allclose(gradient.ravel(), expected, atol=1e-5)


@pytest.mark.x64
@pytest.mark.parametrize("nodes", [29, 59])
def test_logdet_has_lapacks_value_and_two_derivatives(nodes):
    squares, change = np.random.default_rng(0).uniform(0, 1.2 / nodes, (2, nodes, nodes))

    def compute_lapack_logdet(squares, s):
        return nodes * jnp.log(s) - jnp.linalg.slogdet(s * jnp.eye(nodes) - squares)[1]

    def compute_derivatives(function):
        first = jax.value_and_grad(function, (0, 1))
        return jax.jit(lambda s: jax.tree.leaves(jax.jvp(first, (squares, s), (change, 0.3))))

    actual = compute_derivatives(logdet)
    for result, expected in zip(
        actual(0.7), compute_derivatives(compute_lapack_logdet)(0.7), strict=True
    ):
        np.testing.assert_allclose(result, expected, rtol=1e-9, atol=1e-10)
    assert all(np.isnan(leaf).all() for leaf in actual(0.5))


def test_the_users_loss_and_h_are_read_anew_at_each_call():
    target = np.full((4, 4), 0.5)
    problem = jd.LinearSEM(
        COVARIANCE, lambda W: (W * target).sum(), loss=lambda W, S: (W * S).sum(), diagonal=True
    )
    for _ in range(2):
        target += 1
        solution = jd.solve(problem, 2.0, ZEROS, ONE_STEP)
        np.testing.assert_allclose(solution.point[0], -0.1 * (2 * COVARIANCE + target))
        assert solution.outcome == jd.Outcome.UNRANKED and np.isnan(solution.distance)


def test_a_few_rows_on_many_nodes_take_numpys_steps_with_each_stages_s():
    rows = np.random.default_rng(0).normal(size=(10, 40))
    problem = jd.LinearSEM.from_data(rows, s=[1, 0.7])
    solution = jd.solve(problem, [0.5, 0.1], np.zeros((40, 40)), ONE_STEP)
    covariance, identity, weights = np.cov(rows.T, bias=True), np.eye(40), np.zeros((40, 40))
    for mu, s in (0.5, 1), (0.1, 0.7):
        gradient = mu * covariance @ (weights - identity)
        gradient += 2 * weights * np.linalg.inv(s * identity - weights**2).T
        weights -= 0.1 * gradient * (1 - identity)
    np.testing.assert_allclose(solution.point[0], weights, atol=1e-13)
    assert solution.outcome == jd.Outcome.UNRANKED


def solve_with(**settings):
    return jd.solve(jd.LinearSEM(COVARIANCE, **settings), 1.0, ZEROS, ONE_STEP)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: solve_with(l1=-0.1), "l1 must be"),
        (lambda: solve_with(s=0), "s must be"),
        (lambda: solve_with(truth=1 - np.eye(4)), "truth must be a DAG"),
        (lambda: solve_with(truth=np.zeros((3, 3))), "truth must have shape"),
        (lambda: solve_with(loss=lambda W, S: W), "loss must return one number"),
        (lambda: solve_with(acyclicity=lambda W: W[0]), "acyclicity must return one number"),
        (lambda: solve_with(loss="huber"), "unknown loss"),
        (lambda: jd.LinearSEM(np.eye(201)), "at most 200 nodes"),
        (
            lambda: jd.solve(jd.LinearSEM(np.eye(33)), 1.0, np.zeros((33, 33)), jd.GradientFlow()),
            "Hessian.*ADMM",
        ),
    ],
)
def test_bad_settings_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
