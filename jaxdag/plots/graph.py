"""Draw a graph on a circle, where no edge passes through a node."""

import numbers
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch
from numpy.typing import ArrayLike

from jaxdag.core.labels import Names, align_matrix, get_default_names, get_labels
from jaxdag.fitting.result import Fit
from jaxdag.plots.style import BLACK, GREY, ORANGE, PURPLE

Weights = Float[np.ndarray, "d d"]
Edges = Bool[np.ndarray, "d d"]

_MAX_FIGURE_INCHES = 30  # Larger graphs get a smaller font.
_DEFAULT_THRESHOLD = 0.3  # The default of `LinearSEM`.
_MAX_ARROWS = 5000
_MAX_WEIGHT_LABELS = 15  # More labels would overlap.


class _EdgeGroup(NamedTuple):
    """The edges of one legend entry."""

    name: str
    edges: Edges
    colour: str
    line: str = "-"


def plot_graph(
    result: Fit | ArrayLike,
    truth: ArrayLike | None = None,
    *,
    names: Sequence[object] | None = None,
    threshold: float | None = None,
) -> Figure:
    """Draw a graph, with causes before their effects, clockwise from the top.

    Blue is positive and red negative. With a truth, the colours say which edges are right,
    reversed, extra or missing. A dashed edge of a `Fit` has no decided direction, and
    a percentage is its bootstrap frequency.

    Args:
        result: The result of `fit`, or any (d, d) array or DataFrame whose entry [i, j] is the
            edge i -> j. It may have cycles.
        truth: A matrix to compare with, whose edges are its entries that are not 0. A DataFrame
            is matched by its labels, if the nodes have names.
        names: The node names. Default: those of the `Fit` or the DataFrame, or indices from 0.
        threshold: A weight must be larger than this to be drawn. Default: 0.3, or 0 for a `Fit`.

    Returns:
        The figure, to show or to save.

    Example:
        >>> import jaxdag as jd
        >>> figure = jd.plot_graph([[0, 0.01], [0.8, 0]], truth=[[0, 1], [0, 0]])
        >>> [text.get_text() for text in figure.legends[0].texts]
        ['1 reversed']
    """
    is_fit = isinstance(result, Fit)
    input_names: Names | None
    if isinstance(result, Fit):
        weights, input_names = np.asarray(result.weights), get_labels(result.names)
        undecided = np.asarray(result.adjacency).T
    else:
        weights, input_names = _to_weights(result, "the weights")
        undecided = np.zeros(weights.shape, bool)
    if threshold is None:
        threshold = 0 if is_fit else _DEFAULT_THRESHOLD
    # `core.validation` is not used here: it imports JAX, which `jaxdag fit` does not need.
    if not (isinstance(threshold, numbers.Real) and 0 <= float(threshold) < np.inf):
        raise ValueError(f"threshold must be a number that is not negative; got {threshold!r:.80}")
    names = input_names if names is None else tuple(map(str, names))
    if names is not None and len(names) != len(weights):
        raise ValueError(f"names must have one entry for each of {len(weights)} nodes; got {names}")

    learned = abs(weights) > threshold
    if truth is None:
        groups = [
            _EdgeGroup("positive", learned & (weights > 0), "tab:blue"),
            _EdgeGroup("negative", learned & (weights < 0), "tab:red"),
        ]
        order = _sort_topologically(np.where(learned, weights, 0))
    else:
        order_names = input_names or tuple(map(str, names or get_default_names(len(weights))))
        true_weights, true_names = _to_weights(truth, "truth", order_names)
        names = names or true_names
        if true_weights.shape != weights.shape:
            raise ValueError(f"truth must have shape {weights.shape}; got {true_weights.shape}")
        groups = _classify_edges(learned, undecided, true_weights != 0)
        order = _sort_topologically(true_weights)
    if (edge_count := sum(group.edges.sum() for group in groups)) > _MAX_ARROWS:
        raise ValueError(f"at most {_MAX_ARROWS} edges fit; got {edge_count}. Raise the threshold")

    bootstrap = result.bootstrap if isinstance(result, Fit) else None
    circle = _CircularLayout([str(name) for name in names or range(len(weights))], order)
    for group in groups:
        for source, target in np.argwhere(group.edges):
            is_learned = learned[source, target]
            is_undirected = is_learned and undecided[source, target]
            has_opposite = learned[target, source]
            positions = circle.draw_edge(source, target, group, is_undirected, has_opposite)
            if bootstrap is not None:
                frequency = np.asarray(bootstrap.frequency)[source, target]
                circle.draw_label(positions, f"{frequency:.0%}", group.colour)
            elif is_learned and not is_fit and edge_count <= _MAX_WEIGHT_LABELS:
                circle.draw_label(positions, f"{weights[source, target]:.3g}", group.colour)

    notes = [f"weights above {threshold:g}"] if threshold else []
    if isinstance(result, Fit):
        search_note = f"{result.model} model; dashes mark undecided directions"
        notes.insert(0, search_note if result.learner is None else f"learner {result.learner}")
    if bootstrap is not None:
        notes.append(f"percentages: how often {bootstrap.resamples} resamples link the pair")
    circle.figure.suptitle("\n".join(notes), size=9, y=0.99, parse_math=False)
    handles = [
        Line2D([], [], c=group.colour, ls=group.line, label=f"{group.edges.sum()} {group.name}")
        for group in groups
        if group.edges.any()
    ]
    layout = {"ncols": 5, "fontsize": 8, "handlelength": 1.2, "columnspacing": 1}
    circle.figure.legend(handles=handles, loc="lower center", frameon=False, **layout)
    return circle.figure


def _to_weights(
    matrix: ArrayLike, name: str, order: Names | None = None
) -> tuple[Weights, Names | None]:
    """Return the weights and node names of `matrix`, with labelled rows and columns aligned."""
    matrix, names = align_matrix(matrix, order, name)
    try:
        weights = np.asarray(matrix, float)
    except TypeError, ValueError:
        raise ValueError(f"{name} must be a matrix of numbers; got {matrix!r:.80}") from None
    if weights.ndim != 2 or weights.shape[0] != weights.shape[1] or not weights.size:
        hint = "such as solution.point[0]"
        raise ValueError(f"{name} must be one square matrix, {hint}; got shape {weights.shape}")
    if not np.isfinite(weights).all():
        raise ValueError(f"there are missing or infinite entries in {name}; pass finite weights")
    return weights, get_labels(names or ())


def _classify_edges(learned: Edges, undecided: Edges, true: Edges) -> list[_EdgeGroup]:
    linked = true | true.T
    directed = learned & ~undecided
    return [
        _EdgeGroup("right", directed & true, BLACK),
        _EdgeGroup("undecided", learned & undecided & linked, BLACK, "--"),
        _EdgeGroup("reversed", directed & linked & ~true, ORANGE),
        _EdgeGroup("extra", learned & ~linked, PURPLE),
        _EdgeGroup("missing", true & ~learned & ~(learned.T & ~true.T), GREY, ":"),
    ]


def _sort_topologically(weights: Weights) -> list[int]:
    """Order greedily by least weight from the remaining nodes, which cuts cycles at weak edges."""
    magnitudes = np.where(np.eye(len(weights), dtype=bool), 0, abs(weights))
    remaining, order = list(range(len(weights))), []
    while remaining:
        order.append(remaining.pop(magnitudes[np.ix_(remaining, remaining)].sum(axis=0).argmin()))
    return order


class _CircularLayout:
    """A figure with the node labels in boxes on a circle."""

    def __init__(self, labels: list[str], order: list[int]) -> None:
        self.phases = np.argsort(order) / len(labels)
        label_width = 0.4 + 0.085 * max(map(len, labels))
        radius = max(1.5, 1.2 * len(labels) * label_width / (2 * np.pi))
        angles = 2 * np.pi * self.phases
        self.normals = np.stack([np.sin(angles), np.cos(angles)], axis=1)
        self.positions = radius * self.normals

        extent = radius + label_width / 2 + 0.6
        self.scale = scale = min(1, _MAX_FIGURE_INCHES / (2 * extent))
        self.figure = Figure(figsize=(2 * extent * scale, 2 * extent * scale))
        limits = (-extent, extent)
        self.axes: Axes = self.figure.add_axes((0, 0, 1, 1), xlim=limits, ylim=limits)
        self.axes.set_axis_off()
        box = {"boxstyle": "round", "facecolor": "white", "edgecolor": "0.3", "linewidth": scale}
        self.boxes = [
            self.axes.text(
                x, y, label, ha="center", va="center", size=10 * scale, bbox=box, parse_math=False
            ).get_bbox_patch()
            for (x, y), label in zip(self.positions, labels, strict=True)
        ]
        self.figure.draw_without_rendering()  # Compute the extents of the boxes, which clip arrows.

    def draw_edge(
        self, source: int, target: int, group: _EdgeGroup, is_undirected: bool, has_opposite: bool
    ) -> np.ndarray:
        """Draw an arrow, or a dashed line if `is_undirected`, and return its label positions."""
        start, end = self.positions[source], self.positions[target]
        # Short chords bend towards the centre, to avoid the nodes between their endpoints.
        bend = 0.6 * (0.5 - (self.phases[target] - self.phases[source]) % 1) + 0.12 * has_opposite
        if source == target:
            normal = self.normals[source]
            start, end = (start + 0.14 * (normal + side * _rotate_left(normal)) for side in (1, -1))
            bend = -2
        arrow = FancyArrowPatch(
            tuple(start),
            tuple(end),
            patchA=self.boxes[source],
            patchB=self.boxes[target],
            arrowstyle="-" if is_undirected else "-|>",
            linestyle="--" if is_undirected else group.line,
            connectionstyle=f"arc3,rad={bend}",
            color=group.colour,
            mutation_scale=12 * self.scale,
            linewidth=self.scale,
            zorder=4,
        )
        self.axes.add_artist(arrow)
        control = (start + end) / 2 - bend * _rotate_left(end - start)
        t = np.array([[0.38], [0.28], [0.6], [0.7]])  # Chords often cross near t = 0.5.
        return (1 - t) ** 2 * start + 2 * t * (1 - t) * control + t**2 * end

    def draw_label(self, positions: np.ndarray, text: str, colour: str) -> None:
        """Draw `text` at the first of `positions` that is free of other text, or the freest."""
        occupied = np.array([other.get_position() for other in self.axes.texts])
        clearance = np.linalg.norm(positions[:, None] - occupied, axis=-1).min(axis=1)
        x, y = positions[np.minimum(clearance, 0.4).argmax()]
        box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
        self.axes.text(
            x, y, text, c=colour, ha="center", va="center", size=8 * self.scale, bbox=box, zorder=5
        )


def _rotate_left(direction: np.ndarray) -> np.ndarray:
    """Rotate `direction` by 90 degrees anticlockwise."""
    return np.array([-direction[1], direction[0]])
