"""Run benchmark suites, print a table for each, and write them as JSON and Markdown."""

import argparse
import importlib
import json
from pathlib import Path

import jax

from jaxdag.benchmarking.hardware import describe_hardware

SUITES = [
    "flows",
    "accuracy",
    "descent",
    "saddles",
    "devices",
    "latency",
    "memory",
    "studies",
    "basins",
    "tuning",
    "tuning_graphs",
    "nodes",
    "fit",
    "summary_rows",
    "learners",
    "fast",
    "compare",
]


def format_markdown(rows):
    """Return one Markdown table for each group of consecutive `rows` with the same columns."""
    lines, columns = [], None
    for row in rows:
        if list(row) != columns:
            columns = list(row)
            lines += ["", "| " + " | ".join(columns) + " |", "|" + "---|" * len(columns)]
        cells = (
            f"{cell:.3g}" if isinstance(cell, float) else "" if cell is None else str(cell)
            for cell in row.values()
        )
        lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", default=["flows"], help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that it runs")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"))
    arguments = parser.parse_args()
    for suite in set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suite {suite!r}; choose from {', '.join(SUITES)}")
    jax.config.update("jax_enable_compilation_cache", False)  # so that first calls compile
    arguments.out.mkdir(parents=True, exist_ok=True)
    for suite in arguments.suites:
        module = importlib.import_module(f"benchmarks.{suite}")
        rows, machine = module.run_suite(arguments.quick), describe_hardware()
        heading = ", ".join(f"{key} {value}" for key, value in machine.items())
        text = f"## {suite}\n\n{heading}\n{format_markdown(rows)}\n"
        print(text)
        (arguments.out / f"{suite}.md").write_text(text)
        record = {"hardware": machine, "quick": arguments.quick, "rows": rows}
        (arguments.out / f"{suite}.json").write_text(json.dumps(record, indent=1, default=float))
        if hasattr(module, "plot_results"):
            module.plot_results(rows).savefig(arguments.out / f"{suite}.png", dpi=130)


if __name__ == "__main__":
    main()
