"""Validation of the arguments that all API functions share, and their conversion to a `Job`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Float

from jaxdag.core import validation
from jaxdag.core.parameters import Number, has_parameters, is_parameter
from jaxdag.core.schedule import MAX_STAGES, Mus, ScheduleLike, as_schedule
from jaxdag.engine.user_code import get_unbatched_ndims, trace_method, trace_problem
from jaxdag.learners.learner import Learner, expand_learner
from jaxdag.methods.base import Method
from jaxdag.methods.default_method import choose_default_method
from jaxdag.methods.flow import GradientFlow
from jaxdag.methods.stateful_schedule import Steering
from jaxdag.methods.warm_start import list_methods
from jaxdag.problems.base import Problem, ProblemDistribution
from jaxdag.problems.sem.model import align_points
from jaxdag.tracing.traced_function import replace_fields

Points = Float[np.ndarray | Array, "..."]


class Job(NamedTuple):
    """The arrays of a batch of runs. Any leaf may have an additional leading run axis.

    The schedule's last axis indexes the stages, and the method's parameters broadcast against it.
    """

    problem: Problem
    schedule: Any
    """Values of mu or, in a sweep's template, a `Schedule`."""
    method: Method
    starts: Any
    """Points or, in a sweep's template, a placeholder for their distribution."""
    previous: Points | None = None

    @property
    def stages(self) -> int:
        return self.schedule.shape[-1]

    @property
    def warm_start_job(self) -> Job | None:
        """The job that runs first, from `starts` and `previous`, if the method has a warm start."""
        if (warm_start := self.method.warm_start) is None:
            return None
        problem = warm_start.apply_settings(self.problem)
        return Job(problem, warm_start.schedule, warm_start.method, self.starts, self.previous)

    @property
    def chain(self) -> list[Job]:
        """The jobs of the nested warm starts and then this one, in execution order."""
        first = self.warm_start_job
        return [*([] if first is None else first.chain), self]

    @property
    def has_problem_per_run(self) -> bool:
        """Whether the runs minimise different functions, whose minima cannot be compared."""
        counts = Job(self.problem, 0, GradientFlow(), 0).get_run_counts()
        return max(counts.values(), default=1) > 1

    def get_unbatched_ndims(self) -> Job:
        """Return the number of axes that each leaf has when all runs share it."""
        point_ndim = len(self.problem.shape)
        method = jax.tree.map(lambda _: 1, self.method)
        previous = jax.tree.map(lambda _: point_ndim, self.previous)
        return Job(get_unbatched_ndims(self.problem), 1, method, point_ndim, previous)

    def get_run_counts(self) -> dict[str, int]:
        """Return the length of each argument that has a value per run, by name."""
        ndims, counts = jax.tree.leaves(self.get_unbatched_ndims()), {}
        for (path, leaf), ndim in zip(jax.tree.leaves_with_path(self), ndims, strict=True):
            if np.ndim(leaf) > ndim:
                name = jax.tree_util.keystr(path[-1:], simple=True)
                if np.ndim(leaf) > ndim + 1:
                    shape = np.shape(leaf)
                    raise ValueError(f"{name} has too many axes (limit {ndim + 1}); got {shape}")
                counts[name] = len(leaf)
        return counts


def resolve_method(problem: object, method: object) -> Method:
    """Validate the types of `problem` and `method`, and return `method` or the default one."""
    if not isinstance(problem, Problem | ProblemDistribution):
        raise ValueError(f"problem must be a problem such as Bivariate(0.5); got {problem!r:.80}")
    if not isinstance(method, Method | None):
        raise ValueError(f"method must be a method such as GradientFlow(); got {method!r:.80}")
    return choose_default_method(problem) if method is None else method


def make_job(
    problem: Problem,
    schedule: ScheduleLike | Steering | Learner,
    starts: ArrayLike | Sequence[Any] | None,
    method: Method | None,
    previous: ArrayLike | Sequence[Any] | None,
    dtype: np.dtype,
) -> Job:
    """Convert an API function's arguments to arrays, or raise an error naming the invalid one.

    User code in the problem and the method is traced here, once per call.
    """
    problem, schedule, starts, method = expand_learner(problem, schedule, starts, method)
    method = resolve_method(problem, method)
    if starts is None:
        raise ValueError("starts are missing; pass starts, or pass a learner as the schedule")
    if has_parameters((problem, method)) or is_parameter(starts):
        raise ValueError("a Grid or a distribution works in sweep and tune only; pass numbers")
    points = validation.to_floats(starts, "starts")
    previous = align_points(problem, previous, "previous")
    problem = problem.with_point_shape(np.shape(points))
    points = _validate_points(problem, points, "starts")
    previous_points = None if previous is None else _validate_points(problem, previous, "previous")
    mus, method = _evaluate_schedules(problem, schedule, method, dtype)

    is_batched = points.ndim > len(problem.shape) and len(points) > 1
    problem = trace_problem(problem, dtype, len(points) if is_batched else None)
    job = Job(problem, mus, trace_method(method, problem, dtype), points, previous_points)
    if not any(member.is_noisy for member in list_methods(job.method)):
        return job
    run_count = max(job.get_run_counts().values(), default=None)
    index = np.zeros((), int) if run_count is None else np.arange(run_count)
    return job._replace(method=assign_run_indices(job.method, index, job.stages))


def _evaluate_schedules(
    problem: Problem, schedule: ScheduleLike, method: Method, dtype: np.dtype
) -> tuple[Mus, Method]:
    """Return the validated values of mu, and `method` with those of each nested warm start."""
    method.validate_precision(dtype)
    mus = as_schedule(schedule).values(problem)
    validate_mu(mus, dtype)
    if (warm_start := method.warm_start) is None:
        _validate_stage_axes(problem, method, mus.shape[-1])
        return mus, method
    _validate_stage_axes(problem, replace_fields(method, warm_start=None), mus.shape[-1])
    first_mus, first_method = _evaluate_schedules(
        warm_start.apply_settings(problem), warm_start.schedule, warm_start.method, dtype
    )
    warm_start = replace_fields(warm_start, schedule=first_mus, method=first_method)
    return mus, replace_fields(method, warm_start=warm_start)


def assign_run_indices(method: Method, index: np.ndarray | Array, stages: int) -> Method:
    """Apply `Method.for_runs` to `method` and to the method of each nested warm start."""
    if (warm_start := method.warm_start) is not None:
        first = assign_run_indices(warm_start.method, index, warm_start.stage_count)
        method = replace_fields(method, warm_start=replace_fields(warm_start, method=first))
    return method.with_run_indices(index, stages)


def validate_mu(mus: Number | None, dtype: np.dtype) -> None:
    if isinstance(mus, np.ndarray) and mus.size:
        mus = np.array([mus.min(), mus.max()])  # One pass each, regardless of the run count.
    for rule in (validation.MU, validation.get_mu_rule(dtype)):
        validation.validate_range("mu in the schedule", mus, rule)


def _validate_stage_axes(problem: Problem, method: Method, stages: int) -> None:
    if not 1 <= stages <= MAX_STAGES:
        raise ValueError(f"schedule must have from 1 to {MAX_STAGES:,} values of mu; got {stages}")
    parameters = [(name, getattr(problem, name)) for name in problem.STAGED]
    for path, leaf in jax.tree.leaves_with_path(method):
        field = path[1] if path[0].name == "steering" else path[0]
        parameters.append((field.name, leaf))
    for name, leaf in parameters:
        if np.shape(leaf)[-1:] not in ((), (1,), (stages,)):
            raise ValueError(
                f"{name} has shape {np.shape(leaf)}, but the schedule has {stages} stages. "
                f"Give ({stages},) per stage or (N, 1) per run"
            )


def _validate_points(problem: Problem, value: object, name: str) -> Points:
    points, shape = validation.to_floats(value, name), problem.shape
    if np.shape(points)[-len(shape) :] != shape:
        raise ValueError(f"{name} must be points of shape {shape}; got shape {np.shape(points)}")
    return points
