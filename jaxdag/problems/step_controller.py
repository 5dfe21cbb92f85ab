"""Step size control and convergence tests of a gradient flow, for an arbitrary smooth function.

Every rule is invariant under scaling the function and adding a constant to it.
The constants are derived in docs/mathematics.md.
"""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxdag.core import tree_linalg
from jaxdag.core.outcome import Status
from jaxdag.core.tree_linalg import Matrix, Point, fast_maximum, fast_minimum, get_epsilon, l1_norm

INTEGRATING, TRAPPED = -1, -3
"""Phases of a running flow. Once it has ended, its phase is the stage's `Status`."""

MAX_RELATIVE_STEP = 0.5
"""A fraction of the problem's length scale. No error estimate detects what a step skips."""
_PIVOT_RTOL = 0.4  # The maximum relative change of a pivot in one step.
_MAX_RTOL = 1e-3  # The maximum error of a step, relative to its length.
_GRADIENT_ULPS = 16  # The error of a computed gradient, in epsilons of its terms.
_HESSIAN_ULPS = 1000  # The error of a curvature, in epsilons of the Hessian diagonal.


class StageFunction(Protocol):
    """The methods of `Stage` that step size control uses."""

    def value(self, point: Point) -> Array: ...
    def gradient(self, point: Point, /) -> Point: ...
    def hessian(self, point: Point, /) -> Matrix: ...
    def length(self, point: Point) -> Array: ...
    def compute_min_length(self, like: Point) -> Array: ...


class FlowState(NamedTuple):
    point: Point
    dt: Array
    phase: Array
    steps: Array
    controller_state: Point
    """The step controller's state between steps, when integrating to a limit."""
    time_left: Array | None
    """None unless the flow has a finite horizon."""


class TrialStep(NamedTuple):
    """One step of the solver, not yet accepted."""

    start: Point
    end: Point
    error: Point
    dt: Array
    is_valid: Array
    """Whether the solver succeeded, with a step too short to converge to a saddle."""

    @property
    def distance(self) -> Array:
        return l1_norm(tree_linalg.subtract(self.end, self.start))


class StepAssessment(NamedTuple):
    accept: Array
    accuracy: Array
    """The ratio of the error tolerance to the estimated error."""
    max_growth: Array
    """The maximum ratio of the next step's distance to this one's."""
    length: Array
    """The length scale that the error tolerance is relative to."""


def get_newton_tolerance(point: Point) -> float:
    """Return the relative size of a Newton step that leaves only rounding error."""
    return 6 * get_epsilon(point) ** 0.5


def is_positive_definite(hessian: Matrix) -> Array:
    """Return whether `hessian` is positive definite beyond rounding, in any coordinate units."""
    return hessian.scale_diagonal(1 - _HESSIAN_ULPS * get_epsilon(hessian)).is_positive()


def is_stationary(stage: StageFunction, point: Point) -> Array:
    """Return whether the gradient is within rounding error of zero in every coordinate."""
    terms = stage.hessian(point).compute_term_sizes(point, stage.compute_min_length(point))
    noise, gradient = _GRADIENT_ULPS * get_epsilon(point), stage.gradient(point)
    return tree_linalg.is_true_everywhere(lambda g, size: abs(g) <= noise * size, gradient, terms)


def compute_curvature_change(before: Matrix, after: Matrix) -> Array:
    """Return the largest relative change of a pivot; not finite unless all pivots are positive."""

    def compare_pivots(old: Array, new: Array) -> Array:
        smaller = jnp.minimum(old, new)
        return jnp.where(smaller > 0, abs(new - old) / smaller, jnp.inf).max()

    changes = jax.tree.map(compare_pivots, before.compute_pivots(), after.compute_pivots())
    return jnp.stack(jax.tree.leaves(changes)).max()


def _compute_kink_tolerance(stage: StageFunction, trial: TrialStep) -> Array:
    """Return the largest error that rules out a region of high curvature inside the step.

    Such a region, like a kink of Huber's loss, may be undetectable at both endpoints. It reflects
    the step, and the flow would oscillate along it indefinitely.
    """
    hessian, max_length = stage.hessian(trial.start), stage.length(trial.start)
    newton_norm = l1_norm(hessian.make_solver()(stage.gradient(trial.start)))
    is_near_minimum = is_positive_definite(hessian) & (newton_norm <= 0.1 * max_length)
    noise = get_epsilon(trial.start) ** (2 / 3) * max_length
    return jnp.where(is_near_minimum, jnp.inf, fast_maximum(_MAX_RTOL * trial.distance, noise))


class StepController[S: StageFunction = Any]:
    """Controls a flow's step size and detects convergence. A problem may supply a faster one."""

    knows_minima = False
    """Whether its CONVERGED and SADDLE are final. If not, classification tests them."""

    def get_rtol(self, rtol: Array | float | None, state: FlowState) -> Array | float:
        """Return the relative tolerance per step when integrating to a limit."""
        return max(1e-5, 100 * get_epsilon(state.point)) if rtol is None else rtol

    def init(self, stage: S, point: Point) -> tuple[Array, Array, Point]:
        """Return the initial `dt`, `phase` and `controller_state` (the last Newton step's norm)."""
        gradient_norm = l1_norm(stage.gradient(point))
        rate = fast_maximum(stage.hessian(point).norm(), gradient_norm / stage.length(point))
        dt = 0.05 / fast_maximum(rate, float(jnp.finfo(rate.dtype).tiny) ** 0.5)
        is_finite = jnp.isfinite(stage.value(point)) & jnp.isfinite(gradient_norm)
        return dt, jnp.where(is_finite, INTEGRATING, Status.DIVERGED), jnp.full_like(dt, jnp.inf)

    def assess_trial(self, stage: S, trial: TrialStep, rtol: Array | float) -> StepAssessment:
        """Measure the error against the distance over which the curvature changes.

        Where two narrow valleys cross, that distance is tiny, and the basin is decided there.
        Adding 1 / dt masks curvature that is too small to matter within the step.
        """
        before, after = (
            stage.hessian(z).shift_diagonal(1 / trial.dt) for z in (trial.start, trial.end)
        )
        change, max_length = compute_curvature_change(before, after), stage.length(trial.start)
        length = fast_minimum(trial.distance / change, max_length)
        atol = fast_minimum(rtol * length, _compute_kink_tolerance(stage, trial))
        atol = fast_maximum(atol, _GRADIENT_ULPS * get_epsilon(trial.start) * l1_norm(trial.start))
        accuracy = jnp.where(trial.distance == 0, jnp.inf, atol / l1_norm(trial.error))
        growth = jnp.minimum(_PIVOT_RTOL / change, MAX_RELATIVE_STEP * max_length / trial.distance)
        growth = jnp.where(jnp.isfinite(stage.value(trial.end)), growth, 0)
        accept = trial.is_valid & (accuracy >= 1) & (growth >= 1)
        return StepAssessment(accept, accuracy, growth, length)

    def update_state(
        self, stage: S, state: FlowState, moved: FlowState, trial: TrialStep, tolerance: Array
    ) -> FlowState:
        """Return the next state: the solver's `moved`, a Newton step, or a terminal state.

        `tolerance` is the error tolerance of `trial`.
        """
        point, hessian = state.point, stage.hessian(state.point)
        step = hessian.make_solver()(stage.gradient(point))
        newton_norm, length = l1_norm(step), stage.length(point)
        is_definite, stationary = is_positive_definite(hessian), is_stationary(stage, point)

        # At small mu a small gradient proves nothing. A small Newton step does, if `is_definite`.
        near = (newton_norm <= 5 * tolerance) | (stationary & (newton_norm <= 0.1 * length))
        exact = is_definite & near & self._is_last_step(stage, point, step)
        stalled = is_definite & near & stationary & (newton_norm >= state.controller_state / 2)
        phase = jnp.where(exact | stalled, Status.CONVERGED, state.phase)
        refined = moved._replace(
            point=tree_linalg.subtract(point, step), phase=phase, controller_state=newton_norm
        )

        # Otherwise a stationary point is a saddle or a degenerate minimum. But if the solver still
        # takes long steps, the gradient has only fallen below rounding, as that of exp(x) does.
        has_stopped = trial.distance <= 100 * get_epsilon(point) ** 0.5 * length
        final_phase = jnp.where(has_stopped, Status.SADDLE, Status.UNFINISHED)
        max_dt = float(jnp.finfo(newton_norm.dtype).max) ** 0.9
        in_range = (state.dt < max_dt) & (state.dt > 1 / max_dt)
        final_phase = jnp.where(stationary, final_phase, Status.UNFINISHED)
        stopped = moved._replace(point=point, phase=final_phase)

        moved = moved._replace(controller_state=jnp.full_like(newton_norm, jnp.inf))
        moved = tree_linalg.select((stationary & ~is_definite) | ~in_range, stopped, moved)
        return tree_linalg.select((is_definite & near) | (state.phase == TRAPPED), refined, moved)

    def fast_path_step(self, stage: S, state: FlowState, rtol: Array | float) -> FlowState:
        """Return the final state if Newton steps are known to reach it, or else `state`."""
        return state

    def _is_last_step(self, stage: S, point: Point, step: Point) -> Array:
        length, eps = stage.compute_min_length(point), get_epsilon(point)

        def is_converged(change: Array, z: Array) -> Array:
            rounding = eps * (2 * abs(z) + _GRADIENT_ULPS * length)
            return abs(change) <= get_newton_tolerance(z) * fast_minimum(abs(z), length) + rounding

        return tree_linalg.is_true_everywhere(is_converged, step, point)
