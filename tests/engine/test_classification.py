"""Classification on functions whose minima are known in closed form, at any scale."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

import jaxdag as jd
from jaxdag import Outcome

STARTS = np.random.default_rng(0).uniform(-2, 2, (60, 2))
TERMS = ("one", "x", "y", "xx", "xy", "yy", "xxx", "exp")


def to_coefficients(**weights):
    return np.array([weights.get(name, 0.0) for name in TERMS], float)


def create_objective(
    first=None, second=None, linear=None, scale=1.0, offset=0.0, angle=0.0, centre=(0, 0)
):
    """Return scale (first^2 + second^2 + linear) + offset, rotated and shifted, as one program."""
    first, second, linear = (to_coefficients(**part or {}) for part in (first, second, linear))
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    parameters, centre = np.array([scale, offset, linear[-1]], float), np.array(centre, float)

    def f(z):
        x, y = rotation @ (z - centre)
        values = jnp.stack([1.0, x, y, x * x, x * y, y * y, x**3, jnp.exp(parameters[2] * x)])
        return (
            parameters[0] * ((first @ values) ** 2 + (second @ values) ** 2 + linear @ values)
            + parameters[1]
        )

    return jd.Objective(f)


def compute_outcomes(problem, starts=STARTS, method=None):
    return {Outcome(label) for label in jd.solve(problem, 1.0, starts, method).outcome}


DOUBLE_WELL = {"first": {"xx": 1, "one": -1}, "second": {"y": 1}, "linear": {"x": 0.5}}
GLOBAL_X, SADDLE_X, SPURIOUS_X = np.sort(np.roots([4, 0, -4, 0.5]))
HIMMELBLAU = {"first": {"xx": 1, "y": 1, "one": -11}, "second": {"x": 1, "yy": 1, "one": -7}}
PRODUCT = {"first": {"xy": 1, "one": -1}}
scales = st.floats(-15, 15).map(lambda power: 10**power)
shifts = st.sampled_from([0, 0.5148, -1e3, 1e6, -1e12])
angles = st.sampled_from([0, 0.3, 1, 2.2])


@given(scale=scales, shift=shifts, centre=st.sampled_from([0, 7.3, -1e4]))
def test_two_minima_have_the_same_ranks_at_any_scale_and_shift(scale, shift, centre):
    problem = create_objective(
        **DOUBLE_WELL, scale=scale, offset=scale * shift, centre=(centre, centre)
    )
    solution = jd.solve(problem, 1.0, STARTS + centre)
    np.testing.assert_allclose(
        solution.minima.point - centre, [[GLOBAL_X, 0], [SPURIOUS_X, 0]], atol=1e-9
    )
    np.testing.assert_array_equal(solution.outcome, STARTS[:, 0] > SADDLE_X)
    assert solution.converged.all()


@given(scale=scales, shift=shifts)
def test_equal_minima_tie_and_keep_their_order_at_any_scale_and_shift(scale, shift):
    solution = jd.solve(
        create_objective(**HIMMELBLAU, scale=scale, offset=scale * shift), 1.0, 2.5 * STARTS
    )
    expected_minima = [[-3.779310, -3.283186], [-2.805118, 3.131312], [3, 2], [3.584428, -1.848126]]
    np.testing.assert_allclose(solution.minima.point, expected_minima, atol=1e-6)
    assert (solution.outcome == Outcome.GLOBAL).all()


@given(power=st.floats(0, 12), scale=scales, angle=angles, expanded=st.booleans())
def test_a_convex_function_has_one_minimum_at_any_conditioning(power, scale, angle, expanded):
    curvature = 10**-power
    parts = {
        "first": {"x": 1, "one": -0.3},
        "second": {"y": curvature**0.5, "one": 1.2 * curvature**0.5},
    }
    if expanded:
        parts = {"linear": {"xx": 1, "x": -0.6, "yy": curvature, "y": 2.4 * curvature}}
    solution = jd.solve(create_objective(**parts, scale=scale, angle=angle), 1.0, STARTS)
    minimum = [0.3 * np.cos(angle) + 1.2 * np.sin(angle), 0.3 * np.sin(angle) - 1.2 * np.cos(angle)]
    np.testing.assert_allclose(solution.minima.point, [minimum], atol=1e-14 / curvature)
    assert (solution.outcome == Outcome.GLOBAL).all()


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (PRODUCT, {Outcome.GLOBAL}),
        ({"first": {"xx": 1, "yy": 1, "one": -1}}, {Outcome.GLOBAL}),
        ({"first": {"xy": 1}}, {Outcome.GLOBAL}),
        ({"first": {"x": 1, "one": -1}}, {Outcome.GLOBAL}),
        ({"first": {"xx": 1}, "second": {"y": 1}}, {Outcome.GLOBAL}),
        ({"linear": {"xxx": 1, "yy": 1}}, {Outcome.SADDLE, Outcome.DIVERGED}),
        ({"linear": {"exp": 1, "yy": 1}}, {Outcome.UNFINISHED}),
        ({}, {Outcome.UNRANKED}),
    ],
    ids=["hyperbola", "ring", "axes", "line", "quartic", "inflection", "exp", "constant"],
)
@pytest.mark.parametrize("angle", [0, 1])
@pytest.mark.parametrize("scale", [1e-15, 1, 1e15])
def test_degenerate_minima_are_minima_and_inflections_and_asymptotes_are_not(
    parts, expected, angle, scale
):
    assert compute_outcomes(create_objective(**parts, angle=angle, scale=scale)) == expected


def test_a_flat_minimum_is_listed_once():
    for angle in (0, 1):
        solution = jd.solve(
            create_objective({"xx": 1}, {"y": 1}, angle=angle, centre=(0.3, 1)), 1.0, STARTS
        )
        np.testing.assert_allclose(solution.minima.point, [[0.3, 1]], atol=1e-4)


def test_a_start_on_a_degenerate_point_or_a_plateau_is_classified_by_its_neighbourhood():
    assert compute_outcomes(create_objective(linear={"xxx": 1, "yy": 1}), [0, 0]) == {
        Outcome.SADDLE
    }
    assert compute_outcomes(create_objective({"xx": 1}, {"y": 1}), [0, 0]) == {Outcome.GLOBAL}
    assert compute_outcomes(create_objective(linear={"exp": 1, "yy": 1}), [-800, 1]) == {
        Outcome.UNRANKED
    }


@given(power=st.floats(0, 12), angle=angles, scale=scales)
def test_the_saddle_of_a_stiff_function_is_a_saddle(power, angle, scale):
    problem = create_objective(linear={"xx": 1, "yy": -(10**-power)}, angle=angle, scale=scale)
    assert compute_outcomes(problem, [0, 0]) == {Outcome.SADDLE}


@pytest.mark.parametrize("scale", [1e-15, 1, 1e15])
@pytest.mark.slow
def test_descent_converges_at_any_scale_and_degenerate_minima_are_not_saddles(scale):
    solution = jd.solve(
        create_objective(**DOUBLE_WELL, scale=scale), 1.0, STARTS, jd.HeavyBall(momentum=0.1)
    )
    np.testing.assert_allclose(
        solution.point[:, 0], np.where(STARTS[:, 0] > SADDLE_X, SPURIOUS_X, GLOBAL_X), atol=1e-6
    )
    assert solution.converged.all()
    product, method = create_objective(**PRODUCT, scale=scale), jd.HeavyBall(momentum=0.5)
    assert compute_outcomes(product, method=method) == {Outcome.GLOBAL}
    assert compute_outcomes(product, [1, -1], method) == {Outcome.SADDLE}


@pytest.mark.slow
def test_a_point_where_f_is_not_a_number_is_no_minimum():
    problem = jd.Objective(lambda z: jnp.sum((z + 2) ** 2 - jnp.log(z)))
    solution = jd.solve(problem, 1.0, [[1.0], [-1.0]])
    assert solution.outcome.tolist() == [Outcome.GLOBAL, Outcome.DIVERGED]
    np.testing.assert_allclose(solution.minima.point, [[1.5**0.5 - 1]])


@pytest.mark.parametrize("mu", [1e-3, 1e-7, 1e-10])
def test_the_flow_matches_scipy_near_the_intersection_of_the_axes(mu):
    def compute_velocity(t, z):
        x, y = z
        return -mu * (x - 0.5) - x * y * y, -mu * (1.25 * y - 0.5) - y * x * x

    fit = {"xx": mu / 2, "x": -mu / 2, "yy": 0.625 * mu, "y": -mu / 2}
    starts = STARTS[STARTS[:, 0] < 0][:12]
    flows = [
        solve_ivp(compute_velocity, (0, 100 / mu), z, "BDF", rtol=1e-6, atol=1e-13) for z in starts
    ]
    for centre in (0, 0), (0.7, -0.4):
        problem = create_objective({"xy": 0.5**0.5}, linear=fit, centre=centre)
        solution = jd.solve(problem, 1.0, starts + centre).point - centre
        np.testing.assert_allclose(solution, [flow.y[:, -1] for flow in flows], atol=1e-5)


def create_rastrigin(unit, centre):
    """Return a function with a minimum in each cell of a square grid, the lowest at `centre`."""
    parameters = np.array([1 / unit, centre], float)

    def f(z):
        u = (z - parameters[1]) * parameters[0]
        return jnp.sum(u * u - 10 * jnp.cos(2 * np.pi * u))

    return jd.Objective(f)


@pytest.mark.parametrize(
    ("unit", "centre", "dtype"), [(1e-11, 0, "float64"), (1, 1e11, "float64"), (1, 3000, "float32")]
)
def test_minima_stay_distinct_at_small_scales_and_large_offsets(unit, centre, dtype):
    cells = np.round(STARTS)
    starts = centre + unit * (cells + 0.6 * (STARTS - cells))
    solution = jd.solve(create_rastrigin(unit, centre), 1.0, starts, dtype=dtype)
    assert len(solution.minima.value) == len(np.unique(cells + 0.0, axis=0))
    np.testing.assert_array_equal(solution.outcome, (cells != 0).any(axis=1))


@pytest.mark.parametrize("centre", [0.02, 1, 3000])
@pytest.mark.parametrize("ulps", [100, 300, 1000, 3000, 100_000])
def test_minima_near_the_precision_limit_are_ranked_correctly_or_unranked(ulps, centre):
    unit = ulps * float(np.spacing(np.float32(centre)))
    cells = np.round(STARTS)
    starts = centre + unit * (cells + 0.6 * (STARTS - cells))
    outcome = jd.solve(create_rastrigin(unit, centre), 1.0, starts, dtype="float32").outcome
    ranked = outcome != Outcome.UNRANKED
    np.testing.assert_array_equal(outcome[ranked], (cells != 0).any(axis=1)[ranked])
    assert ranked.all() or ulps < 100_000


@pytest.mark.slow
def test_newton_never_steps_over_a_steep_barrier():
    barrier_problem = jd.Objective(
        lambda z: z[0] - z[1] - 1e-10 * jnp.sum(jnp.log(z) + jnp.log(1 - z))
    )
    solution = jd.solve(barrier_problem, 1.0, STARTS / 4 + 0.5)
    assert (solution.outcome == Outcome.GLOBAL).all()
    np.testing.assert_allclose(solution.minima.point, [[1e-10, 1 - 1e-10]], rtol=0, atol=1e-15)
