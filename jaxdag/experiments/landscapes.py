"""The data of the figures of Deng et al. 2023 that show g itself: 1 to 3 and 6 to 8."""

from typing import NamedTuple

import jax
import numpy as np

from jaxdag.bivariate import theory, threshold
from jaxdag.bivariate.model import Bivariate
from jaxdag.bivariate.stationary import stationary_points
from jaxdag.core.precision import wrap_numpy_or_traced
from jaxdag.problems.base import Stage

Interval = tuple[float, float]


class LandscapeGrid(NamedTuple):
    """A rectangular grid of points (x, y), with a row for each y."""

    a: float
    mu: float
    eps: float
    x: np.ndarray
    y: np.ndarray
    points: np.ndarray
    """(3, 2), the stationary points."""
    corners: np.ndarray
    """(3, 2), their perturbed forms."""

    @property
    def grid(self) -> np.ndarray:
        return np.stack(np.meshgrid(self.x, self.y), axis=-1)


class Field(NamedTuple):
    plane: LandscapeGrid
    value: np.ndarray
    gradient: np.ndarray
    """(2, rows, columns)"""


class StoppingRegion(NamedTuple):
    plane: LandscapeGrid
    inside: np.ndarray
    gradient: np.ndarray


class PartsOfB(NamedTuple):
    plane: LandscapeGrid
    part: np.ndarray
    """The number of nullclines below each point of B_mu, and NaN outside it."""
    gradient: np.ndarray
    algorithm7: np.ndarray


class Equation(NamedTuple):
    """r or t, with a row for each mu."""

    name: str
    variable: str
    a: float
    mu: np.ndarray
    mu_over_tau: np.ndarray
    argument: np.ndarray
    value: np.ndarray
    turning_points: np.ndarray
    zeros: np.ndarray


def _build_grid(a: float, mu: float, eps: float, x: Interval, y: Interval) -> LandscapeGrid:
    points, corners = stationary_points(Bivariate(a), mu).point, theory.corners(a, mu, eps)
    return LandscapeGrid(a, mu, eps, np.linspace(*x, 600), np.linspace(*y, 600), points, corners)


@wrap_numpy_or_traced
def _evaluate_grid(a: float, mu: jax.Array, grid: jax.Array) -> tuple[jax.Array, jax.Array]:
    evaluate = jax.vmap(jax.vmap(jax.value_and_grad(Stage(Bivariate(a), mu).value)))
    value, gradient = evaluate(Bivariate(a).pack(grid))
    return value, jax.numpy.stack(gradient)


def compute_field() -> Field:
    plane = _build_grid(0.5, 0.005, 0.0, (-0.02, 0.6), (-0.02, 0.5))
    return Field(plane, *_evaluate_grid(plane.a, plane.mu, plane.grid))


def compute_parts_of_b() -> PartsOfB:
    plane, _, gradient = compute_field()
    inside = theory.in_region_b(plane.grid, plane.a, plane.mu)
    x, y = 0.16, theory.y_nullcline(0.16, plane.a, plane.mu)
    path = theory.algorithm7([x, 1.1 * y], plane.a, plane.mu, steps=20)
    return PartsOfB(plane, np.where(inside, (gradient > 0).sum(axis=0), np.nan), gradient, path)


def compute_stopping_region(x: Interval, y: Interval) -> StoppingRegion:
    plane = _build_grid(0.6, 0.009, 0.00055, x, y)
    inside = theory.in_stopping_region(plane.grid, plane.a, plane.mu, plane.eps)
    return StoppingRegion(plane, inside, _evaluate_grid(plane.a, plane.mu, plane.grid)[1])


def compute_equation(name: str, variable: str, end: float) -> Equation:
    a, ratios = 1.0, np.array([1.5, 1.0, 0.6])
    mu, argument = ratios * threshold.tau(Bivariate(a)), np.geomspace(0.005, end, 600)
    value = np.stack([getattr(threshold, name)(argument, a, value_of_mu) for value_of_mu in mu])
    turning = np.transpose(getattr(threshold, f"{name}_turning_points")(a, mu))
    # Slightly below tau, so that the double zero is found.
    zeros = stationary_points(Bivariate(a), mu * (1 - 1e-9)).point[..., "xy".index(variable)]
    return Equation(name, variable, a, mu, ratios, argument, value, turning, zeros)
