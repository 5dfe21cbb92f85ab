"""The result types of `fit`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from jaxdag.data.tables import format_csv
from jaxdag.fitting.data import Graph, Matrix
from jaxdag.fitting.noise import SIGNIFICANCE_LEVEL
from jaxdag.storage import graphs
from jaxdag.storage.outputs import write_output

NoiseModel = Literal["equal-variance", "free-variance", "own-loss"]


class Bootstrap(NamedTuple):
    """Edge frequencies over the resamples, as (d, d) matrices labelled like the weights."""

    frequency: Matrix | pd.DataFrame
    """The fraction in which i and j are adjacent: `directed + directed.T + undirected`."""
    directed: Matrix | pd.DataFrame
    """The fraction with the directed edge i -> j."""
    undirected: Matrix | pd.DataFrame
    """The fraction with an undirected edge between i and j."""
    resamples: int
    """The number of resamples counted."""
    failed: int
    """The number of further resamples on which a learner's run failed."""


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The result of `fit`. Entry [i, j] of a matrix is the edge i -> j.

    Attributes:
        weights: Least-squares weights of one best DAG, in the units of the data.
        adjacency: Its edges, set both ways where the data cannot decide the direction.
        names: The variables, in the order of the columns.
        model: The noise model that was assumed.
        equal_variance_p: Under that model, the test of equal noise variances, and otherwise NaN.
            A small value refutes the model, but a large one does not confirm it.
        samples: The number of observations that were used.
        learner: The name of the learner that found the graph, or None for the BIC search.
        bootstrap: If requested, the (d, d) fractions of the `resamples` in which two nodes are
            adjacent (`frequency`), by the edge i -> j (`directed`), or with no decided direction
            (`undirected`). It excludes those on which a learner `failed`.
        warning: If the data's units make the learner unreliable, the cause and remedy; else None.

    Example:
        >>> import jaxdag as jd
        >>> result = jd.fit([[1.0, 0.5], [0.5, 1.0]], samples=100)
        >>> result.summary
        '2 variables, 1 edges (1 undirected), free-variance model'
        >>> result.adjacency.tolist()
        [[False, True], [True, False]]
    """

    weights: Matrix | pd.DataFrame
    adjacency: Graph | pd.DataFrame
    names: pd.Index
    model: NoiseModel
    equal_variance_p: float
    samples: int
    learner: str | None = None
    bootstrap: Bootstrap | None = None
    warning: str | None = None

    @property
    def edges(self) -> pd.DataFrame:
        """One row per edge: source, target, weight, and whether the direction is decided.

        With a bootstrap, `frequency` is the fraction of the resamples in which the two nodes are
        adjacent: the sum of the fractions `forward`, `backward` and `undecided`.
        """
        weights, adjacency = np.asarray(self.weights), np.asarray(self.adjacency)
        source, target = np.nonzero(adjacency & ((weights != 0) | ~adjacency.T))
        names = self.names.to_flat_index()
        edges = pd.DataFrame({"source": names[source], "target": names[target]})
        edges = edges.assign(weight=weights[source, target], directed=~adjacency[target, source])
        if self.bootstrap is None:
            return edges
        return edges.assign(
            frequency=np.asarray(self.bootstrap.frequency)[source, target],
            forward=np.asarray(self.bootstrap.directed)[source, target],
            backward=np.asarray(self.bootstrap.directed)[target, source],
            undecided=np.asarray(self.bootstrap.undirected)[source, target],
        )

    def to_csv(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the edge table.

        Args:
            path: The output file. An earlier edge table is replaced, and any other file rejected.
            overwrite: Replace any file.
        """
        write_output(path, format_csv(self.edges), graphs.EDGES_FILE, overwrite)

    def to_dot(self, path: str | Path | None = None, *, overwrite: bool = False) -> str:
        """Return the graph in Graphviz's DOT language.

        Args:
            path: An output file. An earlier graph from `fit` is replaced, and any other file
                rejected.
            overwrite: Replace any file.

        Returns:
            The DOT source.
        """
        text = graphs.format_dot(self.names, self.edges)
        if path is not None:
            write_output(path, text, graphs.DOT_FILE, overwrite)
        return text

    @property
    def summary(self) -> str:
        """The size of the graph and the noise model, in one line after any `warning`."""
        directed, p = self.edges["directed"], self.equal_variance_p
        conclusion = ", which speaks against the model" if p < SIGNIFICANCE_LEVEL else ""
        test = "" if np.isnan(p) else f" (test of equal variances: p = {p:.2g}{conclusion})"
        size = f"{len(directed)} edges ({(~directed).sum()} undirected)"
        parts = [f"{len(self.names)} variables", size, f"{self.model} model{test}"]
        if self.learner is not None:
            parts.append(f"by the learner {self.learner}, which takes the columns' units as given")
        if (counts := self.bootstrap) is not None:
            failed = f" ({counts.failed} more failed)" if counts.failed else ""
            parts.append(f"frequencies from {counts.resamples} resamples{failed}")
        return "\n".join(filter(None, [self.warning, ", ".join(parts)]))

    def __repr__(self) -> str:
        return f"<Fit: {self.summary}>"
