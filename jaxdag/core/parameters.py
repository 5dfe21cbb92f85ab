"""Grids and distributions, which can replace numbers in `sweep` and `tune`."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxdag.core.labels import align_matrix


def _to_finite_array(values: ArrayLike) -> np.ndarray:
    _, names = align_matrix(values, None, "a distribution's parameter")
    if names is not None:
        raise ValueError(
            "a distribution cannot match a labelled matrix to the nodes; pass an array in the "
            "order of problem.names, such as frame.loc[names, names].to_numpy()"
        )
    try:
        array = np.asarray(values, dtype=float)
    except TypeError, ValueError:
        raise ValueError(f"a grid or distribution takes numbers; got {values!r}") from None
    if not np.isfinite(array).all():
        raise ValueError(f"a grid or distribution takes finite numbers; got {values!r}")
    return array


def _to_grid_values(values: ArrayLike) -> np.ndarray:
    if isinstance(values, np.ndarray) and values.dtype.kind == "f":  # Fast path for large grids.
        return _to_finite_array(values)
    objects = np.asarray(values, dtype=object)
    if all(isinstance(value, bool | np.bool_) for value in objects.flat):
        return objects.astype(bool)
    if all(isinstance(value, str) and value[:1].isalpha() for value in objects.flat):
        return objects.astype(str)
    return _to_finite_array(values)


class Parameter(eqx.Module):
    """A number that varies between runs. All uses of one object have the same value in a run."""

    HAS_PARAMETERS: ClassVar[bool] = False
    """Whether its own fields may be grids and distributions."""

    def get_extreme_values(self) -> np.ndarray:
        """Return the values to validate wherever this parameter is used."""
        raise NotImplementedError


Number = ArrayLike | Parameter
"""A number, an array with one per run, or in `sweep` and `tune` a grid or a distribution."""


class Grid(Parameter):
    """A list of values that replaces a number and becomes a dimension of a sweep's result.

    Args:
        values: A list of finite numbers, or of strings or booleans for a setting of random graphs
            that has that type.

    Example:
        >>> import jaxdag as jd
        >>> result = jd.sweep(jd.Bivariate(0.5), jd.Grid([0.005, 0.1]), runs=100)
        >>> result["fraction"].dims
        ('mu', 'outcome')
    """

    values: Any = eqx.field(converter=_to_grid_values)

    def __check_init__(self) -> None:
        if self.values.ndim != 1 or self.values.size == 0:
            raise ValueError(f"Grid values must be a non-empty list; got shape {self.values.shape}")

    def get_extreme_values(self) -> np.ndarray:
        return self.values


class Distribution(Parameter):
    """A number sampled for each run. For starts, its parameters may be given per coordinate."""

    def quantile(self, u: Array) -> Array:
        """Map `u`, which is uniform on (0, 1), to samples of this distribution."""
        raise NotImplementedError


class _Interval(Distribution):
    low: Any = eqx.field(converter=_to_finite_array)
    high: Any = eqx.field(converter=_to_finite_array)

    def __check_init__(self) -> None:
        name = type(self).__name__
        if self.low.ndim and self.high.ndim and self.low.shape != self.high.shape:
            raise ValueError(f"{name} needs low and high of one shape; got {self.low}, {self.high}")
        if np.any(self.low > self.high):
            raise ValueError(f"{name} needs low <= high; got low={self.low}, high={self.high}")

    def get_extreme_values(self) -> np.ndarray:
        # The bounds are never sampled, so Uniform(0, 1) is valid for a positive number.
        margin = 1e-6 * (self.high - self.low)
        return np.append(self.low + margin, self.high - margin)


class Uniform(_Interval):
    """A number sampled for each run, uniformly between two bounds.

    Args:
        low: The lower bound. For starts, it may have a number for each coordinate.
        high: The upper bound, likewise.

    Example:
        >>> import jaxdag as jd
        >>> print(jd.Uniform(-2, 2).quantile(0.75))
        1.0
    """

    def quantile(self, u: Array) -> Array:
        return self.low + u * (self.high - self.low)


class LogUniform(_Interval):
    """A number sampled for each run, whose logarithm is uniform.

    Args:
        low: The lower bound, above 0.
        high: The upper bound.

    Example:
        >>> import jaxdag as jd
        >>> print(f"{jd.LogUniform(1e-4, 1).quantile(0.5):.3g}")
        0.01
    """

    def __check_init__(self) -> None:
        if np.any(self.low <= 0):
            raise ValueError(f"LogUniform needs low > 0; got low={self.low}")

    def quantile(self, u: Array) -> Array:
        return self.low * jnp.exp(u * jnp.log(self.high / self.low))


class Normal(Distribution):
    """A Gaussian sample for each run. A sample out of range, such as mu < 0, makes it INVALID.

    Args:
        mean: The mean. For starts, it may have a number for each coordinate.
        std: The standard deviation, likewise.

    Example:
        >>> import jaxdag as jd
        >>> print(f"{jd.Normal(0, 2).quantile(0.975):.2f}")
        3.92
    """

    mean: Any = eqx.field(converter=_to_finite_array, default=0.0)
    std: Any = eqx.field(converter=_to_finite_array, default=1.0)

    def __check_init__(self) -> None:
        if np.any(self.std < 0):
            raise ValueError(f"Normal needs std >= 0; got std={self.std}")

    def get_extreme_values(self) -> np.ndarray:
        return np.ravel(self.mean + 1e-6 * self.std)

    def quantile(self, u: Array) -> Array:
        return self.mean + self.std * jax.scipy.special.ndtri(u)


def is_parameter(value: object) -> bool:
    return isinstance(value, Parameter)


def has_parameters(tree: object) -> bool:
    return any(map(is_parameter, jax.tree.leaves(tree, is_leaf=is_parameter)))
