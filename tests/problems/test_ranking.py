import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxdag as jd
from jaxdag import Outcome
from jaxdag.problems import ranking
from jaxdag.statistics.minima import merge_minima


@given(seed=st.integers(0, 9999), parts=st.integers(1, 5))
def test_noisy_copies_merge_into_their_minima_however_they_are_split(seed, parts):
    rng = np.random.default_rng(seed)
    centres = np.array([[0, 0], [0, 1e-5], [1, 0], [1e6, 0]])
    minimum_values, indices = (
        np.array([1, 0, 0, 2.0]),
        np.append(np.arange(4), rng.integers(0, 4, 96)),
    )
    errors = 10 ** rng.uniform(-9, -6, (100, 2))
    points = centres[indices] + errors * rng.uniform(-0.9, 0.9, errors.shape)
    values, zeros = minimum_values[indices] + rng.uniform(-1e-12, 1e-12, 100), np.zeros(100, int)
    rows = ranking.Minima(
        zeros, zeros + 1.0, points, values, zeros + 1, errors, zeros + 1e-12, zeros, zeros + np.inf
    )
    chunks = np.array_split(rng.permutation(100), parts)
    merged = merge_minima([merge_minima([rows.take(chunk)]) for chunk in chunks])
    np.testing.assert_allclose(merged.point, centres[[1, 2, 0, 3]], atol=1e-6, rtol=0)
    assert merged.runs.tolist() == np.bincount(indices)[[1, 2, 0, 3]].tolist()
    assert merged.is_global.tolist() == [True, True, False, False]


UNBOUNDED = jd.Objective(lambda z: 2 * z[0] ** 2 - jnp.exp(z[0]) + z[1] ** 2 + 50, size=2)
"""Has one local minimum, and falls to -inf for z[0] > 2.16, where the exponential overflows."""


@pytest.mark.parametrize("method", [jd.GradientFlow(), jd.GradientDescent(0.1, steps=200)])
def test_run_that_diverges_downwards_demotes_the_minimum(method):
    solution = jd.solve(UNBOUNDED, 1.0, [[0, 1], [3, 1], [np.nan, 0]], method)
    assert solution.outcome[0] == Outcome.SPURIOUS and solution.outcome[1] >= Outcome.DIVERGED
    assert solution.minima.is_global.tolist() == [False]
    assert jd.solve(UNBOUNDED, 1.0, [[0, 1], [np.nan, 0]], method).outcome[0] == Outcome.GLOBAL


def test_run_that_diverges_upwards_keeps_the_minimum_global():
    # Far out, the expanded square cancels to rounding and the logarithm overflows to -inf.
    def quartic(z):
        return (z[0] ** 2 - 2 * z[0] * z[1] + z[1] ** 2) + z[0] ** 4 - jnp.log1p(jnp.exp(z[0]))

    starts = np.random.default_rng(3).uniform(-6, 6, (60, 2))
    solution = jd.solve(jd.Objective(quartic), 1.0, starts, jd.GradientDescent(0.1, steps=200))
    assert set(solution.outcome.tolist()) == {Outcome.GLOBAL, Outcome.DIVERGED}


def test_diverged_runs_demote_minima_across_resumes_contenders_and_maps(tmp_path):
    method, starts = jd.GradientDescent(0.1, steps=200), jd.Uniform(-8, 3)
    arguments, path = (UNBOUNDED, 1.0, starts, method), tmp_path / "sweep.nc"
    unsplit = jd.sweep(*arguments, runs=60, chunk_size=7)
    first_diverged = int(unsplit["example_run"].sel(outcome="diverged")[0])
    partial = jd.sweep(*arguments, runs=first_diverged, out=path)
    assert partial["count"].sel(outcome="global") == first_diverged > 0
    resumed = jd.sweep(*arguments, runs=60, out=path)
    assert resumed["count"].equals(unsplit["count"]) and unsplit["count"].sel(outcome="global") == 0
    assert jd.replay(path, 0, problem=UNBOUNDED).solution.outcome == Outcome.SPURIOUS

    contenders = {
        name: jd.Learner(1.0, method, start=[start, 0]) for name, start in (("near", 0), ("far", 3))
    }
    counts = jd.compare(UNBOUNDED, contenders, runs=3)["count"]
    assert counts.sel(contender="near", outcome="spurious") == 3
    basin_map = jd.basins(UNBOUNDED, 1.0, starts, method, resolution=8)
    assert basin_map["count"].sel(label="global") == 0 < basin_map["count"].sel(label="spurious")


@pytest.mark.slow
def test_diverged_starts_demote_the_branch_of_a_continuation():
    cubic = jd.Objective(lambda z: z[0] ** 3 - 6 * z[0] + z[1] ** 2, size=2)
    for starts, expected in (([[1, 1]], Outcome.GLOBAL), ([[1, 1], [-3, 0]], Outcome.SPURIOUS)):
        assert (jd.continuation(cubic, [1, 0.5], starts)["outcome"] == expected).all()
