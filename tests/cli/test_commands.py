import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import jaxdag as jd
from jaxdag.cli import app
from tests.oracles import build_model_covariance, load_reference, solve_scipy_flow


def run_cli(*args):
    return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False).stdout


def test_sweep_compares_four_schedules_by_default():
    lines = {line[:12].strip(): line for line in run_cli("sweep", "--runs", 2000).splitlines()}
    assert "100.000%" in lines["Algorithm 2"] and "100.000%" in lines["Algorithm 3"]
    assert "100.000%" not in lines["fixed mu ="]


def test_sweep_prints_json_for_a_grid():
    (sweep,) = json.loads(run_cli("sweep", "--mu", "grid:0.005,0.05", "--runs", "1e5", "--json"))[
        "sweeps"
    ]
    low, high = (cell["fraction"]["global"] for cell in sweep["cells"])
    assert low == pytest.approx(load_reference("basin")[0]["p_global"], abs=0.005)
    assert high == 1


def test_solve_reads_and_writes_tables(tmp_path):
    (tmp_path / "in.csv").write_text("Y;X\n1;0\n\n-1;0.5\n")
    args = "--a", -1, "--mu", 0.01, "--starts", tmp_path / "in.csv", "--out", tmp_path / "out.csv"
    final_points = [
        [row["x"], row["y"]] for row in json.loads(run_cli("solve", *args, "--json"))["runs"]
    ]
    expected = [
        solve_scipy_flow(build_model_covariance(-1), 0.01, start) for start in ([0, 1], [0.5, -1])
    ]
    np.testing.assert_allclose(final_points, expected, 1e-7)
    written = np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1, usecols=(2, 3))
    np.testing.assert_array_equal(written, final_points)


def test_solve_takes_any_method():
    args = "--mu", 0.01, "--start", "1,0", "--method", "HBGD", "--steps", 7, "--json"
    assert json.loads(run_cli("solve", *args))["runs"][0]["steps"] == 7


def test_the_default_schedule_lets_a_discrete_method_finish():
    (result,) = json.loads(run_cli("solve", "--start", "0,1", "--method", "gd", "--json"))["runs"]
    assert (result["outcome"], result["x"]) == ("global", pytest.approx(0.5, abs=1e-3))


def test_landscape_lists_the_points():
    result = json.loads(run_cli("landscape", "--a", 1, "--mu", 0.01, "--json"))
    assert result["tau"] == pytest.approx(0.0166327, rel=1e-5)
    assert [point["kind"] for point in result["points"]] == ["minimum", "saddle", "minimum"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("sweep --method hbg", "Did you mean 'hbgd'"),
        ("sweep --momentum 0.5", "unknown setting of flow 'momentum'"),
        ("sweep --mu uniform:1", "uniform:LOW,HIGH"),
        ("sweep --mu 0.1 --decay 0.5", "cannot go with --decay"),
        ("sweep --decay 0.5", "geometric needs a value for mu0"),
        ("solve --start 1", "two numbers"),
        ("sweep --mu curvature", "mu must be a number"),
        ("sweep --mu 0.1 --a units:1,2,3", "unknown form of a 'units'"),
        ("sweep --mu logspace:-1,1,3", "two ends of one sign"),
        ("sweep --mu 0.1 --out ~nobody_has_this_name/r.nc", "does not exist"),
    ],
)
def test_bad_flags_are_explained(args, message):
    with pytest.raises(ValueError, match=message):
        run_cli(*args.split())


def test_an_error_has_no_traceback():
    command = [sys.executable, "-m", "jaxdag", "sweep", "--mu", "-1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.startswith("Error: mu in the schedule must be positive")


def test_help_imports_no_numerical_library():
    code = "import sys, jaxdag.cli; sys.exit(bool({'jax', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    "args",
    [
        "sweep --mu 0.01 --out taken.csv",
        "sweep --mu 0.01 --records taken.csv",
        "sweep --plot taken.png",
        "solve --start 0,1 --out taken.nc",
        "solve --start 0,1 --plot taken.png",
        "basins --out taken.csv",
        "basins --plot taken.png",
        "landscape --plot taken.png",
        "tune --out taken.json",
        "tune --plot taken.png",
        "figures --only 1 --out .",
        "figures --only escape --out .",
    ],
)
def test_no_command_replaces_another_file(args, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["taken.csv", "taken.png", "taken.nc", "taken.json", "figure01.png", "escape_g.csv"]
    for name in names:
        (tmp_path / name).write_text("kept")
    with pytest.raises(ValueError, match=r"exists already.*--overwrite"):
        run_cli(*args.split())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"] * len(names)


def test_solve_replaces_its_own_table_and_others_on_request(tmp_path):
    (out := tmp_path / "ends.csv").write_text("other")
    run_cli("solve", "--mu", 0.01, "--start", "0,1", "--out", out, "--overwrite")
    run_cli("solve", "--mu", 0.01, "--start", "2,1", "--out", out)
    assert out.read_text().splitlines()[1].startswith("2.0,1.0,")


FUZZED_FLAGS = ["a", "mu", "mu0", "floor", "beta", "nodes", "graph"]
FUZZED_FLAGS += ["horizon", "solver", "step-size", "steps"]


@given(
    flag=st.sampled_from(FUZZED_FLAGS),
    form=st.sampled_from(["", "grid:", "uniform:", "logspace:", "curvature:", "units:", "same:"]),
    parts=st.lists(st.sampled_from(["", "0", "-1", "3", "nan", "1e400", "curvature"]), max_size=3),
)
@settings(max_examples=100)
def test_fuzzed_values_raise_only_value_error(flag, form, parts):
    method = "hbgd" if flag.startswith("step") else "flow"
    # Nothing is computed, because --runs 0 is rejected.
    with pytest.raises(ValueError):
        run_cli("sweep", f"--{flag}={form}{','.join(parts)}", "--method", method, "--runs", 0)


def test_a_sweep_of_flows_imports_no_library_that_it_does_not_use():
    command = [sys.executable, "-X", "importtime", "-m", "jaxdag", "sweep", "--runs", "100"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "xarray" in imports and not any(x in imports for x in (" optax", " scipy"))


def test_version_and_short_help():
    assert run_cli("--version") == f"jaxdag {jd.__version__}\n"
    assert "Run homotopies" in run_cli("-h") and "--resolution" in run_cli("basins", "-h")


def test_a_missing_table_is_named(tmp_path):
    command = [sys.executable, "-m", "jaxdag", "fit", "absent.csv"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.stderr.startswith("Error: there is no file absent.csv.")


def test_a_learner_name_without_suffix_suggests_its_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.json").touch()
    with pytest.raises(ValueError, match=r"write mine\.json"):
        run_cli("sweep", "--nodes", 5, "--learner", "mine")
