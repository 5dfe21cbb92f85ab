"""The geometric schedule, and the helpers that all schedule formulas share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdag.core import validation
from jaxdag.core.parameters import Number
from jaxdag.core.precision import wrap_numpy_or_traced
from jaxdag.core.schedule import Mus, Schedule, validate_stage_count
from jaxdag.core.validation import Rule

_RULES = {
    "mu0": validation.MU,
    "last": validation.MU,
    "decay": validation.POSITIVE,
    "margin": validation.POSITIVE,
    "floor": Rule("0 or positive", validation.NOT_NEGATIVE.predicate),
}


def geometric(
    mu0: Number,
    decay: Number | None = None,
    stages: int = 12,
    *,
    last: Number | None = None,
    floor: Number = 0.0,
    relative: bool = False,
) -> Schedule:
    """Return the schedule mu_k = mu0 decay^k.

    Args:
        mu0: The first mu.
        decay: The ratio of each mu to the one before.
        stages: The number of values.
        last: The final mu. Pass it instead of `decay` to have the ratio computed.
        floor: The smallest mu.
        relative: Read `mu0` as a multiple of the problem's `tau`.

    Returns:
        The schedule. If an argument is an array, it has a row for each entry.

    Example:
        >>> import jaxdag as jd
        >>> jd.schedules.geometric(1, last=0.01, stages=3)
        Schedule([1.  , 0.1 , 0.01])
    """
    if (decay is None) == (last is None):
        raise ValueError(
            f"geometric needs exactly one of decay and last; got decay={decay!r}, last={last!r}"
        )
    arguments = validate_arguments(mu0=mu0, decay=decay, last=last, floor=floor)
    options = ("stages", validate_stage_count(stages)), ("relative", bool(relative) or None)
    schedule = Schedule(arguments, _evaluate_geometric, "geometric", options)
    return schedule if relative else schedule.evaluate()


def _evaluate_geometric(
    problem: Any, mu0: Any, stages: int, relative: bool | None, **params: Any
) -> Mus:
    if relative:
        if not hasattr(type(problem), "tau"):
            raise ValueError(
                f"a relative mu0 is a multiple of tau, which a Bivariate problem has and "
                f"{type(problem).__name__} has not; give mu0 itself"
            )
        mu0 = mu0 * problem.tau
    return tabulate_rule(_compute_geometric, stages, mu0=mu0, **params)


def _compute_geometric(k: Array, mu0: Array, decay: Array | None, last: Array) -> Array:
    rate = jnp.log(last / mu0) / max(len(k) - 1, 1) if decay is None else jnp.log(decay)
    return mu0 * jnp.exp(k * rate)


def validate_arguments(**values: Number | None) -> dict[str, Any]:
    """Convert a formula's arguments to floats, and validate each against `_RULES`."""
    arguments = {name: validation.to_floats(value, name) for name, value in values.items()}
    for name, value in arguments.items():
        validation.validate_range(name, value, _RULES[name])
    return arguments


@wrap_numpy_or_traced
def tabulate_rule(rule: Callable[..., Array], stages: int, **params: Any) -> Array:
    """Return `rule(k, **params)` for k = 0, 1, ... on a new last axis, at least `floor`."""
    with jax.numpy_rank_promotion("allow"):
        columns = jax.tree.map(lambda value: jnp.asarray(value, float)[..., None], params)
        floor = columns.pop("floor")
        values = rule(jnp.arange(stages, dtype=float), **columns)
        return jnp.maximum(values, jnp.maximum(floor, get_min_mu(values)))


def get_min_mu(like: Array) -> float:
    """Return the smallest mu that API functions accept and that `like.dtype` can represent."""
    return max(1e-100, float(jnp.finfo(like.dtype).tiny))
