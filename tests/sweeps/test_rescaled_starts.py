"""Outputs hold the start that a run used, which lies in the domain of log-det."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import jaxdag as jd
from jaxdag.cli.sweep_tables import print_sweeps

COVARIANCE = [[1, 0.5, 0.2], [0.5, 2, 0.1], [0.2, 0.1, 3]]
METHOD, STARTS = jd.GradientDescent(0.01, steps=3), jd.Uniform(-1.2, 1.2)
FIXTURES = Path(__file__).parents[1] / "storage" / "fixtures"


def read_starts(path):
    return pd.DataFrame(np.load(path)).filter(like="start_").to_numpy().reshape(-1, 3, 3)


def compute_spectral_radius(weights):
    return abs(np.linalg.eigvals(weights**2)).max(axis=-1)


def test_records_and_replay_hold_the_used_start_and_cells_count_it(tmp_path, capsys):
    grid = [0.4, 1.0, 9.0]
    drawn_path, used_path = tmp_path / "drawn.npy", tmp_path / "used.npy"
    unconstrained = jd.LinearSEM(COVARIANCE, "polynomial")
    baseline = jd.sweep(unconstrained, 0.1, STARTS, METHOD, runs=40, records=drawn_path)
    problem = jd.LinearSEM(COVARIANCE, s=jd.Grid(grid))
    result = jd.sweep(problem, 0.1, STARTS, METHOD, runs=40, records=used_path, chunk_size=25)

    drawn, records = read_starts(drawn_path), np.load(used_path)
    expected_counts = [(compute_spectral_radius(drawn) >= s).sum() for s in grid]
    assert result["rescaled"].values.tolist() == expected_counts and baseline["rescaled"] == 0
    assert expected_counts[0] > expected_counts[1] > expected_counts[2] == 0
    used, drawn = read_starts(used_path), drawn[records["run"]]
    assert (compute_spectral_radius(used) < records["s"]).all()
    is_inside = compute_spectral_radius(drawn) < records["s"]
    np.testing.assert_array_equal(used[is_inside], drawn[is_inside])

    index = np.flatnonzero(~is_inside)[0]
    run = jd.replay(result, records["run"][index], s=records["s"][index])
    np.testing.assert_array_equal(run.start, used[index])
    repeated = jd.solve(run.problem, run.schedule, run.start, run.method)
    np.testing.assert_allclose(repeated.point[0], run.solution.point, rtol=1e-12)

    print_sweeps({"": result}, 1.0, "global")
    assert f"log-det: {sum(expected_counts)}." in " ".join(capsys.readouterr().out.split())
    print_sweeps({"": baseline}, 1.0, "global")
    assert "rescaled" not in capsys.readouterr().out


def test_trajectory_begins_at_the_used_start():
    path = jd.trajectory(jd.LinearSEM(COVARIANCE), 0.1, np.full((3, 3), 5.0), METHOD)
    np.testing.assert_allclose(path.point[0], 0.5 * (1 - np.eye(3)))
    assert len(path.point) == 4


def test_two_node_results_have_no_count():
    assert "rescaled" not in jd.sweep(jd.Bivariate(0.5), 0.005, runs=10)


def test_format_2_result_extends_without_a_count(tmp_path):
    path = shutil.copy(FIXTURES / "rescaled_2.nc", tmp_path)
    extended = jd.sweep(**jd.read_study(path, runs=20), out=path)
    fresh = jd.sweep(jd.LinearSEM(COVARIANCE), 0.1, STARTS, METHOD, runs=20)
    assert "rescaled" not in extended and "rescaled" not in xr.load_dataset(path)
    assert fresh["rescaled"] > 0
    assert extended["mean_score"].item() == pytest.approx(fresh["mean_score"].item())
