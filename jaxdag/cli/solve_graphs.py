"""`jaxdag solve` on d nodes, which lists the final graphs of its runs."""

from pathlib import Path

import numpy as np
import pandas as pd

import jaxdag as jd
from jaxdag.cli.flags import MachineFlags, get_flags
from jaxdag.cli.printing import print_json, print_table
from jaxdag.cli.problem_flags import ProblemArguments
from jaxdag.core.outcome import OUTCOME_NAMES
from jaxdag.data.tables import format_csv
from jaxdag.graphs.frequencies import GraphFrequencies, format_edges
from jaxdag.landscape.continuation import draw_starts
from jaxdag.storage.outputs import FileKind, save_figure, write_output
from jaxdag.sweeps.sweep import DEFAULT_STARTS

GRAPHS_FILE = FileKind(
    "a table of graphs from jaxdag solve", rb"\A\W*outcome\W+score\W+runs\W+share\b"
)
_MAX_DEFAULT_RUNS = 1000
_MAX_ROWS, _MAX_PRINTED_EDGES = 20, 8


def solve_from_starts(
    setup: ProblemArguments, runs: int | None, seed: int, machine: MachineFlags
) -> jd.Solution:
    """Solve from `runs` samples of `DEFAULT_STARTS`, or a learner's start if `runs` is None."""
    starts = None
    if runs is not None or not isinstance(setup.schedule, jd.Learner):
        runs = min(setup.runs, _MAX_DEFAULT_RUNS) if runs is None else runs
        starts = draw_starts(setup.problem, DEFAULT_STARTS, runs, seed)
    return jd.solve(setup.problem, setup.schedule, starts, setup.method, **get_flags(machine))


def report_graphs(
    setup: ProblemArguments,
    solution: jd.Solution,
    out: Path | None,
    plot: Path | None,
    overwrite: bool,
    json: bool,
) -> None:
    minima, names = solution.minima, setup.names or []
    table = _tabulate_graphs(minima, names)
    counts = np.bincount(solution.outcome, minlength=len(OUTCOME_NAMES))
    outcomes = {name: n for name, n in zip(OUTCOME_NAMES, counts.tolist(), strict=True) if n}
    if out is not None:
        write_output(out, format_csv(table), GRAPHS_FILE, overwrite)
    if json:
        graphs = table.assign(weights=np.where(minima.graph, minima.point, 0).tolist())
        totals = {"outcomes": outcomes, "distinct": minima.distinct, "unseen": minima.unseen}
        print_json({"names": names, "minima": graphs.to_dict("records"), **totals})
    else:
        _print_graphs(minima, table, outcomes)
    if plot is not None:
        if not len(table):
            raise ValueError("no run ended in a graph, so there is none to draw")
        best, truth = minima.point[0] * minima.graph[0], getattr(setup.problem, "truth", None)
        save_figure(jd.plot_graph(best, truth, names=names, threshold=0), plot, "solve", overwrite)


def _tabulate_graphs(minima: GraphFrequencies, names: list[str]) -> pd.DataFrame:
    table = pd.DataFrame({"outcome": [OUTCOME_NAMES[outcome] for outcome in minima.outcome]})
    for name in ("score", "runs", "share", "share_low", "share_high"):
        table[name] = getattr(minima, name)
    for name in ("shd", "edges"):
        if name in minima.metrics:
            table[name] = minima.metrics[name].astype(int)
    return table.assign(graph=[format_edges(graph, names) for graph in minima.graph])


def _print_graphs(minima: GraphFrequencies, table: pd.DataFrame, outcomes: dict[str, int]) -> None:
    best, frequent = table.index[: _MAX_ROWS // 2], table["runs"].nlargest(_MAX_ROWS // 2)
    printed = table if len(table) <= _MAX_ROWS else table.loc[best.union(frequent.index)]
    fractions = printed[["share", "share_low", "share_high"]].to_numpy()
    printed = printed.drop(columns=["share_low", "share_high"]).assign(
        share=[f"{p:.1%} ({low:.1%} to {high:.1%})" for p, low, high in fractions]
    )
    if printed["edges"].max() > _MAX_PRINTED_EDGES:
        printed = printed.drop(columns="graph")

    runs = ", ".join(f"{count:,} {name}" for name, count in outcomes.items())
    lines = [f"Runs: {runs}. Distinct graphs: {minima.distinct:,}. Intervals are 95%."]
    if minima.runs.sum() > 1:
        lines.append(f"The estimated probability that the next graph is new: {minima.unseen:.1%}.")
    if len(printed) < len(table):
        lines.append("These are the best and the most frequent; --out and --json have more.")
    print_table("", list(printed), printed.itertuples(index=False), "\n".join(lines))
