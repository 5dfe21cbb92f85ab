"""The style of all figures. This module uses neither pyplot nor matplotlib's global settings."""

from collections.abc import Iterable
from typing import Any

from matplotlib.artist import Artist
from matplotlib.figure import Figure

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE, VERMILLION, GREEN, ORANGE = "#0072B2", "#D55E00", "#009E73", "#E69F00"
SKY, PURPLE, YELLOW, BLACK = "#56B4E9", "#CC79A7", "#F0E442", "#000000"
GREY = "#999999"
DISTINCT = (BLUE, VERMILLION, GREEN, ORANGE, PURPLE, SKY, YELLOW)

# Keyed by the lower-case name of an outcome, as in a sweep's `outcome` coordinate.
OUTCOME_COLOURS = {
    "global": BLUE,
    "spurious": VERMILLION,
    "saddle": GREEN,
    "diverged": PURPLE,
    "unfinished": YELLOW,
    "invalid": GREY,
    "unranked": SKY,
}


def create_panels(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (5.0, 3.8), **options: Any
) -> tuple[Figure, Any]:
    """Return a figure and its axes, like `pyplot.subplots`. `size` is per panel, in inches.

    `options` are passed to `Figure.subplots`, for example `sharey=True` or `squeeze=False`.
    """
    figure = Figure(figsize=(columns * size[0], rows * size[1]), dpi=150, layout="constrained")
    axes = figure.subplots(rows, columns, **options)
    for panel in figure.axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def add_legend_below(figure: Figure, handles: Iterable[Artist], columns: int = 3) -> None:
    figure.legend(handles=handles, loc="outside lower center", ncols=columns, frameon=False)


def format_percent(fraction: float) -> str:
    """Format with four digits, or as many more as keep a `fraction` below 1 from printing 100%."""
    texts = (f"{100 * fraction:.{digits}g}%" for digits in range(4, 18))
    return next(text for text in texts if text != "100%" or fraction == 1)
