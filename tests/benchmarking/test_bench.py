import functools
import json
import os
import subprocess
import sys

import pytest
import xarray as xr
from typer.testing import CliRunner

import jaxdag as jd
from jaxdag.benchmarking import bench, workloads
from jaxdag.benchmarking.report import Curve, Measurement, Report, match_measurements, read_report
from jaxdag.cli import app
from jaxdag.engine.gpu.backend import GpuBackend
from jaxdag.engine.gpu.config import get_gpu_config
from tests.oracles import load_reference


def make_report(**rates_by_device):
    rows = [
        Measurement("flow", "float64", device, runs, rate, 1.0, {"global": 0.5})
        for device, rates in rates_by_device.items()
        for runs, rate in rates.items()
    ]
    return Report({"cpu": "a $\\x$ chip"}, dict.fromkeys(rates_by_device, "chip"), rows, [], [])


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        ({10: 1, 100: 30, 1000: 90}, 100),
        ({10: 11, 100: 19, 1000: 90}, 1000),  # faster at 10 runs, but not at 100
        ({10: 1, 100: 30, 1000: 15}, None),  # the CPU keeps its best rate where it was not timed
    ],
)
def test_the_crossover_is_the_size_from_which_a_device_stays_faster(rates, expected):
    report = make_report(cpu={10: 10, 100: 20}, gpu=rates)
    assert report.find_crossovers() == {Curve("flow", "float64", "gpu"): expected}


def test_machines_are_compared_at_the_largest_size_of_both():
    now = make_report(cpu={10: 10, 100: 20}, gpu={10: 1, 100: 30, 1000: 90})
    ((current, previous),) = match_measurements(now, make_report(cpu={10: 50, 100: 5}))
    assert (current.device, current.runs_per_second, previous.runs_per_second) == ("gpu", 30, 5)


def invoke_bench(monkeypatch, workload, *arguments):
    monkeypatch.setattr(workloads, "build_workloads", lambda quick: [workload])
    monkeypatch.setattr(bench, "_MAX_QUICK_SWEEP_SECONDS", float("inf"))
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)


def test_the_command_saves_plots_and_compares(monkeypatch, tmp_path):
    flow = workloads.build_workloads(quick=True)[0]._replace(sizes=(100, 10**4))
    out, earlier, plot = (tmp_path / name for name in ("now.json", "earlier.json", "b.svg"))
    earlier.write_text(json.dumps(make_report(cpu={100: 1.0}).to_dict()), encoding="utf-16")
    arguments = "--quick", "--out", out, "--plot", plot, "--against", earlier
    result = invoke_bench(monkeypatch, flow, *arguments)
    assert result.exit_code == 0 and "against a $\\x$ chip" in result.stdout
    assert "no GPU in this run to check against the CPU" in result.stdout
    report = read_report(out)
    assert report.hardware["cores"] >= 1 and len(report.measurements) == 4
    for row in report.measurements[1::2]:
        assert row.means["global"] == pytest.approx(
            load_reference("basin")[0]["p_global"], abs=0.02
        )
    assert "earlier cpu, float64" in plot.read_text()


@pytest.mark.parametrize("fraction", [0.51, float("nan")])
def test_a_gpu_config_that_changes_the_results_fails_the_command(monkeypatch, fraction):
    def sweep(**options):
        value = fraction if get_gpu_config().cuda_graphs else 0.5
        variables = {"fraction": ("outcome", [value]), "count": ("outcome", [500])}
        return xr.Dataset(variables, {"outcome": ["global"]})

    monkeypatch.setattr("jaxdag.engine.devices.Workers.backend", GpuBackend())
    result = invoke_bench(
        monkeypatch, workloads.BenchmarkWorkload("flow", sweep, (1000,), ("global",), 1e-3)
    )
    assert result.exit_code == 1 and "Best: " in result.stdout
    assert result.stderr.count("(CUDA graphs)") == result.stderr.count("\n") - 1 == 1


@pytest.mark.parametrize("text", ["", "[]", '{"format": "jaxdag-bench", "version": 1}'])
def test_another_file_is_rejected(tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(ValueError, match="jaxdag bench --out"):
        read_report(tmp_path / "other.json")


def test_a_newer_report_is_rejected(tmp_path):
    (tmp_path / "new.json").write_text('{"format": "jaxdag-bench", "version": 2}')
    with pytest.raises(ValueError, match="upgrade"):
        read_report(tmp_path / "new.json")


def test_a_missing_device_is_rejected_before_any_timing():
    flow = workloads.BenchmarkWorkload("flow", functools.partial(jd.sweep, None), (1,), (), 0)
    with pytest.raises(ValueError, match="not available"):
        bench.run_benchmarks([flow], ["cpu:9"], quick=True)


TWO_DEVICES = """
from jaxdag.benchmarking import workloads
from jaxdag.cli import main
flow = workloads.build_workloads(True)[0]._replace(sizes=(1000,))
def sweep(device, dtype, **options):  # In float32, the second device gets other runs.
    seed = int(device.id == 1 and dtype == "float32")
    return flow.sweep(device=device, seed=seed, **options)
workloads.build_workloads = lambda quick: [flow._replace(sweep=sweep)]
main()
"""


@pytest.mark.slow
def test_a_second_device_is_checked_against_the_cpu():
    command = [sys.executable, "-c", TWO_DEVICES, "bench", "--device", "cpu:1", "--json"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    report = json.loads(result.stdout)
    assert result.returncode == 1 and len(report["crossovers"]) == 2
    assert report["disagreements"] and all("float32" in line for line in report["disagreements"])
