"""Plot a replayed run: its weights by stage, and the true weights."""

import math

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from jaxdag.bivariate.model import Bivariate
from jaxdag.core.labels import Names
from jaxdag.core.outcome import Outcome
from jaxdag.plots.grids import format_value
from jaxdag.plots.style import BLACK, BLUE, GREY, VERMILLION, add_legend_below
from jaxdag.problems.graph import GraphProblem
from jaxdag.problems.sem.model import get_node_names
from jaxdag.sweeps.replay import Replay

_MAX_MATRICES = 5
_MAX_TICKS = 8
_MAX_NAME_TICKS = 16


def plot_replay(run: Replay) -> Figure:
    """Draw each weight at the start and at the end of each stage, with its true value.

    On d nodes, an upper row shows the matrices of up to five stages and the true matrix.

    Args:
        run: From `replay`.

    Returns:
        A matplotlib figure, to show or to save.

    Example:
        >>> import jaxdag as jd
        >>> run = jd.replay(jd.sweep(jd.Bivariate(0.5), 0.005, runs=100), 0)
        >>> jd.plot_replay(run).savefig("run.png")
    """
    if not isinstance(run, Replay):
        raise ValueError(f"plot_replay takes what replay returns; got {run!r:.80}")
    assert run.solution.stages is not None
    points = np.concatenate([run.start[None], run.solution.stages])
    truth, truth_name = _get_truth(run)
    figure = Figure(figsize=(8, 4.4), dpi=150, layout="constrained")
    if isinstance(run.problem, GraphProblem):
        points = np.stack([run.problem.to_adjacency(point) for point in points])
        if not getattr(run.problem, "diagonal", True):  # The start's diagonal is ignored.
            np.fill_diagonal(points[0], 0)
        indices = np.unique(np.linspace(len(points) - 1, 1, _MAX_MATRICES).round().astype(int))
        matrices = {"start": points[0]} if len(indices) < _MAX_MATRICES else {}
        matrices |= {f"stage {k}, μ = {run.schedule[k - 1]:.2g}": points[k] for k in indices}
        matrices |= {} if truth is None else {truth_name: truth}
        figure.set_size_inches(max(8, 2 * len(matrices) + 1), 6.8)
        rows = figure.add_gridspec(2, height_ratios=[2, 3.2])
        above, below = figure.add_subfigure(rows[0]), figure.add_subfigure(rows[1])
        reference = points[-1] if truth is None else truth
        _draw_matrices(above, matrices, reference, get_node_names(run.problem))
        axes = below.subplots()
    else:
        axes = figure.subplots()
    add_legend_below(figure, _draw_weights(axes, run, points, truth, truth_name), columns=4)
    cell = [f"{name.replace('_', ' ')} = {format_value(value)}" for name, value in run.cell.items()]
    outcome = Outcome(run.solution.outcome).name.lower()
    if np.isfinite(shd := run.solution.metrics.get("shd", np.nan)):
        outcome += f", SHD {shd:g}"
    figure.suptitle(f"{', '.join([f'Run {run.run}', *cell])}: {outcome}", size=11, parse_math=False)
    return figure


def _get_truth(run: Replay) -> tuple[np.ndarray | None, str]:
    problem = run.problem
    if isinstance(problem, Bivariate):
        return np.asarray(problem.optimum), "truth" if problem.units is None else "best DAG"
    if isinstance(problem, GraphProblem) and problem.truth is not None:
        return np.asarray(problem.truth), "truth"
    if (optimum := getattr(problem, "known_optimum", None)) is not None:
        return np.asarray(optimum), "best DAG"
    return None, ""


def _draw_matrices(
    figure: SubFigure, matrices: dict[str, np.ndarray], reference: np.ndarray, names: Names | None
) -> None:
    """Draw `matrices` on the colour range of `reference`, which a diverged run cannot distort."""
    limit = abs(reference[np.isfinite(reference)]).max(initial=0) or 1
    row = figure.subplots(1, len(matrices), sharex=True, sharey=True)
    for axes, (title, weights) in zip(row, matrices.items(), strict=True):
        image = axes.imshow(weights, "RdBu", vmin=-limit, vmax=limit, interpolation="nearest")
        axes.set_title(title, size=9)
        axes.set(xlabel="to", facecolor=GREY)
        for axis in (axes.xaxis, axes.yaxis):
            if names is None:
                axis.set_major_locator(MaxNLocator(4, integer=True))
            else:
                step = math.ceil(len(names) / _MAX_NAME_TICKS)
                style = {"size": 6, "rotation": 90 * (axis is axes.xaxis), "parse_math": False}
                axis.set_ticks(range(0, len(names), step), names[::step], **style)
    row[0].set_ylabel("from")
    figure.colorbar(image, ax=row, label="weight", shrink=0.8)


def _draw_weights(
    axes: Axes, run: Replay, points: np.ndarray, truth: np.ndarray | None, truth_name: str
) -> list[Artist]:
    """Draw a line per weight, and return the legend handles."""
    paths, stages = points.reshape(len(points), -1).T, len(points) - 1
    groups = [("coordinate", BLUE, np.ones(len(paths), bool))]
    # The truth is drawn slightly to the right of the last stage.
    truth_x = stages + max(0.15 * stages, 0.5 * (stages > 1))
    handles: list[Artist] = []
    if truth is not None:
        is_edge = truth.ravel() != 0
        groups = [
            (f"no edge in the {truth_name}", VERMILLION, ~is_edge),
            (f"edge in the {truth_name}", BLUE, is_edge),
        ]
        segments = paths[is_edge, -1], truth.ravel()[is_edge]
        axes.plot([stages, truth_x], segments, ":", color=BLUE, linewidth=0.8)
        levels = np.unique(truth)
        handles += axes.plot(0 * levels + truth_x, levels, "<", c=BLACK, ms=4, label=truth_name)
    for label, colour, mask in groups:
        lines = np.stack(np.broadcast_arrays(np.arange(len(points)), paths[mask]), axis=-1)
        axes.add_collection(LineCollection(list(lines), colors=colour, linewidths=1, alpha=0.7))
        handles.append(Line2D([], [], color=colour, label=label))
    if isinstance(run.problem, GraphProblem):
        threshold = float(run.problem.threshold)
        label = "under the threshold"
        band = axes.axhspan(-threshold, threshold, color=GREY, alpha=0.2, lw=0, label=label)
        handles.append(band)
    ticks = range(stages, stages // (2 * _MAX_TICKS), -math.ceil(stages / _MAX_TICKS))
    axes.set_xticks([0, *ticks], ["start", *(f"{k}\n{run.schedule[k - 1]:.2g}" for k in ticks)])
    axes.set(xlabel="stage and its μ", ylabel="weight" if truth is not None else "value")
    axes.spines[["top", "right"]].set_visible(False)
    axes.autoscale_view()
    return handles
