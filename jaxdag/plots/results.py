"""Plot a sweep, with a type of figure that depends on its number of grids."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke

from jaxdag.bivariate.threshold import tau
from jaxdag.plots import style
from jaxdag.plots.grids import choose_scale, format_value, get_edges, is_numeric, split_by_grids
from jaxdag.plots.metrics import can_draw, draw_metrics
from jaxdag.plots.style import BLACK, BLUE, GREY, ORANGE, OUTCOME_COLOURS
from jaxdag.storage.results import get_metric_names, select_default_metrics
from jaxdag.storage.serialization import PROBLEMS, build_object

MAX_PANELS = 24
_MAX_MARKERS = 40
_FRACTION_KEYS = ["fraction", "ci_low", "ci_high"]
_SYMBOLS = {"mu": "μ", "mu0": "μ₀"}
_SUCCESS_CMAP = LinearSegmentedColormap.from_list("success", [ORANGE, "#F4F1E8", BLUE])


def plot_sweep(
    result: xr.Dataset | Mapping[str, xr.Dataset], metrics: Sequence[str] | None = None
) -> Figure:
    """Draw a sweep's metrics or, if it has none, the fractions of its outcomes.

    Each metric has a panel, with the longest grid as x and a line for each value of the others.

    For fractions, no grid gives bars, one gives curves, and two give a phase diagram of the global
    fraction. With more, the two longest are the axes, and each value of the others has a panel.

    Args:
        result: From `sweep`, or a dict of sweeps over the same grids, by label.
        metrics: The metrics to draw, or `[]` for the fractions. By default the SHD, TPR and
            FDR, or without a truth the edges and the score, and the user's own.

    Returns:
        A matplotlib figure, to show or to save.

    Example:
        >>> import jaxdag as jd
        >>> result = jd.sweep(jd.Bivariate(0.5), jd.Grid([0.005, 0.1]), runs=100)
        >>> jd.plot_sweep(result).savefig("fractions.png")
    """
    results: dict[str, Any] = dict(result) if isinstance(result, dict) else {"": result}
    if not results or not all(map(_is_sweep, results.values())):
        raise ValueError("plot_sweep takes the result of sweep, or a dict of them by label")
    sweeps = {str(label): _normalize_sweep(sweep) for label, sweep in results.items()}
    first = next(iter(sweeps.values()))
    grids = _list_grids(first)
    if any(set(_list_grids(sweep)) != set(grids) for sweep in sweeps.values()):
        raise ValueError("sweeps in one figure must have the same grids; plot them separately")
    if names := _choose_metrics(sweeps, metrics):
        return draw_metrics(sweeps, names)
    if not grids:
        return _plot_bars(sweeps)

    # Grids of names and booleans have no scale, so they become panels.
    numeric = [name for name in grids if is_numeric(first[name].values)]
    axis_grids = sorted(sorted(numeric, key=lambda name: -first.sizes[name])[:2], key=grids.index)
    others = [name for name in grids if name not in axis_grids]
    count = sum(math.prod(sweep.sizes[name] for name in others) for sweep in sweeps.values())
    if count > MAX_PANELS:
        raise ValueError(
            f"this figure needs {count:,} panels and the limit is {MAX_PANELS}; use shorter "
            f"grids, or plot a slice such as result.isel({(others or grids)[0]}=0)"
        )
    parts = split_by_grids(sweeps, others)
    if not axis_grids:
        return _plot_bars({_format_title(label, part): part for label, part in parts})
    columns = count if count <= 3 else math.ceil(math.sqrt(count))
    figure, axes = style.create_panels(math.ceil(count / columns), columns, squeeze=False)
    for unused in axes.flat[count:]:
        unused.remove()
    for panel, (label, part) in zip(axes.flat, parts, strict=False):
        panel.set_title(_format_title(label, part), size=10, parse_math=False)
        (_draw_curves if len(axis_grids) == 1 else _draw_phase_diagram)(panel, part, *axis_grids)
        _mark_tau(panel, part, axis_grids)
        if panel.get_legend_handles_labels()[0]:
            panel.legend(fontsize=9, loc="best" if len(axis_grids) == 1 else "upper right")
    if len(axis_grids) == 2:
        mesh = axes.flat[0].collections[0]
        figure.colorbar(mesh, ax=axes.flat[:count], label="fraction of runs that end global")
    return figure


def _choose_metrics(sweeps: dict[str, xr.Dataset], requested: Sequence[str] | None) -> list[str]:
    lists = [get_metric_names(sweep) for sweep in sweeps.values()]
    known = [name for name in lists[0] if all(name in names for names in lists)]
    if requested is None:
        return select_default_metrics(known) if known and can_draw(sweeps) else []
    names = [requested] if isinstance(requested, str) else list(requested)
    if unknown := [name for name in names if name not in known]:
        available = ", ".join(known) or "none"
        raise ValueError(f"metrics names {unknown[0]!r}, but the result has {available}")
    return names


def _format_title(label: str, part: xr.Dataset) -> str:
    fixed = [f"{_format_name(part, n)} = {format_value(part[n].item())}" for n in _list_fixed(part)]
    return ", ".join(filter(None, [label, *fixed]))


def _is_sweep(result: object) -> bool:
    return isinstance(result, xr.Dataset) and {*_FRACTION_KEYS, "outcome"} <= set(result.variables)


def _normalize_sweep(result: xr.Dataset) -> xr.Dataset:
    """Select the plotted variables, sort and deduplicate numeric grids, and drop size-1 grids."""
    subset = result[_FRACTION_KEYS]
    if "outcome" not in subset.dims:
        subset = subset.expand_dims("outcome")
    names = [name for name in result if str(name).startswith(("failed", "mean_", "undefined_"))]
    subset, grids = subset.assign(result[names].data_vars), _list_grids(subset)
    numeric = [name for name in grids if is_numeric(subset[name].values)]
    subset = subset.isel({name: np.unique(subset[name], return_index=True)[1] for name in numeric})
    return subset.squeeze([name for name in grids if subset.sizes[name] == 1])


def _list_grids(result: xr.Dataset) -> list[str]:
    return [str(name) for name in result["fraction"].dims if name != "outcome"]


def _list_fixed(result: xr.Dataset) -> list[str]:
    return [str(n) for n, c in result.coords.items() if not c.ndim and n != "outcome"]


def _list_outcomes(*results: xr.Dataset) -> list[str]:
    """Return the outcomes that occur in any of `results`."""
    names = results[0]["outcome"].values.tolist()
    return [n for n in names if any((r["fraction"].sel(outcome=n) > 0).any() for r in results)]


def _format_interval_label(result: xr.Dataset) -> str:
    return f"fraction of runs, with {100 * result.attrs.get('confidence', 0.95):g}% interval"


def _plot_bars(sweeps: dict[str, xr.Dataset]) -> Figure:
    outcomes = _list_outcomes(*sweeps.values())
    figure, axes = style.create_panels(size=(6.4, 1.5 + len(sweeps) * (0.2 + 0.25 * len(outcomes))))
    height = 0.8 / max(len(outcomes), 1)
    for k, name in enumerate(outcomes):
        rows = [
            [s[key].sel(outcome=name).item() for key in _FRACTION_KEYS] for s in sweeps.values()
        ]
        fraction, low, high = np.transpose(rows)
        positions = np.arange(len(sweeps)) + (k + 0.5) * height - 0.4
        errors = np.abs([fraction - low, high - fraction])
        options = {"color": OUTCOME_COLOURS[name], "capsize": 2, "label": name}
        bars = axes.barh(positions, fraction, height, xerr=errors, **options)
        axes.bar_label(bars, list(map(style.format_percent, fraction)), padding=4, size=9)
    axes.set_yticks(range(len(sweeps)), list(sweeps), parse_math=False)
    axes.set_xticks(np.linspace(0, 1, 6))
    axes.set(xlim=(0, 1.15), xlabel=_format_interval_label(next(iter(sweeps.values()))))
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def _draw_curves(axes: Axes, result: xr.Dataset, name: str) -> None:
    values = result[name].values
    for outcome in _list_outcomes(result):
        fraction, low, high = (result[key].sel(outcome=outcome).values for key in _FRACTION_KEYS)
        colour, marker = OUTCOME_COLOURS[outcome], "." if len(values) <= _MAX_MARKERS else ""
        axes.plot(values, fraction, marker=marker, color=colour, label=outcome)
        axes.fill_between(values, low, high, color=colour, alpha=0.25, linewidth=0)
    axes.set(xlabel=_format_name(result, name), xscale=choose_scale(values))
    axes.set(ylabel=_format_interval_label(result), ylim=(-0.03, 1.03))


def _draw_phase_diagram(axes: Axes, result: xr.Dataset, x: str, y: str) -> None:
    if "global" not in result["outcome"]:
        raise ValueError("a phase diagram needs the outcome 'global'; keep it in the result")
    fraction = result["fraction"].sel(outcome="global").transpose(y, x).values
    xs, ys = result[x].values, result[y].values
    edges = get_edges(xs), get_edges(ys)
    axes.pcolormesh(*edges, fraction, cmap=_SUCCESS_CMAP, vmin=0, vmax=1, rasterized=True)
    if "unranked" in _list_outcomes(result):
        # Unranked runs may be global, so the colour of their cells is only a lower bound.
        unranked = result["fraction"].sel(outcome="unranked").transpose(y, x).values
        hatching: dict[str, Any] = {"hatch": "///", "fc": "none", "ec": BLACK, "lw": 0}
        axes.pcolor(*edges, np.ma.array(unranked, mask=~(unranked > 0))).set(**hatching)
        axes.fill([], [], label="has unranked runs", **hatching)
    axes.set_facecolor(GREY)  # Visible in cells that have no runs.
    axes.set(xlabel=_format_name(result, x), xscale=choose_scale(xs), xlim=edges[0][[0, -1]])
    axes.set(ylabel=_format_name(result, y), yscale=choose_scale(ys), ylim=edges[1][[0, -1]])


def _read_specification(result: xr.Dataset, part: str) -> dict[str, Any]:
    table = json.loads(result.attrs.get("specification", "{}")).get(part)
    return table if isinstance(table, dict) else {}


def _is_relative(result: xr.Dataset, name: str) -> bool:
    return name == "mu0" and bool(_read_specification(result, "schedule").get("relative"))


def _format_name(result: xr.Dataset, name: str) -> str:
    return _SYMBOLS.get(name, name.replace("_", " ")) + " / τ" * _is_relative(result, name)


def _mark_tau(axes: Axes, result: xr.Dataset, axis_grids: list[str]) -> None:
    """Draw tau on an axis of mu or mu0, if it is known: a is fixed, or is the other axis."""
    name = next((name for name in axis_grids if name in _SYMBOLS), None)
    problem = _read_specification(result, "problem")
    if name is None or problem.get("name") != "bivariate":
        return
    limits = axes.get_xlim(), axes.get_ylim()
    axis = axis_grids.index(name)
    is_log = (axes.get_yscale(), axes.get_xscale())[axis] == "log"
    first, last = limits[1 - axis]
    samples = (np.geomspace if is_log else np.linspace)(first, last, 400)
    a: Any = result["a"].item() if "a" in _list_fixed(result) else problem["a"]
    if "a" in axis_grids:
        a = np.abs(samples).clip(1e-8, 1e6)
    if _is_relative(result, name):
        level = np.ones_like(samples)
    elif isinstance(a, dict):
        return
    else:
        model = build_object({**problem, "a": a}, PROBLEMS, "problem")
        level = np.broadcast_to(tau(model), samples.shape)
    if np.any((level >= limits[axis][0]) & (level <= limits[axis][1])):
        outline = [withStroke(linewidth=2.6, foreground="white")]
        x, y = (samples, level) if axis else (level, samples)
        axes.plot(x, y, "--", c=BLACK, lw=1.2, label="τ", path_effects=outline)
        axes.set(xlim=limits[0], ylim=limits[1])
