"""The overhead of `compare` over separate sweeps, and the standard study from a cold start."""

import functools
import json
import math
import os
import subprocess
import sys
import time

import jaxdag as jd
from benchmarks.measure import time_interleaved


def generate_cases(quick):
    """Yield each case's name, problem, contenders and keyword arguments."""
    flows = {"fixed": 0.005, "falling": [0.05, 0.005]}
    scale = 0.01 if quick else 1
    yield "two nodes, flows", jd.Bivariate(0.5), flows, {"runs": 4e6 * scale}
    if quick:
        return
    metrics = {"reverse": lambda solution, problem: solution.point[1] ** 2}
    yield "the same, with a metric", jd.Bivariate(0.5), flows, {"runs": 4e6, "metrics": metrics}
    learners = {"NOTEARS": jd.learners.notears(), "fast": jd.learners.fast()}
    yield "10 nodes, learners", jd.ErdosRenyi(10, 2, samples=1000), learners, {"runs": 64}


def run_sweeps(problem, contenders, **options):
    return [jd.sweep(problem, contender, **options) for contender in contenders.values()]


def measure_standard_study():
    """Time `jaxdag compare` without a cache, and compare paired and unpaired interval widths."""
    command = [sys.executable, "-m", "jaxdag", "compare", "--json"]
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    start_time = time.perf_counter()
    output = subprocess.run(command, env=environment, check=True, capture_output=True).stdout
    rows = [{"command": "jaxdag compare", "seconds": time.perf_counter() - start_time}]
    cells = json.loads(output)["cells"]

    def get_interval_width(cell, prefix):
        return cell[f"{prefix}_high"] - cell[f"{prefix}_low"]

    for cell in cells:
        unpaired = math.hypot(
            get_interval_width(cell, "mean_shd"), get_interval_width(cells[0], "mean_shd")
        )
        names = "contender", "mean_shd", "diff_shd", "seconds_per_run", "compile_seconds"
        row = {name.replace("_", " "): cell[name] for name in names}
        rows.append(
            row
            | {"paired / unpaired width": get_interval_width(cell, "diff_shd") / unpaired or None}
        )
    return rows


def run_suite(quick):
    rows = []
    for name, problem, contenders, options in generate_cases(quick):
        functions = {
            label: functools.partial(function, problem, contenders, **options)
            for label, function in {"compare": jd.compare, "sweeps": run_sweeps}.items()
        }
        compare_seconds, sweep_seconds = (
            timing.warm for timing in time_interleaved(functions, 3).values()
        )
        rows.append(
            {
                "case": name,
                "compare s": compare_seconds,
                "sweeps s": sweep_seconds,
                "ratio": compare_seconds / sweep_seconds,
            }
        )
    return rows if quick else rows + measure_standard_study()
