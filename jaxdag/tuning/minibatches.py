"""The runs that tuning draws, and their losses on the engine."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdag.engine.job import Job
from jaxdag.engine.solve import solve
from jaxdag.engine.user_code import get_run_shapes
from jaxdag.problems.solution import Solution
from jaxdag.sweeps.specification import Specification, draw_job
from jaxdag.tracing import compilation
from jaxdag.tuning.losses import Loss, LossFunction, build_named_loss, trace_custom_loss

FLOAT64 = np.dtype("float64")
# A sweep numbers its runs from 0 to at most 1e15, so it never sees these draws.
FIRST_HELD_OUT_RUN, FIRST_TRAINING_RUN = 2**60, 2**61
_RUNS_PER_SOURCE = 2**44


class Source(NamedTuple):
    """A source of runs that share one compiled program: one problem, at one size."""

    template: Job
    cells: np.ndarray
    """The grid cells, which consecutive runs cycle through."""
    offset: int
    """Added to each run's index, so that no two sources share a draw."""

    def draw_batch(self, first_index: int, count: int) -> Job:
        """Draw the job of `count` runs from `first_index` on, as NumPy arrays."""
        job = jax.device_get(draw_runs(self, first_index, count))
        # A concrete model would trigger a search for its optimum, which tuning does not read.
        return job._replace(problem=job.problem.without_optimum_search())


def build_sources(specifications: Sequence[Specification]) -> list[Source]:
    sources: list[Source] = []
    for specification in specifications:
        cells = np.arange(math.prod(specification.shape))
        for part in specification.parts:
            part_cells = cells[part.contains_cells(cells)]
            sources.append(Source(part.template, part_cells, len(sources) * _RUNS_PER_SOURCE))
    return sources


@functools.partial(compilation.jit, static_argnums=2)
def draw_runs(source: Source, first_index: int | Array, count: int) -> Job:
    position = jnp.arange(count)
    index = first_index + source.offset + position
    cells = jnp.asarray(source.cells)[(first_index + position) % len(source.cells)]
    return draw_job(source.template, cells, position, index, FLOAT64)


def get_run_axes(job: Job) -> Job:
    """Return the `in_axes` of `job` for `vmap`: 0 for each leaf that has a value per run."""
    ndims = job.get_unbatched_ndims()
    return jax.tree.map(lambda leaf, ndim: 0 if np.ndim(leaf) > ndim else None, job, ndims)


def select_rows(job: Job, rows: np.ndarray) -> Job:
    """Return the job of the runs at the indices `rows`, which may repeat."""
    ndims = job.get_unbatched_ndims()
    return jax.tree.map(lambda leaf, ndim: leaf[rows] if np.ndim(leaf) > ndim else leaf, job, ndims)


def _solve_job(job: Job, keep_stages: bool, **options: Any) -> Solution:
    arguments = job.problem, job.schedule, job.starts, job.method
    return solve(*arguments, keep_stages=keep_stages, **options).without_minima()


def choose_loss(loss: str | LossFunction, sample: Job, **options: Any) -> Loss:
    """Return the `Loss` for runs with the shapes of `sample`. `options` go to `solve`."""
    if not callable(loss):
        return build_named_loss(loss, sample.problem)
    solution = jax.tree.map(lambda leaf: leaf[0], _solve_job(sample, keep_stages=True, **options))
    ndims = jax.tree.leaves(sample.get_unbatched_ndims().problem)
    return trace_custom_loss(loss, solution, get_run_shapes(sample.problem, ndims, FLOAT64))


def compute_engine_losses(loss: Loss, job: Job, **options: Any) -> np.ndarray:
    """Return each run's loss, NaN where it failed. `options` go to `solve`."""
    solution = _solve_job(job, loss.is_custom, **options)
    return np.asarray(_compute_run_losses(loss, solution, job))


@compilation.jit
def _compute_run_losses(loss: Loss, solution: Solution, job: Job) -> Array:
    compute_losses = jax.vmap(loss.compute_for_run, (0, get_run_axes(job).problem, 0))
    return compute_losses(solution, job.problem, solution.outcome)
