"""Per-run metrics: those of the problem, and user-defined ones."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jaxtyping import ArrayLike, Shaped

from jaxdag.core.outcome import FAILURES, Outcome
from jaxdag.core.precision import cast
from jaxdag.engine.executables import compile_function
from jaxdag.engine.plan import Plan
from jaxdag.engine.user_code import get_run_shapes, get_unbatched_ndims
from jaxdag.graphs.metrics import FRACTION_BOUNDS, UNBOUNDED, Bounds
from jaxdag.problems.base import Problem
from jaxdag.problems.solution import Solution
from jaxdag.tracing.traced_function import TracedFunction

type MetricFunctions = Mapping[str, Callable[[Solution, Problem], Shaped[ArrayLike, ""]]]
"""By name, JAX functions of one run's solution and problem that each return one number."""

# Names that results and records already use.
_RESERVED_NAMES = ("run", "outcome", "converged", "distance", "steps", "steps_taken", "value")
_POINT_NAMES = ("start_point", "end_point")


def add_problem_metrics(solution: Solution, problem: Problem) -> Solution:
    """Return one run's solution with the problem's built-in metrics."""
    if (adjacency := problem.to_adjacency(solution.point)) is not solution.point:
        solution = dataclasses.replace(solution, adjacency=adjacency)
    return _with_metrics(solution, problem.compute_metrics(solution.point))


def _with_metrics(solution: Solution, values: dict[str, Array]) -> Solution:
    failed = jnp.isin(solution.outcome, np.array(FAILURES, np.int8))
    dtype = solution.point.dtype
    values = {name: jnp.where(failed, jnp.nan, x.astype(dtype)) for name, x in values.items()}
    return dataclasses.replace(solution, metrics=solution.metrics | values)


class Metrics(eqx.Module):
    """The metrics of one API call, with the user's functions traced."""

    functions: dict[str, TracedFunction]
    names: tuple[str, ...] = eqx.field(static=True)
    """The problem's metrics and then the user's."""
    bounds: tuple[Bounds, ...] = eqx.field(static=True)

    @classmethod
    def create(
        cls,
        metrics: MetricFunctions | None,
        problem: Problem,
        dtype: np.dtype,
        saved_stage_count: int | None = None,
        taken: Iterable[str] = (),
    ) -> Metrics:
        """Validate and trace the user's functions.

        Args:
            metrics: The API function's `metrics` argument.
            problem: A job's problem, whose leaves may have a value per run.
            dtype: The working dtype of the runs.
            saved_stage_count: The stage count, if the solution has every stage's end point.
            taken: Further names that a metric cannot have.
        """
        bounds = dict(problem.metric_bounds)
        functions = {}
        if metrics is not None:
            _validate_names(metrics, {*_RESERVED_NAMES, *_POINT_NAMES, *bounds, *taken})
            solution = _get_solution_shapes(problem.shape, dtype, bounds, saved_stage_count)
            problem = get_run_shapes(problem, get_unbatched_ndims(problem), dtype)
            problem = problem.map_staged(lambda _: ShapeDtypeStruct((), dtype))
            functions = {
                name: _trace_metric(name, f, solution, problem) for name, f in metrics.items()
            }
        for name, function in functions.items():
            bounds[name] = FRACTION_BOUNDS if function.results.dtype == bool else UNBOUNDED
        return cls(functions, tuple(bounds), tuple(bounds.values()))

    def compute_for_run(self, solution: Solution, problem: Problem) -> dict[str, Array]:
        """Return all metrics of one run. `problem` has the parameters of the last stage."""
        argument = dataclasses.replace(
            solution, adjacency=None, limit_error=None, value_error=None, value_upper_bound=None
        )
        if problem.judge.compares_runs:  # Which minimum is the lowest is known only at the end.
            is_minimum = solution.outcome == Outcome.GLOBAL.value
            outcome = jnp.where(is_minimum, Outcome.UNRANKED.value, solution.outcome)
            argument = dataclasses.replace(argument, outcome=outcome)
        values = {name: function(argument, problem) for name, function in self.functions.items()}
        return _with_metrics(solution, values).metrics

    def add_to_solution(
        self, solution: Solution, problem: Problem, plan: Plan, stage_count: int
    ) -> Solution:
        """Return a chunk's solution with the user's metrics. Call it on a worker thread."""
        values = compile_function(compute_chunk_metrics, plan)(self, solution, problem, stage_count)
        return dataclasses.replace(solution, metrics=values)


def compute_chunk_metrics(
    plan: Plan, metrics: Metrics, solution: Solution, problem: Problem, stage_count: Array
) -> dict[str, Array]:
    leaves, structure = jax.tree.flatten(cast(problem, plan.dtype))
    ndims = jax.tree.leaves(get_unbatched_ndims(problem))
    axes = [0 if leaf.ndim > ndim else None for leaf, ndim in zip(leaves, ndims, strict=True)]

    def compute_run_metrics(solution: Solution, leaves: list[Array]) -> dict[str, Array]:
        run_problem = jax.tree.unflatten(structure, leaves).select_stage(stage_count - 1)
        return metrics.compute_for_run(solution, run_problem)

    return jax.vmap(compute_run_metrics, (0, axes))(solution, leaves)


def _validate_names(metrics: MetricFunctions, reserved: set[str]) -> None:
    if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())):
        raise ValueError(
            "metrics must map names to functions of (solution, problem), such as "
            f'{{"size": lambda solution, problem: abs(solution.point).sum()}}; got {metrics!r:.80}'
        )
    for name in metrics:
        # A NetCDF file could not hold any other name.
        is_text = isinstance(name, str) and name.isprintable() and "/" not in name
        if not is_text or not name or name != name.strip():
            raise ValueError(
                f"a name in metrics must be text with no / and no space at its ends; got {name!r}"
            )
        stem, _, suffix = name.rpartition("_")
        is_interval = suffix in ("low", "high") and (stem in metrics or stem in reserved)
        is_coordinate = suffix.isdecimal() and name.startswith(("start_", "end_"))
        if name in reserved or is_interval or is_coordinate:
            raise ValueError(
                f"metrics[{name!r}] clashes with a name that the results use already; rename it"
            )


def _get_solution_shapes(
    shape: tuple[int, ...], dtype: np.dtype, metrics: Iterable[str], saved_stage_count: int | None
) -> Solution:
    """Return the shapes and dtypes of the solution that a user's metric receives."""
    point, scalar = ShapeDtypeStruct(shape, dtype), ShapeDtypeStruct((), dtype)
    fields = {
        **dict.fromkeys(("point", "limit"), point),
        **dict.fromkeys(("distance", "value"), scalar),
        "outcome": ShapeDtypeStruct((), np.int8),
        "converged": ShapeDtypeStruct((), bool),
        "steps": ShapeDtypeStruct((), np.int64 if dtype == np.float64 else np.int32),
        "stages": saved_stage_count and ShapeDtypeStruct((saved_stage_count, *shape), dtype),
        "metrics": dict.fromkeys(metrics, scalar),
    }
    return Solution(**fields)  # type: ignore[arg-type]


def _trace_metric(
    name: str, function: Callable[..., ArrayLike], solution: Solution, problem: Problem
) -> TracedFunction:
    try:
        traced = TracedFunction.trace(function, solution, problem)
    except (TypeError, ValueError, AttributeError, LookupError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(
            f"metrics[{name!r}] must take one run's (solution, problem) and use jax.numpy, with "
            f"jnp.where in place of if. It raised {type(error).__name__}: {cause}"
        ) from error
    if getattr(traced.results, "shape", None) != () or traced.results.dtype.kind == "c":
        raise ValueError(
            f"metrics[{name!r}] must return one real number for one run; got {traced.results}"
        )
    return traced
