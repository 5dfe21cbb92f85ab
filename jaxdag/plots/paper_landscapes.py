"""Figures 1 to 3 and 6 to 8 of Deng et al. 2023."""

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from jaxdag.experiments.landscapes import Equation, Field, LandscapeGrid, PartsOfB, StoppingRegion
from jaxdag.plots import style
from jaxdag.plots.plane import draw_points
from jaxdag.plots.style import BLACK, BLUE, GREY, ORANGE, PURPLE, SKY, YELLOW

_TICKS = (-30, -10, -3, -1, -0.3, 0, 0.3, 1, 3, 10, 30)


def plot_field(data: Field) -> Figure:
    plane = data.plane
    figure, (left, right) = style.create_panels(1, 2, size=(5.2, 4.9))
    levels = np.quantile(data.value, np.linspace(0, 1, 25))
    norm = BoundaryNorm(levels, 150)  # Uniform in rank, over the lighter part of the colormap.
    filled = left.contourf(plane.x, plane.y, data.value, levels, cmap="Greys", norm=norm)
    figure.colorbar(filled, label="g", ticks=levels[::4], format="%.4f")
    left.contour(filled, colors=GREY, linewidths=0.4)
    left.streamplot(plane.x, plane.y, *-data.gradient, color=BLUE, linewidth=0.6, density=0.9)
    draw_points(left, plane.points)
    _configure_axes(left, plane, "Contours of g, and the flow along -∇g")
    handles = [*draw_points(right, plane.points), *_draw_nullclines(right, plane, data.gradient)]
    _configure_axes(right, plane, "Nullclines and the region $B_μ$")
    style.add_legend_below(figure, [*handles, _draw_region_b(right, plane, "$B_μ$")])
    figure.suptitle(_format_parameters(plane))
    return figure


def plot_equation(data: Equation) -> Figure:
    figure, row = style.create_panels(1, len(data.mu), size=(3.6, 4.0), sharey=True)
    for k, axes in enumerate(row):
        axes.axhline(0, c=GREY, lw=0.8)
        axes.plot(data.argument, data.value[k], c=BLACK)
        bounds = [axes.axvline(x, c=GREY, ls=":") for x in data.turning_points[k]]
        handles = draw_points(axes, np.c_[data.zeros[k], np.zeros(3)])
        title = f"μ = {data.mu[k]:.4g} = {data.mu_over_tau[k]:g} τ"
        axes.set(title=title, xlabel=data.variable, xlim=(0, data.argument[-1]))
    limit = -1.5 * data.value.min()
    row[0].set_yscale("asinh", linear_width=0.3)  # The minima differ by a factor of 100.
    row[0].set_yticks(_TICKS, map("{:g}".format, _TICKS))
    row[0].set(ylabel=f"{data.name}({data.variable}; μ)", ylim=(-limit, limit))
    bounds[0].set_label("turning points")
    style.add_legend_below(figure, [*handles, bounds[0]])
    figure.suptitle(f"The zeros of {data.name} are the stationary points; a = {data.a:g}")
    return figure


def plot_stopping_region(data: StoppingRegion) -> Figure:
    plane = data.plane
    figure, axes = style.create_panels(size=(6.4, 5.8))
    handles: list[Artist] = [_draw_region_b(axes, plane, "$B_{μ,ε}$")]
    handles.append(Patch(color=ORANGE, label="$A_{μ,ε}$"))
    axes.contourf(plane.x, plane.y, data.inside, [0.5, 1.5], colors=[ORANGE], zorder=2.1)
    handles += _draw_nullclines(axes, plane, data.gradient)
    handles += axes.plot(*plane.corners.T, "D", c="white", mec=BLACK, ms=5, label="corner $W_ε$")
    handles[-1].set_zorder(3)
    is_visible = (plane.points[:, :1] >= plane.x[0]) & (plane.points[:, 1:] <= plane.y[-1])
    handles += draw_points(axes, np.where(is_visible, plane.points, np.nan))
    title = f"Where descent can stop; {_format_parameters(plane)}, ε = {plane.eps:g}"
    _configure_axes(axes, plane, title)
    style.add_legend_below(figure, handles)
    return figure


def plot_parts_of_b(data: PartsOfB) -> Figure:
    plane = data.plane
    figure, axes = style.create_panels(size=(7.0, 5.8))
    parts = {"below": SKY, "between": YELLOW, "above": "#DDDDDD"}
    axes.contourf(plane.x, plane.y, data.part, np.arange(4) - 0.5, colors=list(parts.values()))
    handles: list[Artist] = [
        Patch(color=c, label=f"$B_μ$ {n} the curves") for n, c in parts.items()
    ]
    handles += _draw_nullclines(axes, plane, data.gradient)
    handles += axes.plot(*data.algorithm7.T, ".:", c=BLACK, lw=1, zorder=2.5, label="Algorithm 7")
    handles += draw_points(axes, plane.points)
    _configure_axes(axes, plane, f"The parts of $B_μ$; {_format_parameters(plane)}")
    style.add_legend_below(figure, handles)
    return figure


def _draw_nullclines(axes: Axes, plane: LandscapeGrid, gradient: np.ndarray) -> list[Line2D]:
    """Draw the contours where each partial derivative is 0, or ±`plane.eps` if that is nonzero."""
    levels, text = np.unique([-plane.eps, plane.eps]), "±ε" if plane.eps else "0"
    handles = []
    for name, dg, colour, line in zip("xy", gradient, (BLACK, PURPLE), ("-", "--"), strict=True):
        axes.contour(plane.x, plane.y, dg, levels, colors=colour, linestyles=line, linewidths=1)
        handles.append(Line2D([], [], c=colour, ls=line, lw=1, label=f"∂g/∂{name} = {text}"))
    return handles


def _draw_region_b(axes: Axes, plane: LandscapeGrid, label: str) -> Patch:
    x, y = plane.corners[1]
    return axes.add_patch(Rectangle((x, 0), plane.a - x, y, fc=SKY, alpha=0.35, label=label))


def _configure_axes(axes: Axes, plane: LandscapeGrid, title: str) -> None:
    axes.set(title=title, xlabel="x", ylabel="y", xlim=plane.x[[0, -1]], ylim=plane.y[[0, -1]])


def _format_parameters(plane: LandscapeGrid) -> str:
    return f"a = {plane.a:g}, μ = {plane.mu:g}"
