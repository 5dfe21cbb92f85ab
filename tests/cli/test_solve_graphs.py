import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import jaxdag as jd
from tests.cli.test_commands import run_cli

NAMES = ["=a", r"$\b$", "c:d"]
FORK = [[0, 1, 0.7], [0, 0, 0], [0, 0, 0]]


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "data.csv"
    pd.DataFrame(jd.graphs.simulate(FORK, 2000, 0), columns=NAMES).to_csv(path, index=False)
    return path


def test_solve_lists_the_graphs_of_a_table_by_their_names(data, tmp_path):
    out, plot = tmp_path / "graphs.csv", tmp_path / "best.png"
    args = "solve", "--data", data, "--mu", 0.01, "--runs", 200, "--out", out
    report = json.loads(run_cli(*args, "--json"))
    best = report["minima"][0]
    assert best["graph"] == r"=a -> $\b$, =a -> c:d"
    np.testing.assert_allclose(best["weights"], FORK, atol=0.1)
    assert sum(graph["runs"] for graph in report["minima"]) == 200
    assert best["graph"] in run_cli(*args, "--plot", plot)
    assert pd.read_csv(out)["graph"][0] == "'" + best["graph"]  # not a formula


def test_solve_runs_a_learner_once_from_its_own_start(data):
    [minimum] = json.loads(run_cli("solve", "--data", data, "--learner", "fast", "--json"))[
        "minima"
    ]
    np.testing.assert_allclose(minimum["weights"], FORK, atol=0.1)
    assert minimum["runs"] == 1


def test_basins_maps_the_plane_of_two_named_edges(data, tmp_path):
    edges, out = ("--edge", "=a:c:d", "--edge", "c:d:=a"), tmp_path / "map.nc"
    args = "basins", "--data", data, "--mu", 0.01, "--resolution", 14, "--out", out
    report = json.loads(run_cli(*args, *edges, "--plot", tmp_path / "map.png", "--json"))
    assert sum(graph["share"] for graph in report["minima"]) == pytest.approx(1)
    stored = xr.load_dataset(out)
    assert np.argwhere(stored.plane.values).tolist() == [[0, 0, 2], [1, 2, 0]]
    assert jd.plot_basins(stored).axes[0].get_xlabel() == "weight =a→c:d"


@pytest.mark.slow
def test_solve_draws_one_graph_and_measures_against_it():
    [best] = json.loads(run_cli("solve", "--nodes", 3, "--runs", 200, "--json"))["minima"]
    assert (best["shd"], best["score"]) == (0, pytest.approx(1.5, abs=1e-3))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("solve --nodes grid:3,4", "pass numbers"),
        ("solve --start 0,1 --runs 5", "--runs needs"),
        ("solve --data DATA --start 0,1", "for two nodes"),
        ("basins --data DATA --edge x:y --edge y:x", "among the nodes"),
        ("basins --edge 0:1 --edge 1:0", "--edge for --nodes"),
    ],
)
def test_bad_flags_are_explained(args, message, data):
    with pytest.raises(ValueError, match=message):
        run_cli(*args.replace("DATA", str(data)).split())
