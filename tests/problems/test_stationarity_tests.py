"""Perturbations, plateaus and the errors of minima in five variables, against closed forms."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import ortho_group

import jaxdag as jd
from jaxdag import Outcome

STARTS = np.random.default_rng(0).uniform(-2, 2, (16, 5))
ROTATIONS = [np.eye(5), ortho_group.rvs(5, random_state=0)]
LOW, TOP, HIGH = np.sort(np.roots([4, 0, -4, 0.5]))
QUADRATIC, QUARTIC, DOUBLE_WELL = {"x2": 1}, {"x4": 1}, {"x4": 1, "x2": -2, "x": 0.5}


def make_objective(*axes, sphere=0.0, rotation=ROTATIONS[0], centre=0.0, unit=1.0, constant=0.0):
    """Return a polynomial or exp per axis, quadratic in the rest. All share one program."""
    axes = [*axes, *[QUADRATIC] * (5 - len(axes))]
    weights = np.array([[a.get(k, 0.0) for a in axes] for k in ("x", "x2", "x3", "x4", "exp")])
    numbers = np.array([sphere, centre, 1 / unit, constant])

    def f(z):
        u = rotation @ (z - numbers[1]) * numbers[2]
        powers = jnp.stack([u, u**2, u**3, u**4, jnp.exp(weights[-1] * u)])
        return jnp.sum(weights * powers) + numbers[0] * (u @ u - 1) ** 2 + numbers[3]

    return jd.Objective(f)


def compute_outcomes(problem, starts=STARTS[:4]):
    return {Outcome(label) for label in jd.solve(problem, 1.0, starts).outcome}


@pytest.mark.parametrize("rotation", ROTATIONS)
def test_perturbations_distinguish_degenerate_minima_from_inflections(rotation):
    assert compute_outcomes(make_objective(*[{}] * 5, sphere=1, rotation=rotation)) == {
        Outcome.GLOBAL
    }
    assert compute_outcomes(make_objective({}, {}, rotation=rotation)) == {Outcome.GLOBAL}
    for flat in (1, 5):
        solution = jd.solve(
            make_objective(*[QUARTIC] * flat, rotation=rotation, centre=0.3), 1.0, STARTS[:3]
        )
        assert (solution.outcome == Outcome.GLOBAL).all()
        np.testing.assert_allclose(solution.minima.point, [[0.3] * 5], atol=1e-4)
    inflection = make_objective(
        QUADRATIC, QUARTIC, QUADRATIC, QUADRATIC, {"x3": 1}, rotation=rotation
    )
    assert compute_outcomes(inflection, np.zeros(5)) == {Outcome.SADDLE}


def test_a_sphere_of_minima_is_detected_on_its_axes_too():
    starts = np.concatenate([length * np.eye(5) for length in (0.7, -1.4)])
    assert compute_outcomes(make_objective(*[{}] * 5, sphere=1), starts) == {Outcome.GLOBAL}


def test_a_plateau_in_one_variable_of_five_is_unranked():
    problem = make_objective(QUADRATIC, QUADRATIC, QUADRATIC, {"exp": 1})
    assert compute_outcomes(problem, [1, 1, 1, -800, 1]) == {Outcome.UNRANKED}


@pytest.mark.parametrize("rotation", ROTATIONS)
@pytest.mark.parametrize(("centre", "constant"), [(0, 0), (1e4, 0), (0.3, 1e6)])
def test_the_errors_of_minima_are_small_and_cover_the_truth(rotation, centre, constant):
    corners = np.array([[*pair, 0, 0, 0] for pair in itertools.product((LOW, HIGH), repeat=2)])
    values = constant + np.polyval([1, 0, -2, 0.5, 0], corners).sum(axis=1)
    problem = make_objective(
        DOUBLE_WELL, DOUBLE_WELL, rotation=rotation, centre=centre, constant=constant
    )
    solution = jd.solve(problem, 1.0, STARTS @ rotation + centre)
    minima = solution.minima
    np.testing.assert_array_equal(solution.outcome, (STARTS[:, :2] > TOP).any(axis=1))
    errors = abs(minima.point[:, None] - (corners @ rotation + centre)[None])
    assert (errors <= minima.point_error[:, None]).all(axis=2).sum(axis=0).tolist() == [1] * 4
    assert (abs(minima.value - values) <= minima.value_error + 4e-15).all()
    assert max(minima.point_error.max(), minima.value_error.max()) < 1e-8


@pytest.mark.parametrize("ulps", [100, 1000, 1e4, 1e6, 1e8])
def test_two_close_minima_are_ranked_correctly_or_unranked(ulps):
    unit = ulps * np.spacing(1.0) / 2
    starts = STARTS[abs(STARTS[:, 2] - TOP) > 0.1]
    problem = make_objective(QUADRATIC, QUADRATIC, DOUBLE_WELL, centre=1, unit=unit)
    outcome = jd.solve(problem, 1.0, 1 + unit * starts).outcome
    is_ranked = outcome != Outcome.UNRANKED
    np.testing.assert_array_equal(outcome[is_ranked], (starts[:, 2] > TOP)[is_ranked])
    assert is_ranked.all() or ulps < 1e4
