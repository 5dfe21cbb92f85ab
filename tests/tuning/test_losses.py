from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxdag as jd
from jaxdag.tuning.losses import compute_smooth_shd


@given(st.integers(0, 10**6), st.sampled_from([0.0, 0.003, 0.1]))
def test_the_smooth_shd_is_the_shd_of_clear_weights(seed, threshold):
    truth, learned = (jd.graphs.erdos_renyi(6, 1, seed=seed + k) for k in (0, 1))
    differs = (truth != 0) != (learned != 0)
    pairs = sum(differs[i, j] or differs[j, i] for i in range(6) for j in range(i))
    problem = jd.LinearSEM(np.eye(6), truth=truth, threshold=threshold)
    assert compute_smooth_shd(SimpleNamespace(point=learned), problem) == pytest.approx(
        pairs, abs=1e-3
    )


def test_a_weight_on_the_threshold_is_half_an_edge():
    problem = jd.LinearSEM(np.eye(2), truth=np.zeros((2, 2)))
    assert compute_smooth_shd(
        SimpleNamespace(point=0.3 * np.eye(2, k=1)), problem
    ) == pytest.approx(0.5)
