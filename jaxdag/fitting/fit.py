"""`fit`: validate the input, learn a graph, and estimate its weights."""

import math
import warnings
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from jaxdag.data.table_validation import Table
from jaxdag.fitting import noise, units
from jaxdag.fitting.bic import BicSearch, compute_default_penalty
from jaxdag.fitting.bootstrap import MAX_RESAMPLES, count_edges, draw_resamples, learn_in_parallel
from jaxdag.fitting.data import Data, Graph, LearnedGraph, from_covariance, from_table
from jaxdag.fitting.edge_constraints import Edges, Tiers, build_edge_masks
from jaxdag.fitting.result import Bootstrap, Fit, NoiseModel

if TYPE_CHECKING:
    from jaxdag.fitting.learner_adapter import LearnerLike
    from jaxdag.learners.learner import Learner

_MAX_UNTESTED_SCALE = 2  # A learner is rerun at unit noise only if the scale differs by more.


class _FitTask(NamedTuple):
    """The arguments common to the BIC search and a learner."""

    data: Data
    forbidden: Graph
    required: Graph
    model: NoiseModel | None
    penalty: float | None
    resamples: int
    seed: int
    threads: int | None


class _FitResult(NamedTuple):
    graph: LearnedGraph
    model: NoiseModel
    learner: str | None
    bootstrap: Bootstrap | None
    warning: str | None = None


def fit(
    X: Table,
    *,
    samples: int | None = None,
    drop_incomplete: bool = False,
    forbidden: Edges = (),
    required: Edges = (),
    tiers: Tiers = (),
    model: NoiseModel | None = None,
    penalty: float | None = None,
    learner: "LearnerLike | None" = None,
    bootstrap: int = 0,
    seed: int = 0,
    threads: int | None = None,
) -> Fit:
    """Learn a linear DAG from data: the best by BIC up to 16 columns, by local search beyond.

    Args:
        X: An array or DataFrame with one row per observation, or with `samples` a covariance or
            correlation matrix. It is not changed.
        samples: The number of observations behind X, if X is a covariance.
        drop_incomplete: Drop the rows with a missing value instead of raising an error.
        forbidden: (source, target) pairs that must not be edges: column names, or indices
            if X is an array. Text that names no column is a pattern, so ("*", "age") says that
            nothing causes age.
        required: Pairs of columns that must be edges. A learner takes none.
        tiers: Groups of names or patterns, from the earliest to the latest. No column causes one
            in an earlier tier. A column in no tier is free.
        model: The default, "free-variance", ignores units and may leave edges undirected.
            "equal-variance" decides directions by assuming that all noise terms have one
            variance. No test can confirm that, so state it only if you know it.
        penalty: The BIC's penalty per edge. For n rows and d columns the default is 2 log n
            (more in a very wide table), or log n + 2 log d with equal variances.
        learner: A `Learner`, the name of one or a tuned file, to run instead of the BIC search,
            on up to 200 columns. Its loss sets the model, and its graph depends on the units.
            If they make it unreliable, a UserWarning and `Fit.warning` give cause and remedy.
        bootstrap: The number of resamples from which to learn the graph again, for the
            frequency of each edge.
        seed: Seeds the local search and the resamples.
        threads: The maximum number of cores for the resamples or a learner. Default: all.

    Returns:
        The graph and its weights, as a `Fit`.

    Example:
        >>> import jaxdag as jd, numpy as np, pandas as pd
        >>> rain, hose, noise = np.random.default_rng(0).normal(size=(3, 500))
        >>> table = pd.DataFrame({"rain": rain, "hose": hose, "wet": rain + hose + noise})
        >>> jd.fit(table).edges[["source", "target", "directed"]].to_numpy().tolist()
        [['rain', 'wet', True], ['hose', 'wet', True]]
    """
    _validate_options(model, penalty)
    bootstrap = _validate_integer("bootstrap", bootstrap, 0, MAX_RESAMPLES)
    threads = None if threads is None else _validate_integer("threads", threads, 1, 10_000)
    data = from_table(X, drop_incomplete) if samples is None else from_covariance(X, samples)
    names = data.names
    is_forbidden, is_required = build_edge_masks(names, forbidden, required, tiers)
    # The BIC search uses a canonical column order, so the input order cannot affect the result. A
    # learner's start or loss may depend on the input order.
    order = data.compute_canonical_order() if learner is None else np.arange(len(names))
    permutation, inverse = np.ix_(order, order), np.ix_(np.argsort(order), np.argsort(order))
    data, masks = data.permute_columns(order), (is_forbidden[permutation], is_required[permutation])
    task = _FitTask(data, *masks, model, penalty, bootstrap, int(seed), threads)
    result = _fit_by_bic(task) if learner is None else _fit_by_learner(task, learner)

    weights = data.compute_coefficients(result.graph.dag)
    is_equal_variance = result.model == "equal-variance"
    p = noise.compute_equal_variance_p(data, weights) if is_equal_variance else math.nan
    # Only the edges are scaled, since the ratio of two unrelated units may overflow.
    source, target = np.nonzero(weights)
    weights[source, target] *= data.scale[target] / data.scale[source]

    def restore_axes(matrix: np.ndarray | pd.DataFrame) -> np.ndarray | pd.DataFrame:
        matrix = matrix[inverse]
        return pd.DataFrame(matrix, names, names) if hasattr(X, "columns") else matrix

    if (counts := result.bootstrap) is not None:
        frequency, directed, undirected = map(restore_axes, counts[:3])
        counts = Bootstrap(frequency, directed, undirected, counts.resamples, counts.failed)
    if result.warning is not None:
        warnings.warn(result.warning, stacklevel=2)
    matrices = restore_axes(weights), restore_axes(result.graph.adjacency)
    return Fit(
        *matrices, names, result.model, p, data.samples, result.learner, counts, result.warning
    )


def _fit_by_bic(task: _FitTask) -> _FitResult:
    data, model = task.data, task.model or "free-variance"
    if model == "equal-variance":
        noise.validate_units(data)
    penalty = task.penalty or compute_default_penalty(model, data.samples, len(data.names))
    learn = BicSearch(model, penalty, task.forbidden, task.required, task.seed).learn_graph
    counts = None
    if task.resamples:
        resamples = draw_resamples(data, task.resamples, task.seed)
        graphs = learn_in_parallel(learn, resamples, task.resamples, task.threads)
        counts = count_edges(graphs, len(data.names))
    return _FitResult(learn(data), model, None, counts)


def _fit_by_learner(task: _FitTask, learner_like: "LearnerLike") -> _FitResult:
    if task.required.any():
        raise ValueError("A learner cannot take required edges. Omit learner or required.")
    if task.penalty is not None:
        raise ValueError(f"A learner takes no penalty; got {task.penalty}. Set its l1 instead.")
    from jaxdag.fitting import learner_adapter as adapter  # Only a learner requires JAX.

    learner, name = adapter.resolve_learner(learner_like)
    model, node_count = adapter.get_noise_model(learner), len(task.data.names)
    if task.model not in (None, model):
        raise ValueError(f"The learner's loss makes the model {model}. Omit model={task.model!r}.")
    adapter.validate_size(node_count, task.resamples)
    tables = [task.data, *draw_resamples(task.data, task.resamples, task.seed)]
    warning = units.describe_column_units(task.data, model == "equal-variance")
    try:
        graph, others = adapter.learn_graphs(learner, tables, task.forbidden, task.threads)
    except adapter.RunFailedError as error:
        if warning := warning or _diagnose_scale(task, learner, None):
            raise ValueError(f"{warning} {error}") from None
        raise
    warning = warning or _diagnose_scale(task, learner, graph.dag)
    counts = count_edges(others, node_count) if others else None
    return _FitResult(graph, model, name, counts, warning)


def _diagnose_scale(task: _FitTask, learner: "Learner", dag: Graph | None) -> str | None:
    """Return a warning if `learner` improves on `dag` at unit noise. `dag` is None if it failed."""
    from jaxdag.fitting import learner_adapter as adapter

    data, noise_scale = task.data, units.estimate_noise_scale(task.data)
    if 1 / _MAX_UNTESTED_SCALE < noise_scale < _MAX_UNTESTED_SCALE:
        return None
    rescaled = data._replace(scale=data.scale / noise_scale)
    try:
        reference, _ = adapter.learn_graphs(learner, [rescaled], task.forbidden, task.threads)
    except adapter.RunFailedError:
        return None
    penalty = compute_default_penalty("free-variance", data.samples, len(data.names))
    score = math.inf if dag is None else units.compute_bic(data, dag, penalty)
    is_improved = units.compute_bic(data, reference.dag, penalty) < score - 2 * penalty
    return units.describe_noise_scale(noise_scale) if is_improved else None


def _validate_options(model: str | None, penalty: float | None) -> None:
    if model == "auto":
        raise ValueError(
            'The model "auto" was removed, because no test can confirm equal noise variances. '
            'Leave model out for a graph that ignores units, or state "equal-variance" if you '
            "know that it holds."
        )
    if model not in (None, "free-variance", "equal-variance"):
        raise ValueError(f"Unknown model {model!r}. Choose free-variance or equal-variance.")
    if penalty is not None and not 0 < penalty < math.inf:
        raise ValueError(f"The penalty must be a positive number, not {penalty}.")


def _validate_integer(name: str, value: float, low: int, high: int) -> int:
    is_number = isinstance(value, int | float | np.integer) and not isinstance(value, bool)
    if not is_number or value % 1 or not low <= value <= high:
        raise ValueError(f"{name} must be an integer from {low} to {high:,}; got {value!r}.")
    return int(value)
