import numpy as np
import pytest

import jaxdag as jd
from jaxdag.problems.solution import Solution
from jaxdag.sweeps.chunk_runner import ChunkRunner


def solve_with_numpy(plan, chunk, run_count, stage_count, needs_points):
    """Label each start by its larger coordinate, in a loop that JAX cannot trace."""
    points = np.array(chunk.starts)
    outcome = np.full(plan.capacity, jd.Outcome.GLOBAL, np.int8)
    for index in range(run_count):
        if points[index, 0] < points[index, 1]:
            outcome[index] = jd.Outcome.SPURIOUS
    zeros, steps = np.zeros(plan.capacity), np.full(plan.capacity, stage_count)
    return Solution(points, outcome, zeros == 0, steps, zeros, points, zeros)


def test_a_sweep_draws_counts_and_replays_with_a_numpy_solver(monkeypatch, tmp_path):
    create_runner = ChunkRunner.create
    monkeypatch.setattr(
        ChunkRunner,
        "create",
        lambda *arguments: create_runner(*arguments)._replace(solver=solve_with_numpy),
    )
    path, metrics = tmp_path / "runs.npy", {"x": lambda solution, problem: solution.point[0]}
    result = jd.sweep(jd.Bivariate(0.5), 0.1, runs=300, records=path, metrics=metrics, threads=2)
    records = np.sort(np.load(path), order="run")
    x, y = (records[name] for name in records.dtype.names if name.startswith("start_"))
    assert 0 < result["count"].sel(outcome="spurious") == np.sum(x < y) < 300
    assert result["count"].sum() == 300
    np.testing.assert_array_equal(records["x"], x)
    assert jd.replay(result, 7, metrics=metrics).solution.point == pytest.approx([x[7], y[7]])
