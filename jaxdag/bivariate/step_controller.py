"""A fast step controller for the two-node problem, whose stationary points are all known."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdag.core import tree_linalg
from jaxdag.core.outcome import Status
from jaxdag.core.tree_linalg import Point, fast_maximum, get_epsilon, l1_norm, select
from jaxdag.problems import step_controller as base
from jaxdag.problems.base import Stage
from jaxdag.problems.step_controller import FlowState, TrialStep, get_newton_tolerance

_RTOL = 1e-3  # only the basin must be correct; Newton's method then refines the point
# Integration error can change the basin only of a run that passes close to the saddle. Such a run
# is integrated again from its start, with _RETRY_RTOL.
_SADDLE_DISTANCE = 0.02
_RETRY_RTOL = 5e-6
_RETRYING = -2
# A minimum with less curvature than this may be about to merge with the saddle, as it is within
# about 1% of tau. The unit is the problem's gradient scale over its length.
_MIN_CURVATURE = 0.1
_FAST_PATH_STEPS = 4  # Newton steps; they finish most stages that start near their minimum


class _NewtonStep(NamedTuple):
    """The Newton step at a point, its L1 norm, the length scale, and whether g is convex there."""

    step: Point
    norm: Array
    length: Array
    convex: Array


def _compute_newton_step(stage: Stage, point: Point) -> _NewtonStep:
    hessian = stage.hessian(point)
    step = hessian.make_solver()(stage.gradient(point))
    return _NewtonStep(step, l1_norm(step), stage.length(point), hessian.is_positive())


class TwoNodeStepController(base.StepController):
    """Uses a loose tolerance and retries runs near the saddle. `controller_state` is the start."""

    knows_minima = True

    def get_rtol(self, rtol: Array | float | None, state: FlowState) -> Array:
        rtol = _RTOL if rtol is None else rtol
        return jnp.where(state.phase == _RETRYING, _RETRY_RTOL, rtol)

    def init(self, stage: Stage, point: Point) -> tuple[Array, Array, Point]:
        dt = 0.4 / fast_maximum(stage.hessian(point).norm(), stage.mu)
        return dt, jnp.asarray(base.INTEGRATING), point

    def assess_trial(
        self, stage: Stage, trial: TrialStep, rtol: Array | float
    ) -> base.StepAssessment:
        length, limit = stage.length(trial.start), base.MAX_RELATIVE_STEP
        accuracy = rtol * length / l1_norm(trial.error)
        accept = trial.is_valid & (accuracy >= 1) & (trial.distance <= limit * length)
        max_growth = limit * stage.length(select(accept, trial.end, trial.start)) / trial.distance
        return base.StepAssessment(accept, accuracy, max_growth, length)

    def update_state(
        self, stage: Stage, state: FlowState, moved: FlowState, trial: TrialStep, tolerance: Array
    ) -> FlowState:
        point, hessian = state.point, stage.hessian(state.point)
        newton = _compute_newton_step(stage, point)

        scale = stage.problem.compute_gradient_scale(stage.mu, point)
        min_curvature = _MIN_CURVATURE * scale / newton.length
        is_curved = hessian.shift_diagonal(-min_curvature).is_positive()
        near_saddle = ~is_curved & (newton.norm <= _SADDLE_DISTANCE * newton.length)
        retry = moved._replace(point=state.controller_state, phase=jnp.int32(_RETRYING))
        moved = select(near_saddle & (tolerance > _RETRY_RTOL * newton.length), retry, moved)

        rounding = 16 * get_epsilon(point) * hessian.norm() * newton.length
        is_flat = l1_norm(stage.gradient(point)) <= rounding
        is_stuck = (
            ~newton.convex & is_flat & ~(newton.norm > get_newton_tolerance(point) * newton.length)
        )
        # At mu = tau a minimum merges with the saddle. The gradient then rounds to zero over a
        # distance of sqrt(eps), on which a curvature of that relative size takes either sign.
        is_degenerate = hessian.scale_diagonal(1 + get_newton_tolerance(point)).is_positive()
        status = jnp.where(is_degenerate, Status.CONVERGED, jnp.int32(Status.SADDLE))
        moved = select(is_stuck, moved._replace(point=point, phase=status), moved)

        refined = moved._replace(
            point=tree_linalg.subtract(point, newton.step),
            phase=jnp.where(_is_converged(stage, newton, point), Status.CONVERGED, state.phase),
        )
        return select(_can_use_newton(newton, state, tolerance), refined, moved)

    def fast_path_step(self, stage: Stage, state: FlowState, rtol: Array | float) -> FlowState:
        """Return the final state if a few Newton steps converge, and otherwise `state`."""
        newton = _compute_newton_step(stage, state.point)
        use_newton = _can_use_newton(newton, state, rtol * newton.length)

        point, iterates = state.point, []
        for _ in range(_FAST_PATH_STEPS):
            newton = _compute_newton_step(stage, point)
            converged = _is_converged(stage, newton, point)
            point = tree_linalg.subtract(point, newton.step)
            iterates.append((converged, point))

        steps = jnp.zeros_like(state.dt)  # Integers would need a conversion in each `select`.
        for count, (converged, end) in reversed(list(enumerate(iterates, 1))):
            point, steps = select(converged, (end, count), (point, steps))
        final_state = state._replace(
            point=point,
            phase=jnp.int32(Status.CONVERGED),
            steps=state.steps + steps.astype(jnp.int32),
        )
        return select(use_newton & (steps > 0), final_state, state)


def _can_use_newton(newton: _NewtonStep, state: FlowState, tolerance: Array) -> Array:
    """Return whether to switch to Newton steps: in a trap, or within `tolerance` of a minimum."""
    max_norm = fast_maximum(5 * tolerance, get_newton_tolerance(state.point) * newton.length)
    return (newton.convex & (newton.norm <= max_norm)) | (state.phase == base.TRAPPED)


def _is_converged(stage: Stage, newton: _NewtonStep, point: Point) -> Array:
    """Return whether the Newton step from `point` ends on a minimum, up to rounding."""
    atol = 500 * get_epsilon(point) * stage.compute_min_length(point)
    is_negligible = tree_linalg.is_true_everywhere(
        lambda change, z: abs(change) <= get_newton_tolerance(point) * abs(z) + atol,
        newton.step,
        point,
    )
    return newton.convex & is_negligible
