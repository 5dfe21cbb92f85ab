"""The schedules of Deng et al. 2023 for the gradient flow.

The paper states them for unit noise variances. A problem made from data is that model in other
units, in which each mu is `problem.mu_unit` times as large.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdag.bivariate.arguments import validate_argument
from jaxdag.bivariate.stationary import require_bivariate
from jaxdag.bivariate.threshold import Reals, r_turning_points
from jaxdag.core import validation
from jaxdag.core.parameters import Number
from jaxdag.core.schedule import Formula, Mus, Schedule, validate_stage_count
from jaxdag.schedules.geometric_schedule import get_min_mu, tabulate_rule, validate_arguments

FLOOR = 1e-12
_MAX_STAGES = 200
_FALLBACK_STAGES = 32  # these schedules reach FLOOR within this for |a| >= 0.04


def algorithm2(
    a: Number | None = None,
    mu0: Number | None = None,
    stages: int | None = None,
    floor: Number = FLOOR,
) -> Schedule:
    """Return Algorithm 2's schedule: mu_k = (2 / a)^(2/3) mu_{k-1}^(4/3).

    Args:
        a: The true weight. Without it, the schedule follows the problem, in the problem's units.
        mu0: The first mu, in the problem's units. With unit variances it must be in
            [a^2 / (4 c^3), a^2 / 4), where c = a^2 + 1. Default: the geometric middle of that.
        stages: Default: until the floor, or 32 if the numbers are traced or differ between runs.
        floor: The smallest mu, for unit variances.

    Returns:
        The schedule.

    Example:
        >>> import jaxdag as jd
        >>> jd.schedules.algorithm2(0.5, mu0=0.04, stages=3).round(4)
        array([0.04  , 0.0345, 0.0283])
    """
    return _create_schedule("algorithm2", _evaluate_algorithm2, a, stages, mu0=mu0, floor=floor)


def algorithm3(stages: int | None = None, floor: Number = FLOOR) -> Schedule:
    """Return Algorithm 3's schedule: mu0 = 1/27, and Algorithm 2's rule with a = sqrt(5 mu0).

    Args:
        stages: Default: until the floor, or 32 if it is traced or differs between runs.
        floor: The smallest mu, for unit variances.

    Returns:
        The schedule for unit variances. On `Bivariate.from_data` and `from_covariance`, API
        functions convert it to the problem's units.

    Example:
        >>> import jaxdag as jd
        >>> schedule = jd.schedules.algorithm3(stages=3)
        >>> schedule.round(4)
        array([0.037 , 0.0344, 0.0311])
        >>> smaller_units = jd.Bivariate.from_covariance([[0.01, 0.01], [0.01, 0.02]])
        >>> schedule.values(smaller_units).round(2)
        array([3.7 , 3.44, 3.11])
    """
    return algorithm4(1 / 27, stages=stages, floor=floor)


def algorithm4(
    mu0: Number,
    margin: Number | None = None,
    stages: int | None = None,
    floor: Number = FLOOR,
    *,
    absolute: bool = False,
) -> Schedule:
    """Return Algorithm 4's schedule: Algorithm 2's rule with sqrt(4 (mu0 + margin)) for a.

    The paper starts it from the origin, and needs that substitute to be below the true |a|.

    Args:
        mu0: The first mu, for unit variances.
        margin: For unit variances too. Default: mu0 / 4.
        stages: Default: until the floor, or 32 if the numbers are traced or differ between runs.
        floor: The smallest mu, for unit variances.
        absolute: Use the values as they are on every problem, whatever its units.

    Returns:
        The schedule. On `Bivariate.from_data` and `from_covariance`, API functions convert it to
        the problem's units.

    Example:
        >>> import jaxdag as jd
        >>> jd.schedules.algorithm4(0.03, margin=0.01, stages=3).round(4)
        array([0.03  , 0.0273, 0.024 ])
    """
    arguments = validate_arguments(mu0=mu0, margin=margin, floor=floor)
    options = ("stages", validate_stage_count(stages)), ("absolute", bool(absolute) or None)
    return Schedule(arguments, _evaluate_algorithm4, "algorithm4", options, not absolute).evaluate()


def lower_end(
    a: Number | None = None,
    mu0: Number | None = None,
    stages: int | None = None,
    floor: Number = FLOOR,
) -> Schedule:
    """Return the fastest decay that the paper's proof admits: mu_k = y_lb(mu_{k-1})^2.

    Args:
        a: The true weight. Without it, the schedule follows the problem, in the problem's units.
        mu0: The first mu, as in `algorithm2`.
        stages: Default: until the floor, or 32 if the numbers are traced or differ between runs.
        floor: The smallest mu, for unit variances.

    Returns:
        The schedule.

    Example:
        >>> import jaxdag as jd
        >>> len(jd.schedules.lower_end(0.5)) < len(jd.schedules.algorithm2(0.5))
        True
    """
    return _create_schedule("lower_end", _evaluate_lower_end, a, stages, mu0=mu0, floor=floor)


def _create_schedule(
    name: str, formula: Formula, a: Number | None, stages: int | None, **params: Number | None
) -> Schedule:
    """Return a schedule that depends on `a`, which is taken from the problem if it is None."""
    arguments = {"a": validate_argument("a", a)} | validate_arguments(**params)
    options = (("stages", validate_stage_count(stages)),)
    schedule = Schedule(arguments, formula, name, options, in_units=a is None)
    return schedule if a is None else schedule.evaluate()


def _evaluate_algorithm2(problem: object, **settings: Any) -> Mus:
    return _evaluate_rule("algorithm2", _compute_algorithm2, problem, **settings)


def _evaluate_lower_end(problem: object, **settings: Any) -> Mus:
    return _evaluate_rule("lower_end", _compute_lower_end, problem, **settings)


def _evaluate_algorithm4(problem: object, absolute: bool | None, **settings: Any) -> Mus:
    return _tabulate_to_floor(_compute_algorithm4, **settings)


def _evaluate_rule(
    name: str, rule: Callable[..., Array], problem: object, a: Any, mu0: Any, **settings: Any
) -> Mus:
    unit = 1.0
    if a is None:
        problem = require_bivariate(problem, f"{name} without a")
        a, unit = problem.a, problem.mu_unit
    if mu0 is not None:
        mu0 = mu0 / unit
        if not validation.is_traced((a, mu0)):
            _validate_mu0(a, mu0, unit)
    return _tabulate_to_floor(rule, a=a, mu0=mu0, **settings)


def _tabulate_to_floor(rule: Callable[..., Array], stages: int | None, **params: Any) -> Mus:
    if stages is not None:
        return tabulate_rule(rule, stages, **params)
    if validation.is_traced(params) or any(map(np.ndim, params.values())):
        return tabulate_rule(rule, _FALLBACK_STAGES, **params)
    values = tabulate_rule(rule, _MAX_STAGES, **params)
    return values[: np.argmin(values) + 1]


def _get_mu0_bounds(a: Reals) -> tuple[Reals, Reals]:
    # The lower bound is inclusive, with a tolerance for rounding in the user's `mu0`.
    return (1 - 1e-12) * a * a / (4 * (a * a + 1) ** 3), a * a / 4


def _validate_mu0(a: Reals, mu0: Reals, unit: float) -> None:
    table = np.reshape(np.broadcast_arrays(*_get_mu0_bounds(a), mu0), (3, -1))
    low, high, mu0 = table
    is_outside = (mu0 < low) | (mu0 >= high)
    if is_outside.any():
        low, high, mu0 = unit * table[:, np.argmax(is_outside)]
        raise ValueError(
            f"mu0 must be in [{low:.6g}, {high:.6g}) for this a; got {mu0:g}. "
            "Use geometric or algorithm4 to start elsewhere"
        )


def _resolve_mu0(a: Array, mu0: Array | None) -> Array:
    low, high = _get_mu0_bounds(a)
    if mu0 is None:
        return jnp.sqrt(low * high)
    return jnp.where((mu0 >= low) & (mu0 < high), mu0, jnp.nan)  # such a run is INVALID


def _compute_decay(k: Array, mu0: Array, fixed_point: Array) -> Array:
    """Return the closed form of mu_k = mu_{k-1}^(4/3) / fixed_point^(1/3)."""
    growth = (4 / 3) ** jnp.minimum(k, _MAX_STAGES)
    return mu0 * jnp.exp((growth - 1) * jnp.log(mu0 / fixed_point))


def _compute_algorithm2(k: Array, a: Array, mu0: Array | None) -> Array:
    return _compute_decay(k, _resolve_mu0(a, mu0), a * a / 4)


def _compute_algorithm4(k: Array, mu0: Array, margin: Array | None) -> Array:
    return _compute_decay(k, mu0, mu0 + (mu0 / 4 if margin is None else margin))


def _compute_lower_end(k: Array, a: Array, mu0: Array | None) -> Array:
    def step_mu(mu: Array, _: Array) -> tuple[Array, Array]:
        return jnp.maximum(r_turning_points(abs(a), mu)[0] ** 2, get_min_mu(mu)), mu

    _, by_stage = jax.lax.scan(step_mu, _resolve_mu0(a, mu0), k)
    return jnp.moveaxis(by_stage[..., 0], 0, -1)
