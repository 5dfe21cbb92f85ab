"""The BIC under each noise model. It is a sum over the nodes, and lower is better."""

import numpy as np
from jaxtyping import Float

from jaxdag.fitting.families import Family

Residuals = Float[np.ndarray, " sets"]  # Unexplained fractions of a node's variance.


class FreeVariance:
    """One noise variance per node, so the score is invariant to the columns' units."""

    def __init__(self, rows: int) -> None:
        self.rows = rows

    def compute_deviance(self, node: int, residuals: Residuals) -> Residuals:
        """Return the unpenalised term of `node` for each parent set."""
        return self.rows * np.log(residuals)

    def get_cost(self, node: int, family: Family) -> float:
        """Return the penalised term of `node`."""
        return family.cost


class EqualVariance:
    """Unit noise variance at every node. `variances` are the column variances in that unit."""

    def __init__(self, rows: int, variances: Float[np.ndarray, " d"]) -> None:
        self.sums_of_squares: list[float] = (rows * variances).tolist()

    def compute_deviance(self, node: int, residuals: Residuals) -> Residuals:
        return self.sums_of_squares[node] * residuals

    def get_cost(self, node: int, family: Family) -> float:
        return self.sums_of_squares[node] * family.residual + family.penalty


Score = FreeVariance | EqualVariance
