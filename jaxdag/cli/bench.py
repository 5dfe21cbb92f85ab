"""`jaxdag bench`"""

import sys
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jaxdag.cli.options import Json, Overwrite, Plot
from jaxdag.cli.printing import print_json, print_table
from jaxdag.storage.outputs import check_outputs, get_image_kind, save_figure, write_output

if TYPE_CHECKING:
    from jaxdag.benchmarking.report import Report


def bench(
    quick: Annotated[bool, typer.Option("--quick", help="Fewer sizes: ~30 s on a CPU.")] = False,
    device: Annotated[
        list[str] | None,
        typer.Option(help="To compare with the CPU, such as gpu:1. Repeatable. Default: a GPU."),
    ] = None,
    against: Annotated[Path | None, typer.Option(help="Compare with an earlier --out.")] = None,
    out: Annotated[Path | None, typer.Option(help="Save the report to this .json file.")] = None,
    plot: Plot = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Time sweeps of increasing size on the CPU and a GPU, and check that their results agree."""
    from jaxdag.benchmarking.report import REPORT_FILE, read_report

    check_outputs([(out, REPORT_FILE), (plot, get_image_kind("bench"))], overwrite, [against])
    baseline = None if against is None else read_report(against)

    from jaxdag.benchmarking.bench import run_benchmarks
    from jaxdag.benchmarking.workloads import build_workloads

    report = run_benchmarks(build_workloads(quick), device or [], quick)
    if json:
        print_json(report.to_dict())
    else:
        _print_rates(report)
        _print_choices(report)
        if baseline is not None:
            _print_comparison(report, baseline)
    if out is not None:
        write_output(out, dumps(report.to_dict(), indent=1) + "\n", REPORT_FILE, overwrite)
    if plot is not None:
        from jaxdag.plots.bench import plot_bench

        save_figure(plot_bench(report, baseline), plot, "bench", overwrite)
    if report.disagreements:
        print("Error: the results differ.", *report.disagreements, sep="\n", file=sys.stderr)
        raise typer.Exit(1)


def _format_rate(runs_per_second: float) -> str:
    """Format with three significant digits and no exponent."""
    rounded = float(f"{runs_per_second:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def _print_rates(report: "Report") -> None:
    print(report.hardware_summary, end="\n\n")
    curves, crossovers = report.build_curves(), report.find_crossovers()
    for workload in dict.fromkeys(curve.workload for curve in curves):
        rates = {curve: values for curve, values in curves.items() if curve.workload == workload}
        rows = [
            [f"{runs:,}", *(_format_rate(r[runs]) if runs in r else "" for r in rates.values())]
            for runs in sorted(set().union(*rates.values()))
        ]
        notes = [
            f"In {curve.dtype}, {curve.device} is "
            + ("behind the CPU." if runs is None else f"ahead of the CPU from {runs:,} runs.")
            for curve, runs in crossovers.items()
            if curve in rates
        ]
        columns = ["runs", *(f"{curve.device} {curve.dtype}" for curve in rates)]
        print_table(f"Runs per second: {workload}", columns, rows, "\n".join([*notes, ""]))
    if len(report.devices) == 1:
        print("There is no GPU in this run to check against the CPU.")
    elif not report.disagreements:
        print("The results of every device agree with the CPU's.")


def _print_choices(report: "Report") -> None:
    from jaxdag.benchmarking.report import find_fastest

    for workload in dict.fromkeys(row.workload for row in report.choices):
        measurements = [row for row in report.choices if row.workload == workload]
        fastest = find_fastest(measurements)
        title = f"\nThe engine's choices on {fastest.device}: {workload}, {fastest.runs:,} runs"
        rows = [[row.choice, _format_rate(row.runs_per_second)] for row in measurements]
        print_table(title, ["choice", "runs per second"], rows, f"Best: {fastest.choice}")


def _print_comparison(report: "Report", baseline: "Report") -> None:
    from jaxdag.benchmarking.report import match_measurements

    rows = []
    for new, old in match_measurements(report, baseline):
        rates = [f"{_format_rate(row.runs_per_second)} {row.device}" for row in (new, old)]
        ratio = new.runs_per_second / old.runs_per_second
        rows.append([f"{new.workload}, {new.dtype}", f"{new.runs:,}", *rates, f"{ratio:.2f}"])
    title = f"\nRuns per second against {baseline.hardware_summary}"
    print_table(title, ["workload", "runs", "now", "earlier", "ratio"], rows)
