import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxdag as jd
from jaxdag import schedules
from jaxdag.storage.serialization import serialize_arguments
from tests.oracles import build_model_covariance, load_reference


def test_the_papers_schedules_match_the_reference():
    for case in load_reference("homotopy")[::7]:
        mu, stages = case["mu"], len(case["mu"])
        schedule = {
            "algorithm2": lambda c=case: schedules.algorithm2(c["a"], c["mu"][0], 64, 0),
            "algorithm3": lambda: schedules.algorithm3(64, 0),
            "geometric": lambda c=case: schedules.geometric(c["mu"][0], c["decay"], 64),
        }[case["schedule"]]()
        np.testing.assert_allclose(schedule[:stages], mu, 1e-10)


@given(st.floats(0.1, 10))
def test_lower_end_follows_its_formula_and_decays_faster_than_algorithm2(a):
    mu = schedules.lower_end(a, stages=4, floor=0)
    root = np.sqrt(a ** (2 / 3) - (4 * mu[0]) ** (1 / 3))
    assert mu[1] == pytest.approx((mu[0] / 2) ** (2 / 3) * (a ** (1 / 3) - root) ** 2)
    assert (mu[1:] < schedules.algorithm2(-a, stages=4, floor=0)[1:]).all()


def test_algorithm4_follows_its_rule():
    mu = schedules.algorithm4(0.03, margin=0.01, stages=5)
    np.testing.assert_allclose(mu[1:], (2 / 0.4) ** (2 / 3) * mu[:-1] ** (4 / 3))


@pytest.mark.x64
@pytest.mark.parametrize("schedule", [schedules.algorithm2, schedules.lower_end])
def test_schedules_stop_at_the_floor_and_transform(schedule):
    mu = schedule(0.5, floor=1e-6)
    assert mu[-1] == 1e-6 < mu[-2]

    def sum_schedule(a):
        return schedule(a, stages=40).sum()

    a = np.array([0.5, 2.0])
    derivatives = [(sum_schedule(v + 1e-6) - sum_schedule(v - 1e-6)) / 2e-6 for v in a]
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.grad(sum_schedule)))(a), derivatives, 1e-6)


def test_geometric_gives_float64_rows_with_x64_off():
    mu = schedules.geometric([0.1, 0.01], last=1e-4, stages=4, floor=5e-4)
    np.testing.assert_allclose(mu[0], [0.1, 0.01, 1e-3, 5e-4], 1e-14)
    assert mu.shape == (2, 4)


UNIT_AWARE_SCHEDULES = {
    "algorithm2": schedules.algorithm2(),
    "algorithm3": schedules.algorithm3(),
    "algorithm3, floor": schedules.algorithm3(floor=1e-4),
    "algorithm3, sliced and doubled": 2 * schedules.algorithm3()[:4],
    "algorithm4": schedules.algorithm4(0.03, 0.01),
    "algorithm6": jd.algorithm6()[0],
    "lower_end": schedules.lower_end(),
}


def create_scaled_problem(factor):
    """mu f + h keeps its shape if mu is divided by the square of the factor on the data."""
    return jd.Bivariate.from_covariance(factor**2 * build_model_covariance(1.0))


@pytest.mark.parametrize("name", UNIT_AWARE_SCHEDULES)
@given(exponent=st.floats(-6, 6))
def test_the_papers_schedules_follow_the_units_down_to_their_floor(name, exponent):
    factor, schedule = 10**exponent, UNIT_AWARE_SCHEDULES[name]
    scaled = schedule.values(create_scaled_problem(factor))
    np.testing.assert_allclose(scaled * factor**2, schedule.values(jd.Bivariate(1.0)), 1e-9)


@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_algorithm3_finds_the_best_dag_in_any_units(factor):
    starts = np.random.default_rng(0).uniform(-2, 2, (300, 2))
    solution = jd.solve(create_scaled_problem(factor), schedules.algorithm3(), starts)
    np.testing.assert_allclose(solution.point, np.tile([1, 0], (300, 1)), atol=1e-9)


def test_a_grid_in_algorithm4_follows_the_units_unless_it_is_absolute():
    def get_fractions(**options):
        schedule = schedules.algorithm4(jd.Grid([0.03]), stages=3, **options)
        return jd.sweep(create_scaled_problem(0.1), schedule, runs=200)["fraction"].sel(
            outcome="global"
        )

    assert get_fractions() == 1 and get_fractions(absolute=True) < 0.7


@pytest.mark.parametrize("problem", [jd.Bivariate(2), jd.Objective(sum), jd.ErdosRenyi(3)])
def test_without_units_algorithm3_is_its_plain_numbers(problem):
    expected = [1 / 27, 0.8 ** (1 / 3) / 27]
    np.testing.assert_allclose(schedules.algorithm3(2).values(problem), expected)
    stored = serialize_arguments(
        problem, schedules.algorithm3(2), jd.Uniform(-2, 2), jd.GradientFlow()
    )
    assert stored["schedule"] == pytest.approx(expected)


def test_a_stored_algorithm3_runs_again_with_the_numbers_that_were_stored():
    problem, schedule = create_scaled_problem(0.1), schedules.algorithm3(3)
    for variant, all_global in ((schedule, True), (np.asarray(schedule), False)):
        first = jd.sweep(problem, variant, runs=200)
        assert (first["fraction"].sel(outcome="global") == 1) == all_global
        assert jd.sweep(**jd.read_study(first))["count"].equals(first["count"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: schedules.geometric(0, 0.5, 3), "mu0 must be positive"),
        (lambda: schedules.geometric(1, 0.5, 0), "stages"),
        (lambda: schedules.geometric(1, jd.Uniform(-1, 1), 3), "decay"),
        (lambda: schedules.algorithm2(2, mu0=1), r"\[0.008, 1\)"),
    ],
)
def test_bad_schedules_are_rejected(make, message):
    with pytest.raises(ValueError, match=message):
        make()
