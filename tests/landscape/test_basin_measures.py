import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.stats import entropy

import jaxdag as jd


@given(arrays(int, (9, 11), elements=st.integers(-1, 3)), st.integers(1, 9))
def test_entropy_matches_scipy(labels, box):
    boxes = [
        entropy(np.unique(labels[i : i + box, j : j + box], return_counts=True)[1])
        for i in range(0, 10 - box, box)
        for j in range(0, 12 - box, box)
    ]
    mixed = [value for value in boxes if value] or [np.nan]
    np.testing.assert_allclose(jd.basin_entropy(labels, box), [np.mean(boxes), np.mean(mixed)])


def test_the_exponent_of_known_boundaries():
    x, y = np.mgrid[-1:1:512j, -1:1:512j]
    assert jd.uncertainty_exponent(x * x + y * y < 0.5) == pytest.approx(1, abs=0.02)
    noise = np.random.default_rng(0).integers(2, size=x.shape)
    assert jd.uncertainty_exponent(noise) == pytest.approx(0, abs=0.01)


def test_the_exponent_of_a_brownian_graph_is_a_half():
    walk = np.cumsum(np.random.default_rng(0).normal(0, 30, 2048))
    heights = np.arange(walk.min() - 100, walk.max() + 100)
    assert jd.uncertainty_exponent(heights[:, None] > walk[None]) == pytest.approx(0.5, abs=0.07)


def test_the_exponent_needs_a_boundary_and_enough_cells():
    assert np.isnan(jd.uncertainty_exponent(np.zeros((64, 64))))
    assert np.isnan(jd.uncertainty_exponent(np.eye(20)))
    with pytest.raises(ValueError, match="2-D array"):
        jd.uncertainty_exponent([1, 2])
