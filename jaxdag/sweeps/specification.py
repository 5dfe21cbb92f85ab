"""A job template with grids and distributions, and the sampling of a chunk of runs from it."""

import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdag.core import validation
from jaxdag.core.parameters import Distribution, Grid, has_parameters
from jaxdag.core.schedule import ScheduleLike, as_schedule
from jaxdag.engine import user_code
from jaxdag.engine.cancellation import NEVER_CANCELLED, CancellationFlag
from jaxdag.engine.job import Job, assign_run_indices, make_job, resolve_method, validate_mu
from jaxdag.methods.base import Method
from jaxdag.methods.warm_start import map_methods
from jaxdag.problems.base import Problem, ProblemDistribution
from jaxdag.problems.fields import replace_parameters
from jaxdag.statistics.sampling import build_sobol_tables, derive_stream_key
from jaxdag.storage.serialization import SharedParameter, is_varied, name_parameters
from jaxdag.sweeps import placeholders
from jaxdag.sweeps.placeholders import DrawPlaceholder, GraphPlaceholder, GridPlaceholder
from jaxdag.tracing.traced_function import attach_fingerprint, has_user_code, replace_fields

MAX_CELLS = 10**7


class Specification(NamedTuple):
    """A grid of nodes or of names changes the program, so each of its values has a template."""

    templates: dict[tuple[int, ...], Job]
    """The jobs, with placeholders, keyed by their index along each of `static_grids`."""
    static_grids: tuple[str, ...]
    """The grids that have one value in each template."""
    grids: dict[str, np.ndarray]
    """The dimensions of the result. Cells are numbered in row-major order over them."""
    numbers: dict[str, placeholders.Placeholder]
    """The placeholder of each parameter that varies between the runs of a template, by name."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.grids.values()))

    @property
    def template(self) -> Job:
        if len(self.templates) > 1:
            raise ValueError(f"only sweep takes a Grid of {self.static_grids[0]}; give one value")
        return next(iter(self.templates.values()))

    @property
    def parts(self) -> tuple[Specification, ...]:
        """One specification per template, with the same cell indices."""
        return tuple(self._replace(templates={i: job}) for i, job in self.templates.items())

    @property
    def max_node_count(self) -> int | None:
        """The largest value in a grid of nodes, if there is one."""
        return int(self.grids["nodes"].max()) if "nodes" in self.static_grids else None

    def contains_cells(self, cells: np.ndarray) -> np.ndarray:
        """Return which of `cells` belong to this part's single template."""
        (key,) = self.templates
        is_contained = np.ones(len(cells), bool)
        for name, index in zip(self.static_grids, key, strict=True):
            is_contained &= self._get_grid_indices(cells, name) == index
        return is_contained

    def get_grid_values(self, cells: np.ndarray) -> dict[str, np.ndarray]:
        """Return the value of each of `static_grids` in `cells`."""
        return {
            name: self.grids[name][self._get_grid_indices(cells, name)]
            for name in self.static_grids
        }

    def _get_grid_indices(self, cells: np.ndarray, name: str) -> np.ndarray:
        return np.unravel_index(cells, self.shape)[list(self.grids).index(name)]

    @property
    def cells_per_problem(self) -> int:
        """The number of consecutive cells with one problem, whose grids are the leading axes."""
        strides = [x.stride for x in self._problem_leaves if isinstance(x, GridPlaceholder)]
        return min(strides, default=math.prod(self.shape))

    @property
    def draws_problem(self) -> bool:
        """Whether the problem is sampled per run."""
        return any(isinstance(x, DrawPlaceholder | GraphPlaceholder) for x in self._problem_leaves)

    @property
    def _problem_leaves(self) -> list[object]:
        return jax.tree.leaves(self.template.problem, is_leaf=placeholders.is_placeholder)


def build_specification(
    problem: Problem | ProblemDistribution,
    schedule: ScheduleLike,
    starts: Any,
    method: Method | None,
    seed: int,
    dtype: np.dtype,
    sobol: bool = False,
) -> Specification:
    """Validate the arguments of `sweep` or `tune`, and name their grids and distributions."""
    method = resolve_method(problem, method)
    method.validate_precision(dtype)
    schedule, starts = as_schedule(schedule, problem), validation.to_floats(starts, "starts")
    if not has_parameters((problem, schedule)):
        schedule = as_schedule(schedule.values(problem))
    validate_mu(schedule.arguments.get("mu"), dtype)
    if isinstance(starts, Grid):
        raise ValueError("starts must be a distribution or one point, not a Grid")
    if isinstance(starts, SharedParameter):
        raise ValueError(f"starts cannot be same:{starts.of}; pass a distribution or one point")

    named = name_parameters(problem, schedule, method)
    grids = {name: leaf.values for name, leaf in named.items() if isinstance(leaf, Grid)}
    if (cells := math.prod(map(len, grids.values()))) > MAX_CELLS:
        raise ValueError(f"the grids have {cells:,} cells; the limit is {MAX_CELLS:,}")
    static = problem.get_static_grids() if isinstance(problem, ProblemDistribution) else {}
    for name in grids.keys() - static.keys():
        validation.reject_string_grid(name, named[name])
    grids |= static
    leaves = jax.tree.leaves((problem, schedule, method), is_leaf=is_varied)
    shared = [leaf.of for leaf in leaves if isinstance(leaf, SharedParameter)]
    for name in static:
        if name in shared or sum(leaf is getattr(problem, name) for leaf in leaves) > 1:
            raise ValueError(
                f"the Grid of {name} cannot be shared with another setting, because each of its "
                "values is compiled separately; give that setting a number or a separate Grid"
            )
    for name in shared:
        if name not in named:
            varied = ", ".join(key for key in named if key not in ("problem", *static)) or "none"
            raise ValueError(
                f"same:{name} needs a grid or a distribution named {name}, and this sweep has "
                f"{varied}. To share a plain number, write it twice"
            )

    templates = {}
    for index in itertools.product(*(range(len(values)) for values in static.values())):
        chosen = {name: static[name][i].item() for name, i in zip(static, index, strict=True)}
        variant = dataclasses.replace(problem, **chosen) if chosen else problem
        job = Job(variant, schedule, method, starts)  # type: ignore[arg-type]
        templates[index], numbers = _build_template(job, grids, seed, dtype, sobol)
    has_draws = any(isinstance(value, DrawPlaceholder) for value in numbers.values())
    if sobol and "nodes" in static and has_draws:
        raise ValueError(
            "with Sobol points, a drawn number would differ between the sizes in a Grid of nodes; "
            "use random sampling, or sweep once for each size"
        )
    return Specification(templates, tuple(static), grids, numbers)


def _build_template(
    job: Job, grids: dict[str, np.ndarray], seed: int, dtype: np.dtype, sobol: bool
) -> tuple[Job, dict[str, placeholders.Placeholder]]:
    """Return `job` with placeholders, and the placeholders of its parameters by name."""
    problem: Any = job.problem
    schedule, starts = job.schedule, job.starts
    if isinstance(problem, ProblemDistribution):
        models = problem.with_example_values()
        # Cache the trace, unless it contains user code, which could change between calls.
        quantile = models.quantile if has_user_code(models) else eqx.filter_jit(models.quantile)
        with jax.enable_x64(True):
            drawn = eqx.filter_eval_shape(quantile, np.full((1, *models.uniform_shape), 0.5))
        example = user_code.get_run_shapes(drawn, user_code.get_unbatched_ndims(drawn), dtype)
    else:
        problem = problem.with_point_shape(max(map(np.shape, jax.tree.leaves(starts)), key=len))
        problem = example = user_code.trace_problem(problem, dtype)
    method = user_code.trace_method(job.method, example, dtype)
    method = map_methods(lambda m: m.with_seed(seed), method)
    if isinstance(starts, float) and starts == 0:  # The only start that is valid for every shape.
        starts = np.zeros(example.shape)
    _reject_per_run_arrays(replace_parameters(Job(example, schedule, method, starts)))

    named = name_parameters(problem, schedule, method)
    unnamed = {"starts": starts, "problem": problem}
    by_name: dict[str, Any] = _build_draws(unnamed | named, example.shape, seed, sobol)
    sizes = [len(values) for values in grids.values()]
    for axis, name in enumerate(grids):
        if name in named:
            by_name[name] = GridPlaceholder(grids[name].astype(float), math.prod(sizes[axis + 1 :]))
    names = {id(leaf): name for name, leaf in named.items()}

    def to_placeholder(leaf: object) -> object:
        if isinstance(leaf, SharedParameter):
            return by_name[leaf.of]
        return by_name[names[id(leaf)]] if is_varied(leaf) else leaf

    tree = problem, schedule, method
    problem, schedule, method = jax.tree.map(to_placeholder, tree, is_leaf=is_varied)
    if isinstance(problem, ProblemDistribution):
        static = problem.get_static_settings()
        traced_part = replace_fields(problem, **dict.fromkeys(static))
        draw = replace_fields(by_name["problem"], distribution=traced_part)
        problem = GraphPlaceholder(draw, (*static.items(),))
    numbers = {name: by_name[name] for name in named if name != "problem"}
    return Job(problem, schedule, method, by_name.get("starts", starts)), numbers


def _build_draws(
    named: dict[str, Any], point_shape: tuple[int, ...], seed: int, sobol: bool
) -> dict[str, DrawPlaceholder]:
    """Return a placeholder per distribution. The first gets the most uniform Sobol dimensions."""
    draws, dimensions = {}, 0
    for name, distribution in named.items():
        if not isinstance(distribution, Distribution):
            continue
        shape = point_shape if name == "starts" else ()
        if isinstance(distribution, ProblemDistribution):
            shape = distribution.uniform_shape
        elif mismatches := {leaf.shape for leaf in jax.tree.leaves(distribution)} - {(), shape}:
            raise ValueError(f"the distribution of {name} has shape {min(mismatches)}, not {shape}")
        tables = build_sobol_tables(dimensions, math.prod(shape)) if sobol else None
        draws[name] = DrawPlaceholder(distribution, derive_stream_key(seed, name), tables, shape)
        if has_user_code(distribution):
            draws[name] = _with_fingerprint(draws[name])
        dimensions += math.prod(shape)
    return draws


def _with_fingerprint(draw: DrawPlaceholder) -> DrawPlaceholder:
    uniforms, call = np.zeros((1, *draw.shape)), user_code.call_distribution_methods
    if isinstance(draw.distribution, ProblemDistribution):
        # Close over it, because its strings and functions cannot be traced arguments.
        example = draw.distribution.with_example_values()
        return attach_fingerprint(draw, functools.partial(call, example), uniforms)
    return attach_fingerprint(draw, call, draw.distribution, uniforms)


def _reject_per_run_arrays(job: Job) -> None:
    per_run = ["schedule"] if job.schedule.is_per_run else job._replace(schedule=0).get_run_counts()
    if name := next(iter(per_run), None):
        raise ValueError(
            f"{name} has a value per run; use Grid(values), grid:1,2 in a flag, or a distribution"
        )


def draw_job(
    template: Job,
    cells: Array,
    cell_of_run: Array,
    index: Array,
    dtype: np.dtype,
    runs: Array | None = None,
    stop: CancellationFlag = NEVER_CANCELLED,
) -> Job:
    """Return the job of the runs `index` in `cells[cell_of_run]`. Traceable; requires x64.

    Data is simulated only for the first `runs` runs, if given, and only until `stop` is set.
    """

    def should_continue(run: Array, iteration: Array) -> Array:
        return (run < (len(index) if runs is None else runs)) & stop.should_continue(iteration)

    indices = cells, cell_of_run, index
    if isinstance(template.problem, GraphPlaceholder):
        problem = template.problem.evaluate(*indices, should_continue)
    else:
        problem = placeholders.fill_problem(template.problem, *indices)
    tree = template.schedule, template.starts
    schedule, starts = placeholders.fill_placeholders(tree, *indices)
    method = placeholders.fill_method(template.method, *indices)
    job = make_job(problem, schedule, starts, method, None, dtype)
    starts = jnp.broadcast_to(job.starts, (len(index), *problem.shape))
    return job._replace(starts=starts, method=assign_run_indices(job.method, index, job.stages))
