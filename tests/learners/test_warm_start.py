"""A learner that starts from another's result equals two calls of `solve`, in all API functions."""

import pickle
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdag as jd
from jaxdag.engine.job import make_job
from jaxdag.storage import tuned
from jaxdag.tracing.traced_function import compute_fingerprint
from tests.learners import loops

COVARIANCES = np.array([loops.sample_covariance(3, seed) for seed in range(3)])
GRAPHS = jd.ErdosRenyi(3, 1, samples=100)
FIRST = jd.Learner(
    [1, 0.5, 0.2], jd.GradientDescent(0.01, steps=20), acyclicity="expm", l1=[0.3, 0.2, 0.1]
)
SECOND = jd.Learner([0.5, 0.1], jd.HeavyBall(0.005, 0.5, steps=7), loss="likelihood-ev")
CHAIN = replace(SECOND, start=FIRST)


def solve_in_sequence(problem, *learners):
    """Return the last end point and the total steps of one `solve` per learner."""
    point, steps = None, 0
    for learner in learners:
        solution = jd.solve(problem, learner, point)
        point, steps = solution.point, steps + solution.steps
    return point, steps


def test_nested_learners_equal_separate_solves_and_count_all_steps():
    def compute_ridge_loss(weights, covariance):
        residuals = jnp.eye(3) - weights
        return jnp.trace(residuals.T @ covariance @ residuals) + (np.tri(3) * weights**2).sum()

    schedule = np.geomspace(1, 0.5, 70)  # longer than the padded schedule of the last learner
    zeroth = jd.Learner(
        schedule, jd.GradientDescent(0.002, steps=1), loss=compute_ridge_loss, diagonal=True
    )
    problem = jd.LinearSEM(COVARIANCES)
    solution = jd.solve(problem, replace(SECOND, start=replace(FIRST, start=zeroth)))
    expected, _ = solve_in_sequence(problem, zeroth, FIRST, SECOND)
    np.testing.assert_allclose(solution.point, expected, atol=1e-12)
    assert solution.steps.tolist() == [70 + 3 * 20 + 2 * 7] * 3


def compute_product_loss(weights, covariance):
    return jnp.sum((covariance @ weights - covariance) ** 2) / 100


def test_a_job_with_a_users_loss_is_unpickled_as_on_a_dask_worker():
    first = replace(FIRST, loss=compute_product_loss)
    for learner in (first, replace(SECOND, start=first)):
        job = make_job(jd.LinearSEM(COVARIANCES), learner, None, None, None, np.dtype(float))
        assert (
            compute_fingerprint(pickle.loads(pickle.dumps(job)))
            == compute_fingerprint(job)
            is not None
        )


def test_explicit_starts_replace_the_start_learner():
    problem, start = jd.LinearSEM(COVARIANCES), 0.1 * np.tri(3, k=-1)
    expected = jd.solve(problem, SECOND, start).point
    np.testing.assert_array_equal(jd.solve(problem, CHAIN, start).point, expected)


def test_a_failed_start_learner_fails_only_its_own_run():
    method = jd.GradientDescent(np.array([[0.01], [50.0], [0.01]]), steps=20)
    problem = jd.LinearSEM(COVARIANCES)
    solution = jd.solve(problem, replace(SECOND, start=replace(FIRST, method=method)))
    assert (solution.outcome == jd.Outcome.DIVERGED).tolist() == [False, True, False]
    assert np.isnan(solution.metrics["edges"]).tolist() == [False, True, False]
    assert solution.steps[1] < 20


@pytest.mark.x64
def test_a_single_run_passes_through_both_learners_and_is_differentiable():
    problem = jd.LinearSEM(COVARIANCES[0])
    path = jd.trajectory(problem, CHAIN)
    assert np.unique(path.stage).tolist() == [0, 1, 2, 3, 4]
    assert [path.mu[path.stage == stage][0] for stage in range(5)] == [1, 0.5, 0.2, 0.5, 0.1]
    np.testing.assert_allclose(path.point[-1], solve_in_sequence(problem, FIRST, SECOND)[0][0])

    @jax.jit
    def compute_weight(step_size):
        first = replace(FIRST, method=jd.GradientDescent(step_size, steps=20))
        return jd.homotopy(problem, replace(SECOND, start=first)).point.sum()

    value, derivative = jax.jvp(compute_weight, (0.01,), (1.0,))
    np.testing.assert_allclose(value, path.point[-1].sum())
    expected = (compute_weight(0.01 + 1e-7) - compute_weight(0.01 - 1e-7)) / 2e-7
    np.testing.assert_allclose(derivative, expected, rtol=1e-4)


def test_a_sweep_varies_the_start_learner_and_is_replayed_and_extended(tmp_path):
    first = replace(FIRST, schedule=jd.Grid([1, 0.3]), l1=jd.Grid([0.1, 0.4]))
    learner, path = replace(SECOND, start=first, l1=jd.Grid([0.05])), tmp_path / "chain.nc"
    result = jd.sweep(GRAPHS, learner, runs=2, out=path)
    assert set(result["mean_shd"].dims) == {"l1", "start_mu", "start_l1"}
    run = jd.replay(path, 1, start_mu=0.3, start_l1=0.4)
    expected, steps = solve_in_sequence(
        jd.LinearSEM(run.problem.covariance),
        replace(FIRST, schedule=0.3, l1=0.4),
        replace(SECOND, l1=0.05),
    )
    np.testing.assert_allclose(run.solution.point, expected[0], atol=1e-12)
    again = jd.solve(run.problem, run.schedule, run.start, run.method)
    np.testing.assert_allclose(again.point, expected, atol=1e-12)
    overridden = jd.replay(path, 1, schedule=learner, start_mu=0.3, start_l1=0.4)
    np.testing.assert_allclose(overridden.solution.point, expected[0], atol=1e-12)
    extended = jd.sweep(**jd.read_study(path, runs=3), out=path)
    assert (extended["mean_steps"] == steps[0]).all()
    with pytest.raises(ValueError, match="warm_start"):
        jd.sweep(GRAPHS, replace(learner, start=replace(first, s=2)), runs=4, out=path)


@pytest.mark.parametrize("problem", [GRAPHS, jd.LinearSEM(COVARIANCES[0])])
def test_a_replacement_learner_keeps_its_start_learner_in_the_study_of_a_result(problem):
    stored = jd.sweep(problem, SECOND, runs=2)
    actual = jd.sweep(**jd.read_study(stored, schedule=CHAIN))
    expected = jd.sweep(problem, CHAIN, runs=2)
    assert actual["mean_steps"] == 74
    assert actual["mean_score"] == expected["mean_score"]


def test_a_comparison_replays_a_chain():
    result = jd.compare(GRAPHS, {"cold": SECOND, "warm": CHAIN}, runs=2)
    assert result["mean_steps"].values.tolist() == [14, 74]
    run = jd.replay(result, 0, contender="warm")
    expected, _ = solve_in_sequence(jd.LinearSEM(run.problem.covariance), FIRST, SECOND)
    np.testing.assert_allclose(run.solution.point, expected[0], atol=1e-12)


def test_fit_hides_forbidden_edges_from_the_start_learner():
    rows = jd.graphs.simulate([[0, 1.5, 0], [0, 0, 1.5], [0, 0, 0]], 500, seed=0)
    first = jd.Learner([1, 0.1, 0.01], jd.Optax.named("adam", 0.02, steps=300), l1=0.05)
    learner = jd.Learner(1, jd.GradientDescent(0.01, steps=0), start=first)
    expected = jd.fit(rows, learner=first, forbidden=[(0, 1)]).adjacency
    assert expected.any() and not expected[0, 1]
    actual = jd.fit(rows, learner=learner, forbidden=[(0, 1)]).adjacency
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("gradient", ["exact", "smoothed"])
def test_tune_keeps_the_start_learner(gradient, tmp_path):
    learner = replace(CHAIN, l1=0.05)
    result = jd.tune(GRAPHS, learner, gradient=gradient, iterations=2, batch=8, runs=10)
    assert result.learner.start is FIRST
    assert result.before["mean_steps"] == 74
    result.save(tmp_path / "tuned.json")
    assert jd.load_tuned(tmp_path / "tuned.json").learner.start.acyclicity == "expm"


def test_tuned_and_study_files_hold_nested_learners(tmp_path):
    learner = replace(SECOND, start=jd.learners.golem(equal_variances=False))
    tuned.save_tuned(tuned.serialize_learner(learner), tmp_path / "chain.json", overwrite=False)
    study = tmp_path / "study.toml"
    study.write_text('problem = {nodes = 3}\nlearner = {name = "dagma", start = "chain.json"}')
    loaded = jd.read_study(study)["schedule"].start
    assert tuned.serialize_learner(loaded) == tuned.serialize_learner(learner)
    assert (loaded.start.loss, loaded.start.start.loss) == ("likelihood-nv", "likelihood-ev")


def test_golem_with_free_variances_starts_from_the_published_golem_with_equal_ones():
    start = jd.learners.golem(equal_variances=False, l1=0.5).start
    assert (start.loss, start.l1, start.method.steps) == ("likelihood-ev", 0.02, 100_000)
    assert start.start is None


@pytest.mark.slow
def test_golem_with_free_variances_equals_the_published_two_runs():
    truths = [jd.graphs.erdos_renyi(6, 2, seed=seed) for seed in range(2)]
    tables = [jd.graphs.simulate(w, 1000, seed=1, noise_scale=np.linspace(1, 2, 6)) for w in truths]
    problem = jd.LinearSEM([np.cov(rows.T, bias=True) for rows in tables], l1=0.003)
    learner = jd.learners.golem(equal_variances=False)
    start = jd.solve(jd.LinearSEM(problem.covariance), jd.learners.golem()).point
    solution = jd.solve(problem, learner)
    np.testing.assert_allclose(solution.point, jd.solve(problem, learner, start).point, atol=0.02)
    assert solution.steps.tolist() == [200_000] * 2
