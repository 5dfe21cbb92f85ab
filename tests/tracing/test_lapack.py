import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import jaxdag as jd
from jaxdag.tracing import compilation

pytestmark = pytest.mark.x64
ROOTS = np.random.default_rng(0).normal(size=(2, 3, 4, 4))
MATRICES = ROOTS @ ROOTS.mT / 4 + np.eye(4)


def count_batch_axes(compiled):
    """Return the set of batch axis counts of the LAPACK calls in `compiled`."""
    return set(map(int, re.findall(r'num_batch_dims="(\d+)"', compiled.as_text())))


@pytest.mark.parametrize(
    ("function", "oracle"),
    [
        (jnp.linalg.inv, np.linalg.inv),
        (lambda A: jnp.linalg.solve(A, A @ A), lambda A: A),
        (lambda A: jnp.linalg.slogdet(A)[1], lambda A: np.linalg.slogdet(A)[1]),
        (jnp.linalg.cholesky, np.linalg.cholesky),
        (jnp.linalg.eigvalsh, np.linalg.eigvalsh),
        (lambda A: jnp.linalg.eigvals(A).real.max(-1), lambda A: np.linalg.eigvalsh(A).max(-1)),
        (jnp.linalg.pinv, np.linalg.inv),
        (lambda A: jnp.matmul(*jnp.linalg.qr(A)), lambda A: A),
        (jax.scipy.linalg.expm, scipy.linalg.expm),
    ],
)
def test_a_batch_becomes_a_loop_with_the_same_results(function, oracle):
    with jax.numpy_rank_promotion("allow"):
        compiled = compilation.jit(function).compile(MATRICES)
    assert count_batch_axes(compiled) == {0}
    np.testing.assert_allclose(compiled(MATRICES), oracle(MATRICES), 1e-9, 1e-12)


def test_the_users_own_programs_keep_their_batches():
    compilation.jit(jnp.linalg.cholesky)(MATRICES)
    assert count_batch_axes(jax.jit(jnp.linalg.cholesky).lower(MATRICES).compile()) == {2}


@jax.custom_jvp
def compute_log_determinant(A):
    return jnp.linalg.slogdet(A)[1]


compute_log_determinant.defjvps(lambda tangent, _, A: (jnp.linalg.inv(A).T * tangent).sum())


@jax.jit
def sum_log_determinants(z):
    """Return the sum of log det(A + z z') over `MATRICES`. Its only minimum is at zero."""

    def add_row(total, row):
        return total + jax.vmap(lambda A: compute_log_determinant(A + jnp.outer(z, z)))(
            row
        ).sum(), None

    return jax.lax.scan(add_row, 0.0, MATRICES)[0]


def test_batches_in_loops_and_derivative_rules_become_loops():
    gradients = compilation.jit(jax.vmap(jax.value_and_grad(sum_log_determinants)))
    assert count_batch_axes(gradients.compile(np.ones((3, 4)))) == {0}


@pytest.mark.slow
def test_more_threads_than_cores_all_finish_linear_algebra():
    starts = np.random.default_rng(0).uniform(-0.3, 0.3, (400, 4))
    solution = jd.solve(jd.Objective(sum_log_determinants), 1.0, starts, threads=8, chunk_size=50)
    np.testing.assert_allclose(solution.point, 0, atol=1e-9)
