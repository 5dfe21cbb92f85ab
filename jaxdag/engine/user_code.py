"""Tracing of the user code in a problem and a method, once per API call.

A user's function becomes a `TracedFunction`. An instance of a user's class gets a fingerprint: the
jaxpr of every method that the engine may call on it.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike
from jaxtyping import PyTree

from jaxdag.core.parameters import Distribution, is_parameter
from jaxdag.core.precision import get_working_dtype
from jaxdag.methods.base import Method
from jaxdag.methods.flow import GradientFlow
from jaxdag.methods.warm_start import WarmStart
from jaxdag.problems.base import Problem, Stage
from jaxdag.problems.fields import get_field_ndims, has_l1_penalty, replace_parameters
from jaxdag.tracing.traced_function import attach_fingerprint, has_user_code, replace_fields


def get_unbatched_ndims(problem: Problem) -> PyTree[int]:
    """Return each leaf's number of axes in one run. An additional axis means a value per run."""
    if problem._program is None:
        return problem.get_unbatched_ndims()
    ndims = [leaf.ndim for leaf in jax.tree.leaves(problem._program.examples[0])]
    return jax.tree.unflatten(jax.tree.structure(problem), ndims)


def get_run_shapes[Tree](tree: Tree, ndims: PyTree[int], dtype: DTypeLike) -> Tree:
    """Return the shapes and dtypes of one run, in which the leaves have `ndims` axes."""

    def to_shape(leaf: Array, ndim: int) -> ShapeDtypeStruct:
        shape = np.shape(leaf)[max(0, np.ndim(leaf) - ndim) :]
        return ShapeDtypeStruct(shape, get_working_dtype(leaf, dtype))

    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, map(to_shape, leaves, jax.tree.leaves(ndims), strict=True))


def trace_problem(problem: Problem, dtype: DTypeLike, starts: int | None = None) -> Problem:
    """Return `problem` with its user code traced. `starts` is the start count, if above 1."""
    problem = problem.with_traced_functions(dtype)
    if problem._program is not None or not has_user_code(problem):
        return problem
    problem = jax.tree.map(_copy_leaf, problem, is_leaf=is_parameter)
    concrete = replace_parameters(problem)
    array, mu = ShapeDtypeStruct(problem.shape, dtype), ShapeDtypeStruct((), dtype)
    example = get_run_shapes(concrete, get_field_ndims(concrete, starts), dtype)
    try:
        return attach_fingerprint(problem, _call_problem_methods, example, array, mu)
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(
            f"{type(problem).__name__} must take a point of shape {problem.shape} and use "
            "jax.numpy, with jnp.where in place of if. Annotate a field with a value per run as "
            f"float. It raised: {str(error).splitlines()[0]}"
        ) from error


def _copy_leaf(leaf: Array) -> Array:
    """Copy a NumPy leaf, because JAX may have cached the user's array in float32."""
    if not (is_parameter(leaf) or eqx.is_array_like(leaf)):
        raise ValueError(
            f"a problem's fields are numbers and arrays; got {leaf!r:.60}. Declare any other "
            "field with equinox.field(static=True)"
        )
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def trace_method(method: Method, problem: Problem, dtype: DTypeLike) -> Method:
    """Return `method` with its user code traced on `problem`, which must be traced already."""
    if method.warm_start is not None:
        warm_start = _trace_warm_start(method.warm_start, problem, dtype)
        method = trace_method(replace_fields(method, warm_start=None), problem, dtype)
        return replace_fields(method, warm_start=warm_start)
    method.check_problem(problem)
    has_l1 = has_l1_penalty(problem)
    if has_l1 and problem.judge.follows_flow:
        raise ValueError(
            f"{type(problem).__name__} has an L1 penalty, but its runs are ranked by a smooth "
            "flow. Set its judge to Unranked()"
        )
    if has_l1 and not method.TAKES_L1:
        raise ValueError(
            f"{type(method).__name__} needs a smooth function, and l1 makes it non-smooth. Use "
            "GradientDescent, HeavyBall, Optax, OrthantLBFGS or ADMM, or set l1 to 0"
        )
    if method._program is not None or not has_user_code(method):
        return method
    problem = replace_parameters(problem)
    problem = get_run_shapes(problem, get_unbatched_ndims(problem), dtype)
    method = method.with_traced_functions(problem, dtype)
    if not has_user_code(method):
        return method
    concrete = replace_parameters(method)
    concrete = get_run_shapes(concrete, jax.tree.map(lambda _: 0, concrete), dtype)
    array, mu = ShapeDtypeStruct(problem.shape, dtype), ShapeDtypeStruct((), dtype)
    return attach_fingerprint(method, _call_method, concrete, problem, array, mu)


def _trace_warm_start(warm_start: WarmStart, problem: Problem, dtype: DTypeLike) -> WarmStart:
    warm_start = warm_start.trace_functions(problem, dtype)
    first = warm_start.apply_settings(problem)
    leaf_counts = {len(jax.tree.leaves(replace_parameters(each))) for each in (first, problem)}
    if problem._program is not None and len(leaf_counts) > 1:
        # `get_unbatched_ndims` reads one entry per leaf from `_program`, so trace that again.
        first = trace_problem(replace_fields(first, _program=None), dtype)
    return replace_fields(warm_start, method=trace_method(warm_start.method, first, dtype))


def _call_problem_methods(problem: Problem, array: Array, mu: Array) -> PyTree[Array]:
    problem = problem.select_stage(0)
    point, stage, classifier = problem.pack(array), Stage(problem, mu), problem.judge
    scalars = {
        "f": problem.f(point),
        "h": problem.h(point),
        "distance": classifier.distance(problem, point),
        "outcome": classifier.outcome(stage, point, True),
        "length": problem.length(mu, point),
    }
    for name, value in scalars.items():
        if jnp.shape(value) != ():
            raise ValueError(f"{name} must return one number; got shape {jnp.shape(value)}")
    others = [problem.unpack(point), problem.project_into_domain(point), problem.trap(mu, point)]
    others += [problem.is_valid(), problem.l1_penalty]
    others += [classifier.follows_flow, classifier.compares_runs]
    # The default implementations are slow to trace, and are determined by the other methods.
    for name in ("curvature", "compute_gradient_scale"):
        if getattr(type(problem), name) is not getattr(Problem, name):
            others.append(getattr(problem, name)(mu, point))
    names = "to_adjacency", "restrict_to_graph", "compute_metrics", "metric_bounds"
    attributes = [getattr(type(problem), name, None) for name in names]
    if has_user_code([getattr(attribute, "fget", attribute) for attribute in attributes]):
        adjacency, metrics = problem.to_adjacency(array), problem.compute_metrics(array)
        if mismatched := sorted(metrics.keys() ^ problem.metric_bounds.keys()):
            raise ValueError(f"add {mismatched} to both metric_bounds and compute_metrics")
        others += [adjacency, metrics]
    if has_user_code(problem.step_controller):
        others.append(_call_method(GradientFlow(), problem, array, mu))
    return scalars, others


def _call_method(method: Method, problem: Problem, array: Array, mu: Array) -> PyTree[Array]:
    point, stage = problem.pack(array), Stage(problem.select_stage(0), mu)
    steering, reviews = method.steering, []
    if steering is not None:
        initial = steering.init(stage, point)
        if steering.REPEATS:
            reviews.append(steering.review(initial, stage, point, jnp.sum(array).astype(jnp.int32)))
        stage, method = steering.adjust(initial, stage, method)
    state = method.init_state(stage, point)
    fast = None if method.fast_path_step is None else method.fast_path_step(stage, state)
    return jax.tree.leaves((method.step(stage, state), fast, method.done(stage, state), reviews))


def call_distribution_methods(distribution: Distribution, uniforms: Array) -> PyTree[Array]:
    """Return a sample or, if that is a problem, the results of its methods."""
    sample = distribution.quantile(uniforms)
    if not isinstance(sample, Problem):
        return sample
    first = jax.tree.map(lambda leaf: leaf[0] if jnp.ndim(leaf) else leaf, sample)
    return _call_problem_methods(first, jnp.zeros(first.shape), jnp.ones(()))
