"""Gradient flow (Algorithm 1 of Deng et al. 2023)."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxdag.core import validation
from jaxdag.core.outcome import Status
from jaxdag.core.tree_linalg import Point, fast_maximum, fast_minimum, l1_norm, select
from jaxdag.core.validation import Rule
from jaxdag.methods.base import Method, count_field, no_steps, number_field, select_status
from jaxdag.methods.rosenbrock import Rodas3, Rodas4
from jaxdag.problems.base import Stage
from jaxdag.problems.step_controller import TRAPPED, FlowState, TrialStep

_HORIZON_RTOL = {"float64": 1e-9, "float32": 2e-5}
_PLOTTING_RTOL = 5e-6


class GradientFlow(Method):
    """Follow z' = -grad g(z) to its limit, or for time `horizon` in each stage.

    Args:
        horizon: Time per stage. None runs to the limit, which Newton finishes to rounding.
        certify: Stop integrating inside a proven trapping region. False uses no theorem.
        solver: A diffrax solver for ordinary differential equations. The default is `Rodas3` for
            the limit of a two-node flow, and otherwise `Rodas4`.
        rtol: The error per step, relative to the size of the landscape's features. The default
            is 1e-9 with a horizon, and otherwise just enough to reach the correct basin.
        max_steps: The step limit per stage. A run that reaches it is UNFINISHED.

    Example:
        >>> import jaxdag as jd
        >>> jd.solve(jd.Bivariate(0.5), 1e-9, [1, 0], jd.GradientFlow()).point.round(3)
        array([[0.5, 0. ]])
    """

    horizon: Array | None = number_field("horizon")
    certify: bool = eqx.field(default=True, static=True)
    solver: diffrax.AbstractSolver | None = eqx.field(default=None, static=True)
    rtol: Array | float | None = number_field("rtol")
    max_steps: Array = count_field("max_steps", 100_000)

    FORMS_HESSIAN: ClassVar[bool] = True
    RULES: ClassVar[dict[str, Rule]] = {
        "horizon": validation.NOT_NEGATIVE,
        "rtol": Rule("above 0 and at most 0.1", lambda v: (v > 0) & (v <= 0.1)),
        "max_steps": validation.STEP_COUNT,
    }

    def __check_init__(self) -> None:
        if not isinstance(self.solver, diffrax.AbstractSolver | None):
            raise ValueError(f"solver must be a diffrax solver such as Tsit5(); got {self.solver}")
        inner = getattr(self.solver, "solver", self.solver)  # a wrapper such as HalfSolver has one
        if inner is not None and inner.term_structure is not diffrax.AbstractTerm:
            raise ValueError(
                f"the solver {type(inner).__name__} needs an equation in several terms, and a "
                "gradient flow has one. Use Rodas4, Kvaerno3 or Tsit5"
            )

    @property
    def finds_limit(self) -> bool:
        return self.horizon is None

    @property
    def max_iterations(self) -> Array | None:
        return None if self.finds_limit else self.max_steps

    def validate_precision(self, dtype: np.dtype) -> None:
        min_rtol = 40 * float(np.finfo(dtype).eps)
        rule = Rule(f"at least {min_rtol:.1e} in {dtype}", lambda rtol: rtol >= min_rtol)
        validation.validate_range("rtol", self.rtol, rule)

    def init(self, stage: Stage, point: Point, previous: Point) -> FlowState:
        dt, phase, notes = stage.problem.step_controller.init(stage, point)
        dt, notes = jax.lax.stop_gradient(dt), notes if self.finds_limit else None
        state = FlowState(point, dt, phase.astype(jnp.int32), no_steps(), notes, self.horizon)
        return self._enter_trap(stage, state)

    def step(self, stage: Stage, state: FlowState) -> FlowState:
        """Try one step of the solver, and choose the next step size."""
        controller, rtol = stage.problem.step_controller, self._get_rtol(stage, state)
        time_left = state.time_left
        dt = state.dt if time_left is None else fast_minimum(state.dt, time_left)
        uses_rodas3 = self.finds_limit and controller.knows_minima
        solver = self.solver or (Rodas3() if uses_rodas3 else Rodas4())
        trial = _try_step(solver, stage, state.point, dt, rtol)
        decision = controller.assess_trial(*jax.lax.stop_gradient((stage, trial, rtol)))

        # Square roots vectorise and powers do not. A NaN falls through to the smallest factor.
        factor = 0.9 * fast_minimum(decision.max_growth, jnp.sqrt(jnp.sqrt(decision.accuracy)))
        factor = fast_minimum(
            fast_maximum(factor, 0.2), jnp.where(trial.is_valid, 6, 0.5).astype(dt.dtype)
        )
        next_state = state._replace(
            point=select(decision.accept, trial.end, state.point),
            dt=jax.lax.stop_gradient(dt * factor),
            steps=state.steps + 1,
        )
        if time_left is not None:
            time_left = jnp.where(decision.accept, time_left - dt, time_left)
            return next_state._replace(time_left=time_left)
        atol = rtol * decision.length
        next_state = controller.update_state(stage, state, next_state, trial, atol)
        return self._enter_trap(stage, next_state)

    @property
    def fast_path_step(self) -> Callable[[Stage, FlowState], FlowState] | None:
        def run_newton(stage: Stage, state: FlowState) -> FlowState:
            rtol = self._get_rtol(stage, state)
            final_state = stage.problem.step_controller.fast_path_step(stage, state, rtol)
            return select(final_state.steps <= self.max_steps, final_state, state)

        return run_newton if self.finds_limit else None

    def done(self, stage: Stage, state: FlowState) -> Array:
        is_at_horizon = False if state.time_left is None else state.time_left <= 0
        return select_status(
            (state.phase >= 0, state.phase),
            (is_at_horizon, Status.BUDGET_SPENT),
            (state.steps >= self.max_steps, Status.UNFINISHED),
        )

    def without_shortcuts(self) -> GradientFlow:
        if not self.finds_limit:
            return self
        rtol = _PLOTTING_RTOL if self.rtol is None else jnp.minimum(_PLOTTING_RTOL, self.rtol)
        return dataclasses.replace(self, certify=False, rtol=rtol)

    def _get_rtol(self, stage: Stage, state: FlowState) -> Array | float:
        if self.finds_limit:
            return stage.problem.step_controller.get_rtol(self.rtol, state)
        return _HORIZON_RTOL[state.dt.dtype.name] if self.rtol is None else self.rtol

    def _enter_trap(self, stage: Stage, state: FlowState) -> FlowState:
        if not (self.certify and self.finds_limit):
            return state
        is_trapped, newton_start = stage.problem.trap(stage.mu, state.point)
        enters = is_trapped & (state.phase < 0) & (state.phase != TRAPPED)
        return state._replace(
            point=select(enters, newton_start, state.point),
            phase=jnp.where(enters, TRAPPED, state.phase),
        )


def _try_step(
    solver: diffrax.AbstractSolver, stage: Stage, point: Point, dt: Array, rtol: ArrayLike
) -> TrialStep:
    if isinstance(solver, diffrax.AbstractImplicitSolver):
        # `diffeqsolve` would copy these from its step size controller.
        solver = eqx.tree_at(
            lambda s: (s.root_finder.rtol, s.root_finder.atol, s.root_finder.norm),
            solver,
            (rtol, rtol * stage.length(point), l1_norm),
        )
    if not isinstance(solver, diffrax.AbstractAdaptiveSolver):
        solver = diffrax.HalfSolver(solver)
    term = diffrax.ODETerm(lambda t, z, stage: jax.tree.map(jnp.negative, stage.gradient(z)))
    start = jnp.zeros_like(dt)  # The flow is autonomous, and t + dt would lose a small dt.
    solver_state = solver.init(term, start, dt, point, stage)
    end, error, _, _, result = solver.step(term, start, dt, point, stage, solver_state, False)
    # An L-stable step with dt > 1 / |negative eigenvalue| would converge to a saddle.
    is_stable = stage.hessian(point).shift_diagonal(1 / dt).is_positive()
    return TrialStep(point, end, error, dt, (result == diffrax.RESULTS.successful) & is_stable)
