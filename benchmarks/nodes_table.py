"""The table of docs/nodes.md: how often the homotopy ends at the optimum."""

import argparse

import jaxdag as jd

SCHEDULES = {
    "no homotopy": 1e-3,
    "4 stages": jd.schedules.geometric(1, last=1e-3, stages=4),
    "10 stages": jd.schedules.geometric(1, last=1e-3, stages=10),
}
RUNS = {3: 10_000, 5: 5000, 8: 1000, 10: 500}


def format_cell(result):
    global_result = result.sel(outcome="global")
    percent, low, high = (
        100 * float(global_result[name]) for name in ("fraction", "ci_low", "ci_high")
    )
    failed = int(result["count"].sel(outcome=["diverged", "unfinished", "invalid"]).sum())
    unranked = float(result["fraction"].sel(outcome="unranked"))
    text = f"{percent:.1f} ({low:.1f}-{high:.1f})" + f", {100 * unranked:.0f} u" * (
        unranked >= 0.005
    )
    return text + (f", {failed} failed" if failed else "")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.nodes_table", description=__doc__)
    parser.add_argument("nodes", nargs="*", type=int, default=list(RUNS))
    method = jd.Optax.named("adam", steps=1000)
    print("| d | h | runs | " + " | ".join(SCHEDULES) + " |\n" + "|---" * 6 + "|")
    for nodes in parser.parse_args().nodes:
        runs = RUNS.get(nodes, 500)
        for h in ("logdet", "polynomial", "expm"):
            models = jd.ErdosRenyi(nodes, acyclicity=h)
            results = (jd.sweep(models, mu, method=method, runs=runs) for mu in SCHEDULES.values())
            print(
                f"| {nodes} | {h} | {runs:,} | {' | '.join(map(format_cell, results))} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
