"""The tables that `jaxdag sweep` and `compare` print: the metrics, if any, and the outcomes."""

import shutil
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from xarray import Dataset

from jaxdag.cli.printing import print_table
from jaxdag.plots.comparison_tables import ComparisonTable
from jaxdag.statistics.estimates import UNDEFINED
from jaxdag.storage.results import get_metric_names, list_cells

Cell = dict[str, Any]
"""One entry of `list_cells`."""
CellFormatter = Callable[[Cell], dict[str, str]]
"""A function that returns a cell's text by column heading."""

_MAX_CELLS = 60
_OTHER_OUTCOMES = ("saddle", "diverged", "unfinished", "invalid")
# The heading and format of each printed metric, in order.
_TRUTH_METRICS = {
    "shd": ("SHD", ".2f"),
    "tpr": ("TPR", ".3f"),
    "fdr": ("FDR", ".3f"),
    "exact": ("exact", ".1%"),
}
_SCORE_METRICS = {"edges": ("edges", ".2f"), "score": ("score", ".6g")}


def print_sweeps(sweeps: dict[str, Dataset], seconds: float, optimum: str) -> None:
    """Print sweeps over the same grids, by label. `optimum` is the global minimum's label."""
    first = next(iter(sweeps.values()))
    runs, names = first.attrs["runs"], get_metric_names(first)
    grids = list(map(str, first["converged"].dims))
    interval = f"{100 * first.attrs['confidence']:g}% interval"
    is_balanced = all((result["count"].sum("outcome") == runs).all() for result in sweeps.values())

    def has_outcome(*outcomes: str) -> bool:
        return any(result["count"].sel(outcome=list(outcomes)).any() for result in sweeps.values())

    def print_cells(title: str, columns: CellFormatter, caption: str | None) -> None:
        rows = []
        for label, result in sweeps.items():
            for cell in list_cells(result, _MAX_CELLS):
                row = {"schedule": label} if len(sweeps) > 1 else {}
                row |= {_format_heading(grid, names): cell[grid] for grid in grids}
                if not is_balanced:
                    row["runs"] = f"{sum(cell['count'].values()):,}"
                rows.append([*row.values(), *columns(cell).values()])
        print_table(title, [*row, *columns(cell)], rows, caption)

    caption, has_unranked = _format_caption(sweeps, seconds), has_outcome("unranked")
    if names:
        undefined_names = [name for name in names if _sum_variable(sweeps, f"undefined_{name}")]
        # If no run is ranked, the table of outcomes is useful only if runs failed.
        adds_outcomes = has_outcome("global", "spurious", *_OTHER_OUTCOMES)
        title = (
            f"Means of {runs:,} runs, less the failed" if is_balanced else "Means, less failed runs"
        )
        heading = interval.replace(" ", "\n")
        formatter = partial(_format_metrics, names, undefined_names, heading)
        print_cells(title, formatter, None if adds_outcomes else caption)
        if not adds_outcomes:
            return
    title = f"Where {runs:,} runs end" if is_balanced else "Where the runs end"
    if names and not has_outcome("global", "spurious"):
        print_cells(title, _format_unranked, caption)
    else:
        print_cells(title, partial(_format_outcomes, optimum, interval, has_unranked), caption)


def print_comparison(result: Dataset, names: list[str] | None, seconds: float) -> None:
    """Print the comparison table, split by columns to fit the terminal's width."""
    caption, cells = _format_caption({"": result}, seconds), result["converged"]
    if cells.size > _MAX_CELLS:
        caption = caption.replace(f"the first {_MAX_CELLS} cells", "the first cells")
        max_size = max(1, _MAX_CELLS // result.sizes["contender"])
        for grid in reversed(cells.dims[1:]):
            result = result.isel({grid: slice(max_size)})
            max_size = max(1, max_size // result.sizes[grid])
    table = ComparisonTable.from_result(result, names)
    # Every part repeats the labels and, if there is one, the column of failed runs.
    rows, labels = table.format_rows(), len(table.labels.columns) + int((table.failed > 0).any())
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    max_width, parts = shutil.get_terminal_size().columns - sum(widths[:labels]), [[labels]]
    for column in range(labels + 1, len(widths)):
        if sum(widths[index] for index in (*parts[-1], column)) > max_width:
            parts.append([])
        parts[-1].append(column)
    title = f"Means and paired differences, with {100 * result.attrs['confidence']:g}% intervals"
    for part in parts:
        nonempty = [row for row in rows if any(row[column] for column in part)]
        heading, *body = ([*row[:labels], *(row[column] for column in part)] for row in nonempty)
        print_table(title * (part is parts[0]), heading, body, caption * (part is parts[-1]))


def _format_heading(grid: str, metrics: list[str]) -> str:
    """Wrap a long grid name onto two lines in tables with metrics, which have many grids."""
    return grid.replace("_", "\n", 1).replace("_", " ") if metrics and len(grid) > 8 else grid


def _format_metrics(
    names: list[str], undefined_names: list[str], interval: str, cell: Cell
) -> dict[str, str]:
    """Format the means, with an interval for the first only; the result files have all."""
    columns = {}
    for name, (heading, spec) in (_TRUTH_METRICS if "shd" in names else _SCORE_METRICS).items():
        columns[heading] = _format_value(cell[f"mean_{name}"], spec, missing=UNDEFINED)
        if len(columns) == 1:
            low, high = (cell[f"mean_{name}_{end}"] for end in ("low", "high"))
            columns[interval] = "-" if low is None else f"{low:{spec}}-{high:{spec}}"
        if name in undefined_names:
            columns[f"{heading}\n{UNDEFINED}"] = f"{cell[f'undefined_{name}']:,}"
    return columns | {"failed": f"{cell['failed']:,}"}


def _format_outcomes(optimum: str, interval: str, has_unranked: bool, cell: Cell) -> dict[str, str]:
    fraction = cell["fraction"]
    low, high = 100 * cell["ci_low"]["global"], 100 * cell["ci_high"]["global"]
    return {
        optimum: _format_value(fraction["global"], ".3%"),
        interval: f"{low:.4f}-{high:.4f}",
        "spurious": _format_value(fraction["spurious"], ".3%"),
        **({"unranked": _format_value(fraction["unranked"], ".3%")} if has_unranked else {}),
        "other": _format_others(cell),
        "distance": _format_value(cell["mean_distance"], ".2g"),
        "steps": _format_value(cell["mean_steps"], ".0f"),
    }


def _format_unranked(cell: Cell) -> dict[str, str]:
    return {
        "unranked": _format_value(cell["fraction"]["unranked"], ".3%"),
        "other": _format_others(cell),
        "steps": _format_value(cell["mean_steps"], ".0f"),
    }


def _format_others(cell: Cell) -> str:
    count = cell["count"]
    return ", ".join(f"{count[name]:,} {name}" for name in _OTHER_OUTCOMES if count[name]) or "0"


def _sum_variable(sweeps: dict[str, Dataset], name: str) -> int:
    """Return the total of the counts in the variable `name`, which a sweep may lack."""
    return sum(int(np.sum(result.get(name, 0))) for result in sweeps.values())


def _format_caption(sweeps: dict[str, Dataset], seconds: float) -> str:
    first = next(iter(sweeps.values()))
    total = _sum_variable(sweeps, "count")
    caption = f"{total:,} runs. This call took {seconds:.1f} s, compilation included."
    if rescaled_count := _sum_variable(sweeps, "rescaled"):
        caption += f" Starts rescaled into the domain of log-det: {rescaled_count:,}."
    if first["converged"].size > _MAX_CELLS:
        caption += f" These are the first {_MAX_CELLS} cells; --out and --json have all."
    if "reached_precision" in first:
        imprecise = sum(int((~result["reached_precision"]).sum()) for result in sweeps.values())
        caption += f" Cells short of the precision: {imprecise:,}." if imprecise else ""
    return caption


def _format_value(value: float | None, spec: str, missing: str = "-") -> str:
    return missing if value is None else format(value, spec)
