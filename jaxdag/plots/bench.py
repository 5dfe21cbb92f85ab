"""Throughput against the number of runs."""

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from jaxdag.benchmarking.report import Report
from jaxdag.plots.style import DISTINCT, add_legend_below, create_panels

_COLOURS = DISTINCT[:6]
_LINE_STYLES = {"float64": "o-", "float32": "s--"}


def plot_bench(report: Report, baseline: Report | None = None) -> Figure:
    """Plot a panel per workload, with a colour per device and a line style per dtype."""
    names = list(dict.fromkeys(row.workload for row in report.measurements))
    figure, axes = create_panels(columns=len(names), size=(3.4, 3.6), squeeze=False)
    panels = dict(zip(names, axes[0], strict=True))
    colours: dict[str, str] = {}
    lines: dict[str, Line2D] = {}
    for prefix, source in {"": report, "earlier ": baseline}.items():
        for (workload, dtype, device), rates in (source.build_curves() if source else {}).items():
            if workload in panels:
                colour = colours.setdefault(prefix + device, _COLOURS[len(colours) % len(_COLOURS)])
                label, style = f"{prefix}{device}, {dtype}", _LINE_STYLES.get(dtype, ":")
                (lines[label],) = panels[workload].loglog(
                    rates.keys(), rates.values(), style, color=colour, markersize=4, label=label
                )
    for name, panel in panels.items():
        panel.set(title=name, xlabel="runs in the sweep")
        panel.grid(alpha=0.3)
    axes[0, 0].set_ylabel("runs per second")
    figure.suptitle(report.hardware_summary, parse_math=False)
    add_legend_below(figure, lines.values(), columns=4)
    for text in figure.legends[0].get_texts():
        text.set_parse_math(False)
    return figure
