"""Every table and plot counts the runs that a mean excludes."""

import io
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.text import Text

import jaxdag as jd
from jaxdag.cli.sweep_tables import print_comparison, print_sweeps

RUN_COUNT = 120
METRICS = {
    "root": lambda solution, problem: jnp.sqrt(solution.point[1] - 0.02),
    "never": lambda solution, problem: jnp.nan * solution.distance,
}
CONTENDERS = {
    "short": (0.02, jd.GradientDescent(step_size=0.05, steps=20)),
    "long": (0.02, jd.GradientDescent(step_size=0.7, steps=20)),
}


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    """Return the result, and the records with a row per run and a column per contender."""
    path = tmp_path_factory.mktemp("estimates") / "runs.csv"
    options = {"metrics": METRICS, "runs": RUN_COUNT, "records": path, "chunk_size": 50}
    result = jd.compare(jd.Bivariate(0.5), CONTENDERS, **options)
    return result, pd.read_csv(path).pivot(index="run", columns="contender")


def count_exclusions(records):
    """Return the failed and undefined counts of the two contenders and of their difference."""
    is_failed, is_missing = records["outcome"] == "diverged", records["root"].isna()
    is_failed[2], is_missing[2] = is_failed.any(axis=1), is_missing.any(axis=1)
    return is_failed.sum().tolist(), (is_missing & ~is_failed).sum().tolist()


def get_texts(figure):
    figure.savefig(io.BytesIO(), dpi=20)
    return {text.get_text() for text in figure.findobj(Text)}


def test_undefined_values_are_excluded_from_means_differences_and_worst_runs(comparison):
    result, records = comparison
    failed, undefined = count_exclusions(records)
    assert failed[1] > 0 and min(undefined) > 0
    assert result["failed"].values.tolist() == failed[:2]
    assert result["undefined_root"].values.tolist() == undefined[:2]
    np.testing.assert_allclose(result["mean_root"], records["root"].mean())
    assert (result["mean_root_low"] < result["mean_root"]).all()
    differences = (records["root"][1] - records["root"][0]).dropna()
    assert result["pairs_root"].values.tolist() == [records["root"][0].count(), len(differences)]
    assert result["diff_root"][1] == pytest.approx(differences.mean())
    assert result["worst_root"][0].values.tolist() == records["root"][0].nlargest(3).index.tolist()
    assert result["mean_never"].isnull().all() and result["diff_never"].isnull().all()
    assert (result["worst_never"] == -1).all()


def test_csv_counts_failed_and_undefined_runs(comparison):
    result, records = comparison
    for selection in (result, result.sel(outcome=["global"])):
        table = pd.read_csv(io.StringIO(jd.comparison_table(selection, "csv", ["root"])))
        counts = table["failed"].tolist(), table["root undefined"].tolist()
        assert counts == count_exclusions(records)


@pytest.mark.parametrize("metric", ["root", "global"])
@pytest.mark.parametrize(("form", "row"), [("markdown", "| long | {} |"), ("latex", "long & ${}$")])
def test_a_table_of_any_metric_counts_failed_runs(comparison, form, row, metric):
    result, records = comparison
    failed, _ = count_exclusions(records)
    assert row.format(failed[1]) in jd.comparison_table(result, form, [metric])


def test_a_mean_over_no_runs_is_displayed_as_undefined(comparison):
    table = jd.comparison_table(comparison[0], "latex", ["never"])
    assert f"short & $0$ & undefined & ${RUN_COUNT}$" in table


def test_each_part_of_a_printed_table_counts_failed_runs(comparison, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    print_comparison(comparison[0], ["root", "global"], 1)
    headings = [line for line in capsys.readouterr().out.splitlines() if "contender" in line]
    assert len(headings) > 1 and all("failed" in line for line in headings)


def test_plots_count_the_excluded_runs_at_each_mean(comparison):
    result, records = comparison
    failed, undefined = count_exclusions(records)
    expected = {f"{undefined[0]} undefined", f"{failed[1]} failed, {undefined[1]} undefined"}
    assert expected <= get_texts(jd.plot_comparison(result, ["root", "never"]))
    assert expected <= get_texts(jd.plot_sweep(result, ["root"]))


def test_tpr_is_undefined_without_true_edges(capsys):
    problem = jd.ErdosRenyi(3, jd.Grid([0, 1]))
    result = jd.sweep(problem, 0.1, method=jd.GradientDescent(steps=5), starts=0.0, runs=10)
    assert not result["failed"].any() and not result["undefined_shd"].any()
    for name in ("tpr", "varsortability"):
        assert result[f"undefined_{name}"].values.tolist() == [10, 0]
        assert result[f"mean_{name}_high"].isnull().values.tolist() == [True, False]
    print_sweeps({"": result}, 1, "true DAG")
    assert "undefined 10" in " ".join(capsys.readouterr().out.split())


def test_extending_format_2_excludes_its_tpr_without_true_edges(tmp_path):
    path = shutil.copy(Path(__file__).parents[1] / "storage/fixtures/empty_truth_2.nc", tmp_path)
    assert "undefined" not in jd.comparison_table(xr.load_dataset(path))
    study = jd.read_study(path, runs=7)
    extended, expected = jd.compare(**study, out=path), jd.compare(**study)
    assert extended["undefined_tpr"].values.tolist() == [[7, 0], [7, 0]]
    names = [name for name in expected if name.endswith(("_tpr", "_varsortability"))]
    xr.testing.assert_allclose(extended[names], expected[names])
