import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import jaxdag as jd
from jaxdag.statistics.intervals import compute_mean_interval
from jaxdag.statistics.moments import Moments, pool_moments
from tests import metric_oracles as oracle

TRUTH = jd.graphs.erdos_renyi(4, 1, seed=3)
PROBLEM = jd.LinearSEM.from_weights(TRUTH, search=False)
NAME = '=λ, "$x$"'
USER_METRICS = {NAME: lambda solution, problem: abs(solution.point - problem.truth).max()}


def run_sweep(metrics=USER_METRICS, **options):
    """Sweep with step sizes at which some runs diverge and the others end in several graphs."""
    method = jd.GradientDescent(jd.Grid([0.02, 0.17]), steps=30)
    return jd.sweep(PROBLEM, [0.5, 0.2], jd.Uniform(-1, 1), method, metrics=metrics, **options)


def compute_moments(values):
    """Return the `Moments` of the last axis of `values`."""
    scatter, runs = values.var(-1) * values.shape[-1], np.full(values.shape[:-1], values.shape[-1])
    return np.stack([runs, values.sum(-1), scatter, values.min(-1), values.max(-1)], axis=-1)


def compute_interval(values, bounds):
    low, high = compute_mean_interval(
        compute_moments(values)[..., None, None, :], np.array([bounds], float), 0.05
    )
    return low[..., 0], high[..., 0]


def test_means_and_records_match_the_oracle_and_exclude_failed_runs(tmp_path):
    result = run_sweep(runs=150, records=tmp_path / "runs.npy", chunk_size=64)
    rows = pd.DataFrame(np.load(tmp_path / "runs.npy"))
    final_points = rows.filter(like="end_").to_numpy().reshape(-1, 4, 4)
    is_valid = rows.outcome == jd.Outcome.UNRANKED
    expected = pd.DataFrame(
        oracle.compute_run_metrics(point, TRUTH, PROBLEM.covariance)
        | {NAME: abs(point - TRUTH).max()}
        for point in final_points[is_valid]
    ).astype(float)
    assert 0 < result.failed[1] < 150 and expected.shd.nunique() > 2
    assert result.failed.sum() == (~is_valid).sum()
    assert rows.loc[~is_valid, expected.columns].isna().all(axis=None)
    np.testing.assert_allclose(rows.loc[is_valid, expected.columns], expected, rtol=1e-9)
    for name, means in expected.groupby(rows.step_size[is_valid].to_numpy()).mean().items():
        np.testing.assert_allclose(result[f"mean_{name}"], means, rtol=1e-9)
        assert (result[f"mean_{name}_low"] < result[f"mean_{name}_high"]).all()


def test_a_resumed_sweep_and_its_files_equal_an_uninterrupted_sweep(tmp_path):
    files = {"out": [tmp_path / f"a.{kind}" for kind in ("nc", "csv", "json")]}
    files["records"] = tmp_path / "runs.csv"
    run_sweep(runs=40, **files)
    result = run_sweep(runs=150, **files)
    xr.testing.assert_allclose(result, run_sweep(runs=150), rtol=1e-9)
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "a.nc"), result)
    high = f"mean_{NAME}_high"
    np.testing.assert_allclose(pd.read_csv(tmp_path / "a.csv")[high].unique(), result[high])
    cells = json.loads((tmp_path / "a.json").read_text())["cells"]
    assert [cell[high] for cell in cells] == result[high].values.tolist()
    assert pd.read_csv(tmp_path / "runs.csv")[f"'{NAME}"].count() == 300 - result.failed.sum()

    with pytest.raises(ValueError, match=r"the code of the metric .* has changed"):
        run_sweep({NAME: lambda solution, problem: solution.value}, runs=200, **files)
    with pytest.raises(ValueError, match="different sweep: metrics"):
        run_sweep(None, runs=200, **files)


def test_precision_stops_on_a_metric_and_is_stored_in_the_study():
    result = run_sweep(precision={"shd": 0.15})
    assert result.reached_precision.all()
    assert ((result.mean_shd_high - result.mean_shd_low) / 2 <= 0.15).all()
    runs = result["count"].sum("outcome")
    earlier = run_sweep(precision={"shd": 0.15}, runs=int(runs.max()) // 2)
    assert runs.max() > 256 and not earlier.reached_precision.all()
    assert jd.read_study(result)["precision"] == {"shd": 0.15}


def test_precision_terminates_on_a_metric_that_is_never_defined():
    metrics = {"root": lambda solution, problem: jnp.sqrt(-1 - solution.distance)}
    result = jd.sweep(jd.Bivariate(0.5), 0.005, metrics=metrics, precision={"root": 0.01})
    assert result.mean_root.isnull() and not result.reached_precision


@pytest.mark.parametrize("sampling", ["random", "sobol"])
def test_intervals_of_bins_cover_the_known_means(sampling):
    metrics = {"square": lambda solution, problem: problem.a**2}
    drawn, options = jd.Bivariate(jd.Uniform(1, 2)), {"bins": {"a": 40}, "sampling": sampling}
    result = jd.sweep(drawn, 0.005, metrics=metrics, runs=8000, **options)
    exact = (result.a_high**3 - result.a_low**3) / (3 * (result.a_high - result.a_low))
    assert ((result.mean_square_low < exact) & (exact < result.mean_square_high)).sum() >= 35
    width = (result.mean_square_high - result.mean_square_low).mean()
    assert width < (0.004 if sampling == "sobol" else 0.008)


def test_a_metric_is_traced_at_each_call():
    scale = np.ones(1)
    metrics = {"scaled": lambda solution, problem: scale[0] * problem.a}
    for scale[0] in (1, 3):
        result = jd.sweep(jd.Bivariate(0.5), 0.005, metrics=metrics, runs=10)
        assert result.mean_scaled == scale[0] / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": {"w": lambda s, p: s.point}}, r"metrics\['w'\] must return one real number"),
        ({"metrics": {"w": lambda s, p: None}}, r"metrics\['w'\] must return one real number"),
        ({"metrics": {"w": lambda s: 1}}, r"metrics\['w'\] must take"),
        ({"metrics": {"w": lambda s, p: 1 if s.converged else 0}}, "jnp.where"),
        ({"metrics": ["shd"]}, "metrics must map names to functions"),
        ({"metrics": {"a/b": max}}, "a name in metrics"),
        *(
            ({"metrics": {name: max}}, f"metrics..{name}.. clashes")
            for name in ("shd", "shd_low", "steps", "step_size", "end_0_1")
        ),
        ({"precision": {"sdh": 0.1}}, "precision names the metric 'sdh'"),
        ({"precision": {"shd": 0}}, "precision must be positive"),
        ({"precision": {}}, "precision takes one metric"),
    ],
)
def test_bad_metrics_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        run_sweep(**options)


@pytest.mark.parametrize("runs", [10, 100, 1000])
@pytest.mark.parametrize(
    ("distribution", "bounds"),
    [
        (stats.norm(1e9, 1e4), (-np.inf, np.inf)),
        (stats.expon(), (-np.inf, np.inf)),
        (stats.nbinom(0.5, 0.2), (0, 190)),  # Like an SHD: often 0, and occasionally large.
        (stats.poisson(0.02), (0, 190)),
        (stats.bernoulli(0.97), (0, 1)),
        (stats.beta(2, 0.05), (0, 1)),
    ],
)
def test_intervals_cover_the_means_of_skewed_metrics(distribution, bounds, runs):
    low, high = compute_interval(
        distribution.rvs((1000, runs), random_state=0).astype(float), bounds
    )
    assert np.mean((low <= distribution.mean()) & (distribution.mean() <= high)) >= 0.935
    assert (bounds[0] <= low).all() and (low < high).all() and (high <= bounds[1]).all()


def test_with_many_runs_the_interval_is_students():
    values = np.random.default_rng(0).normal(size=100_000)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    np.testing.assert_allclose(compute_interval(values, (-np.inf, np.inf)), expected, atol=1e-4)


def test_the_interval_of_one_run_equals_the_bounds():
    assert compute_interval(np.array([3.0]), (0, 45)) == (0, 45)


def test_pooling_preserves_a_small_variance_about_a_large_mean():
    values = np.random.default_rng(0).normal(1e9, 1, size=(50, 20))
    assert Moments.from_array(pool_moments(compute_moments(values), 0)).scatter == pytest.approx(
        1000 * values.var()
    )


@pytest.mark.parametrize(
    ("problem", "schedule", "runs"),
    [
        (jd.Bivariate(jd.Grid(np.linspace(1, 2, 500))), 0.01, 10**6),
        (jd.ErdosRenyi(100), jd.learners.dagma(), 10),
    ],
)
def test_the_default_run_count_depends_on_the_job_size(problem, schedule, runs, monkeypatch):
    monkeypatch.setattr("jaxdag.sweeps.execution._run_until_stopped", lambda *arguments: None)
    assert jd.sweep(problem, schedule).attrs["runs"] == runs


@pytest.mark.slow
def test_standardising_degrades_dagma_in_the_example_study():
    study = jd.read_study(Path(__file__).parents[2] / "examples" / "standard_table.toml", runs=16)
    graphs = study.pop("problem").replace(
        nodes=10, edges_per_node=2, standardize=jd.Grid([False, True])
    )
    result = jd.sweep(graphs, **study)
    raw, standardised = result.sel(standardize=False), result.sel(standardize=True)
    assert not result.failed.any()
    assert raw.mean_varsortability > 0.9 and standardised.mean_varsortability == 0.5
    assert raw.mean_tpr > 0.9 and standardised.mean_tpr < 0.5
    assert standardised.mean_shd_low > 2 * raw.mean_shd_high
