"""Plot the branches of minima from `continuation`."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter

from jaxdag.core.outcome import OUTCOME_NAMES, Outcome
from jaxdag.landscape.basin_plane import format_coordinate
from jaxdag.plots.style import BLACK, DISTINCT, GREY, add_legend_below, create_panels

_TIE_RTOL = 1e-14  # Relative to g.
_HOMOTOPY: dict[str, Any] = dict(c=BLACK, alpha=0.18, lw=8, solid_capstyle="round", zorder=1)


def plot_continuation(
    result: xr.Dataset, coordinate: int | tuple[int, ...] | None = None
) -> Figure:
    """Plot one coordinate of each branch, its excess of g and its basin fraction against mu.

    Args:
        result: From `continuation`.
        coordinate: Its index, such as (0, 1) for an edge. Default: one in which the homotopy's
            branch differs most from the best.

    Returns:
        A matplotlib figure, to show or to save.

    Example:
        >>> import jaxdag as jd
        >>> result = jd.continuation(jd.Bivariate(0.5), [0.1, 0.01, 0.001])
        >>> jd.plot_continuation(result).savefig("branches.png")
    """
    if "appears" not in getattr(result, "data_vars", ()):
        raise ValueError(f"plot_continuation takes the result of continuation; got {type(result)}")
    shape = result["point"].shape[2:]
    index = _select_coordinate(result) if coordinate is None else tuple(np.atleast_1d(coordinate))
    if index not in np.ndindex(shape):
        raise ValueError(f"coordinate must be an index into shape {shape}; got {coordinate!r}")
    ylabel = format_coordinate(index, result["coordinate"].values.tolist())
    result = result.isel(dict(zip(result["point"].dims[2:], index, strict=True)))
    excess = result["value"] - result["value"].min("branch")
    is_tie = excess <= _TIE_RTOL * abs(result["value"])  # The axis would magnify rounding errors.
    result["height"] = excess.where(~is_tie, 0) / result["mu"]

    figure, (position, height, basin) = create_panels(1, 3, size=(3.9, 4.2), sharex=True)
    # The homotopy's branches, and then the best ones, have priority for the colours.
    priority = np.argsort(result["joins"].isnull().values, kind="stable")
    colours = dict(zip(np.sort(priority[: len(DISTINCT)]), DISTINCT, strict=False))
    handles: list[Artist] = []
    for k in range(result.sizes["branch"]):
        branch, colour = result.isel(branch=k), colours.get(k, GREY)
        line = {"c": colour, "lw": 1.5 if k in colours else 0.6, "marker": ".", "ms": 3}
        _draw_branch(position, branch, line)
        for axes, name in ((height, "height"), (basin, "share")):
            axes.plot(branch["mu"], branch[name], **line)
            axes.plot(branch["mu"], branch[name].where(branch["followed"]), **_HOMOTOPY)
        if k in colours:
            bounds = branch["share_low"], branch["share_high"]
            basin.fill_between(branch["mu"], *bounds, color=colour, alpha=0.12, lw=0)
            handles.append(Line2D([], [], c=colour, label=_format_label(branch)))
    if hidden_count := result.sizes["branch"] - len(colours):
        handles.append(Line2D([], [], c=GREY, lw=0.6, label=f"{hidden_count} more"))
    handles.append(Line2D([], [], label="the homotopy", **_HOMOTOPY))
    for name, marker in (("appears", "o"), ("vanishes", "X")):
        if result[name].notnull().any():
            handles.append(Line2D([], [], ls="", marker=marker, c=BLACK, label=name))

    position.set(title="Minima", xscale="log")
    position.set_ylabel(ylabel, parse_math=False)
    height.set(title="Height above the lowest", ylabel="(g - lowest g) / μ")
    basin.set(title="Basins, with 95% intervals", ylabel="fraction of starts", ylim=(-0.03, 1.03))
    for axes in figure.axes:
        axes.set_xlabel("μ, falling")
    if result["mu"][0] < 100 * result["mu"][-1]:  # Too few powers of ten to label.
        low, high = position.get_xlim()
        position.set_xticks([float(f"{mu:.3g}") for mu in np.geomspace(low, high, 6)[1:-1]])
        position.xaxis.set_major_formatter("{x:g}")
    position.xaxis.set_minor_formatter(NullFormatter())
    position.invert_xaxis()
    add_legend_below(figure, handles, columns=4)
    return figure


def _draw_branch(axes: Axes, branch: xr.Dataset, line: dict[str, Any]) -> None:
    """Draw the branch up to its endpoints, which lie between the grid values of mu."""
    mus = np.hstack([branch["appears"], branch["mu"], branch["vanishes"]])
    values = np.hstack([branch["first_point"], branch["point"], branch["last_point"]])
    axes.plot(mus[0], values[0], "o", mus[-1], values[-1], "X", c=line["c"], zorder=3)
    mus, values = mus[~np.isnan(values)], values[~np.isnan(values)]
    axes.plot(mus, values, **line)
    if (joins := branch["joins"].item()) >= mus[-1]:
        joined = np.interp(-np.log(joins), -np.log(mus), values)
        axes.plot([joins, *mus[mus < joins]], [joined, *values[mus < joins]], **_HOMOTOPY)


def _select_coordinate(result: xr.Dataset) -> tuple[int, ...]:
    """Return the coordinate that best separates branch 0 from the homotopy's, or from branch 1."""
    points = result["point"].values
    others = [n for n in np.argsort(result["joins"].isnull().values, kind="stable") if n > 0]
    pair = points[:, [0, *others[:1]]]
    distances = np.nansum(abs(pair[:, 0] - pair[:, -1]), axis=0)
    if not distances.any():  # The two branches have no mu in common.
        distances = np.nanmax(points, axis=(0, 1)) - np.nanmin(points, axis=(0, 1))
    return tuple(map(int, np.unravel_index(distances.argmax(), distances.shape)))


def _format_label(branch: xr.Dataset) -> str:
    """Return the legend label, with the outcome and score if the branch reaches the last mu."""
    last, name = branch.isel(mu=-1), f"branch {branch['branch'].item()}"
    outcome = last["outcome"].item()
    if outcome in (Outcome.GLOBAL, Outcome.SPURIOUS):
        name += f", {OUTCOME_NAMES[outcome]}"
    if "score" in last and outcome >= 0:
        name += f", score {last['score'].item():.4g}"
    return name
