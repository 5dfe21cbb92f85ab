"""A traced function against the function itself."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdag.sweeps.cluster import dumps
from jaxdag.tracing import compilation
from jaxdag.tracing.traced_function import TracedFunction, compute_fingerprint

pytestmark = pytest.mark.x64
POINT = np.array([0.3, -1.2, 2.0])


def trace(function):
    return TracedFunction.trace(function, POINT)


def is_same_program(first, second):
    return jax.tree.structure(first) == jax.tree.structure(second)


def make_model(weight, matrix):
    return lambda z: weight * jnp.sum(jax.nn.softplus(matrix @ z)) + z[0] ** 2.0


@given(st.floats(-5, 5) | st.integers(-3, 3), st.sampled_from([2, 200]), st.integers(0, 9))
def test_constants_are_leaves_and_operations_are_static(weight, rows, seed):
    matrix = np.random.default_rng(seed).normal(size=(rows, 3))
    traced, other = trace(make_model(weight, matrix)), trace(make_model(7.0, np.ones((rows, 3))))
    assert is_same_program(traced, other) and compute_fingerprint(traced) != compute_fingerprint(
        other
    )
    expected = weight * np.logaddexp(0, matrix @ POINT).sum() + 0.09
    np.testing.assert_allclose(traced(POINT), expected, 1e-12)


@pytest.mark.parametrize(
    "make_function",
    [
        lambda k: lambda z: z[k],
        lambda k: lambda z: z[0] ** k,
        lambda k: lambda z: z[np.array([k, 0])] @ z[:2],
        lambda k: lambda z: jax.lax.fori_loop(0, 3, lambda _, x: 0.5 * k * x, z[0]),
        lambda k: lambda z: jax.lax.cond(z[0] > 0, lambda: z[1] * k, lambda: z[2]),
        lambda k: lambda z: z[0] * jax.random.normal(jax.random.key(k)),
        lambda k: lambda z: sum(z[0] * (i + 0.5) for i in range(120)) + 1.5 * k,
    ],
)
def test_every_difference_changes_the_fingerprint(make_function):
    first, repeated, other = (trace(make_function(k)) for k in (1, 1, 2))
    assert is_same_program(first, repeated) and compute_fingerprint(first) == compute_fingerprint(
        repeated
    )
    assert compute_fingerprint(first) != compute_fingerprint(other)
    run = compilation.jit(lambda function: function(POINT))
    np.testing.assert_allclose(
        [run(first), run(other)], [make_function(k)(jnp.array(POINT)) for k in (1, 2)]
    )


def test_inner_jits_and_loop_bodies_are_retraced():
    settings = {"k": 2.0}
    inner = jax.jit(lambda x: settings["k"] * x)

    def body(_, x):
        return x + settings["k"]

    def function(z):
        return jax.lax.fori_loop(0, 1, body, inner(z[2]))

    assert trace(function)(POINT) == 6
    settings["k"] = 3.0
    assert trace(function)(POINT) == 9


def with_jvp(settings):
    function = jax.custom_jvp(lambda z: z[0])
    function.defjvp(lambda z, dz: (function(*z), settings["gain"] * dz[0][0]))
    return function


def with_vjp(settings):
    function = jax.custom_vjp(lambda z: z[0])
    function.defvjp(lambda z: (z[0], None), lambda _, dy: (settings["gain"] * dy * jnp.ones(3),))
    return function


@pytest.mark.parametrize("make_function", [with_jvp, with_vjp])
def test_custom_derivatives_are_preserved_and_compared(make_function):
    settings = {"gain": 5.0}
    function = make_function(settings)
    differentiate = compilation.jit(lambda traced: jax.grad(traced)(POINT)[0])
    assert is_same_program(trace(function), trace(make_function(settings)))
    assert differentiate(trace(function)) == 5
    settings["gain"] = 6.0
    assert differentiate(pickle.loads(dumps(trace(function)))) == 6


def test_different_callbacks_give_different_programs():
    def trace_callback(callback):
        return trace(lambda z: jax.pure_callback(callback, z[0], z))

    run = compilation.jit(lambda function: function(POINT))
    assert (run(trace_callback(lambda z: z[1])), run(trace_callback(lambda z: z[2]))) == (-1.2, 2.0)


def test_an_array_changed_later_leaves_the_trace_as_it_was():
    matrix = np.ones((200, 3))
    traced = trace(lambda z: (matrix @ z).sum())
    matrix[:] = 0
    np.testing.assert_allclose(traced(POINT), 200 * POINT.sum())


def test_only_the_latest_programs_stay_compiled(compilations):
    run = compilation.jit(lambda function: function(POINT))

    def triggers_compilation(power):
        before = len(compilations)
        run(trace(lambda z: z[0] ** power))
        return len(compilations) > before

    powers = range(20, 21 + compilation.MAX_CACHED_PROGRAMS)
    assert all([triggers_compilation(power) for power in powers])
    assert not triggers_compilation(powers[-1]) and triggers_compilation(powers[0])
