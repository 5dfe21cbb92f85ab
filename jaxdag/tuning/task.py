"""The learner and the problems of a `tune` call, and their evaluation on held-out runs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from jaxdag.core import validation
from jaxdag.core.schedule import Schedule, as_schedule
from jaxdag.engine.job import Job, resolve_method
from jaxdag.engine.plan import Workload
from jaxdag.learners.learner import OVERRIDES, Learner, expand_learner
from jaxdag.methods.base import Method
from jaxdag.methods.default_method import choose_default_method
from jaxdag.problems.base import Problem, ProblemDistribution
from jaxdag.storage.defaults import estimate_step_seconds
from jaxdag.sweeps.execution import Interrupted
from jaxdag.sweeps.specification import build_specification
from jaxdag.sweeps.sweep import DEFAULT_STARTS, sweep
from jaxdag.tracing.traced_function import replace_fields
from jaxdag.tuning import minibatches
from jaxdag.tuning.hyperparameters import Raw, apply_to_job
from jaxdag.tuning.losses import Loss
from jaxdag.tuning.minibatches import FIRST_HELD_OUT_RUN, FLOAT64, Source

AnyProblem = Problem | ProblemDistribution

MAX_STAGES = 1000
MAX_CELLS = 10_000
_SAMPLE_RUNS = 32
_MAX_STORED_VALUES = 2 * 10**8
# An evaluation has fewer than _DEFAULT_RUNS runs if those exceed _EVALUATION_SECONDS on one core.
_DEFAULT_RUNS, _MIN_RUNS, _EVALUATION_SECONDS = 400, 40, 20


class TuningTask(NamedTuple):
    """The validated arguments of `tune`. A schedule and a method are wrapped in a `Learner`."""

    problems: list[AnyProblem]
    learner: Learner
    starts: Any
    sources: list[Source]
    samples: list[Job]
    """A few runs from each source."""
    runs: int
    """The run count per source in an evaluation."""
    cells: list[int]
    """For each problem, the grid cell count of one of its sources."""
    seed: int
    device_options: dict[str, Any]
    """The `device` and `threads` arguments of `solve`."""

    @classmethod
    def create(
        cls,
        problem: AnyProblem | Sequence[AnyProblem],
        schedule: Any,
        starts: Any,
        method: Method | None,
        runs: float | None,
        seed: int,
        device_options: dict[str, Any],
    ) -> TuningTask:
        """Validate the arguments of `tune` and draw the sample jobs."""
        problems = list(problem) if isinstance(problem, Sequence) else [problem]
        if not problems:
            raise ValueError("the list of problems is empty; pass at least one as problem")
        for item in problems:
            resolve_method(item, method)
        if isinstance(schedule, Learner):
            learner = schedule
        else:
            if isinstance(schedule, Schedule) and len(problems) == 1:
                # A schedule that is returned unimproved must be in the units of this problem.
                schedule = as_schedule(schedule, problems[0])
            if method is None:  # The default flow runs to convergence, so it has no budget.
                method = choose_default_method(problems[0], max_flow_nodes=0)
            learner, method = Learner(schedule, method), None
            starts = DEFAULT_STARTS if starts is None else starts
        specifications = [
            build_specification(*expand_learner(item, learner, starts, method), seed, FLOAT64)
            for item in problems
        ]
        if (cell_count := sum(math.prod(item.shape) for item in specifications)) > MAX_CELLS:
            raise ValueError(
                f"tune takes at most {MAX_CELLS:,} grid cells; got {cell_count:,}. "
                "Replace a Grid with a distribution"
            )
        cells = [math.prod(item.shape) // len(item.parts) for item in specifications]
        sources = minibatches.build_sources(specifications)
        samples = [source.draw_batch(FIRST_HELD_OUT_RUN, _SAMPLE_RUNS) for source in sources]
        _validate_stage_counts({sample.stages for sample in samples})
        runs = _choose_run_count(samples, max(cells), runs)
        return cls(problems, learner, starts, sources, samples, runs, cells, seed, device_options)

    def compute_held_out_losses(self, losses: list[Loss], raw: Raw) -> np.ndarray:
        """Return the evaluation loss at `raw` of runs that neither training nor a sweep draws."""
        results, options = [], self.device_options
        for source, loss in zip(self.sources, losses, strict=True):
            job = apply_to_job(raw, source.draw_batch(FIRST_HELD_OUT_RUN, self.runs))
            results.append(minibatches.compute_engine_losses(loss.unsmoothed, job, **options))
        return np.concatenate(results)

    def run_sweeps(self, learner: Learner, **options: Any) -> list[xr.Dataset]:
        """Run one sweep of `learner` for each problem."""
        options |= self.device_options | {"seed": self.seed}
        tuned = [x for x in OVERRIDES if getattr(learner, x) is not getattr(self.learner, x)]
        problems = [_unmark_explicit(problem, tuned) for problem in self.problems]
        try:
            return [
                sweep(problem, learner, self.starts, runs=math.ceil(self.runs / cells), **options)
                for problem, cells in zip(problems, self.cells, strict=True)
            ]
        except Interrupted:  # Its result is a partial sweep, and a caller of tune expects a Tuned.
            raise KeyboardInterrupt from None


def _unmark_explicit(problem: AnyProblem, names: list[str]) -> AnyProblem:
    """Let a learner's tuned values of `names` override the problem's initial ones."""
    if not (explicit := getattr(problem, "explicit_settings", ())):
        return problem
    return replace_fields(problem, explicit_settings=tuple(x for x in explicit if x not in names))


def _validate_stage_counts(counts: set[int]) -> None:
    if len(counts) > 1:
        raise ValueError(
            f"the schedule has {min(counts)} stages on one problem and {max(counts)} on another; "
            "pass a schedule with a fixed number of stages"
        )
    if max(counts) > MAX_STAGES:
        raise ValueError(f"tune takes at most {MAX_STAGES:,} stages; got {max(counts):,}")


def _choose_run_count(samples: list[Job], cells: int, runs: float | None) -> int:
    size = max(2, *(math.prod(sample.problem.shape) for sample in samples))
    max_runs = _MAX_STORED_VALUES // (size * (samples[0].stages + 4))
    if runs is not None:
        return math.ceil(validation.validate_count(runs, "runs", 10, max_runs) / len(samples))
    steps = Workload.from_method(1, 1, samples[0].method, samples[0].stages).steps
    affordable = int(_EVALUATION_SECONDS / (max(1, steps) * estimate_step_seconds(size**0.5)))
    default = max(_MIN_RUNS, min(_DEFAULT_RUNS, affordable))
    return min(max_runs, max(default, cells, 400_000 // size**2))
