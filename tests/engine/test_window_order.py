import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdag.engine import window_order
from jaxdag.engine.gpu.fused_loop import repeat_in_kernel
from jaxdag.engine.lane_fusion import fuse_lanes

reduce_window = jax.lax.reduce_window


def reduce_in_reverse(operands, initial, body, *arguments, **options):
    return reduce_window(operands, initial, lambda a, b: body(b, a), *arguments, **options)


def reduce_with_second_initial_value(operands, initial, body, *arguments, **options):
    return body(initial, reduce_window(operands, initial, body, *arguments, **options))


@pytest.fixture(autouse=True)
def clear_cached_check():
    def clear_caches():
        window_order._is_left_fold.cache_clear()
        jax.jit(window_order._reduce_windows).clear_cache()

    clear_caches()
    yield
    clear_caches()


@pytest.mark.parametrize(
    "implementation", [reduce_window, reduce_in_reverse, reduce_with_second_initial_value]
)
def test_kernels_are_correct_for_any_reduction_order(monkeypatch, implementation):
    monkeypatch.setattr(jax.lax, "reduce_window", implementation)
    values = np.arange(7, dtype=np.int32)

    def step(factor, state):
        return factor * state + 1

    def run_kernels(factor, values):
        return fuse_lanes(step)(factor, values), repeat_in_kernel(step, 5, factor, values)

    traced = jax.jit(run_kernels).trace(jnp.int32(3), values)
    once, five_times = traced.lower().compile()(jnp.int32(3), values)
    np.testing.assert_array_equal(once, 3 * values + 1)
    np.testing.assert_array_equal(five_times, 3**5 * values + (3**5 - 1) // 2)
    assert ("reduce_window" in str(traced.jaxpr)) == (implementation is reduce_window)


@pytest.mark.parametrize("platform", ["tpu", "METAL"])
def test_untested_platforms_use_the_fallback(monkeypatch, platform):
    device = types.SimpleNamespace(platform=platform)
    monkeypatch.setattr(jax, "local_devices", lambda backend: [device])
    assert not window_order.supports_left_fold()
