"""Print terminal tables and JSON."""

import json
import math
import sys
from collections.abc import Iterable, Sequence

import jaxdag as jd


def get_optimum_label(problem: object) -> str:
    """Return the label of the global minimum. Data and covariances have no known true DAG."""
    is_model = isinstance(problem, jd.Bivariate) and problem.units is None
    has_truth = is_model or isinstance(problem, jd.ErdosRenyi | jd.ScaleFree)
    return "true DAG" if has_truth else "best DAG"


def warn_edge_limit(problem: object) -> None:
    """Print a note if `edges_per_node` requests more edges than there are pairs of nodes."""
    if not isinstance(problem, jd.ErdosRenyi | jd.ScaleFree):
        return
    nodes, density = problem.nodes, problem.edges_per_node
    nodes = int(nodes.values.min()) if isinstance(nodes, jd.Grid) else nodes
    density = float(density.values.max()) if isinstance(density, jd.Grid) else density
    max_edges = math.comb(nodes, 2)
    if isinstance(density, int | float) and (requested := round(density * nodes)) > max_edges:
        limit = f"a DAG on {nodes} nodes has at most {max_edges} edges"
        print(f"Note: {limit}, so {density:g} per node cannot give {requested}.", file=sys.stderr)


def print_json(data: object) -> None:
    print(json.dumps(_replace_nonfinite(data), allow_nan=False))


def _replace_nonfinite(data: object) -> object:
    """Replace NaN and infinity, which JSON does not support, with None."""
    if isinstance(data, dict):
        return {key: _replace_nonfinite(value) for key, value in data.items()}
    if isinstance(data, list):
        return [_replace_nonfinite(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data


def print_table(
    title: str, columns: Sequence[str], rows: Iterable[Sequence[object]], caption: str | None = None
) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, column in enumerate(columns):
        table.add_column(column, justify="right" if index else "left", no_wrap=True)
    for row in rows:
        table.add_row(*(f"{cell:.6g}" if isinstance(cell, float) else str(cell) for cell in row))
    console = Console(markup=False, highlight=False)
    # Never truncate a table that is wider than the terminal: a truncated number is a wrong one.
    width = console.measure(table, options=console.options.update_width(10_000)).maximum
    console.width = max(console.width, width)
    for part in filter(None, (title, table, caption)):
        console.print(part)
