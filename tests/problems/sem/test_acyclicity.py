import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdag import graphs
from jaxdag.problems.sem.acyclicity import ACYCLICITY_FUNCTIONS
from tests import sem_oracles as oracle

pytestmark = pytest.mark.x64


@functools.cache
def compile_acyclicity(name):
    return jax.jit(jax.value_and_grad(ACYCLICITY_FUNCTIONS[name]))


@pytest.mark.parametrize("name", ACYCLICITY_FUNCTIONS)
@given(seed=st.integers(0, 999), radius=st.floats(0.01, 0.99))
def test_values_and_gradients_match_scipy(name, seed, radius):
    weights = np.random.default_rng(seed).uniform(-1, 1, (6, 6))
    radius *= 1 if name == "logdet" else 10
    weights *= np.sqrt(radius / abs(np.linalg.eigvals(weights**2)).max())
    for actual, expected in zip(
        compile_acyclicity(name)(weights**2), oracle.compute_penalty(name, weights), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-11)
    assert compile_acyclicity(name)(graphs.erdos_renyi(6, 2, seed) ** 2)[0] == 0


def test_logdet_is_undefined_outside_its_domain_though_the_determinant_is_positive():
    two_cycles = np.kron(np.diag([4.0, 4, 0]), [[0, 1], [1, 0]])
    assert np.linalg.det(np.eye(6) - two_cycles) > 0
    value, gradient = compile_acyclicity("logdet")(two_cycles)
    assert np.isnan(value) and np.isnan(gradient).all()
