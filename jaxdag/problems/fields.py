"""Infers whether an array in a user's problem is shared by all runs or has a batch axis.

A field is a number if it is annotated `float` or `int`, or has a number as its default and no
array annotation. Any other field is one array that all runs share.
"""

import dataclasses

import jax
import numpy as np

from jaxdag.core.parameters import is_parameter
from jaxdag.problems.base import Problem
from jaxdag.tracing.traced_function import has_user_code


def get_field_ndims(problem: Problem, start_count: int | None) -> list[int]:
    """Return each leaf's number of axes in one run.

    Args:
        problem: A problem without grids or distributions.
        start_count: The number of starts, if there are several.
    """
    built_in = next(cls for cls in type(problem).__mro__ if cls.__module__.startswith("jaxdag."))
    built_in_names = {field.name for field in dataclasses.fields(built_in)}
    fields = {field.name: field for field in dataclasses.fields(problem)}
    ndims = jax.tree.leaves(problem.get_unbatched_ndims())
    for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(problem)):
        field, shape = fields[path[0].name], np.shape(leaf)
        if field.name in built_in_names:
            continue
        is_array = "array" in str(field.type).lower()
        is_number = field.type in (float, int, "float", "int") or (
            isinstance(field.default, float | int) and not is_array
        )
        if shape == (start_count,) and not (is_number or is_array):
            raise ValueError(
                f"{field.name} has {start_count} values and there are {start_count} starts, so it "
                f"may be a vector or a number for each run. In {type(problem).__name__}, annotate "
                "it as jax.Array for a vector, or as float for a number"
            )
        ndims[index] = 0 if is_number and len(shape) <= 1 else len(shape)
    return ndims


def replace_parameters[Tree](tree: Tree) -> Tree:
    """Replace each grid and distribution in `tree` by 1.0."""
    return jax.tree.map(lambda x: 1.0 if is_parameter(x) else x, tree, is_leaf=is_parameter)


def has_l1_penalty(problem: Problem) -> bool:
    """Return whether `l1_penalty` is set. A user's property is evaluated on the first run only."""
    attribute = getattr(type(problem), "l1_penalty", None)
    if isinstance(attribute, property) and has_user_code([attribute.fget]):
        problem = replace_parameters(problem)
        leaves, structure = jax.tree.flatten(problem)
        first_run = [
            leaf[0] if np.ndim(leaf) > ndim else leaf
            for leaf, ndim in zip(leaves, get_field_ndims(problem, None), strict=True)
        ]
        problem = jax.tree.unflatten(structure, first_run)
    return problem.l1_penalty is not None
