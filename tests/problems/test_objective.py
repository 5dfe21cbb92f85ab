import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.integrate import solve_ivp

import jaxdag as jd
from jaxdag import Outcome
from jaxdag.statistics.minima import MAX_MINIMA

LOW, TOP, HIGH = np.sort(np.roots([4, 0, -4, 0.5]))


def evaluate_double_well(z):
    return (z[0] ** 2 - 1) ** 2 + 0.5 * z[0] + jnp.sum(z[1:] ** 2)


def evaluate_himmelblau(z):
    return (z[0] ** 2 + z[1] - 11) ** 2 + (z[0] + z[1] ** 2 - 7) ** 2


@pytest.mark.parametrize(
    ("method", "size"),
    [
        (jd.GradientFlow(), 1),
        (jd.GradientFlow(), 3),
        (jd.GradientDescent(), 2),
        (jd.HeavyBall(momentum=0.1), 2),
        (jd.ProximalHeavyBall(momentum=0.1), 2),
        (jd.Optax(optax.sgd(0.01), steps=30), 2),
    ],
)
def test_minima_are_grouped_and_ranked(method, size):
    starts = np.random.default_rng(0).uniform(-2, 2, (60, size))
    starts[0, 0] = np.nan
    solution = jd.solve(jd.Objective(evaluate_double_well), 1.0, starts, method)
    right = starts[1:, 0] > TOP
    np.testing.assert_allclose(solution.minima.point[:, 0], [LOW, HIGH], 1e-10)
    assert solution.minima.runs.tolist() == [(~right).sum(), right.sum()]
    assert solution.outcome.tolist() == [Outcome.INVALID, *right]
    assert solution.minimum.tolist() == [-1, *right]


def test_equal_minima_are_all_global_and_reached_as_scipy_does():
    def compute_velocity(t, z):
        p, q = z[0] ** 2 + z[1] - 11, z[0] + z[1] ** 2 - 7
        return -4 * z[0] * p - 2 * q, -2 * p - 4 * z[1] * q

    starts = np.random.default_rng(1).uniform(-5, 5, (40, 2))
    expected = [
        solve_ivp(compute_velocity, (0, 5), z, "LSODA", rtol=1e-10).y[:, -1] for z in starts
    ]
    solution = jd.solve(jd.Objective(evaluate_himmelblau), 1.0, starts)
    np.testing.assert_allclose(solution.point, expected, atol=1e-5)
    assert solution.minima.is_global.tolist() == [True] * 4


@pytest.mark.x64
def test_saddles_flat_minima_and_unbounded_functions_are_distinguished():
    def classify(f, start):
        return jd.homotopy(jd.Objective(f), 1.0, start).outcome

    assert classify(lambda z: z[0] ** 2 - z[1] ** 2, [1, 0]) == Outcome.SADDLE
    assert classify(lambda z: z[0] ** 2 - z[1] ** 2, [1, 0.1]) == Outcome.DIVERGED
    assert classify(lambda z: z[0] ** 4 + z[1] ** 2, [1, 1]) == Outcome.GLOBAL


def test_a_sweep_counts_by_the_lowest_minimum_found():
    box = jd.Uniform([-2, -2], [2, 2])
    result = jd.sweep(
        jd.Objective(evaluate_double_well), jd.Grid([1, 2]), box, runs=5000, confidence=0.999
    )
    fraction = result.sel(outcome="global")
    assert ((fraction.ci_low < (TOP + 2) / 4) & (fraction.ci_high > (TOP + 2) / 4)).all()
    np.testing.assert_allclose(result.minimum_point[:, 0], [LOW, HIGH] * 2)
    assert "lowest minimum found" in result.attrs["global_means"]


def test_a_ring_of_minima_stays_within_the_limit_and_is_all_global():
    ring = jd.Objective(lambda z: (z[0] ** 2 + z[1] ** 2 - 1) ** 2, size=2)
    result = jd.sweep(ring, 1.0, runs=5000, chunk_size=2000)
    assert result["count"].sel(outcome="global") == 5000
    assert result.sizes["minimum"] == MAX_MINIMA


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jd.sweep(jd.Objective(evaluate_himmelblau), 1.0), "length of the vector"),
        (lambda: jd.solve(jd.Objective(lambda z: z), 1.0, [1, 2]), "one number"),
        (lambda: jd.solve(jd.Objective(lambda z: np.sin(z[0])), 1.0, [1, 2]), "jax.numpy"),
    ],
)
def test_invalid_objectives_are_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_function_may_read_numpy_arrays_with_x64_off():
    centre = np.array([0.1, 0.2, 1 / 3])
    with jax.enable_x64(False):
        problem = jd.Objective(lambda z: jnp.sum(centre * (z - centre) ** 2))
        solution = jd.solve(problem, 1.0, np.ones(3))
    np.testing.assert_allclose(solution.point[0], centre, 1e-14)


def make_plateau_objective(depth):
    """Return g with a minimum of 0 at x = 1, a maximum at 0, and value -depth for x < -1."""
    return lambda z: jnp.where(
        z[0] > 0, (z[0] ** 2 - 1) ** 2, (1 + depth) * jnp.maximum(1 - z[0] ** 2, 0) ** 3 - depth
    )


@pytest.mark.parametrize(("depth", "label"), [(1.0, "spurious"), (0.0, "global"), (-0.5, "global")])
def test_a_minimum_is_not_global_if_an_unranked_run_ends_lower(depth, label):
    solution = jd.solve(jd.Objective(make_plateau_objective(depth)), 1.0, [[2.0], [-2.0], [0.5]])
    expected = Outcome[label.upper()]
    assert solution.outcome.tolist() == [expected, Outcome.UNRANKED, expected]
    assert solution.minima.is_global.tolist() == [label == "global"]


def test_a_sweep_keeps_a_lower_plateau_from_before_its_first_minimum(tmp_path):
    problem, box = jd.Objective(make_plateau_objective(1.0), size=1), jd.Uniform(-30, 2)
    options = {"out": tmp_path / "r.nc", "chunk_size": 4}
    early = jd.sweep(problem, 1.0, box, runs=2, **options)
    assert early["count"].sel(outcome="unranked") == 2 and not early.sizes["minimum"]
    result = jd.sweep(problem, 1.0, box, runs=100, **options)
    assert result["count"].sel(outcome="global") == 0
    assert result["minimum_runs"].values.tolist() == [result["count"].sel(outcome="spurious")]
    run = int(result["example_run"].sel(outcome="spurious")[0])
    assert jd.replay(result, run, problem=problem).solution.outcome == Outcome.SPURIOUS
