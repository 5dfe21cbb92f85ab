"""`replay`: one run of a stored sweep or comparison, drawn and solved again."""

import dataclasses
import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr
from jaxtyping import ArrayLike, Float, PyTree

from jaxdag.core import validation
from jaxdag.core.labels import get_labels
from jaxdag.core.outcome import Outcome
from jaxdag.core.parameters import Distribution
from jaxdag.core.precision import resolve_float_dtype
from jaxdag.core.schedule import ScheduleLike
from jaxdag.engine.devices import Device, choose_workers
from jaxdag.engine.job import Job
from jaxdag.engine.metrics import MetricFunctions
from jaxdag.learners.learner import Learner, expand_learner
from jaxdag.methods.base import Method
from jaxdag.methods.stateful_schedule import Steering
from jaxdag.problems.base import Problem, ProblemDistribution
from jaxdag.problems.graph import GraphProblem
from jaxdag.problems.solution import Solution
from jaxdag.storage.identity import find_differences
from jaxdag.storage.migration import read_version, upgrade_specification
from jaxdag.storage.outputs import FileName
from jaxdag.storage.plan_history import find_run_plan
from jaxdag.storage.results import read_result
from jaxdag.storage.study import read_study
from jaxdag.sweeps.chunk_runner import ChunkRange, ChunkRunner
from jaxdag.sweeps.compare import Contender, build_comparison
from jaxdag.sweeps.execution import Study
from jaxdag.sweeps.prepared_sweep import PreparedSweep
from jaxdag.sweeps.summary import Design
from jaxdag.tracing.traced_function import replace_fields

_MAX_STAGE_ELEMENTS = 2**24  # Elements of the stages' final points, over all rows of a chunk.
_GRID_RTOL = 1e-5  # A grid value may be given with the rounding of a printed table.


class Replay(NamedTuple):
    """One run of a sweep. `solve(problem, schedule, start, method)` is the same homotopy.

    A noisy optimiser draws different noise in `solve`.
    """

    problem: Problem
    """With the run's parameters, graph and covariance, and a learner's settings."""
    start: Float[np.ndarray, "..."]
    solution: Solution
    """Without an axis of runs. Its `stages` are the final points of all stages."""
    schedule: Float[np.ndarray, " stages"]
    """The values of mu."""
    method: Method
    run: int
    cell: dict[str, Any]
    """The value of each grid, and the contender."""


def replay(
    result: xr.Dataset | FileName,
    run: int,
    *,
    problem: Problem | ProblemDistribution | None = None,
    schedule: ScheduleLike | Steering | Learner | None = None,
    starts: Distribution | ArrayLike | Sequence[float] | None = None,
    method: Method | None = None,
    contenders: Mapping[str, Contender] | None = None,
    metrics: MetricFunctions | None = None,
    device: Device = None,
    **cell: Any,
) -> Replay:
    """Draw one run of a sweep or a comparison again, and solve it as the sweep did.

    Args:
        result: A Dataset from `sweep` or `compare`, or its .nc file.
        run: The run's index in its cell, such as one in `example_run` or `worst_shd`.
        problem, schedule, starts, method, contenders: Only user code, such as an `Objective`,
            which a result cannot store. Pass the same value as to the sweep.
        metrics: User-defined metrics to evaluate.
        device: As in `sweep`.
        **cell: The value of each grid, and for a comparison the `contender`.

    Returns:
        A named tuple with the run's `problem`, `start` and `solution`, which has the final point
        of each stage, and its `schedule`, `method`, `run` and `cell`.

    Example:
        >>> import jaxdag as jd
        >>> result = jd.sweep(jd.Bivariate(0.5), 0.005, runs=100)
        >>> run = jd.replay(result, result["example_run"].sel(outcome="spurious")[0])
        >>> jd.Outcome(run.solution.outcome).name
        'SPURIOUS'
    """
    result = read_result(result)
    parts = {"problem": problem, "schedule": schedule, "starts": starts, "method": method}
    overrides = {k: v for k, v in (parts | {"contenders": contenders}).items() if v is not None}
    study = _rebuild_study(result, overrides, metrics)
    if np.ndim(run) == 0 and run == -1:
        raise ValueError("run is -1, which marks a missing example run; pass an index >= 0")
    run = validation.validate_count(run, "run", 0, int(result.attrs["runs"]) - 1)
    indices = locate_cell(result, study.grids, cell)
    cell = {name: study.grids[name][index].item() for name, index in indices.items()}
    contender, specification = indices.pop("contender", 0), study.sweeps[0].specification
    flat_cell = int(np.ravel_multi_index(tuple(indices.values()), specification.shape))
    template_key = tuple(indices[name] for name in specification.static_grids)
    part = list(specification.templates).index(template_key)

    workers = choose_workers(device, threads=1)
    runner = study.create_runner(contender, part, workers)
    history = json.loads(result.attrs.get("plans", "[]"))
    plan = find_run_plan(history, part * len(study.sweeps) + contender, flat_cell, run, runner.plan)
    runner = _with_stage_points(runner._replace(plan=plan), study.sweeps[contender].jobs[part])
    span = ChunkRange(np.array([flat_cell]), run, 1)
    job, solution = workers.call(lambda: _solve_run(runner, span))
    if job.problem.judge.compares_runs and solution.outcome == Outcome.GLOBAL:
        problem_index = flat_cell // specification.cells_per_problem
        solution = _rank_solution(solution, result, job, problem_index)
    if explicit := study.description["problem"].get("explicit_settings"):
        job = job._replace(problem=replace_fields(job.problem, explicit_settings=tuple(explicit)))
    if isinstance(job.problem, GraphProblem) and "names" in study.description["problem"]:
        names = get_labels(study.description["problem"]["names"])
        job = job._replace(problem=replace_fields(job.problem, names=names))
        solution = dataclasses.replace(solution, names=names)
    return Replay(job.problem, job.starts, solution, job.schedule, job.method, run, cell)


def _rebuild_study(
    result: xr.Dataset, overrides: dict[str, Any], metrics: MetricFunctions | None
) -> Study:
    arguments = read_study(result, **overrides)
    version = read_version(result.attrs, "the result")
    saved = upgrade_specification(json.loads(result.attrs["specification"]), version)
    design = Design.create(arguments["runs"], arguments["sampling"], None, arguments["confidence"])
    seed = validation.validate_seed(arguments["seed"])
    dtype = resolve_float_dtype(arguments["dtype"])
    settings = metrics, design, None, seed, dtype
    problem, starts = arguments["problem"], arguments.get("starts")
    if "contenders" in saved:
        study = build_comparison(problem, arguments["contenders"], starts, *settings)
    else:
        parts = expand_learner(problem, arguments["schedule"], starts, arguments.get("method"))
        prepared = PreparedSweep.create(parts, *settings)
        study = Study([prepared], [], prepared.description, design, seed, dtype)
    if overrides and (difference := next(find_differences(saved, study.description), None)):
        raise ValueError(f"the result is from another sweep than these arguments: {difference}")
    return study


def validate_grid_names(names: Iterable[str], grids: Collection[str]) -> None:
    if unknown := [name for name in names if name not in grids]:
        known = ", ".join(grids) or "none"
        raise ValueError(f"{unknown[0]} is not a grid of this result, which has {known}")


def locate_cell(
    result: xr.Dataset, grids: dict[str, np.ndarray], cell: dict[str, Any]
) -> dict[str, int]:
    """Return the index of `cell` along each grid. A single-valued grid may be omitted."""
    validate_grid_names(cell, grids)
    indices = {}
    for name, values in grids.items():
        choices = ", ".join(map(repr, values[:8].tolist())) + ", ..." * (len(values) > 8)
        value = np.asarray(cell.get(name, result.coords.get(name, values)))
        if value.size != 1:
            raise ValueError(f"{name} is required to select the cell; pass one of {choices}")
        if (index := _find_index(values, value.item())) is None:
            raise ValueError(f"{name} must be one of {choices}; got {value.item()!r}")
        indices[name] = index
    return indices


def _find_index(values: np.ndarray, value: object) -> int | None:
    """Return the index of `value`, which may be a string for a number or a boolean, as in a flag.

    Matching is case-insensitive, unless case distinguishes two values.
    """
    if values.dtype.kind not in "fi":
        exact = [index for index, name in enumerate(values) if str(name) == str(value)]
        caseless = [i for i, name in enumerate(values) if str(name).lower() == str(value).lower()]
        indices = exact or caseless
        return indices[0] if len(indices) == 1 else None
    try:
        errors = abs(values - float(value))  # type: ignore[arg-type]
    except TypeError, ValueError:
        return None
    index = int(errors.argmin())
    return index if errors[index] <= _GRID_RTOL * abs(values[index]) else None


def _with_stage_points(runner: ChunkRunner, job: Job) -> ChunkRunner:
    plan = runner.plan
    per_block = plan.width * job.stages * math.prod(job.problem.shape)
    capacity = min(plan.capacity, plan.width * max(1, _MAX_STAGE_ELEMENTS // per_block))
    return runner._replace(plan=plan._replace(keep_stages=True, capacity=capacity))


def _solve_run(runner: ChunkRunner, span: ChunkRange) -> tuple[Job, Solution]:
    """Return the job and the solution of a one-run `span`, on the host, without a run axis."""
    chunk = runner.draw_chunk(span, 1).job
    solution = runner.solve_chunk(chunk, 1)

    def select_first_run(leaf: PyTree[jax.Array], ndim: int) -> np.ndarray:
        array = np.asarray(leaf)
        return (array[0] if array.ndim > ndim else array).copy()[()]

    job = jax.tree.map(select_first_run, chunk, chunk.get_unbatched_ndims())
    return job, jax.tree.map(lambda leaf: select_first_run(leaf, 0), solution)


def _rank_solution(solution: Solution, result: xr.Dataset, job: Job, problem: int) -> Solution:
    """Rank the minimum in `solution` against all minima of its problem in `result`."""
    outcome = Outcome.UNRANKED
    if "minimum_value" in result:
        same_mu = np.isclose(result["minimum_mu"], job.schedule[-1], rtol=1e-12, atol=0)
        is_comparable = same_mu & (result["minimum_problem"].values == problem)
        bounds = (result["minimum_value"] + result["minimum_value_error"]).values
        bounds = np.minimum(bounds, np.asarray(result.get("minimum_rival", np.inf)))[is_comparable]
        is_lowest = solution.value - solution.value_error <= bounds.min(initial=np.inf)
        outcome = Outcome.GLOBAL if is_lowest else Outcome.SPURIOUS
    return dataclasses.replace(solution, outcome=np.int8(outcome))
