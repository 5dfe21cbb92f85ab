"""Data and learners in flags, study files and results."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import jaxdag as jd
from jaxdag.cli import app
from jaxdag.cli.flag_conversion import build_graph_run
from jaxdag.cli.flags import SweepFlags
from jaxdag.learners.learner import expand_learner
from jaxdag.storage.serialization import serialize_arguments

STUDY = """
[problem]
nodes = "grid:10,20"
samples = 1e3
noise = "grid:gaussian, gumbel"
standardize = "grid:false,true"
[learner]
name = "DAGMA"
l1 = "grid:0.01,0.03"
"""


def run_sweep(args):
    result = CliRunner().invoke(app, ["sweep", "--json", *args.split()], catch_exceptions=False)
    return json.loads(result.stdout)["sweeps"][0]


def serialize_study(study):
    return serialize_arguments(
        *expand_learner(*map(study.get, ("problem", "schedule", "starts", "method")))
    )


def load_study(path, text):
    path.write_text(text)
    return jd.read_study(path)


def test_flags_a_study_and_python_are_equivalent(tmp_path):
    grids = {"noise": jd.Grid(["gaussian", "gumbel"]), "standardize": jd.Grid([False, True])}
    python = {
        "problem": jd.ErdosRenyi(jd.Grid([10, 20]), samples=1000, **grids),
        "schedule": jd.learners.dagma(jd.Grid([0.01, 0.03])),
    }
    strings = {"noise": "grid:gaussian,gumbel", "standardize": "grid:false,true", "samples": "1000"}
    flags = SweepFlags(nodes="grid:10,20", learner="dagma", l1="grid:0.01,0.03", **strings)
    study, from_flags = load_study(tmp_path / "study.toml", STUDY), build_graph_run(flags)
    assert serialize_study(study) == serialize_study(from_flags) == serialize_study(python)
    assert 2 <= study["runs"] == from_flags["runs"] <= 20


@pytest.mark.parametrize("name", jd.learners.__all__)
@pytest.mark.parametrize(
    "problem",
    [jd.ScaleFree(4, samples=jd.LogUniform(5, 50)), jd.LinearSEM.from_weights(np.eye(22, k=1))],
)
def test_the_result_of_a_learner_rebuilds_its_parts(tmp_path, problem, name):
    parts = serialize_study({"problem": problem, "schedule": getattr(jd.learners, name)()})
    assert (
        serialize_study(load_study(tmp_path / "r.json", json.dumps({"specification": parts})))
        == parts
    )


def test_a_user_loss_is_never_loaded_as_a_built_in_one(tmp_path):
    def least_squares(weights, covariance):
        return (weights * covariance).sum()

    least_squares.__qualname__ = "least_squares"
    parts = serialize_arguments(jd.ErdosRenyi(3, loss=least_squares), 0.1, 0.0, jd.GradientFlow())
    with pytest.raises(ValueError, match="the problem is Python code"):
        load_study(tmp_path / "r.json", json.dumps({"specification": parts}))


def test_flags_replace_a_learners_defaults_and_name_its_start():
    flags = SweepFlags(nodes="4", learner="notears", acyclicity="logdet", start_learner="golem")
    parts = serialize_study(build_graph_run(flags))
    assert (parts["problem"]["acyclicity"], parts["problem"]["l1"]) == ("logdet", 0.1)
    warm_start = parts["method"]["warm_start"]
    assert (warm_start["acyclicity"], warm_start["l1"]) == ("expm", 0.02)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (STUDY + "[method]\nname = 'adam'", "has its own method"),
        (STUDY.replace("samples", "l1"), "set l1 on only one of them"),
        (STUDY.replace("DAGMA", "dogma"), "Did you mean 'dagma'"),
        (STUDY.replace("false,", "no,"), "must look like grid:false,true"),
    ],
)
def test_a_bad_study_of_graphs_is_explained(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        load_study(tmp_path / "study.toml", text)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--learner dagma", "--learner needs --nodes"),
        ("--nodes 5 --learner dagma --steps 9", "--steps cannot go with --learner"),
        ("--nodes 5 --start-learner dagma", "--start-learner goes with --learner"),
        ("--nodes 5 --no-equal-variances", "goes with --learner golem"),
        ("--nodes 5 --standardize --samples 1", "samples must be from 2"),
        ("--samples 1 --nodes 5 --standardize", "samples must be from 2"),
        ("--nodes 5,10", "nodes must be one whole number"),
        ("--nodes 5 --samples grid:few", "samples must be a number"),
        ("--nodes 5 --noise grid:", "a grid of noise must look like"),
        ("--data table.csv --samples 9", "--samples is for random graphs"),
    ],
)
def test_invalid_graph_flags_are_named(args, message):
    with pytest.raises(ValueError, match=message):
        run_sweep(args)


@pytest.mark.slow
def test_a_grid_of_nodes_is_one_result_that_extends_and_runs_again(tmp_path):
    args = "--standardize grid:false,true --samples 3 --noise gumbel --l1 0.05 --steps 30"
    files = f"--out {tmp_path}/r.nc --records {tmp_path}/r.csv"
    run_sweep(f"--nodes grid:3,4 {args} {files} --runs 5")
    extended = run_sweep(f"--nodes grid:3,4 {args} {files} --runs 12")["cells"]
    assert [(cell["nodes"], cell["standardize"]) for cell in extended] == [
        (nodes, scaled) for nodes in (3, 4) for scaled in (False, True)
    ]
    shd = [cell["mean_shd"] for cell in extended]
    for other, expected in ((f"{tmp_path}/r.nc", shd), (f"--nodes 4 {args} --runs 12", shd[2:])):
        assert [cell["mean_shd"] for cell in run_sweep(other)["cells"]] == pytest.approx(expected)
    assert len((tmp_path / "r.csv").read_text().splitlines()) == 1 + 4 * 12


@pytest.mark.parametrize("nodes", [3, 22])
def test_the_default_mu_follows_the_scale_of_a_table(tmp_path, nodes):
    table, initial_mus = jd.graphs.simulate(np.eye(nodes, k=1), 100, seed=0), []
    names = ",".join(f"x{node}" for node in range(nodes))
    for scale in (1, 10):
        np.savetxt(tmp_path / "t.csv", scale * table, delimiter=",", header=names, comments="")
        initial_mus.append(
            build_graph_run(SweepFlags(data=tmp_path / "t.csv", l1="0.1"))["schedule"][0]
        )
    assert initial_mus[0] == pytest.approx(100 * initial_mus[1])
