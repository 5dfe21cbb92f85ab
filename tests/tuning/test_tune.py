import json

import numpy as np
import optax
import pytest
from scipy.optimize import minimize_scalar

import jaxdag as jd

PROBLEM, STARTS = jd.Bivariate(jd.Uniform(0.5, 2)), jd.Uniform(-2, 2)
SCHEDULE = jd.schedules.geometric(0.3, 0.6, 10)


def build_heavy_ball(momentum=0.5, scale=1.0):
    return jd.HeavyBall(jd.Curvature(scale), np.broadcast_to(momentum, 10), steps=100)


def compute_numpy_distance(schedule, momentum, runs=20_000):
    """Return the mean distance of the benchmark task, computed in NumPy."""
    rng = np.random.default_rng(7)
    a, (x, y) = rng.uniform(0.5, 2, runs), rng.uniform(-2, 2, (2, runs))
    for mu, beta in zip(schedule, momentum, strict=True):
        u = v = 0
        for _ in range(100):
            size = 1 / (mu * (a * a + 1) + np.maximum(3 * a * a, 1.5 * (x * x + y * y)))
            u = beta * u - size * (mu * (x - a) + x * y * y)
            v = beta * v - size * (mu * ((a * a + 1) * y - a) + y * x * x)
            x, y = x + u, y + v
    return np.hypot(x - a, y).mean()


@pytest.fixture(scope="module")
def tuned():
    return jd.tune(PROBLEM, SCHEDULE, STARTS, build_heavy_ball(), runs=20_000)


def test_heavy_ball_reaches_its_target(tuned):
    distance = compute_numpy_distance(tuned.schedule, tuned.method.momentum)
    assert tuned.improved and distance < 0.00025
    assert tuned.loss_after.mean == pytest.approx(distance, rel=0.05)
    assert tuned.loss_after.low < tuned.loss_after.mean < tuned.loss_after.high
    assert float(tuned.after["mean_distance"]) == pytest.approx(distance, rel=0.05)
    initial = compute_numpy_distance(SCHEDULE, np.full(10, 0.5))
    assert float(tuned.before["mean_distance"]) == pytest.approx(initial, rel=0.03)
    assert tuned.history.shape == (500,) and tuned.history[0] == pytest.approx(initial, rel=0.15)


def test_a_saved_result_loads_exactly(tuned, tmp_path):
    tuned.save(tmp_path / "tuned.json")
    schedule, method = jd.load_tuned(tmp_path / "tuned.json")
    np.testing.assert_array_equal(schedule, tuned.schedule)
    np.testing.assert_array_equal(method.momentum, tuned.method.momentum)
    assert (method.steps, method.step_size.scale) == (100, 1.0)
    record = json.loads((tmp_path / "tuned.json").read_text())["record"]
    assert record["problem"]["a"] == {"name": "uniform", "low": 0.5, "high": 2.0}


def test_the_plot_shows_the_loss_and_each_tuned_number(tuned):
    loss, mu, momentum = jd.plot_tuning(tuned).axes
    np.testing.assert_array_equal(loss.lines[0].get_ydata(), tuned.history)
    np.testing.assert_allclose(mu.lines[0].get_ydata(), SCHEDULE)
    np.testing.assert_array_equal(momentum.lines[1].get_ydata(), tuned.method.momentum)


def test_an_excessive_learning_rate_returns_the_input(tuned):
    retuned = jd.tune(
        PROBLEM, tuned.schedule, STARTS, tuned.method, iterations=3, learning_rate=30, runs=2000
    )
    assert not retuned.improved and retuned.loss_after == retuned.loss_before
    assert retuned.schedule is tuned.schedule and retuned.method is tuned.method


def test_the_result_depends_on_the_seed_and_not_on_the_threads():
    one, two, other = (
        jd.tune(
            PROBLEM, SCHEDULE, STARTS, build_heavy_ball(), iterations=5, runs=500, **options
        ).schedule
        for options in ({"threads": 1}, {"threads": 2}, {"seed": 1})
    )
    np.testing.assert_array_equal(one, two)
    assert (one != other).all()


def test_tuning_tolerates_diverging_runs():
    result = jd.tune(
        PROBLEM, SCHEDULE, STARTS, build_heavy_ball(scale=6.0), iterations=60, runs=2000
    )
    before, after = (s["count"].sel(outcome="diverged") for s in (result.before, result.after))
    assert 0 < before < 2000 and after <= before
    assert np.isfinite(result.history).all() and result.loss_after.mean <= result.loss_before.mean


def test_a_users_loss_over_a_grid_finds_the_closed_form_optimum():
    # On the axis y = 0, a step against mu f + h moves x to mu size a.
    def loss(solution, problem):
        return (solution.stages[0, 0] - 1) ** 2

    a = np.array([0.5, 2.0])
    method = jd.GradientDescent(0.1, steps=1)
    result = jd.tune(
        jd.Bivariate(jd.Grid(a)), 1.0, [0, 0], method, loss=loss, iterations=150, batch=2, runs=100
    )
    best = minimize_scalar(lambda mu: np.mean((0.1 * mu * a - 1) ** 2)).x
    assert result.schedule == pytest.approx([best], rel=0.01)
    assert result.after["mean_distance"].dims == ("a",)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": None}, "needs a method with a budget"),
        ({"method": jd.GradientDescent(tol=1e-3)}, "needs a method with a budget"),
        ({"over": ["horizon"]}, "over must list some of mu, step_size, momentum"),
        ({"over": "mu,stepsize"}, "Did you mean 'step_size'"),
        ({"loss": "distnace"}, "Did you mean 'distance'"),
        ({"loss": lambda solution: 0}, "loss must take"),
        ({"loss": lambda solution, problem: solution.point}, "one number"),
        ({"iterations": 0}, "iterations"),
        ({"learning_rate": -1}, "learning_rate"),
        ({"runs": 1e12}, "runs"),
        ({"method": build_heavy_ball(scale=1e6)}, "every run fails"),
        ({"schedule": np.ones(1001), "method": jd.HeavyBall(steps=1)}, "at most 1,000 stages"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        jd.tune(PROBLEM, **{"schedule": SCHEDULE, "method": build_heavy_ball(), **options})


@pytest.mark.slow
def test_a_loss_is_retraced_on_a_noisy_objective():
    # One step from 0 moves x to 0.2 mu centre, up to the noise.
    settings, centre = {}, np.array([2.0, 0.0])
    problem = jd.Objective(lambda z: ((z - centre) ** 2).sum())
    method = jd.Optax(optax.noisy_sgd(0.1, eta=1e-6, key=0), steps=1)

    def loss(solution, problem):
        return (solution.point[0] - settings["target"]) ** 2

    for settings["target"] in (1.0, 0.2):
        result = jd.tune(problem, 1.0, [0, 0], method, loss=loss, iterations=100, batch=4, runs=50)
        assert result.schedule == pytest.approx([settings["target"] / 0.4], rel=0.02)
