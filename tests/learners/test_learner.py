from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

import jaxdag as jd

PAIR = jd.LinearSEM([[1, 2], [2, 5]])


def compute_zero_h(weights):
    return 0 * weights.sum()


@pytest.mark.x64
def test_a_learner_overrides_the_problem_stage_by_stage_in_every_api_function():
    # With no h, each weight is a lasso of its own: (2 - l1) over the variance of its source.
    learner = jd.Learner([1, 1], jd.GradientDescent(0.1), acyclicity=compute_zero_h, l1=[3, 0.5])
    problem, end = PAIR, [[0, 1.5], [0.3, 0]]
    stages = jd.solve(problem, learner, keep_stages=True).stages[0]
    np.testing.assert_allclose(stages, [np.zeros((2, 2)), end], atol=1e-6)
    np.testing.assert_allclose(jd.homotopy(problem, learner).point, end, atol=1e-6)
    np.testing.assert_allclose(jd.trajectory(problem, learner).point[-1], end, atol=1e-6)


def test_given_starts_override_the_learners_own():
    learner_start, explicit_start = [[0, 0.1], [0.2, 0]], [[0, 0.3], [0.4, 0]]
    learner = jd.Learner(1, jd.GradientDescent(0.1, steps=0), l1=0.1, start=learner_start)
    assert jd.solve(PAIR, learner).point[0].tolist() == learner_start
    assert jd.solve(PAIR, learner, explicit_start).point[0].tolist() == explicit_start


def test_a_sweep_takes_grids_in_a_learner():
    # An L1 above every covariance keeps the graph empty, and so does a rate that is too small.
    method = jd.Optax.named("adam", jd.Grid([1e-6, 0.02]), steps=300)
    learner = jd.Learner([1, 0.01], method, l1=jd.Grid([0.01, 100]))
    result = jd.sweep(jd.LinearSEM.from_weights([[0, 2], [0, 0]]), learner, runs=2)
    assert result["mean_shd"].transpose("l1", "step_size").values.tolist() == [[1, 0], [1, 1]]


class HalvingSchedule(jd.schedules.Steering):
    """Halves mu and repeats the stage until the point is within 0.1 of the origin."""

    REPEATS = True

    def init(self, stage, point):
        return jnp.ones_like(stage.mu)

    def adjust(self, memory, stage, method):
        return stage._replace(mu=memory * stage.mu), method

    def review(self, memory, stage, end, status):
        return jd.schedules.Review(memory / 2, stage.problem.unpack(end)[0] > 0.1, False)


@pytest.mark.x64
def test_a_users_schedule_keeps_a_state_for_each_run():
    # g = mu (x - 1)^2 + x^2 has its minimum at mu / (1 + mu). One step halves the distance to it.
    problem = jd.Objective(lambda z: (z[0] - 1) ** 2, lambda z: z[0] ** 2)
    method, first = jd.GradientDescent(jd.Curvature(0.5), steps=40), np.geomspace(0.01, 100, 3000)
    halvings = np.maximum(0, np.ceil(np.log2(9 * first)))
    last = first / 2**halvings
    solution = jd.solve(problem, HalvingSchedule(first[:, None]), [0.0], method)
    np.testing.assert_allclose(solution.point[:, 0], last / (1 + last), rtol=1e-6)
    np.testing.assert_array_equal(solution.steps, 40 * (halvings + 1))
    path = jd.trajectory(problem, HalvingSchedule(first[-1]), [0.0], method)
    np.testing.assert_allclose(path.point[-1], solution.point[-1])


def test_a_steered_run_is_classified_at_its_adjusted_stage():
    # The two DAGs have the weights a and a / (1 + a^2). At mu = 1, g's minimum is near neither.
    schedule, starts = jd.schedules.AugmentedLagrangian([[1], [1e-6]]), [[1, 0], [0.02, 0.4]]
    solution = jd.solve(jd.Bivariate(0.5), schedule, starts, jd.OrthantLBFGS())
    assert solution.outcome.tolist() == [jd.Outcome.GLOBAL, jd.Outcome.SPURIOUS]
    np.testing.assert_allclose(solution.limit, [[0.5, 0], [0, 0.4]], atol=2e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jd.solve(PAIR, 0.1), "starts are missing"),
        (lambda: jd.solve(PAIR, jd.learners.golem(), None, jd.HeavyBall()), "its own method"),
        (lambda: jd.solve(jd.Bivariate(0.5), jd.learners.dagma()), "Bivariate does not have"),
        (lambda: jd.solve(PAIR, replace(jd.learners.dagma(), schedule=[1, 0.1])), "s has shape"),
        (lambda: jd.learners.notears(l1=-1), "l1 must be"),
        (lambda: jd.Learner(1, "adam"), "method must be"),
        (lambda: jd.tune(PAIR, jd.learners.golem()), "needs a known optimum"),
    ],
)
def test_an_invalid_call_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_changed_learner_loses_its_published_name():
    assert jd.learners.dagma(0.02).label == {"name": "dagma", "l1": 0.02, "threshold": 0.3}
    assert replace(jd.learners.dagma(), loss="likelihood-ev").label is None
