import io
import re

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from markdown_it import MarkdownIt
from matplotlib.text import Text

import jaxdag as jd

NAMES = ["=1+1", r"[_a] $\bad{$ 5% & b|c *d* <e>", "_hidden"]


@pytest.fixture(scope="module")
def result():
    return jd.compare(
        jd.Bivariate(0.5), dict(zip(NAMES, [0.005, 0.02, 0.1], strict=True)), runs=200
    )


def test_csv_has_every_digit_and_no_formula(result):
    table = pd.read_csv(io.StringIO(jd.comparison_table(result, "csv")))
    assert table["contender"].tolist()[:3] == ["'=1+1", *NAMES[1:]] and len(table) == 5
    percentages = 100 * result.sel(outcome="global")[["fraction", "diff_fraction_low"]]
    assert table["global (%)"][:3].tolist() == pytest.approx(percentages["fraction"].values)
    assert table["global (%) low"][3:].tolist() == pytest.approx(
        percentages["diff_fraction_low"][1:].values
    )


def test_markdown_renders_names_as_they_are(result):
    tokens = MarkdownIt().enable("table").parse(jd.comparison_table(result))
    cells = ["".join(part.content for part in t.children) for t in tokens if t.type == "inline"]
    assert cells[5::5] == [*NAMES, *(f"{name} \N{MINUS SIGN} =1+1" for name in NAMES[1:])]
    mean, low, high = map(float, re.findall(r"[\d.]+", cells[6]))
    first = 100 * result[["fraction", "ci_low", "ci_high"]].isel(contender=0, outcome=0)
    assert [mean, low, high] == pytest.approx(first.to_dataarray().values, abs=0.051)


def test_latex_escapes_names(result):
    row = jd.comparison_table(result, "latex").splitlines()[5]
    assert row.startswith(
        r"{[}\_a] \$\textbackslash{}bad\{\$ 5\% \& b\textbar{}c {*}d{*} "
        r"\textless{}e\textgreater{} & $"
    )


def test_latex_spells_out_greek_letters(result):
    renamed = result.assign_coords(contender=[NAMES[0], "λ ≤ Δ", "small μ"])
    table = jd.comparison_table(renamed, "latex")
    assert table.isascii() and r"$\lambda$ $\leq$ $\Delta$ & " in table and r"small $\mu$" in table


def test_an_isolated_point_keeps_its_interval(result):
    cells = xr.concat([result] * 4, pd.Index([1, 2, 3, 4], name="a"), data_vars="all")
    cells = cells.transpose("contender", ...)
    cells["fraction"] = cells["fraction"].where(cells["a"] != 2)
    bars = jd.plot_comparison(cells).axes[0].containers[0].lines[2][0].get_segments()
    low, high = (100 * result[end].values[0, 0] for end in ("ci_low", "ci_high"))
    np.testing.assert_allclose([bar for bar in bars if len(bar)], [[[1, low], [1, high]]])


def test_the_figure_shows_names_as_they_are(result):
    figure = jd.plot_comparison(result)
    figure.savefig(io.BytesIO())  # As mathematics, the second name would not parse.
    assert set(NAMES) <= {text.get_text() for text in figure.findobj(Text)}
    heights = [bar.lines[0].get_ydata()[0] for bar in figure.axes[0].containers]
    assert heights == pytest.approx(100 * result["fraction"].sel(outcome="global").values)


def test_other_results_and_unknown_names_are_rejected(result):
    with pytest.raises(ValueError, match="takes the result of compare"):
        jd.comparison_table(jd.sweep(jd.Bivariate(0.5), 0.1, runs=10))
    with pytest.raises(ValueError, match="'shd' is not among global"):
        jd.plot_comparison(result, ["shd"])
