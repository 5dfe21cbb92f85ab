"""Classification of a run's final point as an `Outcome`."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxdag.core import tree_linalg
from jaxdag.core.outcome import Outcome, Status
from jaxdag.core.precision import cast
from jaxdag.core.tree_linalg import Point, get_epsilon, l1_norm, select
from jaxdag.engine.metrics import add_problem_metrics
from jaxdag.engine.stages import MAX_POINT_NORM, Driver, Progress, StageTask
from jaxdag.methods.flow import GradientFlow
from jaxdag.problems import stationarity_tests as stationarity
from jaxdag.problems.base import Stage
from jaxdag.problems.solution import Solution

_SADDLE_RADIUS = 1e-3  # Relative to the problem's length.
# The flow that classifies a run stops once its Hessians have computed this many bytes in total, but
# not before this many steps.
_FLOW_BYTES, _MIN_FLOW_STEPS = 2 * 10**10, 1000
_ESCAPE_FACTOR = 30  # A flow has escaped once it moves this multiple of the perturbation.
_ERROR_MARGIN = 10  # Multiple of `value_error` that `value_upper_bound` adds to a value.
_CLIP_RADII = tuple(2.0**exponent for exponent in range(0, 44, 2))  # In the problem's length.


def classify(driver: Driver, stage: Stage, last: Progress, at_limit: bool) -> Solution:
    """Return each run's solution. `at_limit` means that its last stage was a flow to the limit."""
    problem, limit = stage.problem, last
    frozen, start = jax.lax.stop_gradient((stage, last))
    is_limit = at_limit or problem.judge.follows_flow
    if is_limit and not at_limit:
        limit = _run_flow(driver, frozen, start)
        limit = driver.map_runs(_keep_nearby_saddle, frozen, start, limit)
    if not problem.judge.follows_flow and at_limit:
        limit = limit._replace(status=driver.map_runs(_confirm_saddle, frozen, start))
    elif is_limit and not problem.step_controller.knows_minima:
        limit = limit._replace(status=_test_stability(driver, frozen, jax.lax.stop_gradient(limit)))
    return driver.map_runs(functools.partial(_build_solution, is_limit), stage, last, limit)


def _run_flow(driver: Driver, stage: Stage, start: Progress) -> Progress:
    """Follow the gradient flow, with a lower `max_steps` if each Hessian is expensive."""
    flow, hessian_bytes = GradientFlow(), math.prod(stage.problem.shape) * stage.evaluation_bytes
    max_steps = max(_MIN_FLOW_STEPS, _FLOW_BYTES // hessian_bytes)
    if max_steps < flow.max_steps:
        flow = GradientFlow(max_steps=max_steps)  # type: ignore[arg-type]
    return driver.minimise(StageTask(stage, cast(flow, stage.mu.dtype)), start, None)


def _keep_nearby_saddle(stage: Stage, last: Progress, limit: Progress) -> Progress:
    """Return the saddle near which `last` met its tolerance or, if there is none, `limit`."""
    step = stage.hessian(last.point).make_solver()(stage.gradient(last.point))
    saddle = tree_linalg.subtract(last.point, step)
    is_near = l1_norm(step) <= _SADDLE_RADIUS * stage.length(last.point)
    is_near &= stationarity.is_saddle(stage, last.point, saddle) & (last.status == Status.CONVERGED)
    return select(is_near, Progress(saddle, jnp.asarray(Status.SADDLE), last.steps), limit)


def _confirm_saddle(stage: Stage, limit: Progress) -> Array:
    """Replace an unconfirmed SADDLE by CONVERGED: a pointwise classifier can rank flat minima."""
    nearby = stationarity.perturb_within_rounding(stage, limit.point)
    is_saddle = stationarity.is_saddle(stage, limit.point, nearby)
    return jnp.where((limit.status == Status.SADDLE) & ~is_saddle, Status.CONVERGED, limit.status)


def _test_stability(driver: Driver, stage: Stage, limit: Progress) -> Array:
    """Return the status, after perturbing each limit whose Hessian is inconclusive.

    It is a minimum if the flow stays near it for perturbations of both signs. So a non-isolated
    minimum and x^4 pass, and x^3 does not. A plateau or unresolvably close minima are UNRANKED.
    """
    ambiguous = driver.map_runs(_is_ambiguous, stage, limit)
    may_be_minimum = ambiguous | (limit.status == Status.CONVERGED)
    unresolved = driver.map_runs(stationarity.has_unresolved_minima, stage, limit.point)
    unresolved = may_be_minimum & unresolved
    ambiguous &= ~unresolved

    def perturb_limit(
        stage: Stage, limit: Progress, ambiguous: Array, sign: Array, hard: Array
    ) -> Progress:
        # The driver skips a run whose status is INVALID.
        status = jnp.where(ambiguous, Status.CONVERGED, jnp.int32(Status.INVALID))
        perturbation = stationarity.compute_perturbation(stage, limit.point, hard)
        return Progress(tree_linalg.add(limit.point, sign, perturbation), status, limit.steps)

    def has_escaped(limit: Progress, start: Progress, end: Progress) -> Array:
        initial, final = (l1_norm(tree_linalg.subtract(z.point, limit.point)) for z in (start, end))
        return final > _ESCAPE_FACTOR * initial

    def try_perturbation(escaped: Array, options: tuple[Array, Array]) -> tuple[Array, None]:
        start = driver.map_runs(perturb_limit, stage, limit, ambiguous, *options)
        end = _run_flow(driver, stage, start)
        return escaped | driver.map_runs(has_escaped, limit, start, end), None

    signs, hard = jnp.array([[1, -1, 1, -1], [0, 0, 1, 1]], stage.mu.dtype)
    escaped, _ = jax.lax.scan(try_perturbation, jnp.zeros_like(ambiguous), (signs, hard))
    on_plateau = driver.map_runs(stationarity.is_plateau, stage, limit.point)
    stable_status = jnp.where(on_plateau, Outcome.UNRANKED.value, Status.CONVERGED)
    status = jnp.where(ambiguous, jnp.where(escaped, Status.SADDLE, stable_status), limit.status)
    return jnp.where(unresolved, Outcome.UNRANKED.value, status)


def _is_ambiguous(stage: Stage, limit: Progress) -> Array:
    """Return whether the Hessian at `limit` cannot distinguish a minimum from a saddle."""
    point, converged = limit.point, limit.status == Status.CONVERGED
    shifted = tree_linalg.add(point, 1, stationarity.compute_perturbation(stage, point, hard=False))
    nearby = select(converged, shifted, stationarity.perturb_within_rounding(stage, point))
    weak_minimum = converged & ~stationarity.has_stable_curvature(stage, point, nearby)
    weak_saddle = (limit.status == Status.SADDLE) & ~stationarity.is_saddle(stage, point, nearby)
    return weak_minimum | weak_saddle


def _build_solution(is_limit: bool, stage: Stage, last: Progress, limit: Progress) -> Solution:
    problem, classifier, value = stage.problem, stage.problem.judge, stage.value(limit.point)
    outcome = classifier.outcome(stage, limit.point, is_limit)
    is_finite = jnp.isfinite(value)
    outcome = jnp.where(is_finite, outcome, Outcome.DIVERGED.value)
    outcome = jnp.where(limit.status >= Status.SADDLE, limit.status, outcome)

    # A gradient tolerance can be met far from the limit where g is flat, so check the distance too.
    gap = l1_norm(tree_linalg.subtract(last.point, limit.point)) / stage.length(limit.point)
    plausible = problem.step_controller.knows_minima | (gap <= 0.1)
    by_tolerance = (last.status != Status.BUDGET_SPENT) & plausible
    by_distance = (limit.status != Status.BUDGET_SPENT) & (gap <= max(1e-6, 100 * get_epsilon(gap)))
    valid = (limit.status < Status.DIVERGED) & is_finite
    solution = Solution(
        point=problem.unpack(last.point),
        outcome=outcome.astype(jnp.int8),
        converged=(by_tolerance | by_distance) & valid,
        steps=last.steps,
        distance=classifier.distance(problem, last.point),
        limit=problem.unpack(limit.point),
        value=value,
    )
    solution = add_problem_metrics(solution, problem)
    if not classifier.compares_runs:
        return solution
    return _add_error_bounds(solution, *jax.lax.stop_gradient((stage, limit.point, value)), ~valid)


def _add_error_bounds(
    solution: Solution, stage: Stage, point: Point, value: Array, has_failed: Array
) -> Solution:
    """Add the fields by which runs are ranked against each other. `value` is g at `point`."""
    # At a bounded point, -inf is a singularity of g. Beyond, it may be the overflow of one term.
    is_singular = jnp.isneginf(value) & (l1_norm(point) <= MAX_POINT_NORM)
    point = select(has_failed, _clip_to_finite_value(stage, point), point)
    limit_error, value_error = stationarity.estimate_errors(stage, point)
    upper_bound = stage.value(point) + _ERROR_MARGIN * value_error
    return dataclasses.replace(
        solution,
        limit_error=stage.problem.unpack(limit_error),
        value_error=value_error,
        value_upper_bound=jnp.where(is_singular, -jnp.inf, upper_bound),
    )


def _clip_to_finite_value(stage: Stage, point: Point) -> Point:
    """Return `point` or, if g overflows there, its clipped copy with the lowest finite g."""
    dtype = tree_linalg.get_dtype(point)

    def clip_point(radius: Array) -> Point:
        return jax.tree.map(lambda z: jnp.clip(jnp.nan_to_num(z), -radius, radius), point)

    def evaluate_point(candidate: Point) -> Array:
        value = stage.value(candidate)  # The square root leaves range for its error estimate.
        return jnp.where(abs(value) < float(jnp.finfo(dtype).max) ** 0.5, value, jnp.inf)

    radii = stage.compute_min_length(point) * jnp.asarray(_CLIP_RADII, dtype)
    values = jax.vmap(evaluate_point)(jax.vmap(clip_point)(radii))
    needs_clipping = jnp.isinf(evaluate_point(point)) & jnp.isfinite(values.min())
    return select(needs_clipping, clip_point(radii[values.argmin()]), point)
