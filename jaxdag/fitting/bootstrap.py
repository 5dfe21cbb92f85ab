"""Resample the data, learn a graph from each resample, and count the edges."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from jaxdag.fitting.data import Data, LearnedGraph, Matrix, find_collinear_column
from jaxdag.fitting.result import Bootstrap

MAX_RESAMPLES = 100_000
_MAX_ATTEMPTS = 50  # Consecutive draws that may be singular.
_MIN_PARALLEL_SECONDS = 3.0  # Starting a worker process takes about one second.


def draw_resamples(data: Data, count: int, seed: int) -> Iterator[Data]:
    """Yield `count` resamples of `data`, without rows. A smaller `count` yields a prefix."""
    for stream in np.random.SeedSequence(abs(seed)).spawn(count):
        yield _draw_nonsingular(data, np.random.default_rng(stream))


def _draw_nonsingular(data: Data, rng: np.random.Generator) -> Data:
    for _ in range(_MAX_ATTEMPTS):
        covariance = _draw_covariance(data, rng)
        # The columns had variance 1, so a constant one keeps only a rounding error of this size.
        is_constant = np.diag(covariance) < 1e-18
        # A constant column carries no evidence of an edge, so it enters as an independent one.
        covariance[is_constant] = covariance[:, is_constant] = 0
        covariance[is_constant, is_constant] = 1
        std = np.sqrt(np.diag(covariance))
        correlation = covariance / np.outer(std, std)
        if (dependent := find_collinear_column(correlation)) is None:
            return Data(data.names, data.samples, data.scale * std, correlation, None)
    raise ValueError(
        f"In {_MAX_ATTEMPTS} consecutive resamples a column was collinear with others, last column "
        f"{data.names.tolist()[dependent]!r}. A resample holds about 63% of the {data.samples} "
        f"rows, and needs more than the {len(data.names)} columns. Drop columns or bootstrap."
    )


def _draw_covariance(data: Data, rng: np.random.Generator) -> Matrix:
    """Return the covariance of a resample, in units of the data's standard deviations."""
    n, d = data.samples, len(data.names)
    if data.standardised is not None:
        rows = data.standardised[rng.integers(n, size=n)]
        rows -= rows.mean(0)
        return rows.T @ rows / n
    # Without rows, assume a Gaussian. The Bartlett decomposition avoids generating its rows.
    factor = np.tril(rng.normal(size=(d, d)), -1)
    factor += np.diag(np.sqrt(rng.chisquare(n - 1 - np.arange(d))))
    factor = np.linalg.cholesky(data.correlation) @ factor
    return factor @ factor.T / (n - 1)


def learn_in_parallel(
    learn: Callable[[Data], LearnedGraph], tables: Iterator[Data], count: int, threads: int | None
) -> Iterator[LearnedGraph]:
    """Apply `learn` to `count` resamples, in processes because the search holds the GIL."""
    import joblib  # It is slow to import.

    first = next(tables)
    start_time = time.perf_counter()
    graph = learn(first)
    is_long = (time.perf_counter() - start_time) * (count - 1) > _MIN_PARALLEL_SECONDS
    worker_count = min(threads or count, joblib.cpu_count()) if is_long else 1
    pool = joblib.Parallel(worker_count, return_as="generator", max_nbytes=None)
    return itertools.chain([graph], pool(map(joblib.delayed(learn), tables)))


def count_edges(graphs: Iterable[LearnedGraph | None], node_count: int) -> Bootstrap:
    """Return the edge frequencies in `graphs`. None denotes a failed run."""
    directed, undirected = np.zeros((2, node_count, node_count))
    count = failed_count = 0
    for graph in graphs:
        if graph is None:
            failed_count += 1
        else:
            count += 1
            directed += graph.adjacency & ~graph.adjacency.T
            undirected += graph.adjacency & graph.adjacency.T
    if not count:
        raise ValueError("The learner failed on every resample. Use another, or bootstrap=0.")
    adjacent = directed + directed.T + undirected
    return Bootstrap(adjacent / count, directed / count, undirected / count, count, failed_count)
