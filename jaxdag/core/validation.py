"""Valid ranges, defined once: concrete values raise an error, and traced values yield a flag."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import numpy as np

from jaxdag.core.parameters import Grid, Parameter
from jaxdag.tracing.jaxpr_fingerprint import TracedProgram


class Rule(NamedTuple):
    description: str
    predicate: Callable[[Any], Any]


POSITIVE = Rule("positive and finite", lambda v: (v > 0) & (v < np.inf))
NOT_NEGATIVE = Rule("finite and not negative", lambda v: (v >= 0) & (v < np.inf))
FRACTION = Rule("between 0 and 1, ends excluded", lambda v: (v > 0) & (v < 1))
STEP_COUNT = Rule("between 0 and 2e9", lambda v: (v >= 0) & (v <= 2 * 10**9))
MU = Rule("positive, from 1e-100 to 1e30", lambda v: (v > 0) & (v >= 1e-100) & (v <= 1e30))
FLOAT32_MU = Rule(
    "at least 1e-12 in float32 (raise the schedule's floor, or use float64)",
    lambda v: (v >= 0.999999e-12) & (v <= 1e30),
)


def get_mu_rule(dtype: Any) -> Rule:
    return FLOAT32_MU if dtype == np.float32 else MU


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def reject_string_grid(name: str, value: object) -> None:
    if isinstance(value, Grid) and value.values.dtype.kind == "U":
        raise ValueError(f"{name} takes a grid of numbers; got {value.values.tolist()!r:.80}")


def to_floats(value: Any, name: str = "a parameter") -> Any:
    """Convert `value` to one floating-point leaf. None, tracers and modules pass through."""
    reject_string_grid(name, value)
    if value is None or isinstance(value, eqx.Module | jax.core.Tracer):
        return value
    if is_traced(value):
        return jax.numpy.asarray(value)
    try:
        array = np.asarray(value, dtype=float)
    except TypeError, ValueError:
        raise ValueError(f"{name} must be a number or an array; got {value!r:.80}") from None
    return array if array.ndim else float(array)


def to_integers(value: Any, name: str = "steps") -> Any:
    """Convert like `to_floats`, but to integers: 1e6 is accepted and 2.5 is not."""
    value = to_floats(value, name)
    if not isinstance(value, float | np.ndarray):
        return value
    rounded = np.round(value)
    # The values of a logarithmic grid differ from integers by a rounding error.
    if not (np.all(np.abs(value) < 2**63) and np.allclose(value, rounded, rtol=1e-14, atol=0)):
        raise ValueError(f"{name} must be an integer; got {value}")
    return int(rounded) if isinstance(value, float) else rounded.astype(int)


def validate_count(value: Any, name: str, low: int, high: int) -> int:
    """Return `value` as a concrete integer from `low` to `high`, or raise `ValueError`."""
    value = value if isinstance(value, int) else to_integers(value, name)
    if not isinstance(value, int) or not low <= value <= high:
        raise ValueError(f"{name} must be one integer from {low} to {high:,}; got {value}")
    return value


def validate_seed(value: Any) -> int:
    return validate_count(value, "seed", 0, 2**63 - 1)


def validate_range(name: str, value: Any, rule: Rule) -> None:
    """Raise `ValueError` unless every concrete number in `value` satisfies `rule`."""
    reject_string_grid(name, value)
    if isinstance(value, Parameter):
        value = value.get_extreme_values()
    if value is None or isinstance(value, eqx.Module) or is_traced(value):
        return
    values = np.asarray(value, dtype=float)
    in_range = rule.predicate(values)
    if not np.all(in_range):
        raise ValueError(f"{name} must be {rule.description}; got {values[~in_range][0]:g}")


def validate_scalar(name: str, value: Any, rule: Rule) -> float:
    """Return `value` as a concrete float that satisfies `rule`, or raise `ValueError`."""
    value = to_floats(value, name)
    if not isinstance(value, float):
        raise ValueError(f"{name} must be one number; got {value!r:.80}")
    validate_range(name, value, rule)
    return value


class Validated(eqx.Module):
    """A module whose fields satisfy `RULES`."""

    _program: TracedProgram | None = eqx.field(default=None, init=False, static=True, repr=False)
    """For a user's class, its trace at the time of the API call; see `attach_fingerprint`."""

    RULES: ClassVar[dict[str, Rule]] = {}

    def __check_init__(self) -> None:
        for name, rule in self.RULES.items():
            validate_range(name, getattr(self, name), rule)

    def is_valid(self) -> Any:
        """Return whether the values of one run, which may be sampled or traced, are in range."""
        valid = True
        for name, rule in self.RULES.items():
            for leaf in jax.tree.leaves(getattr(self, name)):
                in_range = rule.predicate(leaf)
                valid &= in_range.all() if np.ndim(in_range) else in_range
        return valid
