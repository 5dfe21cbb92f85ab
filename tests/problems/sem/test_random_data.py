"""The data of random graphs, against rows simulated with NumPy."""

import jax
import numpy as np
import pytest
from scipy import stats

import jaxdag as jd
from jaxdag.sweeps.specification import build_specification, draw_job

pytestmark = pytest.mark.x64
FLOAT64, DESCENT = np.dtype(float), jd.GradientDescent(steps=1)
_draw = jax.jit(draw_job, static_argnums=4)


def draw_problems(models, index, cell=0, seed=0, sobol=False, runs=None):
    """Return the problems that a sweep draws in `cell`."""
    index, cells = np.array(index), np.array([cell])
    parts = build_specification(models, 0.1, 0.0, DESCENT, seed, FLOAT64, sobol).parts
    (template,) = (part.template for part in parts if part.contains_cells(cells)[0])
    return jax.device_get(_draw(template, cells, 0 * index, index, FLOAT64, runs).problem)


def recover_noise_covariance(covariance, weights):
    residual = np.eye(weights.shape[-1]) - weights
    return residual.mT @ covariance @ residual


@pytest.mark.parametrize("noise", ["gaussian", "exponential", "gumbel", "uniform"])
def test_covariances_match_the_distribution_of_simulated_rows(noise):
    sizes, rng = [2, 3, 6, 300], np.random.default_rng(0)  # below d, and more than one block
    models = jd.ErdosRenyi(4, samples=jd.Grid(sizes), noise=noise, l1=0.1)
    for cell, rows in enumerate(sizes):
        drawn = draw_problems(models, range(3000), cell)
        tables = [jd.graphs.simulate(truth, rows, rng, noise=noise) for truth in drawn.truth]
        expected = np.array([np.cov(table.T, bias=True) for table in tables])
        pair = [
            recover_noise_covariance(covariance, drawn.truth)
            for covariance in (drawn.covariance, expected)
        ]
        for statistic in (
            lambda S: S[:, 0, 0],
            lambda S: S[:, 3, 3],
            lambda S: S[:, 2, 3],
            lambda S: np.linalg.eigvalsh(S)[:, -1],
            lambda S, rows=rows: np.linalg.eigvalsh(S)[:, -min(rows - 1, 4)],
        ):
            assert stats.ks_2samp(*map(statistic, pair), method="asymp").pvalue > 1e-4
        ranks = np.linalg.matrix_rank(pair[0], rtol=1e-11, hermitian=True)
        assert ranks.max() == min(rows - 1, 4)


def test_a_gaussian_variance_is_chi_square_up_to_the_largest_sample():
    sizes = [2, 5, 10**9]
    models = jd.ErdosRenyi(2, 0, samples=jd.Grid(sizes), l1=0.1)
    for cell, rows in enumerate(sizes):
        variances = draw_problems(models, range(50_000), cell).covariance[:, [0, 1], [0, 1]]
        assert stats.kstest(rows * variances.ravel(), stats.chi2(rows - 1).cdf).pvalue > 1e-3


def test_truth_is_consistent_under_unequal_variances_and_standardising():
    models = jd.ScaleFree(5, 2, noise_ratio=4, standardize=jd.Grid([False, True]), l1=0.1)
    raw, scaled = (draw_problems(models, range(400), cell) for cell in range(2))
    noise = recover_noise_covariance(raw.covariance, raw.truth)
    assert stats.kstest(np.einsum("nii->ni", noise).ravel(), stats.uniform(1, 3).cdf).pvalue > 1e-3
    assert (np.einsum("nii->ni", scaled.covariance) == 1).all()
    assert ((raw.truth != 0) == (scaled.truth != 0)).all()
    for drawn in (raw, scaled):  # Only the true weights leave independent residuals.
        separate = recover_noise_covariance(drawn.covariance, drawn.truth)[
            :, ~np.eye(5, dtype=bool)
        ]
        np.testing.assert_allclose(separate, 0, atol=1e-9)


def test_a_run_does_not_depend_on_its_chunk_or_on_other_cells():
    single = draw_problems(jd.ErdosRenyi(5, 2, samples=40, noise="gumbel", l1=0.1), [7, 3])
    grids = {"samples": jd.Grid([500, 40]), "noise": jd.Grid(["uniform", "Gumbel"])}
    batched = draw_problems(jd.ErdosRenyi(jd.Grid([3, 5]), 2, **grids, l1=0.1), range(9), 7, runs=8)
    np.testing.assert_allclose(batched.covariance[[7, 3]], single.covariance, rtol=1e-12)
    assert not batched.covariance[8].any()  # Nothing is simulated for the padding of a chunk.


def test_the_graphs_are_those_of_version_one_whatever_the_data():
    released = [0.5052, -0.800901, 1.504231, 0.525118, 1.72342, -1.844384, -0.751217, 1.359346]
    with_data = jd.ScaleFree(9, jd.Grid([2]), samples=5, l1=0.1, hubs="parents")
    for models in (jd.ScaleFree(9, 2, hubs="parents"), with_data):
        truth = draw_problems(models, [0], seed=3).truth.ravel()
        np.testing.assert_allclose(truth[[19, 27, 33, 34, 35, 38, 46, 49]], released, atol=1e-6)


def test_drawn_settings_apply_per_graph_and_invalidate_only_runs_out_of_range():
    models = jd.ErdosRenyi(6, jd.Uniform(0, 2), low=jd.Normal(1, 0.5), l1=jd.Uniform(0, 1))
    drawn = draw_problems(models, range(1024), sobol=True)
    is_valid = np.isfinite(drawn.covariance).all(axis=(1, 2))
    assert is_valid.mean() == pytest.approx(2 * stats.norm.cdf(2) - 1, abs=0.01)
    assert set((drawn.truth[is_valid] != 0).sum(axis=(1, 2))) == set(range(13))
    assert drawn.l1.shape == (1024, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"nodes": jd.Grid([5, 201])}, "at most 200"),
        ({"nodes": jd.Grid([2.5])}, "nodes must be an integer"),
        ({"nodes": jd.Uniform(3, 9)}, "not a distribution"),
        ({"samples": 1}, "samples must be from 2 to 1e9"),
        ({"samples": 10.5}, "samples must be an integer"),
        ({"samples": [10, 20]}, "samples must be one number, a Grid"),
        ({"samples": 2e6, "noise": jd.Grid(["gaussian", "uniform"])}, "from 2 to 1e6"),
        ({"samples": jd.Grid(["many"])}, "samples takes a grid of numbers"),
        ({"noise": jd.Grid(["gaussian", "pink"])}, "unknown noise 'pink'"),
        ({"noise_ratio": 0.5}, "noise_ratio must be"),
        ({"standardize": "no"}, "true or false"),
        ({"low": jd.Grid([1, 3])}, "low <= high"),
        ({"l1": -1}, "l1 must be"),
        ({"l1": [[0.1], [0.2]]}, "l1 has a value per run"),
        ({"threshold": -1}, "threshold must be"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        jd.ErdosRenyi(**{"nodes": 5} | settings)


def test_unsupported_sweeps_are_rejected_with_the_reason():
    sizes = jd.Grid([3, 4])
    with pytest.raises(ValueError, match="use random sampling"):
        draw_problems(jd.ErdosRenyi(100), [0], sobol=True)
    with pytest.raises(ValueError, match="cannot be shared with another setting"):
        draw_problems(jd.ErdosRenyi(sizes, samples=sizes), [0])
