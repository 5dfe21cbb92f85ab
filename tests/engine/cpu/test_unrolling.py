import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdag.engine.cpu import segments
from jaxdag.engine.cpu.unrolling import unroll
from jaxdag.graphs.matrices import invert_shifted

pytestmark = pytest.mark.x64
X = np.random.default_rng(0).normal(size=(3, 4))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.T @ x[::-1, 1] + (x @ x.T).max(),
        lambda x: jnp.concatenate([x[::2, 1:], x[:1, :3]]).reshape(-1) * 2,
        lambda x: jax.lax.pad(x * x, 1.0, [(1, -1, 1), (-2, 2, 2)]),
        lambda x: jnp.where(np.tri(3, 4, dtype=bool), jnp.stack(jnp.unstack(x)[::-1]), x.min()),
        lambda x: (x > 0).any(axis=0) & (x < 1).all(),
        lambda x: invert_shifted(x[:, :3] ** 2 / 9, x[0, 0] + 1)[0],
        jax.grad(lambda x: jnp.sin(x[1:, ::3] * jnp.split(x, 2, axis=1)[1][:2]).sum()),
    ],
)
def test_segments_compute_what_the_function_does(function, monkeypatch):
    monkeypatch.setattr(segments, "MAX_KERNEL_OPERANDS", 5)
    program = unroll(function, X, 1000)
    values = dict(enumerate(X.ravel())) | program.constants
    for segment in segments.split_program(program):
        assert max(len(segment.inputs), len(segment.outputs)) <= 5
        results = segment.evaluate([values[index] for index in segment.inputs])
        values.update(zip(segment.outputs, results, strict=True))
    actual = np.array([values[index] for index in program.outputs], float)
    np.testing.assert_allclose(actual, jax.jit(function)(X).ravel(), rtol=1e-13)


def test_a_large_function_or_an_unknown_operation_is_not_unrolled():
    assert unroll(lambda x: x @ x.T, X, 20) is None
    assert unroll(jnp.sort, X, 1000) is None
