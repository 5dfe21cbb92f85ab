"""The placeholders for a grid, a distribution or random graphs in a sweep's template."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdag.core.parameters import Distribution
from jaxdag.methods.base import Method
from jaxdag.problems.sem.random_models import ShouldContinue
from jaxdag.statistics.sampling import draw_sobol_uniforms, draw_uniforms
from jaxdag.tracing.jaxpr_fingerprint import TracedProgram
from jaxdag.tracing.traced_function import replace_fields


class Placeholder(eqx.Module):
    """Replaces a parameter in a template, and evaluates to its value in each run."""

    def evaluate(self, cells: Array, cell_of_run: Array, index: Array) -> Array:
        raise NotImplementedError


class GridPlaceholder(Placeholder):
    grid: Array | np.ndarray
    stride: int

    def evaluate(self, cells: Array, cell_of_run: Array, index: Array) -> Array:
        # Float division vectorises, unlike integer division, and is exact for these sizes.
        row = jnp.floor((cells[cell_of_run] + 0.5) / self.stride)
        position = row - jnp.floor((row + 0.5) / len(self.grid)) * len(self.grid)
        return jnp.asarray(self.grid)[position.astype(jnp.int32)]


class DrawPlaceholder(Placeholder):
    distribution: Distribution
    key: Any
    sobol_tables: Any
    shape: tuple[int, ...] = eqx.field(static=True)
    _program: TracedProgram | None = eqx.field(default=None, static=True)
    """The jaxpr of a user-defined distribution; see `attach_fingerprint`."""

    def draw_uniforms(self, index: Array) -> Array:
        if self.sobol_tables is None:
            return draw_uniforms(self.key, index, self.shape)
        return draw_sobol_uniforms(self.key, self.sobol_tables, index, self.shape)

    def evaluate(self, cells: Array, cell_of_run: Array, index: Array) -> Array:
        with jax.numpy_rank_promotion("allow"):
            return self.distribution.quantile(self.draw_uniforms(index))


class GraphPlaceholder(Placeholder):
    """A distribution of graphs, split into traced parameters and static settings."""

    draw: DrawPlaceholder
    """Its distribution contains placeholders, and None for the settings in `fixed`."""
    fixed: tuple[tuple[str, object], ...] = eqx.field(static=True)

    def evaluate(
        self,
        cells: Array,
        cell_of_run: Array,
        index: Array,
        should_continue: ShouldContinue = lambda run, iteration: True,
    ) -> Any:
        numbers = fill_problem(self.draw.distribution, cells, cell_of_run, index)
        with jax.numpy_rank_promotion("allow"):
            models = replace_fields(numbers, **dict(self.fixed))
            return models.quantile(self.draw.draw_uniforms(index), should_continue)


def is_placeholder(value: object) -> bool:
    return isinstance(value, Placeholder)


def fill_placeholders(
    tree: Any, cells: Array, cell_of_run: Array, index: Array, column: bool = False
) -> Any:
    """Replace each placeholder in `tree` by a vector, or a `column`, with a value per run."""

    def fill_leaf(leaf: Any) -> Any:
        if not is_placeholder(leaf):
            return leaf
        values = leaf.evaluate(cells, cell_of_run, index)
        return values[:, None] if column else values

    return jax.tree.map(fill_leaf, tree, is_leaf=is_placeholder)


def fill_method(method: Method, cells: Array, cell_of_run: Array, index: Array) -> Method:
    """Fill a method's placeholders with columns, and a warm start's schedule with vectors."""
    indices = cells, cell_of_run, index
    if (warm_start := method.warm_start) is not None:
        schedule = fill_placeholders(warm_start.schedule, *indices)
        warm_method = fill_method(warm_start.method, *indices)
        warm_start = replace_fields(warm_start, schedule=schedule, method=warm_method)
        method = replace_fields(method, warm_start=warm_start)
    return fill_placeholders(method, *indices, column=True)


def fill_problem(problem: Any, cells: Array, cell_of_run: Array, index: Array) -> Any:
    """Fill a problem's placeholders. `STAGED` parameters become columns, as a method's do."""
    indices = cells, cell_of_run, index
    staged = {name: getattr(problem, name) for name in getattr(problem, "STAGED", ())}
    if staged:
        problem = replace_fields(problem, **fill_placeholders(staged, *indices, column=True))
    return fill_placeholders(problem, *indices)
