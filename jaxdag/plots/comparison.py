"""Plot a comparison: each metric above its paired differences, and the time per run."""

import math
from collections.abc import Sequence

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxdag.plots.comparison_tables import get_baseline_name, select_quantities, validate_comparison
from jaxdag.plots.grids import is_numeric
from jaxdag.plots.metrics import MAX_LINES, add_legend, draw_lines
from jaxdag.plots.style import GREY, create_panels
from jaxdag.statistics.estimates import count_failed_runs, stack_estimates

_MAX_COLUMNS = 4
_LOG_SCALE_RATIO = 30  # Times that differ by a larger factor get a logarithmic axis.


def plot_comparison(result: xr.Dataset, metrics: Sequence[str] | None = None) -> Figure:
    """Draw a panel for each metric, above one for its paired differences, and the time per run.

    The longest grid is the x axis. Each contender has a line for each value of any other grids.

    Args:
        result: From `compare`.
        metrics: The metrics and outcomes to draw. By default, those of `comparison_table`.

    Returns:
        A matplotlib figure, to show or to save.

    Example:
        >>> import jaxdag as jd
        >>> flow = jd.GradientFlow()
        >>> contenders = {"fixed": (0.005, flow), "falling": ([0.05, 0.005], flow)}
        >>> figure = jd.plot_comparison(jd.compare(jd.Bivariate(0.5), contenders, runs=100))
        >>> figure.axes[0].get_title()
        'global (%)'
    """
    validate_comparison(result, "plot_comparison")
    cells, failed = result["converged"], count_failed_runs(result)
    baseline = get_baseline_name(result)
    grid_sizes = [size for name, size in cells.sizes.items() if name != "contender"]
    if (count := cells.size // max(grid_sizes, default=1)) > MAX_LINES:
        raise ValueError(f"{count} lines are more than {MAX_LINES}; select cells with result.isel")
    quantities = select_quantities(result, metrics)
    row_pairs = math.ceil((len(quantities) + 1) / _MAX_COLUMNS)
    columns = math.ceil((len(quantities) + 1) / row_pairs)
    figure, axes = create_panels(2 * row_pairs, columns, (3.5, 2.9), squeeze=False)
    above, below = list(axes[::2].flat), list(axes[1::2].flat)
    for quantity, upper, paired in zip(quantities, above, below, strict=False):
        _draw_panel(upper, quantity.title, quantity.estimates)
        paired.axhline(0, color=GREY, linewidth=0.8)
        is_other = result["contender"] != baseline
        title = f"{quantity.title} \N{MINUS SIGN} {baseline}, paired"
        _draw_panel(paired, title, quantity.difference.where(is_other))
    for panel, name, title in (
        (above[len(quantities)], "seconds_per_run", "seconds per run"),
        (below[len(quantities)], "compile_seconds", "seconds of compiling"),
    ):
        seconds = result[name].broadcast_like(cells)
        _draw_panel(panel, title, stack_estimates(seconds, seconds, seconds, failed))
        if result[name].max() > _LOG_SCALE_RATIO * result[name].min() > 0:
            panel.set_yscale("log")
        elif result[name].max() > 0:
            panel.set_ylim(0, 1.1 * float(result[name].max()))
    for unused in above[len(quantities) + 1 :] + below[len(quantities) + 1 :]:
        unused.remove()
    add_legend(figure, above[0], columns)
    title = f"Means with {100 * result.attrs['confidence']:g}% intervals."
    if "failed" in result or failed.any():
        title += f" Failed runs, which the metrics leave out: {int(failed.sum()):,}."
    figure.suptitle(title, size=10)
    return figure


def _draw_panel(axes: Axes, title: str, estimates: xr.DataArray) -> None:
    """Draw a line per contender from `estimates`, a result of `stack_estimates`."""
    axes.set_title(title, size=10, parse_math=False)
    data = estimates.squeeze([name for name in estimates.dims[1:] if estimates.sizes[name] == 1])
    data = data.sortby([name for name in data.dims[1:-1] if is_numeric(data[name].values)])
    names = data["contender"].values.tolist()
    draw_lines(axes, {name: data.isel(contender=index) for index, name in enumerate(names)})
