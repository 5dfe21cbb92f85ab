"""Plot the means of a sweep's metrics with their intervals, in one panel per metric."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxdag.plots.grids import choose_scale, format_value, get_edges, is_numeric, split_by_grids
from jaxdag.plots.style import BLACK, DISTINCT, GREY, create_panels
from jaxdag.statistics.estimates import UNDEFINED, get_mean_estimates
from jaxdag.storage.results import METRIC_TITLES

_COLOURS = [*DISTINCT[:6], BLACK]
_MARKERS = "os^"
MAX_LINES = len(_COLOURS) * len(_MARKERS)
_MAX_LINES_PER_GRID = 8  # If both of two grids are longer, a heat map is more legible.
_MAX_TICKS = 8
_MAX_ANNOTATIONS = 6  # Per line. More would overlap.


def can_draw(sweeps: dict[str, xr.Dataset]) -> bool:
    """Return whether the grids of `sweeps` fit in one panel."""
    first = next(iter(sweeps.values()))["failed"]
    lines = sum(sweep["failed"].size for sweep in sweeps.values()) // max(first.shape, default=1)
    return lines <= MAX_LINES or _is_heatmap(sweeps)


def draw_metrics(sweeps: dict[str, xr.Dataset], names: Sequence[str]) -> Figure:
    """Draw the longest grid on the x axis, with a line per sweep and value of the other grids."""
    if not can_draw(sweeps):
        raise ValueError(f"the grids need more than {MAX_LINES} lines; select with result.isel")
    columns = min(len(names), 3)
    rows = math.ceil(len(names) / columns)
    figure, axes = create_panels(rows, columns, (4.2, 3.6), squeeze=False)
    for unused in axes.flat[len(names) :]:
        unused.remove()
    first = next(iter(sweeps.values()))
    for panel, name in zip(axes.flat, names, strict=False):
        panel.set_title(METRIC_TITLES.get(name, name), parse_math=False)
        if _is_heatmap(sweeps):
            _draw_heatmap(figure, panel, get_mean_estimates(first, name))
        else:
            lines = {label: get_mean_estimates(sweep, name) for label, sweep in sweeps.items()}
            draw_lines(panel, lines)
    add_legend(figure, axes.flat[0], columns)
    level = f"{100 * first.attrs.get('confidence', 0.95):g}%"
    failed = sum(int(sweep["failed"].sum()) for sweep in sweeps.values())
    means = "Means" if _is_heatmap(sweeps) else f"Means with {level} intervals"
    figure.suptitle(f"{means}. Failed runs, which are left out: {failed:,}.", size=10)
    return figure


def add_legend(figure: Figure, axes: Axes, columns: int) -> None:
    """Add a legend for the lines from `draw_lines`, if there are several."""
    handles: list[Any] = axes.containers
    if len(handles) > 1:
        blanks = [" "] * len(handles)  # Matplotlib may drop a label that starts with "_".
        legend = figure.legend(
            handles, blanks, loc="outside lower center", ncols=columns, frameon=False
        )
        for text, handle in zip(legend.get_texts(), handles, strict=True):
            text.set(text=handle.get_label(), parse_math=False)


def _is_heatmap(sweeps: dict[str, xr.Dataset]) -> bool:
    cells = next(iter(sweeps.values()))["failed"]
    are_long = cells.ndim == 2 and min(cells.shape) > _MAX_LINES_PER_GRID
    return len(sweeps) == 1 and are_long and all(is_numeric(cells[x].values) for x in cells.dims)


def _draw_heatmap(figure: Figure, axes: Axes, estimates: xr.DataArray) -> None:
    means, _, _, failed, undefined = estimates.transpose("statistic", ...)
    x, y = map(str, means.dims)
    xs, ys = means[x].values, means[y].values
    edges = get_edges(xs), get_edges(ys)
    figure.colorbar(axes.pcolormesh(*edges, means.T, rasterized=True))
    if note := _describe_exclusions(float(failed.sum()), float(undefined.sum())):
        excluded = np.ma.masked_equal((failed + undefined).values.T, 0)
        axes.pcolor(*edges, excluded).set(hatch="///", facecolor="none", edgecolor=BLACK, lw=0)
        axes.set_title(f"hatched: {note}", loc="right", size=7)
    axes.set(xlabel=x.replace("_", " "), xscale=choose_scale(xs), facecolor=GREY)
    axes.set(ylabel=y.replace("_", " "), yscale=choose_scale(ys))


def _describe_exclusions(failed: float, undefined: float) -> str:
    counts = {"failed": failed, UNDEFINED: undefined}
    return ", ".join(f"{count:,.0f} {label}" for label, count in counts.items() if count > 0)


def _mark_exclusions(
    axes: Axes, positions: np.ndarray, estimates: np.ndarray, color: str, line_index: int
) -> None:
    """Circle each mean that excludes runs, and annotate the largest counts of excluded runs."""
    mean, _, _, failed, undefined = estimates
    indices = np.flatnonzero(failed + undefined > 0)
    if not indices.size:
        return
    axes.scatter(positions[indices], mean[indices], 90, facecolors="none", edgecolors=color)
    for index in sorted(indices, key=lambda i: -failed[i] - undefined[i])[:_MAX_ANNOTATIONS]:
        has_mean = np.isfinite(mean[index])
        axes.annotate(
            _describe_exclusions(failed[index], undefined[index]),
            (positions[index], mean[index] if has_mean else 0),
            xycoords="data" if has_mean else ("data", "axes fraction"),
            xytext=(6 if has_mean else 8 * line_index, 6),
            textcoords="offset points",
            rotation=0 if has_mean else 90,
            annotation_clip=False,
            in_layout=False,
            color=color,
            size=7,
        )
    # A position with no mean must still be inside the limits of the x axis.
    axes.update_datalim([(position, 0) for position in positions], updatey=False)


def draw_lines(axes: Axes, sweeps: dict[str, xr.DataArray]) -> None:
    """Draw `sweeps`, which maps labels to results of `stack_estimates` over the grids."""
    cells = next(iter(sweeps.values())).isel(statistic=0)
    x_grid = max(map(str, cells.dims), key=lambda grid: cells.sizes[grid], default=None)
    others = [str(grid) for grid in cells.dims if grid != x_grid]
    parts = split_by_grids(sweeps, others)
    is_curve = x_grid is not None and is_numeric(cells[x_grid].values)
    for k, (label, part) in enumerate(parts):
        estimates = part.transpose("statistic", ...).values.reshape(5, -1)
        mean, low, high, _, _ = estimates
        # Names and booleans have no scale, so offset their markers horizontally.
        offset = 0.5 * ((k + 0.5) / len(parts) - 0.5)
        x = part[x_grid].values if is_curve else np.arange(len(mean)) + offset
        fixed = [f"{grid.replace('_', ' ')} = {format_value(part[grid].item())}" for grid in others]
        marker, colour = _MARKERS[k // len(_COLOURS)], _COLOURS[k % len(_COLOURS)]
        # A band needs two adjacent points, so an isolated point gets an error bar.
        is_finite = np.pad(np.isfinite(mean), 1)
        has_bar = ~(is_curve & (is_finite[:-2] | is_finite[2:]))
        errors = np.where(has_bar, np.abs([mean - low, high - mean]), np.nan)
        label = ", ".join(filter(None, [label, *fixed]))
        fmt, yerr = marker + "-" * is_curve, errors if has_bar.any() else None
        axes.errorbar(x, mean, yerr, fmt=fmt, color=colour, markersize=4, capsize=2, label=label)
        _mark_exclusions(axes, x, estimates, colour, k * is_curve)
        if is_curve:
            axes.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
    if x_grid is None:
        axes.set(xticks=[], xlim=(-0.5, 0.5))
        return
    values = cells[x_grid].values
    axes.set(xlabel=x_grid.replace("_", " "), xscale=choose_scale(values))
    if not is_curve:
        axes.set_xlim(-0.5, len(values) - 0.5)
    if not is_curve or len(values) <= _MAX_TICKS:
        ticks = values if is_curve else range(len(values))
        axes.set_xticks(ticks, list(map(format_value, values.tolist())), parse_math=False)
        axes.set_xticks([], minor=True)
