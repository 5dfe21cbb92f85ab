"""The stationary points of the two-node problem as mu changes."""

import numpy as np
from matplotlib.figure import Figure

from jaxdag.bivariate.model import Bivariate
from jaxdag.bivariate.stationary import stationary_points
from jaxdag.bivariate.threshold import tau
from jaxdag.core import validation
from jaxdag.plots.style import BLACK, GREY, OUTCOME_COLOURS, add_legend_below, create_panels


def plot_bifurcation(problem: Bivariate, mu: float | None = None) -> Figure:
    """Plot x and y of each stationary point against mu, with tau marked.

    Args:
        problem: A two-node problem with one a.
        mu: A value to mark as well.

    Returns:
        A matplotlib figure, to show or to save.

    Example:
        >>> import jaxdag as jd
        >>> jd.plot_bifurcation(jd.Bivariate(0.5), mu=0.005).savefig("branches.png")
    """
    validation.validate_range("mu", mu, validation.MU)
    if np.ndim(tau(problem)) or np.ndim(mu):  # type: ignore[arg-type]
        raise ValueError(f"plot_bifurcation takes one number for a and one for mu; got mu={mu!r}")
    threshold = float(tau(problem))
    marked_mu = threshold if mu is None else mu
    low, high = min(threshold / 1000, marked_mu), max(100 * threshold, marked_mu)
    # The two branches that meet at tau separate like sqrt(tau - mu), so sample densely near tau.
    log_ratios = np.geomspace(1e-10, np.log(threshold / low), 1000)
    mus = np.append(threshold * np.exp(-log_ratios[::-1]), np.geomspace(threshold, high, 200))
    stationary = stationary_points(problem, mus.clip(low, high))

    figure, panels = create_panels(1, 2, size=(4.6, 4.0))
    for axes, name, values in zip(panels, "xy", stationary.point.T, strict=True):
        for label, branch in zip(stationary.label, values, strict=True):
            line, text = ("--", label) if label == "saddle" else ("-", f"{label} minimum")
            axes.plot(mus, branch, line, c=OUTCOME_COLOURS[label], label=text)
        axes.axvline(threshold, c=BLACK, ls=":", lw=1, label=f"τ = {threshold:.4g}")
        if mu is not None:
            axes.axvline(mu, c=GREY, lw=1, label=f"μ = {mu:.4g}")
        axes.set(xscale="log", xlabel="μ", ylabel=name)
    figure.suptitle(f"Stationary points for a = {problem.a:.4g}")
    add_legend_below(figure, panels[0].lines, columns=5)
    return figure
