import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import jaxdag as jd
from jaxdag import schedules
from jaxdag.core.schedule import Schedule, as_schedule

KNOWN = [schedules.geometric(0.4, 0.5, 3), schedules.algorithm3(3)]


def test_every_factory_returns_a_schedule():
    formulas = [
        schedules.algorithm2(),
        schedules.lower_end(0.5),
        schedules.algorithm4(jd.Grid([1])),
    ]
    assert {type(schedule) for schedule in [*formulas, *KNOWN, jd.algorithm6()[0]]} == {Schedule}


@pytest.mark.parametrize("schedule", KNOWN)
@pytest.mark.parametrize(
    "operation",
    [
        len,
        list,
        np.log,
        np.diff,
        np.sum,
        jnp.log,
        jnp.sum,
        jnp.cumsum,
        jax.jit(lambda mu: 3 / mu - mu[::-1] ** 2 + mu.sum()),
        jax.vmap(lambda mu: mu + 1),
        jax.grad(lambda mu: jnp.log(mu).sum()),
        lambda mu: mu[-1],
        lambda mu: mu[mu > 0.035],
        lambda mu: mu == mu[0],
        lambda mu: np.ones(3) * mu / 2,
        lambda mu: jnp.ones(3) - mu,
        lambda mu: np.concatenate([mu, [1]]),
        lambda mu: jnp.stack([mu, mu]),
        lambda mu: (*mu.shape, mu.min(), *mu.tolist()),
        lambda mu: pickle.loads(pickle.dumps(mu)),
        lambda mu: xr.DataArray(mu).mean(),
        lambda mu: jd.Grid(mu).values,
        lambda mu: jd.theory.tolerance(0.5, 0.01, mu),
    ],
)
def test_known_values_act_as_their_array(schedule, operation):
    np.testing.assert_allclose(operation(schedule), operation(np.array(schedule)), 1e-6)


def test_a_schedule_is_built_under_vmap():
    rows = jax.vmap(lambda mu0: schedules.geometric(mu0, 0.5, 2))(jnp.array([1.0, 4.0]))
    np.testing.assert_allclose(rows, [[1, 0.5], [4, 2]], 1e-6)


def test_scaling_in_place_leaves_the_original_as_it_was():
    halved = original = schedules.geometric(0.4, 0.5, 2)
    halved /= 2
    np.testing.assert_allclose([original, halved], [[0.4, 0.2], [0.2, 0.1]])


def test_an_unevaluated_schedule_raises_a_descriptive_error():
    with pytest.raises(TypeError, match=r"call its .values\(problem\)"):
        np.asarray(schedules.algorithm2())
    with pytest.raises(ValueError, match="pass numbers"):
        as_schedule(jd.Grid([0.1])).values(jd.Bivariate(0.5))
    with pytest.raises(ValueError, match="multiple of tau"):
        schedules.geometric(2, 0.5, relative=True).values(jd.Objective(sum))


@pytest.mark.parametrize("value", [None, "fast", jd.GradientFlow(), [0.1, jd.Grid([1])]])
def test_an_invalid_schedule_is_rejected(value):
    with pytest.raises(ValueError, match="schedule must be"):
        as_schedule(value)
