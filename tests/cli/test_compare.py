import json

import numpy as np
import pytest

import jaxdag as jd
from jaxdag.cli.printing import warn_edge_limit
from tests.cli.test_commands import run_cli

CONTENDERS = ["--contender", "low: --mu 0.005", "--contender", "--mu 0.05,0.005"]


@pytest.mark.slow
def test_compare_writes_its_files_and_replay_finds_a_failure(tmp_path):
    out, tex, png = (tmp_path / name for name in ("r.nc", "t.tex", "p.png"))
    args = [
        "compare",
        "--a",
        "grid:0.5,1",
        *CONTENDERS,
        "--runs",
        300,
        "--out",
        out,
        "--table",
        tex,
    ]
    assert "--mu 0.05,0.005 \N{MINUS SIGN} low" in run_cli(*args, "--plot", png)
    assert tex.read_text().startswith("\\begin{tabular}") and png.stat().st_size
    cells = json.loads(run_cli("compare", out, "--out", out, "--table", tex, "--json"))["cells"]
    expected = jd.sweep(jd.Bivariate(jd.Grid([0.5, 1])), 0.005, runs=300)["count"]
    np.testing.assert_array_equal([list(cell["count"].values()) for cell in cells[:2]], expected)

    assert "--outcome spurious" in run_cli("replay", out)
    args = ["replay", out, "--cell", "contender=LOW", "--cell", "a=1", "--outcome", "spurious"]
    replayed = json.loads(run_cli(*args, "--json", "--plot", tmp_path / "run.png"))
    assert replayed["run"] == cells[1]["example_run"]["spurious"][0]
    assert replayed["problem"]["a"] == 1 and replayed["point"][1] > replayed["point"][0]
    assert "spurious" in run_cli(*args)
    with pytest.raises(ValueError, match="this cell has no run for --outcome saddle"):
        run_cli(*args[:-1], "saddle")
    with pytest.raises(ValueError, match="run it with jaxdag compare"):
        run_cli("sweep", out)
    for name in "run", "device", "contenders":
        with pytest.raises(ValueError, match=f"{name} is not a grid .* has contender, a"):
            run_cli("replay", out, 3, "--cell", f"{name}=3")


def test_a_basin_map_is_not_replayed(tmp_path):
    jd.basins(jd.Bivariate(0.5), 0.005, resolution=8).to_netcdf(tmp_path / "map.nc")
    with pytest.raises(ValueError, match="is a basin map"):
        run_cli("replay", tmp_path / "map.nc", 3)


def test_help_within_a_contender_runs_nothing(monkeypatch):
    monkeypatch.setattr(jd, "compare", None)
    assert "--momentum" in run_cli("compare", *CONTENDERS, "--contender", "--help")


@pytest.fixture
def capture_arguments(monkeypatch):
    """Return a function from command-line arguments to the keyword arguments of `jd.compare`."""

    def capture(*args):
        def raise_with_arguments(**keywords):
            raise LookupError(keywords)

        monkeypatch.setattr(jd, "compare", raise_with_arguments)
        with pytest.raises(LookupError) as caught:
            run_cli("compare", *args)
        return caught.value.args[0]

    return capture


def test_flags_name_the_contenders(capture_arguments):
    default = capture_arguments()
    assert [learner.label["name"] for learner in default["contenders"].values()] == [
        "dagma", "notears", "golem", "fast",
    ]  # fmt: skip
    assert default["problem"].nodes == 10
    custom = "own: --method hbgd --steps 50 --loss likelihood-ev"
    mixed = capture_arguments(
        "--nodes", 5, "--l1", 0.2, "--learner", "dagma", "--contender", custom
    )
    efforts = capture_arguments(
        "--learner", "fast", "--contender", "more: --learner fast --effort 2"
    )
    assert [learner.label["effort"] for learner in efforts["contenders"].values()] == [1, 2]
    dagma, custom = mixed["contenders"].values()
    assert (dagma.l1, custom.l1, custom.loss, custom.method.steps) == (
        0.2,
        0.2,
        "likelihood-ev",
        50,
    )


def test_a_flag_changes_only_its_own_part_of_the_standard_study(capture_arguments):
    def get_study_size(*args):
        keywords = capture_arguments(*args)
        graphs = keywords["problem"]
        return graphs.nodes, graphs.edges_per_node, graphs.samples, keywords["runs"]

    assert get_study_size() == (10, 2, 100, 50)
    assert get_study_size("--nodes", 20) == (20, 2, 100, 50)
    assert get_study_size("--nodes", 5, "--samples", "population", "--runs", 70) == (5, 2, None, 70)
    assert get_study_size("--nodes", 100)[-1] < 50


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["compare", "--learner", "dagma,dagma"], "two contenders are named 'DAGMA'"),
        (["compare", "--contender", "adam"], "must look like"),
        (["compare", "--contender", "a: --nodes 3"], "--nodes is the same for all"),
        (["compare", *CONTENDERS, "--metric", "shd"], "--metric is one of global"),
        (["compare", "--table", "t.txt"], "end its name with .md"),
        (["replay", "missing.nc"], "there is no file"),
        (
            ["sweep", "--nodes", "grid:4,5", "--samples", "same:nodes"],
            "Grid of nodes cannot be shared",
        ),
        (["sweep", "--nodes", 4, "--samples", "same:nodes"], "same:nodes needs a grid"),
    ],
)
def test_bad_flags_are_rejected(args, message):
    with pytest.raises(ValueError, match=message):
        run_cli(*args)


def test_more_edges_than_pairs_get_a_note(capsys):
    warn_edge_limit(jd.ErdosRenyi(5, 2))
    warn_edge_limit(jd.ErdosRenyi(5, jd.Uniform(1, 2)))
    assert not capsys.readouterr().err
    warn_edge_limit(jd.ErdosRenyi(jd.Grid([5, 20]), jd.Grid([1, 4])))
    assert "at most 10 edges, so 4 per node cannot give 20" in capsys.readouterr().err


def test_replay_prints_graph_metrics_first(tmp_path):
    graphs = jd.ErdosRenyi(4, samples=50)
    jd.sweep(graphs, 1, 0, jd.GradientDescent(steps=2), runs=4, out=tmp_path / "r.nc")
    printed = run_cli("replay", tmp_path / "r.nc", "--worst", "SHD")
    assert printed.index("shd") < printed.index("tpr") < printed.index("steps")
    assert "unranked" not in printed and "converged" not in printed
    assert "counts once in the SHD" in printed
