import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.image import imread

import jaxdag as jd
from tests.cli.test_commands import run_cli
from tests.oracles import load_reference


def test_basins_prints_and_writes_the_same_map(tmp_path):
    args = "basins", "--a", 1, "--mu", 0.001, "--box", "0,1,0,0.5", "--resolution", 40
    assert "exact flow share: 0.7592745" in run_cli(*args, "--out", tmp_path / "map.csv")
    for _ in range(2):  # A basin map may overwrite a basin map.
        run_cli(*args, "--out", tmp_path / "map.csv")
        printed = json.loads(run_cli(*args, "--out", tmp_path / "map.nc", "--json"))
    expected = load_reference("basin")[5]["p_global"]
    assert printed["fraction"]["global"] == pytest.approx(expected, abs=0.01)
    saved, table = xr.load_dataset(tmp_path / "map.nc"), pd.read_csv(tmp_path / "map.csv")
    assert (saved.outcome == 0).sum() == printed["count"]["global"]
    names = table.pivot(index="y", columns="x", values="outcome")
    np.testing.assert_array_equal(saved.label.values[saved.outcome], names)
    assert len(jd.plot_basins(saved).axes[0].lines) == 4


def test_basins_does_not_replace_another_result(tmp_path):
    xr.Dataset({"count": 3}).to_netcdf(tmp_path / "sweep.nc")
    with pytest.raises(ValueError, match="is not a basin map"):
        run_cli("basins", "--out", tmp_path / "sweep.nc")
    assert xr.load_dataset(tmp_path / "sweep.nc")["count"] == 3


def test_critical_finds_tau():
    result = json.loads(run_cli("critical", "--mu", "grid:0.001,0.1", "--runs", 200, "--json"))
    assert result["value"] == pytest.approx(0.0214152, rel=1e-5)


PLOT_COMMANDS = ["basins --resolution 8 --start 0,1", "solve --mu 0.01 --start 0,1", "landscape"]


@pytest.mark.parametrize("args", PLOT_COMMANDS)
def test_plot_writes_an_image(args, tmp_path):
    run_cli(*args.split(), "--plot", tmp_path / "image.png")
    assert imread(tmp_path / "image.png").std() > 0.02


@pytest.mark.parametrize("args", PLOT_COMMANDS)
@pytest.mark.parametrize("name", ["missing/image.png", "image.txt"])
def test_a_bad_plot_path_is_the_first_error(args, name, tmp_path):
    with pytest.raises(ValueError, match="cannot write"):
        run_cli(*args.split(), "--a", 0, "--plot", tmp_path / name)


def test_a_failed_command_creates_and_modifies_no_file(tmp_path):
    (tmp_path / "old.csv").write_text("kept")
    with pytest.raises(ValueError, match="--box must be"):
        outputs = "--plot", tmp_path / "new.png", "--out", tmp_path / "old.csv"
        run_cli("basins", "--box", "1", *outputs, "--overwrite")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


def test_a_map_of_one_basin_reports_no_boundary():
    printed = run_cli("basins", "--mu", 0.05, "--resolution", 40)
    assert "no boundary" in printed and "nan" not in printed


def test_an_image_path_in_out_suggests_plot():
    with pytest.raises(ValueError, match="For an image, use --plot"):
        run_cli("basins", "--out", "map.png")
