import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, optimize

import jaxdag as jd
from tests import sem_oracles

NODES = 4
COVARIANCES = np.array([sem_oracles.draw_covariance(NODES, seed) for seed in range(8)])
EMPTY = np.zeros((NODES, NODES))


def sum_squared_walks(weights):
    """Return a user-defined h: the weight of the closed walks of two to four steps."""
    squares = weights * weights
    return sum(jnp.trace(jnp.linalg.matrix_power(squares, k)) for k in (2, 3, 4))


@pytest.mark.parametrize("name", ["logdet", "expm"])
def test_it_ends_where_the_minimum_norm_subgradient_is_zero(name):
    l1, schedule = 0.05, [1, 0.1]
    solution = jd.solve(jd.LinearSEM(COVARIANCES, name, l1=l1), schedule, EMPTY, jd.ADMM())
    assert (solution.outcome == jd.Outcome.UNRANKED).all()
    for weights, covariance in zip(solution.point, COVARIANCES, strict=True):
        smooth = (
            sem_oracles.compute_gradient(name, weights, covariance, schedule[-1]) / schedule[-1]
        )
        np.testing.assert_allclose(
            smooth[weights != 0], -l1 * np.sign(weights[weights != 0]), atol=1e-6
        )
        assert (abs(smooth[weights == 0]) <= l1 + 1e-6).all()


def test_with_an_h_of_the_users_scipy_cannot_lower_its_end():
    covariance, mu, off_diagonal = COVARIANCES[0], 0.05, 1 - np.eye(NODES)

    def g(entries):
        weights = entries.reshape(NODES, NODES) * off_diagonal
        residuals = np.eye(NODES) - weights
        cycles = sum(np.trace(np.linalg.matrix_power(weights**2, k)) for k in (2, 3, 4))
        return mu * np.trace(residuals.T @ covariance @ residuals) / 2 + cycles

    problem = jd.LinearSEM(covariance, sum_squared_walks, search=False)
    end = jd.solve(problem, mu, EMPTY, jd.ADMM()).point[0]
    refined = optimize.minimize(g, end.ravel(), tol=1e-12)
    np.testing.assert_allclose(end.ravel(), refined.x, atol=1e-5)


@given(
    seed=st.integers(0, 999),
    size=st.sampled_from([0.1, 3, 1e4]),
    mu=st.sampled_from([1e-6, 1, 1e4]),
    steps=st.integers(1, 30),
)
def test_it_stays_in_the_domain_from_any_start(seed, size, mu, steps):
    starts = size * np.random.default_rng(seed).normal(size=COVARIANCES.shape)
    solution = jd.solve(jd.LinearSEM(COVARIANCES, l1=0.05), mu, starts, jd.ADMM(steps=steps))
    assert (solution.outcome == jd.Outcome.UNRANKED).all()
    assert abs(np.linalg.eigvals(solution.point**2)).max() < 1


def test_with_a_nonsmooth_h_it_ends_in_minima_and_a_homotopy_picks_the_best():
    def sum_absolute_walks(weights):
        return jnp.trace(jax.scipy.linalg.expm(abs(weights))) - NODES

    truth = jd.graphs.erdos_renyi(NODES, 1, seed=0)
    problem = jd.LinearSEM.from_weights(truth, sum_absolute_walks)
    starts = np.random.default_rng(0).uniform(-2, 2, (6, NODES, NODES))
    end_points = jd.solve(problem, [0.01] * 3, starts, jd.ADMM(steps=300)).point
    for weights in end_points:
        fit = problem.covariance @ (weights - np.eye(NODES))
        bound = linalg.expm(abs(weights)).T / 0.01
        excess = np.where(
            abs(weights) < 1e-7, abs(fit) - bound, abs(fit + bound * np.sign(weights))
        )
        assert excess.max() < 1e-4
    decreasing = jd.solve(problem, [1, 0.1, 0.01], starts, jd.ADMM(steps=300))
    assert (decreasing.metrics["shd"] == 0).all()


def test_with_expm_it_recovers_from_huge_starts():
    truth = jd.graphs.erdos_renyi(NODES, 1, seed=0)
    sizes = np.array([10, 100, 1e4, 1e8])[:, None, None]
    starts = sizes * np.random.default_rng(0).uniform(-2, 2, (4, NODES, NODES))
    problem = jd.LinearSEM.from_weights(truth, "expm")
    end_points = jd.solve(problem, [1, 0.1, 0.001], starts, jd.ADMM(steps=300)).point
    np.testing.assert_allclose(end_points, [truth] * 4, atol=0.01)


def test_the_state_persists_across_stages():
    problem = jd.LinearSEM(COVARIANCES, l1=0.05)
    one_stage = jd.solve(problem, 0.1, EMPTY, jd.ADMM(steps=12))
    three_stages = jd.solve(problem, [0.1] * 3, EMPTY, jd.ADMM(steps=4))
    np.testing.assert_allclose(three_stages.point, one_stage.point, atol=1e-12)


@pytest.mark.parametrize(
    "problem", [jd.Bivariate(0.5), jd.LinearSEM([[1, 2], [2, 5]], loss="likelihood-ev")]
)
def test_it_rejects_other_losses_by_name(problem):
    with pytest.raises(ValueError, match=r"ADMM needs .* least-squares"):
        jd.solve(problem, 0.1, np.zeros(problem.shape), jd.ADMM(steps=5))


def test_it_rejects_a_schedule_that_changes_the_function():
    learner = jd.Learner(jd.schedules.AugmentedLagrangian(), jd.ADMM(steps=5))
    with pytest.raises(ValueError, match=r"ADMM cannot follow .* AugmentedLagrangian"):
        jd.solve(jd.LinearSEM(COVARIANCES, l1=0.05), learner)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"damping": 0}, "damping"),
        ({"sweeps": 0}, "sweeps"),
        ({"balance": 1}, "Give it steps"),
        ({"restarts": 1}, "restarts=1 doubles a fixed budget"),
        ({"restarts": 11, "steps": 5}, "restarts must be one integer from 0 to 10"),
    ],
)
def test_bad_settings_raise(settings, cause):
    with pytest.raises(ValueError, match=cause):
        jd.ADMM(**settings)


class RestartIfCorrelated(jd.ADMM):
    def needs_restart(self, stage, point, carry, attempt):
        return stage.problem.covariance[0, 1] > 0


RESTARTING, MUS = RestartIfCorrelated(steps=[2, 3], restarts=2), [1.0, 0.1]
QUADRUPLED = jd.ADMM(steps=[8, 12])


def test_only_selected_runs_restart_with_doubled_steps():
    problem, is_selected = jd.LinearSEM(COVARIANCES, search=False), COVARIANCES[:, 0, 1] > 0
    assert 0 < is_selected.sum() < len(COVARIANCES)
    actual = jd.solve(problem, MUS, EMPTY, RESTARTING, keep_stages=True)
    plain = jd.ADMM(steps=np.where(is_selected[:, None], [8, 12], [2, 3]))
    expected = jd.solve(problem, MUS, EMPTY, plain, keep_stages=True)
    np.testing.assert_allclose(actual.point, expected.point, atol=1e-10)
    np.testing.assert_allclose(actual.stages, expected.stages, atol=1e-10)
    np.testing.assert_array_equal(actual.steps, np.where(is_selected, 5 + 10 + 20, 5))


@pytest.mark.slow
def test_trajectory_and_gradient_follow_the_last_attempt():
    problem = jd.LinearSEM([[1.0, 2.0], [2.0, 5.0]], search=False)
    start = np.zeros((2, 2))
    actual, expected = (jd.trajectory(problem, MUS, start, m) for m in (RESTARTING, QUADRUPLED))
    np.testing.assert_allclose(actual.point, expected.point, atol=1e-10)
    np.testing.assert_array_equal(actual.stage, expected.stage)

    def compute_weight(mus):
        return jd.homotopy(problem, mus, start, RESTARTING).point[0, 1]

    with jax.enable_x64(True):
        gradient = jax.grad(compute_weight)(jnp.array(MUS))
    mus = np.add(MUS, [[0, 1e-6], [0, -1e-6]])
    above, below = (jd.trajectory(problem, mu, start, QUADRUPLED).point[-1, 0, 1] for mu in mus)
    assert gradient[1] == pytest.approx((above - below) / 2e-6, rel=1e-4)
