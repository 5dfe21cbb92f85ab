"""The papers' figures, drawn from the results of `figure_data`."""

from collections.abc import Callable, Sequence
from typing import Any

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from jaxdag.experiments import landscapes
from jaxdag.experiments.figures import Escapes, FigureData
from jaxdag.experiments.runs import Runs
from jaxdag.plots import paper_landscapes, style
from jaxdag.plots.plane import draw_points, draw_run
from jaxdag.plots.style import BLACK, BLUE, GREY, OUTCOME_COLOURS, VERMILLION

_METHOD_STYLES = {"gd": (BLACK, "s"), "hbgd": (BLUE, "o"), "hbppa": (VERMILLION, "^")}


def plot_figure(data: FigureData | xr.Dataset) -> Figure:
    """Draw one of the papers' figures.

    Args:
        data: A result of `figure_data` or of `saddle_escape`.

    Returns:
        A matplotlib figure, to show or to save.

    Example:
        >>> import jaxdag as jd
        >>> jd.plot_figure(jd.figure_data(2)).savefig("figure02.png")
    """
    if isinstance(data, xr.Dataset) and "escaped" in data:
        return _plot_escapes({"Escape from the saddle": data})
    if type(data) not in _PLOTS:
        raise ValueError(
            f"plot_figure takes a result of figure_data or saddle_escape; got {data!r:.80}"
        )
    return _PLOTS[type(data)](data)


def _plot_runs(data: Runs) -> Figure:
    rows = 2 if len(data.runs) == 4 else 1
    size = 4.3, 4.6 if rows == 1 else 3.9
    figure, _ = style.create_panels(rows, len(data.runs) // rows, size)
    for axes, run in zip(figure.axes, data.runs, strict=True):
        basin = run.outcome.name.lower()
        handles = draw_points(axes, run.points) + draw_run(axes, run.path, OUTCOME_COLOURS[basin])
        axes.set_title(f"{run.label}\n{basin} basin, {run.distance:.1g} from (a, 0)", size=11)
    style.add_legend_below(figure, handles)
    figure.legends[0].set_title("Stationary points are those of the last μ")
    figure.suptitle(data.title)
    return figure


def _plot_escapes(results: dict[str, xr.Dataset]) -> Figure:
    """Plot a row per result. Each panel varies one setting, with the others at mid-range."""
    figure, grid = style.create_panels(len(results), 4, size=(3.5, 3.7), squeeze=False)
    for row, (name, result) in zip(grid, results.items(), strict=True):
        middle = result.isel({key: (n - 1) // 2 for key, n in result.sizes.items()})
        fixed = {key: middle[key].item() for key in ("distance", "step_size", "momentum")}
        worst = result.min(["step_size", "momentum"])
        for method, (colour, marker) in _METHOD_STYLES.items():
            options = {"c": colour, "marker": marker, "ms": 9 if method == "gd" else 6, "lw": 1.2}
            escaped = worst["escaped"].sel(algorithm=method)
            row[0].plot(escaped["distance"], 100 * escaped, label=method.upper(), **options)
            for axes, key in zip(row[1:], fixed, strict=True):
                line = result.sel(algorithm=method, **{k: v for k, v in fixed.items() if k != key})
                axes.plot(line[key], line["median_steps"], **options)
                inadmissible = line["median_steps"].where(~line["admissible"])
                axes.plot(line[key], inadmissible, **options | {"ls": "", "mfc": "white"})
        _label_escapes(row, name, fixed)
    hollow = Line2D([], [], ls="", marker="o", c=GREY, mfc="white", label="not admissible")
    style.add_legend_below(figure, [*grid[0, 0].lines, hollow], columns=4)
    return figure


def _label_escapes(row: Sequence[Axes], name: str, fixed: dict[str, float]) -> None:
    labels = {"distance": "start's distance / radius", "step_size": "step size · L"}
    formats = {"distance": "distance {:g}", "step_size": "step {:g}/L", "momentum": "momentum {:g}"}
    row[0].set(xlabel=labels["distance"], ylabel="escaped at the worst setting (%)", ylim=(-5, 105))
    row[0].set_title(name, size=11, weight="bold")
    for axes, key in zip(row[1:], fixed, strict=True):
        axes.set(xlabel=labels.get(key, key), ylabel="median steps to escape", ylim=(0, None))
        title = ", ".join(formats[k].format(v) for k, v in fixed.items() if k != key)
        axes.set_title(title, size=10)
    for axes in row[:2]:
        axes.set_xscale("log")


_PLOTS: dict[type, Callable[[Any], Figure]] = {
    landscapes.Field: paper_landscapes.plot_field,
    landscapes.Equation: paper_landscapes.plot_equation,
    landscapes.StoppingRegion: paper_landscapes.plot_stopping_region,
    landscapes.PartsOfB: paper_landscapes.plot_parts_of_b,
    Runs: _plot_runs,
    Escapes: lambda data: _plot_escapes(
        {"x² + y²/4 + 1/(1 + y²)": data.two_wells, "g for a = 0.5, μ = 0.005": data.g}
    ),
}
