"""Figures in the plane of two edge weights: basin maps and trajectories."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from jaxdag.core.outcome import FAILURES, OUTCOME_NAMES
from jaxdag.graphs.frequencies import format_edges
from jaxdag.landscape.basin_plane import project_onto_plane
from jaxdag.landscape.basins import count_cells_per_minimum
from jaxdag.plots import style
from jaxdag.plots.style import BLACK, DISTINCT, GREY, OUTCOME_COLOURS, format_percent
from jaxdag.problems.base import Problem
from jaxdag.single_run.trajectory import Trajectory

Cells = tuple[slice, slice]

_MAX_PIXELS = 1024  # Per axis, which exceeds the resolution of a panel.
_MAX_GRAPH_LABEL = 40  # Characters in a legend entry.
_MARKERS = {"global": ("*", 13), "saddle": ("X", 8), "spurious": ("o", 7)}


def plot_basins(result: xr.Dataset, paths: Sequence[Trajectory] = ()) -> Figure:
    """Plot the outcome and the number of steps of each start in a basin map.

    Each minimum of an `Objective`, and each graph of a `LinearSEM`, has a separate colour.

    Args:
        result: From `basins`.
        paths: Results of `trajectory`, to draw on top. They are projected onto a plane.

    Returns:
        A matplotlib figure, to show or to save.

    Example:
        >>> import jaxdag as jd
        >>> result = jd.basins(jd.Bivariate(0.5), 0.005, resolution=32)
        >>> jd.plot_basins(result).savefig("basins.png")
    """
    if not {"outcome", "steps"} <= set(getattr(result, "data_vars", ())):
        raise ValueError("plot_basins takes the result of basins; for a sweep use plot_sweep")
    x, y = result["x"].values, result["y"].values
    half_x, half_y = (x[1] - x[0]) / 2, (y[1] - y[0]) / 2
    extent = x[0] - half_x, x[-1] + half_x, y[0] - half_y, y[-1] + half_y
    stride = math.ceil(max(len(x), len(y)) / _MAX_PIXELS)
    subset = np.s_[stride // 2 :: stride, stride // 2 :: stride]
    outcome, steps = (result[name].transpose("y", "x").values for name in ("outcome", "steps"))
    options = {"extent": extent, "origin": "lower", "aspect": "auto", "interpolation": "nearest"}

    figure, (left, right) = style.create_panels(1, 2, size=(4.6, 4.9), sharex=True, sharey=True)
    colour_by = _colour_minima if "minimum" in result else _colour_outcomes
    pixels, handles = colour_by(result.transpose("y", "x", ...), subset)
    left.imshow(pixels, **options)
    _draw_steps(right, steps[subset], np.isin(outcome[subset], FAILURES), options)

    if result.sizes.get("along"):
        label = f"flow's separatrix at μ = {result['mu'].values[0]:.3g}"
        handles += left.plot(*result["separatrix"].values.T, "--", c=BLACK, lw=1, label=label)
    for path in paths:
        _draw_path(left, project_onto_plane(result, path.point), "white")
    if "stationary_point" in result:
        handles += draw_points(left, result["stationary_point"].values)
    elif "minimum_point" in result and "plane" not in result:
        x, y = result["minimum_point"].values.T
        handles += left.plot(x, y, "o", c="white", mec=BLACK, label="minimum")
    title = "Minimum reached" if "minimum" in result else "Outcome"
    left.set(title=title, xlim=extent[:2], ylim=extent[2:])
    xlabel, ylabel = (result[name].attrs.get("long_name", name) for name in "xy")
    left.set_ylabel(ylabel, parse_math=False)
    for axes in (left, right):
        axes.set_xlabel(xlabel, parse_math=False)
    style.add_legend_below(figure, handles, columns=2 if "minimum_graph" in result else 3)
    for text in figure.legends[0].texts:
        text.set_parse_math(False)  # It may contain node names.
    return figure


def _colour_outcomes(result: xr.Dataset, subset: Cells) -> tuple[np.ndarray, list[Artist]]:
    colours = 0.4 + 0.6 * to_rgba_array([OUTCOME_COLOURS[name] for name in OUTCOME_NAMES])
    outcome = result["outcome"].values
    return colours[outcome[subset]], _build_patches(outcome, outcome.size, colours)


def _build_patches(outcome: np.ndarray, cells: int, colours: np.ndarray) -> list[Artist]:
    return [
        Patch(color=colour, label=f"{name} {format_percent(count / cells)}")
        for k, (name, colour) in enumerate(zip(OUTCOME_NAMES, colours, strict=True))
        if (count := np.count_nonzero(outcome == k))
    ]


def _colour_minima(result: xr.Dataset, subset: Cells) -> tuple[np.ndarray, list[Artist]]:
    """Colour the largest basins bright, the other basins pale, and cells in no basin dark."""
    row, outcome = result["minimum"].values, result["outcome"].values
    counts = count_cells_per_minimum(result)
    by_size = np.argsort(-counts, kind="stable")
    named, others = np.sort(by_size[: len(DISTINCT)]), by_size[len(DISTINCT) :]
    colours = 0.65 + 0.35 * np.random.default_rng(0).random((len(counts), 4))
    colours[:, 3] = 1
    colours[named] = 0.15 + 0.85 * to_rgba_array(DISTINCT)[: len(named)]
    dark = to_rgba_array([OUTCOME_COLOURS[name] for name in OUTCOME_NAMES]) * [0.4, 0.4, 0.4, 1]

    handles: list[Artist] = []
    for k in named:
        label = f"{_format_label(result, k)}: {format_percent(counts[k] / row.size)}"
        handles.append(Patch(color=colours[k], label=label))
    if len(others):
        fraction = counts[others].sum() / row.size
        label = f"{len(others)} more, in pale colours: {format_percent(fraction)}"
        handles.append(Patch(color=colours[others[0]], label=label))
    handles += _build_patches(outcome[row < 0], row.size, dark)
    labels = np.where(row[subset] < 0, len(counts) + outcome[subset].astype(int), row[subset])
    return np.concatenate([colours, dark])[labels], handles


def _format_label(result: xr.Dataset, row: int) -> str:
    """Return the legend label of minimum `row`. Format 1 does not store which are global."""
    minimum = result.isel(row=row)
    rank = ", global" if minimum.get("minimum_is_global", False) else ""
    if "minimum_graph" in minimum:
        graph = format_edges(minimum["minimum_graph"].values, minimum["coordinate"].values, "→")
        if len(graph) > _MAX_GRAPH_LABEL:
            graph = f"graph {row}, {minimum['minimum_graph'].sum().item()} edges"
        return f"{graph}, score {minimum['minimum_score'].item():.4g}{rank}"
    if "plane" in minimum:
        return f"minimum {row}, g = {minimum['minimum_value'].item():.4g}{rank}"
    point = minimum["minimum_point"].values
    x, y = np.where(abs(point) > 1e-9 * np.ptp(result["x"].values), point, 0)
    return f"({x:.3g}, {y:.3g}){rank}"


def _draw_steps(axes: Axes, steps: np.ndarray, failed: np.ndarray, options: dict[str, Any]) -> None:
    hidden = failed & ~failed.all()  # Runs that diverge immediately would distort the scale,
    low, high = np.quantile(steps[~hidden], [0.001, 0.999])  # as would a few outliers.
    scale = LogNorm(low, high, clip=True) if high > 100 * low > 0 else Normalize(low, high)
    mappable = axes.imshow(np.ma.array(steps, mask=hidden), cmap="magma", norm=scale, **options)
    axes.figure.colorbar(mappable, label="steps", extend="both")
    axes.set(title="Steps taken" + " (grey: failed)" * bool(hidden.any()), fc=GREY)


def plot_trajectories(
    problem: Problem, paths: Sequence[Trajectory], outcomes: Sequence[int] | np.ndarray
) -> Figure:
    """Plot trajectories in the plane, with a dot at the end of each stage.

    Runs that diverge leave the axis limits.

    Args:
        problem: The problem that was run. For a `Bivariate`, its stationary points are marked.
        paths: Results of `trajectory`, with two coordinates.
        outcomes: One for each path, from `solve`. It sets the colour.

    Returns:
        A matplotlib figure, to show or to save.

    Example:
        >>> import jaxdag as jd
        >>> problem = jd.Bivariate(0.5)
        >>> path = jd.trajectory(problem, 0.005, [-1, 2])
        >>> outcomes = jd.solve(problem, 0.005, [-1, 2]).outcome
        >>> jd.plot_trajectories(problem, [path], outcomes).savefig("path.png")
    """
    if len(paths) != len(outcomes) or {path.point.shape[1:] for path in paths} != {(2,)}:
        raise ValueError("plot_trajectories takes paths of two coordinates, and an outcome each")
    figure, axes = style.create_panels(size=(5.6, 5.6))
    names = [OUTCOME_NAMES[outcome] for outcome in outcomes]
    handles = [
        Line2D([], [], c=colour, label=f"run: {name}")
        for name, colour in OUTCOME_COLOURS.items()
        if name in names
    ]
    # A trajectory is shorter if its run fails, or if the later stages do not change the point.
    last_mu = max(paths, key=lambda path: path.stage[-1]).mu[-1]
    if (points := problem.get_stationary_points(last_mu)) is not None:
        handles += draw_points(axes, points)
        axes.set_title(f"Stationary points at μ = {last_mu:.3g}")
    for path, name in zip(paths, names, strict=True):
        axes.update_datalim(path.point[:1] if name == "diverged" else path.point)
    axes.autoscale_view()
    axes.autoscale(False)
    for path, name in zip(paths, names, strict=True):
        markers = draw_run(axes, path, OUTCOME_COLOURS[name])
    style.add_legend_below(figure, handles + markers)
    return figure


def draw_run(axes: Axes, path: Trajectory, colour: str) -> list[Line2D]:
    """Draw `path` with the end of each stage, and return the legend handles of its markers."""
    _draw_path(axes, path.point, colour)
    axes.set(xlabel="x", ylabel="y")
    stage_points = path.point[np.append(np.diff(path.stage) > 0, True)]
    (dots,) = axes.plot(*stage_points.T, ".", c=BLACK, ms=4, zorder=4, label="end of a stage")
    return [Line2D([], [], ls="", marker="s", ms=4, c=GREY, label="start"), dots]


def _draw_path(axes: Axes, points: np.ndarray, colour: str) -> None:
    axes.plot(*points.T, c=colour, lw=1.3, marker="s", ms=4, markevery=[0])


def draw_points(axes: Axes, points: np.ndarray) -> list[Line2D]:
    lines = []
    for (name, (marker, size)), point in zip(_MARKERS.items(), points, strict=True):
        if not np.isnan(point).any():
            label = name if name == "saddle" else f"{name} minimum"
            fill = OUTCOME_COLOURS[name]
            lines += axes.plot(*point, marker, label=label, c=fill, mec=BLACK, ms=size, zorder=3)
    return lines
