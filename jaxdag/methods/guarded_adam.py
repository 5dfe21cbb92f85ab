"""Adam as DAGMA runs it (Bello et al. 2022)."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdag.core import tree_linalg, validation
from jaxdag.core.outcome import Status
from jaxdag.core.tree_linalg import Point
from jaxdag.core.validation import Rule
from jaxdag.methods.base import Method, count_field, no_steps, number_field, select_status
from jaxdag.methods.heavy_ball import MOMENTUM
from jaxdag.problems.base import Stage

_EPSILON = 1e-8
_MIN_RATE = 1e-16


class _AdamState(NamedTuple):
    point: Point
    steps: Array
    mean: Point
    mean_square: Point
    rate: Array
    checked_value: Array
    """g at the last check."""
    status: Array


def _add_barrier(gradient: Array) -> Array:
    """Prevent XLA from recomputing an array gradient for each of the two moments."""
    return jax.lax.optimization_barrier(gradient) if gradient.ndim else gradient


class GuardedAdam(Method):
    """Adam on the subgradient sign(W), which backtracks from steps that leave the domain of g.

    Args:
        step_size: The learning rate at the start of each stage.
        steps: The maximum step count per stage.
        rtol: A stage ends once g has changed by at most this fraction between two checks.
        check_every: The steps between two checks.
        beta1, beta2: The decay of the mean gradient, and of its mean square.
        backtracks: With 1, a step out of the domain is retried at half the rate, which then
            persists. With 0, the run has DIVERGED.

    Example:
        >>> import jaxdag as jd
        >>> jd.GuardedAdam(steps=5000).step_size
        0.0003
    """

    step_size: Array = number_field("step_size", 3e-4)
    steps: Array = count_field("steps", 30_000)
    rtol: Array = number_field("rtol", 1e-6)
    check_every: Array = count_field("check_every", 1000)
    beta1: Array = number_field("beta1", 0.99)
    beta2: Array = number_field("beta2", 0.999)
    backtracks: Array = count_field("backtracks", 1)

    TAKES_L1: ClassVar[bool] = True
    RULES: ClassVar[dict[str, Rule]] = {
        "step_size": validation.POSITIVE,
        "steps": validation.STEP_COUNT,
        "rtol": validation.NOT_NEGATIVE,
        "check_every": Rule("between 1 and 2e9", lambda v: (v >= 1) & (v <= 2 * 10**9)),
        "beta1": MOMENTUM,
        "beta2": MOMENTUM,
        "backtracks": Rule("0 or 1", lambda v: (v == 0) | (v == 1)),
    }

    @property
    def max_iterations(self) -> Array:
        return self.steps + 64  # 64 halvings bring any practical rate below `_MIN_RATE`.

    def init(self, stage: Stage, point: Point, previous: Point) -> _AdamState:
        zeros, unchecked = tree_linalg.zeros_like(point), jnp.full((), jnp.nan, stage.mu.dtype)
        running = jnp.int32(Status.RUNNING)
        return _AdamState(point, no_steps(), zeros, zeros, self.step_size, unchecked, running)

    def step(self, stage: Stage, state: _AdamState) -> _AdamState:
        """Evaluate g at `state.point`, then stop, backtrack or advance."""
        value, gradient = stage.compute_value_and_gradient(state.point)
        gradient, is_finite = stage.compute_subgradient(state.point, gradient), jnp.isfinite(value)
        gradient = jax.tree.map(_add_barrier, gradient)
        is_check = is_finite & (state.steps > 0) & (state.steps % self.check_every == 0)
        change = abs(value - state.checked_value)
        status = select_status(
            (is_check & (change <= self.rtol * abs(state.checked_value)), Status.CONVERGED),
            (~is_finite & ((state.steps == 0) | (self.backtracks == 0)), Status.DIVERGED),
            (~is_finite & (state.rate <= _MIN_RATE), Status.DIVERGED),
        )
        advances = is_finite & (status == Status.RUNNING)

        def update_ema(decay: Array, old: Array, new: Array) -> Array:
            return jnp.where(advances, decay * old + (1 - decay) * new, old)

        # Backtracking leaves the moments unchanged, so they give the previous direction again.
        mean = jax.tree.map(lambda m, g: update_ema(self.beta1, m, g), state.mean, gradient)
        mean_square = jax.tree.map(
            lambda v, g: update_ema(self.beta2, v, g * g), state.mean_square, gradient
        )
        steps = state.steps + advances
        rate = jnp.where(is_finite, state.rate, state.rate / 2)
        signed_rate = jnp.where(status == Status.RUNNING, jnp.where(is_finite, -rate, rate), 0)

        count = jnp.maximum(steps, 1).astype(rate.dtype)
        gain, correction = signed_rate / (1 - self.beta1**count), 1 / (1 - self.beta2**count)
        point = jax.tree.map(
            lambda x, m, v: x + gain * m / (jnp.sqrt(correction * v) + _EPSILON),
            *(state.point, mean, mean_square),
        )
        checked_value = jnp.where(is_check, value, state.checked_value)
        return _AdamState(point, steps, mean, mean_square, rate, checked_value, status)

    def done(self, stage: Stage, state: _AdamState) -> Array:
        return select_status(
            (state.status != Status.RUNNING, state.status),
            (state.steps >= self.steps, Status.BUDGET_SPENT),
        )
