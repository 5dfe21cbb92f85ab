"""What tuning minimises: the mean of a function of one run's `Solution` and its problem."""

from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdag.core.outcome import FAILURES
from jaxdag.graphs import metrics
from jaxdag.problems.base import Problem
from jaxdag.problems.classifiers import Unranked
from jaxdag.problems.graph import GraphProblem
from jaxdag.problems.solution import Solution
from jaxdag.storage.serialization import match_name
from jaxdag.tracing.traced_function import TracedFunction

LossFunction = Callable[[Solution, Problem], Array]

_SHARPNESS = 8  # A weight of 5/3 of the threshold is then an edge 98 times in 100.
_MIN_THRESHOLD = 1e-6


def get_distance(solution: Solution, problem: Problem) -> Array:
    """Return the distance from the final point to the best DAG."""
    return solution.distance


def compute_smooth_failure(solution: Solution, problem: Problem) -> Array:
    """Return a smooth step from 0 to 1 at half the distance from the best DAG to the empty graph.

    With two nodes, every point inside that radius is proven to lie in the global basin.
    """
    empty = problem.pack(jnp.zeros_like(solution.point))
    ratio = (2 * solution.distance / problem.distance(empty)) ** 4
    return ratio / (1 + ratio)


def compute_smooth_shd(solution: Solution, problem: GraphProblem) -> Array:
    """Return the expected SHD if each weight is a random edge, with p = 1/2 at the threshold."""
    threshold = jnp.maximum(problem.threshold, _MIN_THRESHOLD)
    absent = 1 / (1 + (problem.to_adjacency(solution.point) / threshold) ** _SHARPNESS)
    matches = jnp.where(problem.truth != 0, 1 - absent, absent)
    return jnp.triu(1 - matches * matches.T, 1).sum()


def get_shd(solution: Solution, problem: Problem) -> Array:
    return solution.metrics["shd"]


_NAMED_LOSSES: dict[str, Callable[..., Array]] = {
    "shd": compute_smooth_shd,
    "distance": get_distance,
    "failure": compute_smooth_failure,
}


class Loss(eqx.Module):
    """The function to minimise. A user's is a `TracedFunction`, traced when `tune` was called."""

    function: LossFunction
    name: str | None = eqx.field(static=True)
    """None for a user's function."""

    @property
    def is_custom(self) -> bool:
        """True for a user's function. Only that may read `Solution.stages`, which cost memory."""
        return self.name is None

    @property
    def unsmoothed(self) -> Loss:
        """The loss for held-out evaluation: the real SHD in place of the smooth one."""
        return Loss(jax.tree_util.Partial(get_shd), self.name) if self.name == "shd" else self

    def get_bounds(self, problem: Problem) -> metrics.Bounds:
        """Return the minimum and maximum of the loss of one run of `problem`."""
        if isinstance(self.function, TracedFunction):
            is_boolean = self.function.results.dtype == bool
            return metrics.FRACTION_BOUNDS if is_boolean else metrics.UNBOUNDED
        if self.name == "shd":
            return problem.metric_bounds["shd"]
        return metrics.FRACTION_BOUNDS if self.name == "failure" else (0, np.inf)

    def compress(self, losses: Any) -> Any:
        """Return the training loss: log1p for the SHD, so that outliers do not dominate."""
        return jnp.log1p(losses) if self.name == "shd" else losses

    def compute_for_run(self, solution: Solution, problem: Problem, status: Array) -> Array:
        """Return the loss of one run, or NaN if it failed."""
        value = jnp.asarray(self.function(solution, problem.select_stage(-1)), float)
        failed = jnp.isin(status, np.array(FAILURES))
        return jnp.where(~failed & jnp.isfinite(value), value, jnp.nan)


def get_loss_name(loss: str | LossFunction) -> str:
    if callable(loss):
        return getattr(loss, "__name__", type(loss).__name__)
    return match_name(loss, _NAMED_LOSSES, "loss")


def _has_truth(problem: Problem) -> bool:
    return "shd" in problem.metric_bounds


def choose_default_loss(problems: Iterable[Problem]) -> str:
    return "shd" if all(map(_has_truth, problems)) else "distance"


def build_named_loss(loss: str, problem: Problem) -> Loss:
    name = get_loss_name(loss)
    hint = "your own, such as loss=lambda solution, problem: solution.value"
    if name == "shd" and not _has_truth(problem):
        raise ValueError(
            f"loss='shd' needs random graphs or a LinearSEM with a truth; or pass {hint}"
        )
    if name != "shd" and (problem.judge.compares_runs or isinstance(problem.judge, Unranked)):
        hint = "loss='shd' or " * _has_truth(problem) + hint
        raise ValueError(
            f"loss={name!r} needs a known optimum, which the problem lacks; pass {hint}"
        )
    return Loss(jax.tree_util.Partial(_NAMED_LOSSES[name]), name)


def trace_custom_loss(function: LossFunction, solution: Solution, problem: Problem) -> Loss:
    """Trace the user's loss on the shapes of one run's `solution` and `problem`."""
    try:
        traced = TracedFunction.trace(function, solution, problem.map_staged(_to_scalar_shape))
    except (TypeError, AttributeError) as error:
        raise ValueError(
            "loss must take (solution, problem) and use jax.numpy, with jnp.where in place of if. "
            f"It raised: {str(error).splitlines()[0]}"
        ) from error
    if getattr(traced.results, "shape", None) != ():
        raise ValueError(f"loss must return one number for one run; got {traced.results}")
    return Loss(traced, name=None)


def _to_scalar_shape(values: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((), values.dtype)
