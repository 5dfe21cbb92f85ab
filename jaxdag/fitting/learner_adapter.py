"""Run a `Learner` on the engine for `fit`. The only module of this package that imports JAX."""

import dataclasses
import os
from collections.abc import Hashable

import jax
import numpy as np
from jax import Array

from jaxdag.core import validation
from jaxdag.core.labels import align_matrix
from jaxdag.core.outcome import FAILURES, Outcome
from jaxdag.core.tree_linalg import Point
from jaxdag.engine.job import make_job
from jaxdag.engine.solve import solve
from jaxdag.fitting.data import Data, Graph, LearnedGraph, Matrix
from jaxdag.fitting.edge_orientation import find_equivalence_class
from jaxdag.fitting.result import NoiseModel
from jaxdag.graphs.metrics import threshold_to_dag
from jaxdag.learners.learner import Learner
from jaxdag.problems.sem import arguments
from jaxdag.problems.sem.model import LinearSEM
from jaxdag.storage.tuned import build_learner
from jaxdag.tracing import compilation

type LearnerLike = Learner | str | os.PathLike[str]

_MAX_ENTRIES = 5 * 10**7  # Summed over all covariances, which the engine copies several times.
_MODELS: dict[object, NoiseModel] = {
    "least-squares": "equal-variance",
    "likelihood-ev": "equal-variance",
    "likelihood-nv": "free-variance",
}
_threshold_batch = compilation.jit(jax.vmap(threshold_to_dag, (0, None)))


class RunFailedError(ValueError):
    """The run on the first table failed, so it has no graph."""


class _MaskedSEM(LinearSEM):
    """A linear SEM whose forbidden weights are masked to 0 in f and h."""

    allowed: Matrix

    def __init__(self, covariances: np.ndarray, samples: int, forbidden: Graph) -> None:
        super().__init__(covariances, samples=samples, search=False)
        self.allowed = (~forbidden).astype(float)

    def unpack(self, point: Point) -> Array:
        return super().unpack(point) * self.allowed


def resolve_learner(learner: LearnerLike) -> tuple[Learner, str]:
    """Return the `Learner` for an instance, a name or a path, and its display name."""
    if isinstance(learner, str | os.PathLike):
        return build_learner({"name": os.fspath(learner)}), os.path.basename(learner)
    if not isinstance(learner, Learner):
        raise ValueError(
            "learner must be a Learner such as learners.fast() or tuned.learner, a name such as "
            f'"fast", or the path of a tuned file; got {learner!r:.80}.'
        )
    return learner, str(learner.label["name"]) if learner.label else "custom"


def get_noise_model(learner: Learner) -> NoiseModel:
    """Return the noise model that the loss of `learner` assumes."""
    loss = arguments.validate_loss(learner.loss or "least-squares")
    return "own-loss" if callable(loss) else _MODELS[loss]


def validate_size(nodes: int, resamples: int) -> None:
    if nodes > (limit := arguments.MAX_NODES):
        raise ValueError(f"A learner takes at most {limit} columns, not {nodes}. Omit learner.")
    if resamples > (limit := _MAX_ENTRIES // nodes**2):
        raise ValueError(
            f"bootstrap must be at most {limit:,} for a learner on {nodes} columns; "
            f"got {resamples}."
        )


@jax.enable_x64(True)
def _validate_single_run(learner: Learner, covariance: np.ndarray) -> None:
    """Raise if `learner` has a batch axis, which would be confused with that of the resamples."""
    problem = LinearSEM(covariance, search=False)
    counts = make_job(problem, learner, None, None, None, np.dtype("float64")).get_run_counts()
    if batched := [name for name, count in counts.items() if count > 1]:
        raise ValueError(
            f"fit runs a learner once on each table, but this one has {batched[0]} for "
            f"{counts[batched[0]]} runs. Keep one, or use solve to see them all."
        )


def _align_start(learner: Learner, names: list[Hashable]) -> Learner:
    """Order a labelled start, including that of a nested learner, like the table's columns."""
    if isinstance(learner.start, Learner):
        return dataclasses.replace(learner, start=_align_start(learner.start, names))
    return dataclasses.replace(learner, start=align_matrix(learner.start, names, "start")[0])


def learn_graphs(
    learner: Learner, tables: list[Data], forbidden: Graph, threads: int | None
) -> tuple[LearnedGraph, list[LearnedGraph | None]]:
    """Return the graph of `tables[0]`, and those of the other tables with None for failed runs."""
    if not 1e-100 < tables[0].scale.min() <= tables[0].scale.max() < 1e100:
        raise ValueError("A learner works in the data's units, and these overflow. Rescale them.")
    learner = _align_start(learner, tables[0].names.tolist())
    covariances = np.stack([t.correlation * np.outer(t.scale, t.scale) for t in tables])
    problem = LinearSEM(covariances, samples=tables[0].samples, search=False)
    if forbidden.any():
        problem = _MaskedSEM(covariances, tables[0].samples, forbidden)
    threshold = problem.threshold if learner.threshold is None else learner.threshold
    threshold = validation.validate_scalar(
        "the learner's threshold", threshold, validation.NOT_NEGATIVE
    )
    _validate_single_run(learner, covariances[0])
    solution = solve(problem, learner, threads=threads)
    failed = np.isin(solution.outcome, FAILURES)
    if failed[0]:
        raise RunFailedError(
            f"The learner's run ended {Outcome(solution.outcome[0]).name}, so it has no graph. "
            "Try another learner, such as fast, or fit without a learner."
        )

    weights = np.where(failed[:, None, None], 0, solution.point)
    dags = np.asarray(_threshold_batch(weights, threshold))
    # With free variances, all DAGs of an equivalence class have the same score.
    is_free = get_noise_model(learner) == "free-variance"
    adjacencies = [find_equivalence_class(dag, forbidden.T) if is_free else dag for dag in dags]
    graphs = list(map(LearnedGraph, dags, adjacencies, strict=True))
    return graphs[0], [None if failed[i] else graphs[i] for i in range(1, len(graphs))]
