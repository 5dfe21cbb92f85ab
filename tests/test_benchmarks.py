import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import flows, numba_flow
from benchmarks.__main__ import SUITES
from tests.oracles import get_column, load_reference

ROOT = Path(__file__).parent.parent


def run_python(*arguments, **environment):
    subprocess.run([sys.executable, *arguments], cwd=ROOT, env=os.environ | environment, check=True)


@pytest.mark.parametrize("certify", [True, False])
@pytest.mark.slow
def test_the_numba_peer_matches_the_reference(certify):
    cases = load_reference("flow")
    a, mu, starts = (
        get_column(cases, "a"),
        get_column(cases, "mu")[:, None],
        get_column(cases, "x0", "y0"),
    )
    final_points = numba_flow.solve_homotopies(a, mu, np.ascontiguousarray(starts), certify)
    np.testing.assert_allclose(final_points, get_column(cases, "x", "y"), 1e-9)


@pytest.mark.parametrize("workload", flows.WORKLOADS)
@pytest.mark.slow
def test_the_numba_peer_draws_and_counts_the_runs_of_a_sweep(workload):
    result, expected = flows.make_sweep(workload)(3000), flows.make_numba_sweep(workload)(3000)
    np.testing.assert_array_equal(result[0], expected[0])
    assert result[1] == pytest.approx(expected[1], rel=1e-9)
    assert result[2] == pytest.approx(expected[2], rel=0.02)


@pytest.mark.slow
def test_the_cuda_peer_is_correct_in_the_simulator():
    code = """
import numpy as np
from benchmarks.device_peers import solve_cuda_flows, run_cuda_sweep
from benchmarks.flows import get_workload_parameters, make_sweep
from tests.oracles import build_model_covariance, solve_scipy_flow
starts = np.array([[0.0, 1.0], [1.0, -1.0]])
expected = [solve_scipy_flow(build_model_covariance(0.5), 0.005, start) for start in starts]
for certify in (True, False):
    np.testing.assert_allclose(solve_cuda_flows(0.5, 0.005, starts, certify), expected, 1e-7)
counts, distance, _ = run_cuda_sweep(200, *get_workload_parameters("basin"), certify=True)
np.testing.assert_allclose([*counts, distance], np.hstack(make_sweep("basin")(200)[:2]), 1e-9)
"""
    run_python("-c", code, NUMBA_ENABLE_CUDASIM="1")


@pytest.mark.slow
@pytest.mark.parametrize(
    "suite",
    [suite for suite in SUITES if suite not in ("fit", "tuning_graphs", "learners", "fast")],
)  # their peers are not installed
def test_each_suite_runs_and_writes_its_table(suite, tmp_path):
    run_python("-m", "benchmarks", suite, "--quick", "--out", str(tmp_path))
    assert (tmp_path / f"{suite}.md").read_text().count("\n|") > 2
