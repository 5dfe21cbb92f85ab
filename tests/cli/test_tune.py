import itertools
import json
import re
import signal

import pytest
from typer.testing import CliRunner

import jaxdag as jd
from jaxdag.cli import app
from jaxdag.tuning import training
from tests.cli.test_commands import run_cli

TASK = "--a", "uniform:0.5,2"


@pytest.mark.slow
def test_tune_saves_a_file_that_sweep_and_solve_accept(tmp_path):
    file, image = tmp_path / "tuned.json", tmp_path / "tuned.png"
    printed = run_cli("tune", *TASK, "--runs", 5000, "--out", file, "--plot", image)
    assert "mu after" in printed and "100.000%" in printed
    assert image.read_bytes().startswith(b"\x89PNG")

    (sweep,) = json.loads(
        run_cli("sweep", *TASK, "--tuned", file, "--runs", 1e5, "--seed", 9, "--json")
    )["sweeps"]
    assert sweep["cells"][0]["mean_distance"] < 0.0175
    (result,) = json.loads(run_cli("solve", "--a", 1, "--tuned", file, "--start", "0,1", "--json"))[
        "runs"
    ]
    assert (result["outcome"], result["steps"]) == ("global", 1000)
    assert result["x"] == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["tune", "--method", "flow"], "add --horizon"),
        (["tune", "--out", "tuned.txt"], "end its name with .json"),
        (["tune", "--dtype", "float32"], "float64"),
        (["sweep", "--tuned", "tuned.json", "--steps", 5], "--steps cannot go with --tuned"),
    ],
)
def test_bad_flags_are_rejected_before_tuning(args, message):
    with pytest.raises(ValueError, match=message):
        run_cli(*args)


@pytest.mark.parametrize(
    ("args", "pattern"),
    [
        (["--seconds", 0.001], r"time was too short.*raise --seconds.*Iterations: 0\."),
        (["--iterations", 2], "raise --iterations"),
        (["--iterations", 20], "Nothing better was found"),
    ],
)
def test_an_unimproved_setting_is_explained_and_not_recommended(args, pattern, tmp_path):
    zero_rate = "--learning-rate", 1e-300, "--gradient", "smoothed", "--runs", 10
    files = "--out", tmp_path / "same.json", "--plot", tmp_path / "same.png"
    printed = " ".join(run_cli("tune", *zero_rate, *args, *files).split())
    assert re.search(pattern, printed)
    assert "holds the given setting" in printed and "Use it" not in printed


@pytest.mark.slow
def test_a_learner_tuned_on_graphs_runs_from_its_file(tmp_path):
    graphs, file = ("--nodes", 8, "--edges-per-node", 2, "--samples", 500), tmp_path / "mine.json"
    initial_flags = "--mu", "3,1,0.3", "--method", "admm", "--steps", 20, "--l1", 0.3
    small = "--iterations", 40, "--batch", 64, "--runs", 100, "--gradient", "smoothed"
    printed = " ".join(run_cli("tune", *graphs, *initial_flags, *small, "--out", file).split())
    assert "smoothed gradient" in printed and "Use it with --learner" in printed

    def get_mean_shd(*args):
        (sweep,) = json.loads(run_cli("sweep", *args, "--runs", 100, "--seed", 5, "--json"))[
            "sweeps"
        ]
        return sweep["cells"][0]["mean_shd"]

    tuned_shd = get_mean_shd(*graphs, "--learner", file)
    assert tuned_shd < get_mean_shd(*graphs, *initial_flags, "--starts", 0) / 2
    assert get_mean_shd(*graphs, "--tuned", file) == tuned_shd
    study = tmp_path / "study.toml"
    study.write_text('learner = "mine.json"\n[problem]\nnodes=8\nedges_per_node=2\nsamples=500')
    assert get_mean_shd(study) == tuned_shd


@pytest.mark.parametrize("interrupted_iteration", [25, None])
def test_ctrl_c_keeps_the_best_setting_so_far(interrupted_iteration, tmp_path, monkeypatch):
    """With None, the signal arrives after the last iteration, during the checks."""
    descend = training.train_hyperparameters

    def descend_with_signal(*arguments):
        yield from itertools.islice(descend(*arguments), interrupted_iteration)
        signal.raise_signal(signal.SIGINT)
        if interrupted_iteration is not None:
            yield from descend(*arguments)

    monkeypatch.setattr(training, "train_hyperparameters", descend_with_signal)
    path = tmp_path / "tuned.json"
    flags = ["--gradient", "smoothed", "--iterations", "40", "--runs", "200", "--out", str(path)]
    process = CliRunner().invoke(app, ["tune", "--mu", "0.01,0.001", *flags, "--json"])
    assert process.exit_code == 130 and "interrupted after" in process.stderr
    record = json.loads(path.read_text())["record"]
    assert record == json.loads(process.stdout)["record"]
    assert record["improved"] and record["iterations"] == (interrupted_iteration or 40)
    schedule, method = jd.load_tuned(path)
    result = jd.sweep(jd.Bivariate(0.5), schedule, method=method, runs=200)
    assert result["mean_distance"] < record["loss_before"]["low"]
