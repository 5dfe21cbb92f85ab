"""The fixtures were written by earlier releases. Each name ends in its format version."""

import json
import shutil
from pathlib import Path

import numpy as np
import optax
import pytest
import xarray as xr

import jaxdag as jd
from jaxdag.learners.learner import expand_learner

TWO_NODES = jd.Bivariate(0.5), jd.Grid([0.003, 0.01, 0.05])
WELLS = jd.Objective(lambda z: (z[0] ** 2 - 1) ** 2 + z[1] ** 2 + 0.3 * z[0], size=2)
FROM_DATA = jd.Bivariate.from_covariance([[4, 3], [3, 9]])


@pytest.fixture(autouse=True)
def enter_fixture_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "fixtures", tmp_path / "old"))


@pytest.mark.parametrize("name", ["two_nodes", "nodes", "objective"])
def test_a_result_opens_with_all_its_data(name):
    result = xr.load_dataset(f"{name}_1.nc")
    cells = json.loads(Path(f"{name}_1.json").read_text())["cells"]
    assert [cell["count"]["global"] for cell in cells] == np.ravel(result["count"][..., 0]).tolist()
    assert jd.plot_sweep(result).axes
    for suffix in (".nc", ".json"):
        code = {"problem": WELLS} if name == "objective" else {}
        assert jd.read_study(f"{name}_1{suffix}", **code)["runs"] == 10


def test_two_nodes_extend_with_their_export_and_records():
    old = np.load("two_nodes_1.npy")
    out = ["two_nodes_1.nc", "two_nodes_1.json"]
    extended = jd.sweep(*TWO_NODES, runs=50, out=out, records="two_nodes_1.npy")
    fresh = jd.sweep(*TWO_NODES, runs=50)  # Only the new runs can be example runs.
    comparable = (
        result.drop_dims("example").drop_vars("mean_steps") for result in (extended, fresh)
    )
    xr.testing.assert_allclose(*comparable)
    rows = np.load("two_nodes_1.npy")
    assert len(rows) == 150 and (rows[:30] == old).all()
    # Each run counts the steps that it took, and that release's flows took a few more.
    steps = [rows["steps_taken"][rows["mu"] == mu].mean() for mu in extended["mu"].values]
    np.testing.assert_allclose(extended["mean_steps"], steps)
    assert json.loads(Path(out[1]).read_text())["format_version"] == 3


def test_scale_free_result_replays_and_extends_with_its_graphs_and_algorithm():
    stored = np.load("scale_free_2.npy")
    replayed = jd.replay("scale_free_2.nc", 2)
    assert replayed.solution.metrics["score"] == pytest.approx(stored["score"][stored["run"] == 2])
    study = jd.read_study("scale_free_2.nc", runs=8)
    assert study["problem"].hubs == "parents"
    extended = jd.sweep(**study, out="scale_free_2.nc", records="scale_free_2.npy")
    # The release that wrote the fixture gives this mean for 8 runs.
    assert extended["mean_score"].item() == pytest.approx(2.4057838362239607)


@pytest.mark.parametrize(
    ("version", "setting", "expected"),
    [
        ("format_version = 1", "", "parents"),
        ("format_version = 2", "", "parents"),
        ("format_version = 2", 'Hubs = "children"', "children"),
        ("format_version = 3", "", "children"),
        ("", "", "children"),
    ],
)
def test_study_version_sets_the_default_hubs(version, setting, expected):
    lines = version, "schedule = 0.1", "[problem]", 'Name = "Scale-Free"', "nodes = 4", setting
    Path("study.toml").write_text("\n".join(lines))
    assert jd.read_study("study.toml")["problem"].hubs == expected


def test_format_2_golem_nv_keeps_its_empty_start_and_its_threshold():
    # The problem has threshold=10, which the contenders' 0.3 replaced in that format.
    run = jd.replay("golem_nv_2.nc", 1, contender="GOLEM-NV")
    assert (run.problem.threshold, run.solution.steps) == (0.3, 1500)
    np.testing.assert_allclose(run.solution.point[1:, 0], [-0.295249, -0.461359], atol=1e-3)
    extended = jd.compare(**jd.read_study("golem_nv_2.nc", runs=3), out="golem_nv_2.nc")
    assert extended["mean_steps"].sel(contender="GOLEM-NV") == 1500
    assert (extended["mean_edges"] > 0).all()


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("prefix", ["", '[[contenders]]\nname = "NV"\n'])
def test_a_format_2_study_keeps_the_meaning_of_its_learner(version, prefix):
    Path("study.toml").write_text(
        f"format_version = {version}\nproblem = {{nodes = 3, threshold = 0.5}}\n{prefix}"
        'learner = {name = "golem", equal_variances = false}'
    )
    study = jd.read_study("study.toml")
    learner = study["contenders"]["NV"] if prefix else study["schedule"]
    problem, _, _, method = expand_learner(study["problem"], learner)
    assert (method.warm_start is None) == (version == 2)
    assert problem.threshold == (0.3 if prefix and version == 2 else 0.5)


def test_algorithm_3_extends_on_the_standard_model():
    arguments = jd.Bivariate(0.5), jd.schedules.algorithm3()
    assert jd.sweep(*arguments, runs=20, out="algorithm3_1.nc")["count"][0] == 20


def test_algorithm_4_on_data_keeps_its_old_meaning():
    schedule = jd.schedules.algorithm4(jd.Grid([0.01, 0.02]), stages=2)
    with pytest.raises(ValueError, match="now follow the problem's units"):
        jd.sweep(FROM_DATA, schedule, runs=20, out="units_1.nc")
    old = xr.load_dataset("units_1.nc")
    rerun = jd.sweep(**jd.read_study("units_1.nc"), out="units_1.nc")
    np.testing.assert_array_equal(rerun["count"][:, :6], old["count"])
    np.testing.assert_allclose(jd.sweep(**jd.read_study(old)).mean_distance, old.mean_distance)


@pytest.mark.parametrize(
    ("name", "code", "reason"),
    [
        ("nodes_1.nc", {}, "classified by another rule"),
        ("objective_1.nc", {"problem": WELLS}, "classified by another rule"),
        ("noisy_1.nc", {"method": jd.Optax(optax.noisy_sgd(0.01, key=0), steps=5)}, "noise"),
    ],
)
def test_runs_that_would_end_differently_are_not_extended(name, code, reason):
    before = Path(name).read_bytes()
    with pytest.raises(ValueError, match=reason):
        jd.sweep(**jd.read_study(name, runs=20, **code), out=name)
    assert Path(name).read_bytes() == before
