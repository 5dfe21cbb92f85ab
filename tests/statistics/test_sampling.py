import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxdag.statistics.sampling import (
    SCRAMBLINGS,
    build_sobol_tables,
    derive_stream_key,
    draw_sobol_uniforms,
)

draw_points = jax.jit(draw_sobol_uniforms, static_argnums=3)
INDEX = np.arange(1024 * SCRAMBLINGS)


def test_the_tables_reproduce_the_points_of_scipy():
    tables, index = build_sobol_tables(2, 3), np.arange(2**17)
    gray = index ^ (index >> 1)  # SciPy's order
    words = np.bitwise_xor.reduce([tables[b][:, (gray >> 8 * b) & 255] for b in range(3)])
    points = sum(((words >> bit) & 1) * 0.5 ** (bit + 1) for bit in range(17)).T
    np.testing.assert_array_equal(points, stats.qmc.Sobol(5, scramble=False).random(2**17)[:, 2:])


def test_the_highest_bits_follow_the_known_direction_numbers():
    # The first dimension is van der Corput's, and the second is Pascal's triangle modulo 2.
    tables = build_sobol_tables(0, 2)
    for bit in range(48):
        pascal = sum((math.comb(bit, k) % 2) << k for k in range(bit + 1))
        assert tables[bit // 8, :, 1 << bit % 8].tolist() == [1 << bit, pascal]


@pytest.mark.x64
@pytest.mark.parametrize("first", [0, 2**44])
def test_each_scrambling_puts_one_point_in_every_dyadic_box(first):
    points = np.asarray(
        draw_points(derive_stream_key(0, "starts"), build_sobol_tables(0, 2), INDEX + first, (2,))
    )
    for scrambling in points.reshape(1024, SCRAMBLINGS, 2).swapaxes(0, 1):
        for power in range(11):
            boxes, *_ = np.histogram2d(*scrambling.T, (2**power, 1024 >> power), [(0, 1)] * 2)
            assert (boxes == 1).all()


@pytest.mark.x64
def test_scramblings_are_uniform_and_independent():
    tables = build_sobol_tables(0, 2)
    keys = np.array([derive_stream_key(seed, "starts") for seed in range(20_000)])
    points = np.asarray(
        jax.vmap(lambda key: draw_points(key, tables, jnp.array([0, 1]), (2,)))(keys)
    )
    histogram, _ = np.histogramdd(points.reshape(-1, 4), bins=5, range=[(0, 1)] * 4)
    assert 0.001 < stats.chisquare(histogram.ravel()).pvalue < 0.999
