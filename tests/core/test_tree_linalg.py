import jax
import numpy as np
import pytest
import scipy.linalg

from jaxdag.core import tree_linalg

pytestmark = pytest.mark.x64


def as_matrix(entries) -> tree_linalg.Matrix:
    return tree_linalg.compute_jacobian(lambda point: entries @ point, np.zeros(len(entries)))


@pytest.mark.parametrize("size", [1, 3, 12, 13])
def test_the_solver_pivots_and_is_accurate_at_every_scale(size):
    rng = np.random.default_rng(size)
    unscaled, rhs = rng.normal(size=(5, size, size)), rng.normal(size=(5, size))
    unscaled *= 1 - np.eye(size) * (size > 1)
    units = 10.0 ** rng.uniform(-50, 50, (5, size))
    actual = jax.vmap(lambda A, b: as_matrix(A).make_solver()(b))(unscaled * units[:, None], rhs)
    expected = [scipy.linalg.solve(A, b) for A, b in zip(unscaled, rhs, strict=True)]
    np.testing.assert_allclose(actual * units, expected, rtol=1e-9)


@pytest.mark.parametrize("size", [1, 3, 12, 13])
def test_pivots_match_cholesky_and_detect_positive_definiteness(size):
    root = np.random.default_rng(size).normal(size=(size, 2 * size))
    entries = root @ root.T
    matrix, min_eigenvalue = as_matrix(entries), scipy.linalg.eigvalsh(entries)[0]
    np.testing.assert_allclose(
        matrix.compute_pivots(), np.diag(scipy.linalg.cholesky(entries)) ** 2
    )
    assert matrix.shift_diagonal(-0.999999 * min_eigenvalue).is_positive()
    assert not matrix.shift_diagonal(-1.000001 * min_eigenvalue).is_positive()
