import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import typer
from typer.testing import CliRunner

import jaxdag as jd
from jaxdag.cli import app

NAMES = ["=rain", 'wet "$x^$" \\', "t:slip"]
WEIGHTS = np.diag([1.5, -1.0], 1)


@pytest.fixture
def frame():
    return pd.DataFrame(jd.graphs.simulate(WEIGHTS, 1000, 0), columns=NAMES)


@pytest.fixture
def data(frame, tmp_path):
    frame.assign(site="north").to_csv(tmp_path / "data.csv")
    return tmp_path / "data.csv"


def run_fit(data, *options):
    arguments = ["fit", str(data), "--ignore", "site", *map(str, options)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).output


def test_every_output_keeps_names_as_text(data, tmp_path):
    table, dot, image = (tmp_path / f"graph.{suffix}" for suffix in ("csv", "dot", "PNG"))
    output = run_fit(
        data, "--model", "equal-variance", "--out", table, "--out", dot, "--plot", image
    )
    assert "3 variables, 2 edges (0 undirected), equal-variance model" in output
    assert f"{NAMES[0]} -> {NAMES[1]}" in output
    edges = pd.read_csv(table)
    assert list(edges["source"]) == ["'=rain", NAMES[1]]
    np.testing.assert_allclose(edges["weight"], [1.5, -1], atol=0.1)
    assert r'"=rain" -> "wet \"$x^$\" \\"' in dot.read_text()
    assert image.read_bytes().startswith(b"\x89PNG")


def test_json_contains_the_result_of_fit(data, frame):
    output, expected = (
        json.loads(run_fit(data, "--json", "--bootstrap", 5)),
        jd.fit(frame, bootstrap=5),
    )
    pd.testing.assert_frame_equal(pd.DataFrame(output["edges"]), expected.edges, check_dtype=False)
    assert (output["names"], output["samples"], output["resamples"]) == (NAMES, 1000, 5)
    assert output["equal_variance_p"] is None


@pytest.mark.parametrize("command", typer.main.get_command(app).commands.values())
def test_every_command_takes_json(command):
    assert "--json" in [flag for parameter in command.params for flag in parameter.opts]


def test_undirected_edges_and_constraints(data):
    assert run_fit(data).count(" -- ") == 2
    output = run_fit(data, "--require", f"{NAMES[2]}:{NAMES[1]}")
    assert f"{NAMES[1]} -> {NAMES[0]}" in output
    assert f"{NAMES[0]} -> {NAMES[1]}" not in run_fit(data, "--forbid", f"{NAMES[0]}:{NAMES[1]}")


def test_the_figure_has_every_node_and_edge(frame):
    [axes] = jd.plot_graph(jd.fit(frame, model="free-variance")).axes
    assert [text.get_text() for text in axes.texts] == NAMES
    assert [patch.get_linestyle() for patch in axes.patches] == ["--", "--"]


def test_bad_options_are_rejected(data):
    with pytest.raises(ValueError, match="is an input and would be overwritten"):
        run_fit(data, "--out", data)
    with pytest.raises(ValueError, match="end its name with"):
        run_fit(data, "--out", "graph.xlsx")
    with pytest.raises(ValueError, match="not SOURCE:TARGET"):
        run_fit(data, "--forbid", "rain")


def test_a_text_column_is_named_without_a_traceback(data):
    command = [sys.executable, "-c", "from jaxdag.cli import main; main()", "fit", data]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 2
    assert "column 'site' holds 'north' on line 2" in process.stderr
    assert "Traceback" not in process.stderr


@pytest.mark.parametrize("suffix", ["csv", "dot", "svg"])
def test_other_files_are_replaced_only_with_overwrite(data, tmp_path, suffix):
    path = tmp_path / f"notes.{suffix}"
    path.write_text("mine")
    with pytest.raises(ValueError, match="--overwrite"):
        run_fit(data, "--out", path)
    assert path.read_text() == "mine"
    run_fit(data, "--out", path, "--overwrite")
    run_fit(data, "--out", path)
    assert "rain" in path.read_text()


def test_a_numeric_header_and_missing_values(frame, tmp_path):
    table = frame.set_axis([2019, 2020, 2021], axis=1).assign(site="north")
    table.iloc[5, 1] = np.nan
    table.to_csv(path := tmp_path / "years.csv", index=False, na_rep="*")
    with pytest.raises(ValueError, match="--header or --no-header"):
        run_fit(path)
    with pytest.raises(ValueError, match="--drop-incomplete"):
        run_fit(path, "--header")
    assert run_fit(path, "--header", "--drop-incomplete").startswith(
        "999 rows (1 incomplete left out)"
    )


def test_a_covariance_needs_its_sample_size(frame, tmp_path):
    covariance = frame.assign(site=np.arange(1000) % 7, more=np.arange(1000) % 3).cov()
    covariance.to_csv(path := tmp_path / "covariance.csv")
    with pytest.raises(ValueError, match="--samples N"):
        run_fit(path, "--ignore", "more")
    assert run_fit(path, "--samples", 1000).startswith("1000 rows, 4 variables, 2 edges")
    path.write_text("80\nx\tsite\ty\n1\n0\t1\n0.6\t0\t1\n")
    assert run_fit(path).startswith("80 rows, 2 variables, 1 edges")


def test_jax_is_not_imported(data, tmp_path):
    script = (
        "import sys; from jaxdag.cli import app; app(standalone_mode=False); print(*sys.modules)"
    )
    outputs = [f"--out={tmp_path}/graph.{suffix}" for suffix in ("csv", "dot", "png")]
    command = [sys.executable, "-c", script, "fit", data, "--ignore", "site", *outputs]
    modules = subprocess.check_output(command, text=True).split()
    assert "pandas" in modules
    assert "jax" not in modules


def test_tiers_patterns_and_frequencies(frame, tmp_path):
    frame.set_axis(["a, *", "b:*", "c"], axis=1).assign(site=1).to_csv(path := tmp_path / "t.csv")
    assert "c -> b:*" in run_fit(path, "--forbid", "*:c")
    assert "a, * -> b:*" in run_fit(path, "--forbid", "b:*:a, *")
    assert "c -> b:*" in run_fit(path, "--tier", "c", "--tier", '"a, *", b:*')
    output = run_fit(path, "--tier", "a, *", "--tier", "*", "--bootstrap", 10)
    assert "frequencies from 10 resamples" in output
    assert "in 100%:  -> 100%  <-   0%  --   0%" in output


def test_a_file_with_a_bare_index_or_a_row_of_means_names_the_cause(frame, tmp_path):
    path = tmp_path / "t.csv"
    frame.to_csv(path, header=False)
    with pytest.raises(ValueError, match="--ignore 0"):
        CliRunner().invoke(app, ["fit", str(path)], catch_exceptions=False)
    assert (
        "3 variables, 2 edges" in CliRunner().invoke(app, ["fit", str(path), "--ignore=0"]).output
    )
    pd.concat([frame, frame.agg(["mean"])]).round(3).assign(site="north").to_csv(path)
    with pytest.raises(ValueError, match=r"equals the (total|mean) of other rows"):
        run_fit(path)
