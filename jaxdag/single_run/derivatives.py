"""One stage of one run, with a derivative that works in forward and in reverse mode.

Undifferentiated, a stage is a plain while loop. Its derivative is taken in one of three ways:

- with no budget, implicitly, from grad g = 0 at its final point;
- with a budget and few differentiated scalars, by propagating its Jacobian through the steps;
- with a budget and many, by recomputing the steps from checkpoints.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxdag.core import tree_linalg
from jaxdag.core.outcome import Status
from jaxdag.core.tree_linalg import Point, select
from jaxdag.engine.cancellation import CancellationFlag
from jaxdag.engine.stages import Progress
from jaxdag.methods.base import Carry
from jaxdag.problems.base import Stage
from jaxdag.single_run import forward_mode, reverse_mode
from jaxdag.single_run.forward_mode import Inputs, Tangents
from jaxdag.single_run.reverse_mode import CheckpointTree

# Up to this count, one JVP per scalar costs less than recomputation and stores no residuals.
_MAX_FORWARD_SCALARS = 10


def _run_primal(inputs: Inputs, flag: CancellationFlag) -> Progress:
    task, progress, previous = inputs
    state, status = forward_mode.run_to_end(task, task.init_state(progress, previous), flag)
    return progress.with_stage_result(state, status)


@eqx.filter_custom_jvp
def run_stage(inputs: Inputs, flag: CancellationFlag, *, tree: CheckpointTree) -> Progress:
    """Run one stage. A failed run's derivative is zero. `tree` configures any checkpoints."""
    return _run_primal(inputs, flag)


@run_stage.def_jvp
def _differentiate_stage(
    primals: tuple[Inputs, CancellationFlag], all_tangents: Tangents, *, tree: CheckpointTree
) -> tuple[Progress, Progress]:
    (inputs, flag), (tangents, _) = primals, all_tangents
    task, progress, _ = inputs
    if task.method.max_iterations is None:
        end = _run_primal(inputs, flag)
        point, point_tangent = _differentiate_minimum((task.stage, end), (tangents[0].stage, None))
        carry_tangent = jax.tree.map(lambda _: None, end.carry)
        return end._replace(point=point), _make_progress_tangent(point_tangent, carry_tangent)

    if sum(leaf.size for leaf in jax.tree.leaves(tangents)) <= _MAX_FORWARD_SCALARS:
        state, status, push_forward = forward_mode.linearize(inputs, tangents, flag)
    else:
        state, status, push_forward = reverse_mode.linearize(inputs, tangents, tree, flag)
    end = progress.with_stage_result(state, status)
    return end, _make_progress_tangent(*_push_masked(end, push_forward, tangents))


def _make_progress_tangent(point: Point, carry: Carry) -> Progress:
    no_tangent: Any = None
    return Progress(point, no_tangent, no_tangent, carry)


def _push_masked[Result](
    end: Progress, push_forward: Callable[[Tangents], Result], tangents: Tangents
) -> Result:
    """Apply the linear map. As 0 * NaN is NaN, mask its input and its output, one for each mode."""

    def mask_failed(tree: PyTree[Array]) -> PyTree[Array]:
        return jax.tree.map(lambda leaf: jnp.where(end.status < Status.DIVERGED, leaf, 0), tree)

    return mask_failed(push_forward(mask_failed(tangents)))


def stop_gradient_if_failed(end: Progress, tree: PyTree[Array]) -> PyTree[Array]:
    """Return `tree` with a zero derivative, never NaN, if the run has failed."""
    return select(end.status < Status.DIVERGED, tree, jax.lax.stop_gradient(tree))


@eqx.filter_custom_jvp
def as_stationary(stage: Stage, end: Progress) -> Point:
    """Return `end.point`, differentiated implicitly from grad g = 0: dz = -H^-1 d(grad g)."""
    return end.point


def _differentiate_minimum(
    primals: tuple[Stage, Progress], all_tangents: Tangents
) -> tuple[Point, Point]:
    (stage, end), (tangents, _) = primals, all_tangents
    point = as_stationary(stage, end)  # Unlike `end.point`, it has correct second derivatives.
    if not jax.tree.leaves(tangents):
        return point, jax.tree.map(jnp.zeros_like, point)

    residual = _make_residual(stage, point)

    def push_forward(tangents: Tangents) -> Point:
        _, rhs = eqx.filter_jvp(lambda stage: residual(stage, point), (stage,), (tangents,))
        stage.problem.validate_hessian_size()
        jacobian = tree_linalg.compute_jacobian(lambda point: residual(stage, point), point)
        return tree_linalg.scale(-1, jacobian.make_solver()(rhs))

    return point, _push_masked(end, push_forward, tangents)


def _make_residual(stage: Stage, end: Point) -> Callable[[Stage, Point], Point]:
    """Return a smooth function that is zero at the minimum `end` and at those of nearby stages.

    It is the gradient of g, except that a coordinate which L1 fixes at zero maps to itself.
    """
    weight = stage.l1_weight
    if weight is None:
        return Stage.gradient

    def is_fixed_at_zero(coordinate: Array, gradient: Array) -> Array:
        # Some methods only approach zero. There the gradient is smaller than the L1 weight.
        slack = weight - abs(gradient)
        return (slack > 0) & (weight * abs(coordinate) < slack * stage.length(end) / 100)

    zero_mask = jax.tree.map(is_fixed_at_zero, end, stage.gradient(end))

    def compute_residual(stage: Stage, point: Point) -> Point:
        subgradient = stage.compute_subgradient(point, stage.gradient(point))
        return jax.tree.map(jnp.where, zero_mask, point, subgradient)

    return compute_residual


as_stationary.def_jvp(_differentiate_minimum)
