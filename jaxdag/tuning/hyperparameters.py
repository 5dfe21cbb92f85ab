"""The hyperparameters, one value per stage, and their unconstrained ("raw") parametrisation."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import logit

from jaxdag.core import validation
from jaxdag.core.parameters import has_parameters
from jaxdag.core.precision import wrap_numpy_or_traced
from jaxdag.engine.job import Job
from jaxdag.learners.learner import Learner
from jaxdag.methods.admm import ADMM
from jaxdag.methods.base import Method
from jaxdag.methods.descent import Curvature
from jaxdag.methods.optax_adapter import Optax
from jaxdag.methods.stateful_schedule import Steering
from jaxdag.storage.serialization import match_name, normalise_name
from jaxdag.tracing.traced_function import replace_fields

BUDGETS = ("horizon", "steps")
"""Tuning redistributes these between the stages and preserves their sum."""
_PROBLEM_FIELDS = ("l1", "s")
_TOLERANCES = ("tol", "rtol")
_MARGIN = 0.01  # A value on a bound starts this far inside, where its raw value is finite.
# Inside the ranges that validation accepts, and far from where rounding reaches their bounds.
_LOG_BOUNDS, _LOGIT_BOUNDS = (-230.0, 69.0), (-20.0, 20.0)
_SEARCH_LIMIT = 1e20

Raw = dict[str, Any]
"""By name, the logarithm of each hyperparameter, or its logit if both its bounds are finite."""


def _get_bounds(name: str, method: Method) -> tuple[float, float]:
    """Return the bounds of the hyperparameter `name`. One without a rule is assumed positive."""
    return _find_bounds(method.RULES[name]) if name in method.RULES else (0.0, np.inf)


@functools.cache
def _find_bounds(rule: validation.Rule) -> tuple[float, float]:
    """Find the bounds of `rule` by bisection, since a rule is only a predicate."""
    candidates = np.outer([1, -1], np.geomspace(1e-6, 1e6, 1201)).ravel()
    admissible = candidates[np.argmax(rule.predicate(candidates))]

    def bisect_bound(outside: float) -> float:
        if rule.predicate(np.float64(outside)):
            return outside * np.inf
        inside = admissible
        for _ in range(200):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if rule.predicate(middle) else (inside, middle)
        return round(float(inside), 12)

    return bisect_bound(-_SEARCH_LIMIT), bisect_bound(_SEARCH_LIMIT)


def _list_tunable(job: Job) -> list[str]:
    method, problem = job.method, job.problem
    names = ["mu"]
    if "l1" in problem.STAGED and problem.l1_penalty is not None:
        names.append("l1")
    if getattr(problem, "acyclicity", None) == "logdet":
        names.append("s")
    for field in dataclasses.fields(method):
        value = getattr(method, field.name)
        is_real = isinstance(value, float | np.ndarray) and np.asarray(value).dtype.kind == "f"
        if field.name == "step_size":  # None is a default, except with a line search.
            is_real = not (isinstance(method, Optax) and method.rules.update is None)
        if field.init and (is_real or (field.name == "steps" and value is not None)):
            names.append(field.name)
    if isinstance(method, ADMM) and method.balance is None:
        names.remove("balance_rate")  # It has no effect then.
    return names


def choose_hyperparameters(
    over: str | Iterable[str] | None, jobs: list[Job], is_learner: bool
) -> list[str]:
    """Return the names of the hyperparameters to tune, among those that all `jobs` have.

    The default is mu and any momentum or, if `is_learner`, all but s, steps and the tolerances.
    """
    first, *others = map(_list_tunable, jobs)
    available = [name for name in first if all(name in names for names in others)]
    if over is None:
        if is_learner:
            return [name for name in available if name not in ("s", "steps", *_TOLERANCES)]
        return [name for name in available if name in ("mu", "momentum")]
    names = set(map(normalise_name, over.split(",") if isinstance(over, str) else over))
    for name in sorted(names - {*_PROBLEM_FIELDS, *BUDGETS, "momentum", "step_size"}):
        match_name(name, available, "hyperparameter")
    if not names or not names <= set(available):
        raise ValueError(
            f"over must list some of {', '.join(available)} for {type(jobs[0].method).__name__} "
            f"on this problem; got {', '.join(sorted(names)) or 'none'}"
            + (". To tune l1, start it above 0" if "l1" in names - set(available) else "")
        )
    return [name for name in available if name in names]


def validate_budgets(names: Iterable[str], method: Method) -> None:
    for name in names:
        if name in BUDGETS and has_parameters(getattr(method, name)):
            raise ValueError(f"to tune {name}, pass it as numbers, not as a grid or distribution")


def compute_initial_raw(jobs: Sequence[Job], names: Iterable[str]) -> Raw:
    """Return the raw values of `names` in `jobs`, averaged where they differ between runs."""

    def average_runs(name: str, job: Job) -> np.ndarray:
        rows = np.ma.masked_invalid(np.atleast_2d(_to_raw(name, job)))  # a draw may be out of range
        return np.broadcast_to(rows.mean(axis=0).filled(0), job.stages)

    with np.errstate(all="ignore"):
        return {name: np.mean([average_runs(name, job) for job in jobs], axis=0) for name in names}


def _to_raw(name: str, job: Job) -> Any:
    method: Any = job.method
    if name == "mu":
        return np.log(job.schedule)
    value = getattr(method if hasattr(method, name) else job.problem, name)
    if name == "step_size" and isinstance(method, Optax):
        value = method.rate
    if value is None:  # Only step_size may be None.
        value = method.default_scale
    low, high = _get_bounds(name, method)
    value = np.asarray(getattr(value, "scale", value), float)
    if name not in method.RULES and (value < 0).all():
        raise ValueError(f"to tune a negative {name}, state its range in the method's RULES")
    if np.isinf(low):
        return value
    if np.isfinite(high) and name not in BUDGETS:
        fraction = (value - low) / (high - low)
        return logit(np.select([fraction <= 0, fraction >= 1], [_MARGIN, 1 - _MARGIN], fraction))
    margin = _MARGIN * (np.mean(value - low) or 1)
    return np.log(np.where(value > low, value - low, margin))


def from_raw(raw: Raw, method: Method) -> dict[str, Any]:
    """Return the hyperparameters that `raw` encodes, which may have the runs on a first axis."""

    def decode(name: str) -> Any:
        if name not in BUDGETS:
            return _constrain(raw[name], *_get_bounds(name, method))
        split = _split_budget(raw[name], getattr(method, name))
        if name == "horizon":
            return split
        return np.diff(np.round(np.cumsum(split, axis=-1)), prepend=0).astype(int)

    return {name: decode(name) for name in raw}


@wrap_numpy_or_traced
def _split_budget(raw: Array, budget: Array) -> Array:
    return jnp.broadcast_to(budget, raw.shape[-1]).sum() * jax.nn.softmax(raw)


def _constrain(raw: Any, low: float, high: float) -> Any:
    xp = jnp if validation.is_traced(raw) else np
    if np.isinf(low):
        return xp.minimum(raw, high)
    if np.isinf(high):
        return low + xp.exp(xp.clip(raw, *_LOG_BOUNDS))
    return low + (high - low) / (1 + xp.exp(-xp.clip(raw, *_LOGIT_BOUNDS)))


def _partition_values(raw: Raw, method: Any) -> tuple[Any, dict[str, Any], Method]:
    """Return the tuned mu or None, the problem's tuned fields, and the tuned method."""
    values = from_raw(raw, method)
    mu = values.pop("mu", None)
    problem_fields = {name: values.pop(name) for name in list(values) if not hasattr(method, name)}
    if "step_size" in values:
        if isinstance(method, Optax):
            method = method.with_rate(values.pop("step_size"))
        elif isinstance(method.step_size, Curvature | None):
            values["step_size"] = Curvature(values["step_size"])
    return mu, problem_fields, replace_fields(method, **values)


def apply_to_job(raw: Raw, job: Job) -> Job:
    """Return `job` with the hyperparameters that `raw` encodes. Traceable."""
    mu, problem_fields, method = _partition_values(raw, job.method)
    problem = replace_fields(job.problem, **problem_fields) if problem_fields else job.problem
    return job._replace(problem=problem, schedule=job.schedule if mu is None else mu, method=method)


def apply_to_learner(raw: Raw, learner: Learner) -> Learner:
    """Return `learner` with the hyperparameters that `raw` encodes."""
    mu, problem_fields, method = _partition_values(raw, learner.method)
    schedule = learner.schedule
    if mu is not None:
        schedule = replace_fields(schedule, mu=mu) if isinstance(schedule, Steering) else mu
    return dataclasses.replace(learner, schedule=schedule, method=method, **problem_fields)
