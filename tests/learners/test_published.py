from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdag as jd
from tests.learners import loops


def test_dagma_follows_a_numpy_loop_through_backtracking_retries_and_early_ends():
    # A high rate makes runs leave the domain, at different steps.
    covariances, events = np.array([loops.sample_covariance(4, seed) for seed in range(6)]), set()
    rates, settings = np.array([0.02, 0.02, 0.3, 0.3, 0.6, 0.9]), (60, 10, 1e-2)
    expected = [
        loops.run_dagma(S, 0.03, rate, *settings, events)
        for S, rate in zip(covariances, rates, strict=True)
    ]
    method = jd.GuardedAdam(rates[:, None], steps=60, check_every=10, rtol=1e-2)
    solution = jd.solve(jd.LinearSEM(covariances), replace(jd.learners.dagma(), method=method))
    assert events == {"backtrack", "retry", "early end"}
    np.testing.assert_allclose(solution.point, expected, atol=1e-3)  # such rates amplify rounding


def test_notears_ends_where_scipy_does_and_on_exact_zeros():
    covariances = np.array([loops.sample_covariance(5, seed) for seed in range(4)])
    solution = jd.solve(jd.LinearSEM(covariances), jd.learners.notears())
    expected = np.array([loops.run_notears(S, 0.1) for S in covariances])
    np.testing.assert_allclose(solution.point, expected, atol=0.02)
    assert (solution.point == 0)[expected == 0].mean() > 0.9
    assert (solution.outcome == jd.Outcome.UNRANKED).all()


@pytest.mark.x64
@pytest.mark.parametrize(("equal_variances", "l1"), [(True, 0.02), (False, 0.002)])
def test_golem_follows_a_plain_optax_loop(equal_variances, l1):
    S, eye, steps = loops.sample_covariance(4, 0), np.eye(4), 300

    def compute_smooth_part(W):
        W = W * (1 - eye)
        variances = jnp.diag((eye - W).T @ S @ (eye - W))
        loss = 2 * jnp.log(variances.sum()) if equal_variances else jnp.log(variances).sum() / 2
        return loss - jnp.linalg.slogdet(eye - W)[1] + 5 * jnp.trace(jax.scipy.linalg.expm(W * W))

    adam = optax.adam(1e-3)

    def step(_, carry):
        W, state = carry
        change, state = adam.update(jax.grad(compute_smooth_part)(W) + l1 * jnp.sign(W), state)
        return W + change, state

    expected, _ = jax.lax.fori_loop(0, steps, step, (0 * eye, adam.init(0 * eye)))
    golem = jd.learners.golem(equal_variances)
    assert golem.method.steps == 100_000
    truncated = replace(golem, method=replace(golem.method, steps=steps), start=None)
    np.testing.assert_allclose(jd.solve(jd.LinearSEM(S), truncated).point[0], expected, atol=1e-5)
