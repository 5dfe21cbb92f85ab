import pickle

import jax.numpy as jnp
import numpy as np
import pytest

import jaxdag as jd
from jaxdag.core.outcome import Status
from jaxdag.engine.devices import Workers, select_backend


class BlockDescent(jd.GradientDescent):
    """Its block kernel halves the point three times, which `step` would not do."""

    def get_block_kernel(self, platform):
        def halve_points(stage, state, status):
            is_running = status == Status.RUNNING
            point = jnp.where(is_running[:, None], state.point / 2, state.point)
            state = state._replace(point=point, steps=state.steps + is_running)
            return state, jnp.where(is_running & (state.steps == 3), Status.CONVERGED, status)

        return halve_points


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_method_can_step_a_whole_block(monkeypatch, platform):
    monkeypatch.setattr(Workers, "backend", select_backend(platform))
    starts = np.random.default_rng(0).normal(size=(5, 3))
    problem = jd.Objective(lambda point: jnp.sum(point**2), size=3)
    solution = jd.solve(problem, 1.0, starts, BlockDescent(1e-3, steps=50))
    np.testing.assert_array_equal(solution.point, starts / 8)
    np.testing.assert_array_equal(solution.steps, 3)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_pickled_backend_is_the_same_cache_key(platform):
    backend = select_backend(platform)
    assert {backend: platform}[pickle.loads(pickle.dumps(backend))] == backend.PLATFORM
