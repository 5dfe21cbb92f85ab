import io
import json

import numpy as np
import pytest
import xarray as xr

import jaxdag as jd
from jaxdag.cli.sweep_tables import print_sweeps
from jaxdag.core.outcome import OUTCOME_NAMES

NAMES = ["shd", "tpr", "fdr", "exact", "edges", r"$\own$"]


def make_result(**grids):
    """Return a result in which each cell has 97 unranked runs and 3 that diverged."""
    shape = tuple(map(len, grids.values()))
    cells = xr.DataArray(np.linspace(0.2, 0.8, np.prod(shape, dtype=int)).reshape(shape), grids)
    count = xr.DataArray([0, 0, 0, 3, 0, 0, 97], {"outcome": OUTCOME_NAMES})
    count = xr.zeros_like(cells, int) + count
    variables = {"count": count, "failed": xr.full_like(cells, 3, int)}
    variables |= dict.fromkeys(("fraction", "ci_low", "ci_high"), count / 100)
    variables |= dict.fromkeys(("converged", "mean_distance", "mean_steps"), cells)
    for name in NAMES:
        for suffix, factor in {"": 1, "_low": 0.9, "_high": 1.2}.items():
            variables[f"mean_{name}{suffix}"] = factor * cells * (100 if name == "shd" else 1)
    attrs = {"metrics": json.dumps(NAMES), "runs": 100, "confidence": 0.95}
    return xr.Dataset(variables, attrs=attrs)


def test_each_metric_has_a_panel_with_the_longest_grid_as_x():
    result = make_result(noise=["gaussian", "gumbel"], nodes=[10, 20, 50])
    figure = jd.plot_sweep(result)
    figure.savefig(io.BytesIO())  # A name read as mathematics would fail here.
    assert [axes.get_title() for axes in figure.axes] == ["SHD", "TPR", "FDR", NAMES[-1]]
    expected = np.transpose([result.nodes, result.mean_shd.sel(noise="gumbel")])
    np.testing.assert_allclose(figure.axes[0].lines[1].get_xydata(), expected)
    assert figure.legends[0].get_texts()[1].get_text() == "noise = gumbel"
    assert "left out: 18" in figure.get_suptitle()


@pytest.mark.parametrize("metrics", [["exact"], []])
@pytest.mark.parametrize(
    "grids", [{}, {"standardize": [False, True]}, {"l1": np.arange(9.0), "low": np.arange(9.0)}]
)
def test_metrics_and_fractions_are_drawn_over_any_grids(grids, metrics):
    figure = jd.plot_sweep(make_result(**grids), metrics)
    figure.savefig(io.BytesIO(), dpi=20)
    assert (figure.axes[0].get_title() == "exact recovery") == bool(metrics)


def test_an_unknown_metric_is_named():
    with pytest.raises(ValueError, match="metrics names 'sdh'"):
        jd.plot_sweep(make_result(), ["sdh"])


def test_the_printed_table_starts_with_the_metrics_and_fits_a_terminal(capsys):
    result = make_result(nodes=[10, 100], edges_per_node=[2.0, 4.0], noise=["exponential"])
    print_sweeps({"": result}, 1, "true DAG")
    printed = capsys.readouterr().out
    rows = [" ".join(line.split()) for line in printed.splitlines()]
    assert "100 4 exponential 80.00 72.00-96.00 0.800 0.800 80.0% 3" in rows
    assert printed.index("SHD") < printed.index("3 diverged")
    assert max(map(len, printed.splitlines())) <= 80
