"""The distinct graphs that the runs of one problem on d nodes end in."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxdag.core.labels import Names
from jaxdag.core.outcome import FAILURES, Outcome
from jaxdag.statistics.intervals import compute_wilson_interval

MAX_GRAPHS = 1000
_BLOCK_SIZE = 2**20  # The number of weights that are sorted at once.


@dataclasses.dataclass(frozen=True, eq=False)
class GraphFrequencies:
    """A row per graph, the lowest score first. A run's graph is the one that its metrics measure.

    Of more than `MAX_GRAPHS` graphs, only the best and the most frequent are listed.

    Attributes:
        graph: Its edges.
        point, value, metrics: Those of the run with the lowest score in this graph.
        outcome: GLOBAL if any of its runs is, or else SPURIOUS if any is, or else UNRANKED.
        runs: How many ended in it.
        share, share_low, share_high: Their fraction of all runs, with a 95% Wilson interval.
        distinct: The number of graphs that were seen, listed or not.
        unseen: The Good-Turing estimate of the probability that the next graph is new: the
            fraction of runs with a unique graph, among those that have a graph.
        names: The names of the nodes, if the problem has them.
    """

    graph: Bool[np.ndarray, "rows d d"]
    point: Float[np.ndarray, "rows d d"]
    value: Float[np.ndarray, " rows"]
    outcome: Int[np.ndarray, " rows"]
    metrics: dict[str, Float[np.ndarray, " rows"]]
    runs: Int[np.ndarray, " rows"]
    share: Float[np.ndarray, " rows"]
    share_low: Float[np.ndarray, " rows"]
    share_high: Float[np.ndarray, " rows"]
    distinct: int
    unseen: float
    names: Names | None = None

    @property
    def score(self) -> Float[np.ndarray, " rows"]:
        return self.metrics["score"]

    @property
    def is_global(self) -> Bool[np.ndarray, " rows"]:
        """Whether it is known to be the exact optimum."""
        return self.outcome == Outcome.GLOBAL


def list_graphs(
    point: np.ndarray,
    weights: np.ndarray,
    value: np.ndarray,
    outcomes: np.ndarray,
    metrics: dict[str, np.ndarray],
    names: Names | None,
) -> tuple[GraphFrequencies, Int[np.ndarray, " runs"]]:
    """Return the table and each run's row: -1 if it failed, is on a saddle or is not listed."""
    run_count, edges = len(outcomes), metrics["edges"]
    valid = np.flatnonzero(~np.isin(outcomes, [*FAILURES, Outcome.SADDLE]))
    valid = valid[np.argsort(metrics["score"][valid], kind="stable")]
    keys = _encode_graphs(weights, edges, valid)
    _, first, group, runs = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )

    # The runs are sorted by score, so the first of each group is its best.
    score_rank, count_rank = first.argsort().argsort(), np.lexsort((first, -runs)).argsort()
    listed = np.argsort(np.minimum(score_rank, count_rank), kind="stable")[:MAX_GRAPHS]
    listed = listed[np.argsort(first[listed])]
    row_of_group, row = np.full(len(runs), -1), np.full(run_count, -1)
    row_of_group[listed] = np.arange(len(listed))
    row[valid] = row_of_group[group]

    outcome = np.full(len(runs), Outcome.UNRANKED, np.int8)
    np.minimum.at(outcome, group, outcomes[valid])

    best = valid[first[listed]]
    low, high = compute_wilson_interval(runs[listed], run_count, 0.95)
    table = GraphFrequencies(
        graph=_select_largest(weights[best], edges[best]),
        point=point[best],
        value=value[best],
        outcome=outcome[listed],
        metrics={name: values[best] for name, values in metrics.items()},
        runs=runs[listed],
        share=runs[listed] / run_count,
        share_low=low,
        share_high=high,
        distinct=len(runs),
        unseen=np.count_nonzero(runs == 1) / len(valid) if len(valid) else 1.0,
        names=names,
    )
    return table, row


def format_edges(
    graph: Bool[np.ndarray, "d d"], names: Sequence[str] | np.ndarray, arrow: str = " -> "
) -> str:
    return ", ".join(f"{names[i]}{arrow}{names[j]}" for i, j in np.argwhere(graph)) or "no edges"


def _encode_graphs(weights: np.ndarray, edges: np.ndarray, runs: np.ndarray) -> np.ndarray:
    """Return a key for the graph of each of `runs`, with one bit per weight."""
    size = weights.shape[-1] ** 2
    bits, step = np.empty((len(runs), -(-size // 8)), np.uint8), max(1, _BLOCK_SIZE // size)
    for first in range(0, len(runs), step):
        block = runs[first : first + step]
        graphs = _select_largest(weights[block], edges[block])
        bits[first : first + step] = np.packbits(graphs.reshape(-1, size), axis=1)
    return bits.view(f"V{bits.shape[1]}").ravel()


def _select_largest(weights: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return masks of the `edges` largest weights. `threshold_to_dag` only drops the smallest."""
    runs, nodes, _ = weights.shape
    magnitude = np.where(np.eye(nodes, dtype=bool), 0, abs(weights))
    ascending = np.sort(magnitude.reshape(runs, nodes * nodes), axis=1)
    cutoff = ascending[np.arange(runs), -1 - edges.astype(int)]
    return magnitude > cutoff[:, None, None]
