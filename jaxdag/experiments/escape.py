"""How often and how fast GD, HBGD and HBPPA leave a strict saddle."""

import itertools
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import xarray as xr
from jax import Array
from numpy.typing import ArrayLike

import jaxdag
from jaxdag.bivariate import theory
from jaxdag.core import tree_linalg, validation
from jaxdag.core.outcome import Outcome, Status
from jaxdag.core.precision import wrap_numpy_or_traced
from jaxdag.core.tree_linalg import Point
from jaxdag.engine.solve import solve
from jaxdag.methods.base import Method, State
from jaxdag.methods.heavy_ball import MOMENTUM, HeavyBall
from jaxdag.methods.proximal import ProximalHeavyBall
from jaxdag.problems import stationarity_tests
from jaxdag.problems.base import Problem, Stage
from jaxdag.problems.objective import Objective
from jaxdag.statistics.intervals import compute_wilson_interval
from jaxdag.storage.serialization import serialize_value

_MAX_START_ELEMENTS = 10**8  # array elements in the starts of one method
_RTOL = 1e-13


def _compute_double_well(point: Array) -> Array:
    x, y = point
    return x * x + y * y / 4 + 1 / (1 + y * y)


TWO_WELLS = Objective(_compute_double_well, size=2)
"""Coercive, with minima at (0, +-1) and a strict saddle at the origin."""
TWO_WELLS_SMOOTHNESS = 2.0
"""Its Hessian is diagonal, with entries 2 and one from -1.5 to 1."""


class _UntilEscape(Method):
    """Ends a run once it is `radius` from the saddle with g below `level`; SADDLE if it never is.

    An escaped run has reached no minimum and its basin is not needed, so it ends UNRANKED.
    """

    method: Method
    saddle: tuple[Array, ...]
    level: float
    radius: float

    @property
    def finds_limit(self) -> bool:
        return True  # The basin is not needed, so no final flow has to find it.

    def init(self, stage: Stage, point: Point, previous: Point) -> State:
        return self.method.init(stage, point, previous)

    def step(self, stage: Stage, state: State) -> State:
        return self.method.step(stage, state)

    def done(self, stage: Stage, state: State) -> Array:
        offset = tree_linalg.subtract(state.point, stage.problem.pack(jnp.stack(self.saddle)))
        is_far = tree_linalg.squared_norm(offset) >= self.radius**2
        status = self.method.done(stage, state)
        status = jnp.where(status == Status.BUDGET_SPENT, Status.SADDLE, status)
        is_lower = stage.value(state.point) < self.level
        return jnp.where(is_far & is_lower, Outcome.UNRANKED.value, status)


def saddle_escape(
    problem: Problem | None = None,
    mu: float = 1.0,
    *,
    saddle: ArrayLike | None = None,
    smoothness: float | None = None,
    step_sizes: ArrayLike = (0.25, 0.5, 0.9, 1.3, 1.7),
    momenta: ArrayLike = (0.1, 0.2, 0.3, 0.45, 0.7, 0.9),
    distances: ArrayLike = (1e-1, 1e-3, 1e-5, 1e-7, 1e-9),
    radius: float | None = None,
    runs: int = 1000,
    max_steps: int = 100_000,
    seed: int = 0,
) -> xr.Dataset:
    """Measure escape from a strict saddle, from zero velocity at decreasing distances.

    A run has escaped once it is `radius` from the saddle and g is lower than there.

    Args:
        problem: A `Bivariate` or an `Objective`. Default: x^2 + y^2 / 4 + 1 / (1 + y^2), L = 2.
        mu: The weight of the fit f in g.
        saddle: For an `Objective`, a point near its saddle. Newton's method refines it.
        smoothness: L. Default: Lemma 5's for a `Bivariate`, else the Hessian's norm at the saddle.
        step_sizes: In units of 1 / L.
        momenta: GD ignores them.
        distances: From the saddle to the starts, in units of `radius`.
        radius: Default: a tenth of the size of the landscape's features there.
        runs: For each setting. All settings share their directions.
        max_steps: A run that needs more has not escaped.
        seed: The seed of the random directions of the starts.

    Returns:
        A Dataset over algorithm (gd, hbgd, hbppa), step_size, momentum and distance. It holds the
        fraction `escaped` with its 95% interval, the fraction `diverged`, the `median_steps` and
        `longest_steps` of those that escaped, the `growth` per step that the lifted map predicts,
        and whether the setting is `admissible` in theory.

    Example:
        >>> import jaxdag as jd
        >>> result = jd.saddle_escape(step_sizes=0.9, momenta=0.3, distances=1e-3, runs=20)
        >>> result["escaped"].squeeze().values
        array([1., 1., 1.])
    """
    if problem is None:
        problem, saddle = TWO_WELLS, np.zeros(2)
    mu = validation.validate_scalar("mu", mu, validation.MU)
    known = problem.get_stationary_points(mu) if isinstance(problem, Problem) else None
    if known is not None:
        saddle = known[1]
        if np.isnan(known[1]).any():
            tau = jaxdag.tau(problem)  # type: ignore[arg-type]
            raise ValueError(f"g has a saddle only for mu < {tau:.6g}; got {mu:g}")
    elif not isinstance(problem, Objective) or saddle is None:
        raise ValueError("saddle_escape takes a Bivariate with one a, or an Objective and saddle")
    problem, near = _validate_saddle(problem, saddle)
    saddle, level, eigenvalues, length, strict = _refine_saddle(problem, mu, near)
    if not (strict and eigenvalues[0] < 0):
        raise ValueError(f"there is no strict saddle near saddle={near}; pass a closer point")
    if smoothness is None:
        smoothness = (
            max(abs(eigenvalues)) if known is None else _compute_curvature(problem, mu, saddle)
        )
    smoothness = validation.validate_scalar("smoothness", smoothness, validation.POSITIVE)
    radius = length / 10 if radius is None else radius
    radius = validation.validate_scalar("radius", radius, validation.POSITIVE)
    axes = {
        "step_size": _validate_axis("step_sizes", step_sizes, validation.POSITIVE),
        "momentum": _validate_axis("momenta", momenta, MOMENTUM),
        "distance": _validate_axis("distances", distances, validation.FRACTION),
    }
    min_distance = 1e-14 * abs(saddle).max() / radius
    if (closest := axes["distance"].min()) < min_distance:
        raise ValueError(
            f"distances must exceed the saddle's rounding, {min_distance:.1e}; got {closest:g}"
        )
    shape = tuple(map(len, axes.values()))
    max_runs = _MAX_START_ELEMENTS // (math.prod(shape) * saddle.size)
    runs = validation.validate_count(runs, "runs", 1, max_runs)
    seed = validation.validate_seed(seed)
    max_steps = validation.validate_count(max_steps, "max_steps", 1, 10**9)
    directions = np.random.default_rng(seed).normal(size=(runs, saddle.size))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)

    def measure_escape(
        method_class: type[HeavyBall | ProximalHeavyBall], momenta: np.ndarray
    ) -> xr.Dataset:
        grid = axes | {"momentum": momenta}
        size, momentum, distance = np.array(list(itertools.product(*grid.values()))).T
        size, proximal = size / smoothness, method_class is ProximalHeavyBall
        sizes_by_run, momenta_by_run = np.repeat([size, momentum], runs, axis=1)[..., None]
        method = method_class(step_size=sizes_by_run, momentum=momenta_by_run, steps=max_steps)
        starts = saddle + radius * np.kron(distance[:, None], directions)
        solution = solve(problem, mu, starts, _UntilEscape(method, tuple(saddle), level, radius))
        columns = _reduce_runs(solution.outcome.reshape(-1, runs), solution.steps.reshape(-1, runs))
        spectrum = theory.lifted_spectrum(eigenvalues[0], size, momentum, proximal=proximal)
        convex = size * eigenvalues[0] > -1  # Otherwise the proximal subproblem is not convex.
        columns["growth"] = np.where(convex | (not proximal), abs(spectrum[:, 0]), np.nan)
        columns["admissible"] = size < theory.largest_step(smoothness, momentum, proximal=proximal)
        cells = tuple(map(len, grid.values()))
        full = {name: np.broadcast_to(row.reshape(cells), shape) for name, row in columns.items()}
        return xr.Dataset({name: (list(axes), values) for name, values in full.items()}, axes)

    parts = {
        "gd": measure_escape(HeavyBall, np.zeros(1)),
        "hbgd": measure_escape(HeavyBall, axes["momentum"]),
        "hbppa": measure_escape(ProximalHeavyBall, axes["momentum"]),
    }
    result = xr.concat(parts.values(), "algorithm").assign_coords(algorithm=list(parts))
    settings = {"mu": mu, "smoothness": smoothness, "radius": radius, "max_steps": max_steps}
    inputs = {"problem": json.dumps(serialize_value(problem)), "saddle": saddle, "runs": runs}
    return result.assign_attrs(settings | inputs, seed=seed, jaxdag_version=jaxdag.__version__)


def _validate_axis(name: str, values: ArrayLike, rule: validation.Rule) -> np.ndarray:
    values = np.atleast_1d(validation.to_floats(values, name))
    if values.ndim != 1 or not values.size or values.dtype != float:
        raise ValueError(f"{name} must be a list of numbers, and not empty; got {values!r:.80}")
    validation.validate_range(name, values, rule)
    return values


def _validate_saddle(problem: Problem, saddle: ArrayLike) -> tuple[Problem, np.ndarray]:
    saddle = np.atleast_1d(validation.to_floats(saddle, "saddle"))
    problem = problem.with_point_shape(saddle.shape)
    if saddle.shape != problem.shape:
        raise ValueError(f"saddle must have shape {problem.shape}; got {saddle.shape}")
    return problem, saddle


@wrap_numpy_or_traced
def _compute_curvature(problem: Problem, mu: Array, point: Array) -> Array:
    """Return the problem's bound on the Hessian, which at a two-node saddle is Lemma 5's."""
    return problem.curvature(mu, problem.pack(point))


@wrap_numpy_or_traced
def _refine_saddle(problem: Problem, mu: Array, near: Array) -> tuple[Array, ...]:
    """Return the saddle, g, the Hessian's eigenvalues, the length scale, and if it is strict."""
    stage = Stage(problem, mu)

    def compute_g(point: Array) -> Array:
        return stage.value(problem.pack(point))

    def take_newton_step(_: int, point: Array) -> Array:
        step = jnp.linalg.lstsq(jax.hessian(compute_g)(point), jax.grad(compute_g)(point))[0]
        return point - step

    saddle = jax.lax.fori_loop(0, 20, take_newton_step, near)
    point = problem.pack(saddle)
    length = stage.length(point)
    eigenvalues = jnp.linalg.eigvalsh(jax.hessian(compute_g)(saddle))
    is_flat = abs(jax.grad(compute_g)(saddle)).sum() <= _RTOL * abs(eigenvalues).max() * length
    perturbed = stationarity_tests.perturb_within_rounding(stage, point)
    is_strict = is_flat & stationarity_tests.is_saddle(stage, point, perturbed)
    return saddle, compute_g(saddle), eigenvalues, length, is_strict


def _reduce_runs(outcome: np.ndarray, steps: np.ndarray) -> dict[str, np.ndarray]:
    """Return the statistics of each setting, from one row of runs per setting."""
    escaped = outcome == Outcome.UNRANKED
    low, high = compute_wilson_interval(escaped.sum(axis=1), np.array(escaped.shape[1]), 0.95)
    escape_steps = pd.DataFrame(np.where(escaped, steps, np.nan))
    return {
        "escaped": escaped.mean(axis=1),
        "ci_low": low,
        "ci_high": high,
        "diverged": (outcome == Outcome.DIVERGED).mean(axis=1),
        "median_steps": escape_steps.median(axis=1).to_numpy(),
        "longest_steps": escape_steps.max(axis=1).to_numpy(),
    }
