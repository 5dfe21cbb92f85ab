"""Validate a table or covariance, and reduce it to the statistics that the search uses."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy.linalg import lapack

from jaxdag.core.labels import align_matrix
from jaxdag.data import table_validation
from jaxdag.data.table_validation import Table, validate_observations
from jaxdag.data.tables import drop_saved_index

MAX_COLUMNS = 1000
# Below this eigenvalue of the correlation matrix, rounding errors would determine the search.
_MIN_EIGENVALUE = 1e-12

Graph = Bool[np.ndarray, "d d"]  # Entry [i, j] is the edge i -> j.
Matrix = Float[np.ndarray, "d d"]


class LearnedGraph(NamedTuple):
    """A DAG, and its adjacency with each edge of undetermined direction set both ways."""

    dag: Graph
    adjacency: Graph


class Data(NamedTuple):
    """The columns' names, standard deviations and correlations, and the rows if they are known."""

    names: pd.Index
    samples: int
    scale: Float[np.ndarray, " d"]
    correlation: Matrix
    standardised: Float[np.ndarray, "n d"] | None

    def compute_canonical_order(self) -> Int[np.ndarray, " d"]:
        """Return a column order that is invariant to the input order and to the units."""
        keys = [self.names.to_flat_index().map(str).to_numpy(str)]
        if self.standardised is not None:
            keys.append(np.square(np.square(self.standardised)).mean(0).round(7))
        keys.append(np.square(self.correlation).sum(0).round(7))
        return np.lexsort(keys)  # The last key is the primary one.

    def permute_columns(self, order: Int[np.ndarray, " d"]) -> Data:
        rows = None if self.standardised is None else self.standardised[:, order]
        correlation = self.correlation[np.ix_(order, order)]
        return Data(self.names[order], self.samples, self.scale[order], correlation, rows)

    def compute_coefficients(self, dag: Graph) -> Matrix:
        """Return the standardised least-squares weights of the edges of `dag`."""
        coefficients = np.zeros(dag.shape)
        for node, parents in enumerate(dag.T):
            rows = self.correlation[parents]
            coefficients[parents, node] = np.linalg.solve(rows[:, parents], rows[:, node])
        return coefficients


def from_table(table: Table, drop_incomplete: bool = False) -> Data:
    """Validate and standardise a table with one row per observation."""
    frame = _prepare_frame(table)
    frame = validate_observations(frame, extra_rows=2, drop_incomplete=drop_incomplete)
    values, row_count = frame.to_numpy(), len(frame)
    magnitude = np.maximum(-values.min(0), values.max(0))
    values = values / magnitude  # A copy, whose squares cannot overflow in any units.
    values -= values.mean(0)
    std = np.sqrt(np.einsum("ij,ij->j", values, values) / row_count)
    values /= std
    correlation = values.T @ values / row_count
    _reject_collinear_columns(correlation, frame.columns.tolist())
    return Data(frame.columns, row_count, magnitude * std, correlation, values)


def from_covariance(covariance: Table, samples: int) -> Data:
    """Validate a covariance matrix that was computed from `samples` observations."""
    frame = _prepare_frame(covariance)
    if len(frame) == frame.shape[1]:
        aligned, _ = align_matrix(frame, frame.columns, "the covariance")
        frame = pd.DataFrame(aligned, columns=frame.columns)
    frame = table_validation.to_numeric(frame.set_axis(range(1, len(frame) + 1)), "in row")
    matrix, minimum = frame.to_numpy(), frame.shape[1] + 2
    if not np.isfinite(matrix).all() or not table_validation.is_covariance(frame):
        raise ValueError(
            "With samples, the data must be a covariance: square, symmetric and finite, with a "
            f"positive diagonal. This {len(frame)} x {frame.shape[1]} table is not. For rows of "
            "observations, leave samples out."
        )
    if not isinstance(samples, int | float | np.number) or samples % 1 or not samples >= minimum:
        raise ValueError(
            f"samples must be the number of observations, at least {minimum} for {len(frame)} "
            f"variables; got {samples!r}."
        )
    scale = np.sqrt(np.diag(matrix))
    correlation = matrix / scale / scale[:, None]
    correlation = (correlation + correlation.T) / 2
    if np.linalg.eigvalsh(correlation)[0] < -1e-8:
        raise ValueError(
            "The covariance is not positive definite. Give it with more digits, and compute "
            "every entry from the same rows."
        )
    _reject_collinear_columns(correlation, frame.columns.tolist())
    return Data(frame.columns, int(samples), scale, correlation, None)


def _prepare_frame(table: Table) -> pd.DataFrame:
    frame = table_validation.to_frame(table)
    if hasattr(table, "columns"):
        frame = drop_saved_index(frame)
    if not 2 <= frame.shape[1] <= MAX_COLUMNS:
        raise ValueError(f"fit takes 2 to {MAX_COLUMNS} columns, not {frame.shape[1]}.")
    return frame


def find_collinear_column(correlation: Matrix) -> int | None:
    """Return the index of the first column that is a linear combination of earlier ones, if any."""
    # The factorisation stops at the first leading block with an eigenvalue below the minimum.
    _, count = lapack.dpotrf(correlation - _MIN_EIGENVALUE * np.eye(len(correlation)))
    return count - 1 if count else None


def _reject_collinear_columns(correlation: Matrix, names: list[Hashable]) -> None:
    if (index := find_collinear_column(correlation)) is not None:
        combination = np.abs(np.linalg.eigh(correlation[: index + 1, : index + 1])[1][:-1, 0])
        others = [repr(names[i]) for i in np.flatnonzero(combination > 1e-4 * combination.max())]
        relation = "duplicates, up to units," if len(others) == 1 else "is collinear with"
        raise ValueError(
            f"Column {names[index]!r} {relation} {', '.join(others)}. Leave one of them out."
        )
