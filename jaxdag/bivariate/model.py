"""The two-node problem of Deng et al. 2023."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from jaxdag.bivariate.stationary import stationary_points
from jaxdag.bivariate.two_node_model import TwoNodeModel, Units
from jaxdag.core.labels import align_matrix
from jaxdag.core.parameters import Uniform
from jaxdag.core.validation import to_floats

if TYPE_CHECKING:
    import xarray as xr

# Below this relative difference, rounding decides which variance is larger.
_VARIANCE_RTOL = 1e-12


class Bivariate(TwoNodeModel):
    """X2 = a X1 + noise, with unit noise variances. A point is (x, y), the edges 1->2 and 2->1.

    f = ((1 - a y)^2 + y^2 + (a - x)^2 + 1) / 2 and h = x^2 y^2 / 2. The best DAG is (a, 0).

    Args:
        a: The true weight, or one per run.
        units: Set by `from_covariance` and `from_data`.

    Example:
        >>> import jaxdag as jd
        >>> jd.Bivariate(0.5).optimum
        array([0.5, 0. ])
    """

    @classmethod
    def from_covariance(cls, covariance: ArrayLike) -> Bivariate:
        """Return the least-squares problem for a 2 x 2 covariance, in the units of the data."""
        covariance, _ = align_matrix(covariance, None, "covariance")
        matrix = np.asarray(to_floats(covariance, "covariance"))
        if matrix.shape != (2, 2) or not np.isfinite(matrix).all():
            raise ValueError(f"covariance must be a finite 2 x 2 matrix; got {matrix.tolist()}")
        (first, cross), (transposed, second) = matrix
        if min(first, second) <= 0 or abs(cross) >= (1 - 1e-14) * np.sqrt(first * second):
            raise ValueError(
                f"covariance must be positive definite; got {matrix.tolist()}. "
                "Neither variable may be constant or a multiple of the other"
            )
        if not np.isclose(cross, transposed, rtol=1e-6, atol=0):
            raise ValueError(f"covariance must be symmetric; got {matrix.tolist()}")
        if cross == 0:
            raise ValueError("covariance is diagonal, so there is no edge to orient")
        cause, effect = sorted([first, second])
        if effect - cause <= _VARIANCE_RTOL * effect:
            raise ValueError(
                "covariance has equal variances, so both directions fit equally well. "
                "Use the data in its original units, not standardised"
            )
        a = np.sqrt((effect - cause) / cause)
        units = Units(float(abs(cross) / (cause * a)), float(cause), bool(second < first))
        return cls(np.copysign(a, cross), units)

    @classmethod
    def from_data(cls, data: ArrayLike) -> Bivariate:
        """Return the problem for n rows of two columns, from their covariance (centred, over n)."""
        from jaxdag.data.table_validation import compute_covariance  # pandas is slow to import

        covariance = compute_covariance(data)
        if len(covariance) != 2:
            raise ValueError(
                f"data must have 2 columns; got {len(covariance)}. For more columns use "
                "LinearSEM.from_data, or jaxdag sweep --acyclicity logdet"
            )
        return cls.from_covariance(covariance)

    def build_basin_annotations(self, schedule: np.ndarray, box: Uniform) -> "xr.Dataset | None":
        """Return the stationary points and the separatrix."""
        from jaxdag.bivariate.separatrix import annotate_basins  # SciPy's splines import slowly

        return annotate_basins(self, schedule, box) if self._has_standard_functions else None

    def get_stationary_points(self, mu: float) -> np.ndarray | None:
        return stationary_points(self, mu).point if isinstance(self.a, float) else None
