"""Plot the loss history and the result of tuning."""

import math

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxdag.plots.style import BLUE, GREY, SKY, create_panels
from jaxdag.tuning.result import Tuned

_MAX_COLUMNS = 4


def plot_tuning(tuned: Tuned) -> Figure:
    """Plot the loss by iteration, then each hyperparameter by stage, before and after tuning.

    Args:
        tuned: From `tune`.

    Returns:
        A matplotlib figure, to show or to save.

    Example:
        >>> import jaxdag as jd
        >>> method = jd.GradientDescent(steps=10)
        >>> tuned = jd.tune(jd.Bivariate(0.5), [0.3, 0.1], method=method, iterations=5, runs=256)
        >>> jd.plot_tuning(tuned).savefig("tuning.png")
    """
    count = 1 + len(tuned.stages.data_vars)
    rows = math.ceil(count / _MAX_COLUMNS)
    figure, _ = create_panels(rows, math.ceil(count / rows), size=(4.2, 3.6))
    for unused in figure.axes[count:]:
        unused.remove()
    loss_axes, *others = figure.axes
    loss_axes.plot(tuned.history, color=SKY, linewidth=1, label="minibatch")
    for when, loss, color, style in (
        ("before", tuned.loss_before, GREY, "--"),
        ("after", tuned.loss_after, BLUE, "-"),
    ):
        label = f"{when}, held out: {loss.failed:,} of {loss.runs:,} failed"
        loss_axes.axhline(loss.mean, color=color, linestyle=style, label=label)
    loss_axes.set_yscale("linear" if (tuned.history <= 0).any() else "log")
    loss_axes.set_xlabel("iteration")
    loss_axes.set_ylabel(f"loss: {tuned.loss}", parse_math=False)
    loss_axes.legend(frameon=False)
    for axes, (name, values) in zip(others, tuned.stages.items(), strict=True):
        for when, colour, line in (("before", GREY, "o--"), ("after", BLUE, "o-")):
            axes.plot(values.sel(when=when), line, color=colour, markersize=4, label=when)
        is_wide = values.max() > 10 * values.min() > 0
        scale = "log" if name in ("mu", "step_size") or is_wide else "linear"
        axes.set(xlabel="stage", ylabel=str(name).replace("_", " "), yscale=scale)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    others[0].legend(frameon=False)
    return figure
