"""The result of one run or of many."""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxdag.core.labels import Names
from jaxdag.graphs.frequencies import list_graphs
from jaxdag.statistics.minima import Minima


class Solution[Values: (np.ndarray, Array)](eqx.Module):
    """From `solve`, NumPy arrays with the runs on the first axis; from `homotopy`, one run.

    Attributes:
        point: The last point.
        outcome: An `Outcome`: the basin that the last point lies in, or why there is none.
        converged: Whether the last stage met its tolerance near `limit` or, under a budget, came
            within 1e-6 of it.
        steps: Over all stages. A flow counts rejected steps and Newton steps too.
        distance: From the last point to the optimum, or NaN if that is unknown.
        limit: The limit of the flow at the last mu from the last point.
        value: g at `limit`.
        limit_error, value_error: For an `Objective`, error bounds on `limit` and `value`.
        value_upper_bound: For an `Objective`, a value that g is known to fall below, from this run.
        stages: The end of each stage, if `keep_stages` was set.
        adjacency: For a graph problem whose point is not its weight matrix, that matrix.
        ranking: For an `Objective`, what `minima` and `minimum` give.
        of_one_graph_problem: Whether these are runs of one graph problem, whose graphs compare.
        names: From `solve` and `replay`, the node names of a `LinearSEM` that has them.
        metrics: By name, a float that is NaN if the run failed. A `LinearSEM` has "edges" and
            "score", and with a truth also "shd", "tpr", "fdr", "exact" and "varsortability".
            User-defined metrics are included.

    Example:
        >>> import jaxdag as jd
        >>> jd.solve(jd.Bivariate(0.5), 0.005, [[1, 0], [0, 1]]).outcome.tolist()
        [0, 1]
    """

    point: Float[Values, "*runs_and_point"]
    outcome: Int[Values, "*runs"]
    converged: Bool[Values, "*runs"]
    steps: Int[Values, "*runs"]
    distance: Float[Values, "*runs"]
    limit: Float[Values, "*runs_and_point"]
    value: Float[Values, "*runs"]
    limit_error: Float[Values, "*runs_and_point"] | None = None
    value_error: Float[Values, "*runs"] | None = None
    stages: Float[Values, "*runs_stages_and_point"] | None = None
    value_upper_bound: Float[Values, "*runs"] | None = None
    adjacency: Float[Values, "*runs d d"] | None = None
    ranking: tuple[Minima, np.ndarray] | None = None
    metrics: dict[str, Float[Values, "*runs"]] = eqx.field(default_factory=dict)
    of_one_graph_problem: bool = eqx.field(default=False, static=True, repr=False)
    names: Names | None = eqx.field(default=None, static=True, repr=False)

    @property
    def minima(self) -> Any:
        """The distinct minima that the runs of `solve` found, if they all had one problem.

        For an `Objective` these are `Minima`, and GLOBAL means the lowest. For a `LinearSEM` they
        are `GraphFrequencies`, which are computed on first access. Otherwise None.
        """
        return self._minima_and_rows[0]

    @property
    def minimum(self) -> Int[np.ndarray, " runs"] | None:
        """Each run's row in `minima`, or -1."""
        return self._minima_and_rows[1]

    @functools.cached_property
    def _minima_and_rows(self) -> tuple[Any, np.ndarray | None]:
        if self.of_one_graph_problem and np.ndim(self.outcome) == 1:
            weights = self.point if self.adjacency is None else self.adjacency
            arrays = jax.device_get((self.point, weights, self.value, self.outcome, self.metrics))
            return list_graphs(*arrays, self.names)  # type: ignore[call-arg]
        return self.ranking or (None, None)

    def with_stages(self, stages: Values | None) -> Solution:
        return dataclasses.replace(self, stages=stages)

    def without_minima(self) -> Solution:
        """Return a copy with only the arrays that have a row per run."""
        return dataclasses.replace(self, ranking=None, of_one_graph_problem=False)
