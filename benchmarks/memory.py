"""Peak memory of a sweep against its size."""

import subprocess
import sys

_SWEEP = """
import resource, sys, time, jaxdag as jd
start_time = time.perf_counter()
jd.sweep(jd.Bivariate(0.5), 0.005, runs={runs})
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(peak / (1e6 if sys.platform == "darwin" else 1e3), time.perf_counter() - start_time)
"""


def run_suite(quick):
    rows = []
    for runs in (10**5, 10**6) if quick else (10**7, 10**9):
        output = subprocess.check_output([sys.executable, "-c", _SWEEP.format(runs=runs)])
        megabytes, seconds = map(float, output.split())
        rows.append({"runs": float(runs), "peak MB": megabytes, "seconds": seconds})
    return rows
