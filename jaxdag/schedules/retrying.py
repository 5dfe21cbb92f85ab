"""DAGMA's schedule, which retries a stage when a run leaves log-det's domain."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jaxdag.core import tree_linalg
from jaxdag.core.outcome import Status
from jaxdag.core.tree_linalg import Point
from jaxdag.methods.guarded_adam import GuardedAdam
from jaxdag.methods.stateful_schedule import Review, Steering
from jaxdag.problems.base import Stage
from jaxdag.tracing.traced_function import replace_fields

_S_INCREMENT = 0.1
_MIN_BACKTRACKING_S = 0.9 + 1e-6  # With this margin, 0.8 + 0.1 does not exceed it by rounding.
_MAX_RETRIES = 50  # After 50 halvings the rate is too small to change the point.


class Retrying(Steering):
    """Retries a stage that leaves the domain, with half the rate and s larger by 0.1.

    Its method is a `GuardedAdam`, which backtracks from such a step only where s > 0.9.
    `memory` is the retry count of the current stage.
    """

    REPEATS: ClassVar[bool] = True

    def init(self, stage: Stage, point: Point) -> Array:
        return jnp.zeros((), tree_linalg.get_dtype(point))

    def adjust[M](self, memory: Array, stage: Stage, method: M) -> tuple[Stage, M]:
        if not isinstance(method, GuardedAdam):
            raise ValueError(
                f"DAGMA's schedule needs a GuardedAdam; for {type(method).__name__}, give "
                "the learner plain values of mu"
            )
        s = stage.problem.s + _S_INCREMENT * memory  # type: ignore[attr-defined]
        backtracks = (s > _MIN_BACKTRACKING_S).astype(jnp.int32)
        step_size = method.step_size * 0.5**memory
        method = replace_fields(method, step_size=step_size, backtracks=backtracks)
        return stage._replace(problem=replace_fields(stage.problem, s=s)), method

    def review(self, memory: Array, stage: Stage, end: Point, status: Array) -> Review:
        again = (status == Status.DIVERGED) & (memory < _MAX_RETRIES)
        return Review(jnp.where(again, memory + 1, 0), again, undo=again)
