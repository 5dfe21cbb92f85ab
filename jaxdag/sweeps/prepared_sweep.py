"""The validated and traced inputs of one sweep. A comparison has one per contender."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxdag.core.parameters import Parameter
from jaxdag.core.schedule import MAX_STAGES, Schedule
from jaxdag.engine.chunks import pad_stage_axis
from jaxdag.engine.job import Job, resolve_method
from jaxdag.engine.metrics import MetricFunctions, Metrics
from jaxdag.engine.user_code import get_run_shapes, get_unbatched_ndims
from jaxdag.learners.learner import JobArguments
from jaxdag.methods.base import Method
from jaxdag.methods.warm_start import list_methods
from jaxdag.problems.base import Problem, Stage
from jaxdag.storage.defaults import estimate_step_seconds
from jaxdag.storage.identity import compute_fingerprints
from jaxdag.storage.serialization import serialize_arguments
from jaxdag.sweeps.chunk_runner import get_example_job
from jaxdag.sweeps.groups import Groups
from jaxdag.sweeps.specification import Specification, build_specification
from jaxdag.sweeps.summary import MAX_DEFAULT_RUNS, NO_METRICS, Design, MetricBounds
from jaxdag.tracing.traced_function import compute_fingerprint

_MIN_DEFAULT_RUNS = 10
# The estimates are independent of the machine, so that the default run count is reproducible.
_MAX_SECONDS = 3600  # Of one core, for all cells together.
# The estimated steps per stage for a method without `steps`, with and without Hessians.
_SECOND_ORDER_STEPS, _FIRST_ORDER_STEPS = 100, 10_000


class PreparedSweep(NamedTuple):
    specification: Specification
    groups: Groups
    jobs: list[Job]
    """The shapes in each part of the specification."""
    metrics: list[Metrics]
    """The metrics of each part."""
    method: Method
    """The user's method, with its grids and distributions."""
    description: dict[str, Any]
    """The problem, schedule, starts and method as JSON data."""

    @classmethod
    def create(
        cls,
        parts: JobArguments,
        metrics: MetricFunctions | None,
        design: Design,
        bins: dict[str, int] | None,
        seed: int,
        dtype: np.dtype,
        reserved: tuple[str, ...] = (),
    ) -> PreparedSweep:
        """Validate all arguments before any run. No metric may have a `reserved` name."""
        problem, schedule, starts, method = parts
        method = resolve_method(problem, method)
        arguments = problem, schedule, starts, method
        specification = build_specification(*arguments, seed, dtype, design.sobol)
        groups = Groups.create(specification, bins or {}, design.scramblings)
        if groups.bins and design.precision is not None:
            raise ValueError(
                f"bins={bins} cannot be combined with precision={design.precision}; replace the "
                "binned distribution with a Grid, or pass runs without precision"
            )
        jobs = [get_example_job(part, dtype) for part in specification.parts]
        for job in jobs:
            _validate_hessian_size(job, dtype)
        taken = [*specification.grids, *specification.numbers, *reserved]
        part_metrics = [Metrics.create(metrics, job.problem, dtype, taken=taken) for job in jobs]
        design.validate_metric(part_metrics[0].names)
        description = serialize_arguments(*arguments)
        return cls(specification, groups, jobs, part_metrics, method, description)

    @property
    def cells(self) -> int:
        return math.prod(self.specification.shape)

    @property
    def metric_bounds(self) -> MetricBounds:
        """The bounds of a part's metrics follow from its number of nodes."""
        if not (names := self.metrics[0].names):
            return NO_METRICS
        cells = np.arange(self.cells)
        bounds = np.empty((self.cells, len(names), 2))
        for part, metrics in zip(self.specification.parts, self.metrics, strict=True):
            bounds[part.contains_cells(cells)] = metrics.bounds
        return MetricBounds(names, bounds)

    def with_padded_schedule(self, part: int) -> Specification:
        """Return `part` with a padded schedule, so that all lengths share the sampling program.

        It is unchanged if mu is random, the method is noisy, or another parameter varies by stage.
        """
        specification, job = self.specification.parts[part], self.jobs[part]
        ((key, template),) = specification.templates.items()
        staged = [getattr(job.problem, name) for name in job.problem.STAGED]
        lengths = {leaf.shape[-1] for leaf in jax.tree.leaves((staged, job.method)) if leaf.ndim}
        if not template.schedule.is_known or job.method.is_noisy or lengths - {1}:
            return specification
        mu = pad_stage_axis(template.schedule.values(), job.stages)[:MAX_STAGES]
        schedule = Schedule({"mu": mu})
        return specification._replace(templates={key: template._replace(schedule=schedule)})

    def choose_run_count(self, contenders: int) -> int:
        """Return the default `runs`: a power of ten, limited by an estimate of the run time."""
        methods = list_methods(self.method)
        costs = [sum(map(_estimate_seconds, job.chain, methods, strict=True)) for job in self.jobs]
        runs, seconds = MAX_DEFAULT_RUNS, self.cells * contenders * np.mean(costs)
        while runs > _MIN_DEFAULT_RUNS and runs * seconds > _MAX_SECONDS:
            runs //= 10
        return runs

    def compute_fingerprints(self) -> dict[str, str | None]:
        """Return a hash of each user-defined function."""
        functions = self.metrics[0].functions.items()
        digests = {f"the metric {name}": compute_fingerprint(f) for name, f in functions}
        return compute_fingerprints(self.specification.parts[0].template) | digests


def _estimate_seconds(job: Job, method: Method) -> float:
    """Return the approximate time of one run on one core."""
    size = math.prod(job.problem.shape)
    if size <= 2:
        return 0
    width = size if method.FORMS_HESSIAN else math.sqrt(size)
    steps = _SECOND_ORDER_STEPS if method.FORMS_HESSIAN else _FIRST_ORDER_STEPS
    step_count = getattr(method, "steps", None)
    if isinstance(step_count, Parameter):
        steps = step_count.get_extreme_values().max(initial=1)
    elif step_count is not None:
        steps = np.mean(step_count)
    return estimate_step_seconds(width) * steps * job.stages


def _validate_hessian_size(job: Job, dtype: np.dtype) -> None:
    """Raise if the Hessian is too large. Only tracing a step shows whether one is formed."""

    def take_step(problem: Problem, method: Method, start: Array, mu: Array) -> object:
        point, stage = problem.pack(start), Stage(problem.select_stage(0), mu)
        return method.step(stage, method.init_state(stage, point))

    try:
        job.problem.validate_hessian_size()
    except ValueError:
        problem = get_run_shapes(job.problem, get_unbatched_ndims(job.problem), dtype)
        method = get_run_shapes(job.method, jax.tree.map(lambda _: 0, job.method), dtype)
        start, mu = (jax.ShapeDtypeStruct(shape, dtype) for shape in (problem.shape, ()))
        with jax.enable_x64(True):
            jax.eval_shape(take_step, problem, method, start, mu)
