import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import jaxdag as jd
from jaxdag.engine.cpu.backend import CpuBackend
from jaxdag.engine.gpu.backend import GpuBackend
from jaxdag.engine.plan import Plan
from jaxdag.storage import plan_history
from tests.oracles import build_model_covariance, solve_scipy_flow

PROBLEM, MU = jd.Bivariate(jd.Grid([0.5, 1])), jd.Normal(0.005, 0.005)
METRICS = {"y": lambda solution, problem: solution.point[1] ** 2}


def take_first_three(runs):
    return [*runs, -1, -1, -1][:3]


def test_the_first_and_worst_runs_are_independent_of_the_chunking(tmp_path):
    options = {"metrics": METRICS, "runs": 400}
    result = jd.sweep(PROBLEM, MU, records=tmp_path / "runs.npy", **options)
    for a, table in pd.DataFrame(np.load(tmp_path / "runs.npy")).groupby("a"):
        cell = result.sel(a=a)
        for outcome in jd.Outcome:
            expected = take_first_three(sorted(table.run[table.outcome == outcome]))
            assert cell["example_run"][outcome].values.tolist() == expected
        worst = table.dropna(subset="y").sort_values(["y", "run"], ascending=[False, True])
        assert cell["worst_y"].values.tolist() == take_first_three(worst.run)
    assert (result["example_run"].sel(outcome="invalid") >= 0).all()
    jd.sweep(PROBLEM, MU, metrics=METRICS, runs=2, out=tmp_path / "r.nc")
    resumed = jd.sweep(PROBLEM, MU, out=tmp_path / "r.nc", chunk_size=13, threads=3, **options)
    xr.testing.assert_equal(resumed[["example_run", "worst_y"]], result[["example_run", "worst_y"]])

    run = jd.replay(tmp_path / "r.nc", resumed["worst_y"].sel(a=1)[0], a=1, metrics=METRICS)
    row = worst.iloc[0]
    assert (run.run, run.cell, run.problem.a) == (row.run, {"a": 1}, 1)
    assert run.start.tolist() == [row.start_0, row.start_1] and run.schedule == [row.mu]
    assert run.solution.metrics["y"] == row.y and run.solution.steps == row.steps_taken
    expected = solve_scipy_flow(build_model_covariance(1), row.mu, run.start)
    np.testing.assert_allclose(run.solution.stages, [expected], rtol=1e-6)
    repeated = jd.solve(run.problem, run.schedule, run.start, run.method)
    np.testing.assert_allclose(repeated.point[0], run.solution.point)
    assert jd.replay(result.sel(a=1), run.run).start.tolist() == run.start.tolist()


@pytest.mark.parametrize(
    ("run", "options", "message"),
    [
        (0, {}, "a is required to select the cell; pass one of 0.5, 1.0"),
        (0, {"a": 0.7}, "a must be one of 0.5, 1.0; got 0.7"),
        (0, {"a": 1, "nodes": 3}, "nodes is not a grid of this result, which has a"),
        (-1, {"a": 1}, "marks a missing example run"),
        (400, {"a": 1}, "from 0 to 399"),
        (0, {"a": 1, "schedule": 0.1}, "from another sweep"),
    ],
)
def test_a_run_outside_the_sweep_is_rejected(run, options, message):
    with pytest.raises(ValueError, match=message):
        jd.replay(jd.sweep(PROBLEM, MU, runs=400), run, **options)


def test_each_run_of_an_extended_sweep_replays_with_its_original_plan():
    narrow, wide = (Plan(8 * width, width, CpuBackend(), np.dtype(float)) for width in (2, 32))
    history = plan_history.extend_history([], [narrow], np.zeros(3, int))
    assert plan_history.extend_history(history, [narrow], np.array([5, 5, 2])) == history
    history = plan_history.extend_history(history, [wide], np.array([5, 5, 2]))
    default_plan = wide._replace(width=1)
    plans = [
        plan_history.find_run_plan(history, 0, *indices, default_plan)
        for indices in [(1, 4), (1, 5), (2, 1), (2, 2)]
    ]
    assert plans == [narrow, wide, narrow, wide]
    assert list(history[0]["plans"][0].items())[:3] == [
        ("capacity", 16),
        ("width", 2),
        ("on_cpu", True),
    ]
    gpu_plan = default_plan._replace(backend=GpuBackend())
    assert plan_history.find_run_plan(history, 0, 1, 4, gpu_plan) == gpu_plan


@pytest.mark.slow
def test_a_chaotic_learner_replays_exactly_from_another_process_after_a_resume(tmp_path):
    command = [sys.executable, "-m", "jaxdag", "sweep", "--nodes", "6", "--edges-per-node", "2"]
    command += ["--samples", "grid:20,200", "--learner", "notears"]
    for runs in ("2", "12"):
        files = ["--runs", runs, "--out", "r.nc", "--records", "runs.npy"]
        subprocess.run(command + files, cwd=tmp_path, check=True, capture_output=True)
    table = pd.DataFrame(np.load(tmp_path / "runs.npy"))
    for _, row in table[table.run % 5 == 1].iterrows():
        run = jd.replay(tmp_path / "r.nc", row.run, samples=row.samples)
        assert run.solution.metrics == row[list(run.solution.metrics)].to_dict()
        assert run.solution.point.ravel().tolist() == row.filter(like="end_").tolist()
        assert np.count_nonzero(run.problem.truth) > 0 and run.problem.covariance.shape == (6, 6)
    assert len(jd.plot_replay(run).axes) == 5  # start, end, truth, their colours and the paths
    worst_runs = table[table.samples == 20].sort_values(["tpr", "run"]).run[:3]
    assert xr.load_dataset(tmp_path / "r.nc")["worst_tpr"][0].values.tolist() == worst_runs.tolist()
