"""Metrics of the graph that a run on d nodes ends in. Each function receives one run."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

Graph = Bool[Array, "d d"]
Bounds = tuple[float, float]

FRACTION_BOUNDS: Bounds = (0, 1)
UNBOUNDED: Bounds = (-math.inf, math.inf)


def threshold_to_dag(weights: Float[Array, "d d"], threshold: Array | float) -> Graph:
    """Return the edges above `threshold`, dropping the smallest until there is no cycle.

    Edges of equal magnitude are dropped together, so the result is independent of node labels.
    """
    is_edge = (abs(weights) > threshold) & ~jnp.eye(len(weights), dtype=bool)
    magnitude = jnp.where(is_edge, abs(weights), 0)

    # A graph is acyclic if repeatedly removing its source nodes empties it. The cutoff increases
    # only when there is no source, and only enough to create one. So the iteration count is about
    # the depth of the graph, not its edge count.
    def remove_sources(state: tuple[Array, Array]) -> tuple[Array, Array]:
        remaining, cutoff = state
        max_incoming = jnp.where(remaining[:, None], magnitude, 0).max(axis=0)
        cutoff = jnp.maximum(cutoff, jnp.where(remaining, max_incoming, jnp.inf).min())
        return remaining & (max_incoming > cutoff), cutoff

    start = jnp.ones(len(weights), bool), jnp.zeros((), weights.dtype)
    _, cutoff = jax.lax.while_loop(lambda state: state[0].any(), remove_sources, start)
    return magnitude > cutoff


def compare(graph: Graph, truth: Graph) -> dict[str, Array]:
    """Return SHD, TPR, FDR and exact recovery of `graph` against `truth`.

    The TPR is NaN if `truth` has no edge. The FDR of a `graph` with no edge is 0 by definition.
    """
    predicted, actual = graph.sum(), truth.sum()
    correct, reversals = (graph & truth).sum(), (graph & truth.T).sum()
    # A reversed edge is both extra and missing, but counts once.
    shd = (predicted - correct) + (actual - correct) - reversals
    return {
        "shd": shd,
        "tpr": correct / actual.astype(float),
        "fdr": (predicted - correct) / jnp.maximum(predicted, 1).astype(float),
        "exact": shd == 0,
    }


def compute_varsortability(truth: Graph, variances: Float[Array, " d"]) -> Array:
    """Return the fraction of directed paths that lead from a lower variance to a higher one.

    As in Reisach, Seiler and Weichwald (2021), paths with the same endpoints and length count
    once, and a tie counts 1/2. It is NaN if `truth` has no edge.
    """
    # Standardised variances differ by rounding alone, and must tie.
    margin = 1 + max(1e-9, 16 * float(jnp.finfo(variances.dtype).eps))
    increases = variances[None] > margin * variances[:, None]
    credit = jnp.where(increases, 1, jnp.where(increases.T, 0, 0.5))
    adjacency = truth.astype(jnp.float32)

    def extend_paths(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        length, reachable, paths = state
        return length + 1, jnp.minimum(reachable @ adjacency, 1), paths + reachable

    def has_paths(state: tuple[Array, Array, Array]) -> Array:
        length, reachable, _ = state
        return reachable.any() & (length < len(truth))  # A traced truth may have a cycle.

    start = jnp.int32(1), adjacency, jnp.zeros_like(adjacency)
    paths = jax.lax.while_loop(has_paths, extend_paths, start)[2].astype(variances.dtype)
    return (paths * credit).sum() / paths.sum()
