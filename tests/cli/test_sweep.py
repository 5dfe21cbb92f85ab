import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import xarray as xr
from typer.testing import CliRunner

import jaxdag as jd
from jaxdag.cli import app


def run_sweep(*args):
    return CliRunner().invoke(app, ["sweep", *map(str, args)], catch_exceptions=False).stdout


def test_flags_a_study_and_a_result_name_the_same_sweep(tmp_path):
    study, out = tmp_path / "study.toml", tmp_path / "r.nc"
    study.write_text("seed = 4\nruns = 10\n[problem]\na = 1\n[schedule]\nmu = 'grid:0.005,0.05'")
    run_sweep("--a", 1, "--mu", "grid:0.005,0.05", "--seed", 4, "--runs", 500, "--out", out)
    run_sweep(study, "--runs", 900, "--out", out, "--plot", tmp_path / "p.svg")
    cells = json.loads(run_sweep(out, "--json"))["sweeps"][0]["cells"]
    expected = jd.sweep(jd.Bivariate(1), jd.Grid([0.005, 0.05]), seed=4, runs=900)["count"]
    np.testing.assert_array_equal([list(cell["count"].values()) for cell in cells], expected)
    assert "<svg" in (tmp_path / "p.svg").read_text()
    with pytest.raises(ValueError, match="--a cannot go with a study"):
        run_sweep(study, "--a", 2)


def test_cells_that_miss_the_precision_are_reported():
    printed = run_sweep("--mu", "grid:0.005,0.05", "--precision", 0.005, "--runs", 3000)
    assert "short of the precision: 1" in " ".join(printed.split())


def count_saved_runs(path):
    return int(xr.load_dataset(path)["count"].sum()) if path.exists() else 0


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
@pytest.mark.slow
def test_kills_and_ctrl_c_on_two_devices_change_no_count(tmp_path):
    out = tmp_path / "r.nc"
    command = [sys.executable, "-m", "jaxdag", "sweep", "--mu", "0.005", "--runs", "1e12"]
    command += ["--out", out, "--checkpoint-every", "0"]
    environment = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"), **os.environ}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    for signal_number, delay in ((signal.SIGKILL, 0.13), (signal.SIGINT, 0.05)):
        before = count_saved_runs(out)
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as process:
            try:
                while count_saved_runs(out) <= before and process.poll() is None:
                    time.sleep(0.1)
                with pytest.raises(OSError, match="another sweep is writing"):
                    jd.sweep(jd.Bivariate(0.5), 0.005, out=out)
                time.sleep(delay)
                process.send_signal(signal_number)
                errors = process.communicate(timeout=60)[1]
            finally:
                process.kill()
    assert process.returncode == 130
    assert "The same command resumes it" in errors and "Traceback" not in errors
    runs = count_saved_runs(out) + 1000
    resumed, fresh = (jd.sweep(jd.Bivariate(0.5), 0.005, runs=runs, out=o) for o in (out, None))
    np.testing.assert_array_equal(resumed["count"], fresh["count"])


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
def test_sigterm_saves_the_runs_since_the_last_checkpoint(tmp_path):
    out, records = tmp_path / "r.nc", tmp_path / "runs.npy"
    command = [sys.executable, "-m", "jaxdag", "sweep", "--mu", "0.005", "--runs", "1e12"]
    command += ["--out", out, "--records", records, "--checkpoint-every", "1e6"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not (records.exists() and records.stat().st_size) and process.poll() is None:
                time.sleep(0.05)
            process.terminate()
            errors = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 143
    assert "The same command resumes it" in errors and "Traceback" not in errors
    assert count_saved_runs(out) == len(np.load(records, mmap_mode="r")) > 0


def test_only_a_known_truth_is_called_true(tmp_path):
    rows = np.random.default_rng(0).normal(size=(50, 2)) @ [[1, 2], [0, 1]]
    np.savetxt(tmp_path / "t.csv", rows, delimiter=",", header="u,v", comments="")
    assert "true DAG" in run_sweep("--mu", 0.005, "--runs", 100)
    printed = run_sweep("--data", tmp_path / "t.csv", "--mu", 0.005, "--runs", 100)
    assert "best DAG" in printed and "true" not in printed


def test_solve_drops_no_start_from_a_table(tmp_path):
    path = tmp_path / "starts.csv"
    args = ["solve", "--mu", "0.005", "--starts", str(path), "--json"]
    path.write_text("X,Y,note\n,1,lost\n1,0,fine\n")
    runs = json.loads(CliRunner().invoke(app, args).stdout)["runs"]
    assert [row["outcome"] for row in runs] == ["invalid", "global"]
    path.write_text("?,1\n1,0\n0,1\n")
    runs = json.loads(CliRunner().invoke(app, args, catch_exceptions=False).stdout)["runs"]
    assert [row["outcome"] for row in runs] == ["invalid", "global", "spurious"]
