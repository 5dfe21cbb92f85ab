"""A stage recomputed from checkpoints for reverse mode, in memory logarithmic in its length."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array

from jaxdag.core import validation
from jaxdag.core.outcome import Status
from jaxdag.core.tree_linalg import Point, select
from jaxdag.engine.cancellation import CancellationFlag
from jaxdag.engine.stages import StageTask
from jaxdag.engine.stepping import LoopState
from jaxdag.methods.base import Carry, Method, State, get_carry
from jaxdag.methods.warm_start import list_methods
from jaxdag.single_run.forward_mode import Inputs, Pushforward, Tangents

_BRANCH_COUNT = 32


class CheckpointTree(NamedTuple):
    """Scans of length 32, nested `depth` deep around a scan of `leaf_size` iterations.

    Each level stores 32 states and costs one more forward pass.
    """

    depth: int = 3
    leaf_size: int = _BRANCH_COUNT


def choose_checkpoint_tree(method: Method) -> CheckpointTree:
    """Return a tree that covers a stage's maximum iteration count, or a million if it is traced."""
    bounds = [m.max_iterations for m in list_methods(method) if m.max_iterations is not None]
    if not bounds or validation.is_traced(bounds):
        return CheckpointTree()
    max_iterations, depth = max(1, *map(np.max, bounds)), 1
    while _BRANCH_COUNT ** (depth + 1) < max_iterations:
        depth += 1
    leaf_count = math.ceil(max_iterations / _BRANCH_COUNT)
    return CheckpointTree(depth, math.ceil(max_iterations / leaf_count))


def linearize(
    inputs: Inputs, tangents: Tangents, tree: CheckpointTree, flag: CancellationFlag
) -> tuple[State, Array, Pushforward]:
    """Return the final state and status, and the linear map for the structure of `tangents`."""
    mask = jax.tree.map(lambda tangent: tangent is not None, tangents, is_leaf=_is_none)
    varying, fixed = eqx.partition(inputs, mask, is_leaf=_is_none)

    def run_stage(varying: Inputs) -> tuple[tuple[Point, Carry], LoopState[State]]:
        task, progress, previous = eqx.combine(varying, fixed)
        initial = task.init_state(progress, previous)
        state, status = _run_scans(tree, varying[0], fixed[0], initial, flag)
        return (state.point, get_carry(state)), (state, status)

    _, push_forward, (state, status) = jax.linearize(run_stage, varying, has_aux=True)
    return state, jax.numpy.where(status == Status.RUNNING, Status.UNFINISHED, status), push_forward


def _is_none(value: object) -> bool:
    return value is None


def _run_scans(
    tree: CheckpointTree,
    varying: StageTask,
    fixed: StageTask,
    carry: LoopState[State],
    flag: CancellationFlag,
) -> LoopState[State]:
    """Advance the task `eqx.combine(varying, fixed)`, skipping the segments after it finishes.

    Reverse mode does not support the while loop of `step_until`, so this uses nested scans.
    """

    def run_iteration(carry: LoopState[State]) -> LoopState[State]:
        # A finished run keeps stepping, possibly to NaN, which must not reach its derivatives.
        running, inputs = carry[1] == Status.RUNNING, (varying, carry[0])
        task, state = select(running, inputs, jax.lax.stop_gradient(inputs))
        return select(running, eqx.combine(task, fixed).advance(state, carry[1]), carry)

    def scan_level(depth: int, carry: LoopState[State]) -> LoopState[State]:
        def run_if_active(carry: LoopState[State]) -> LoopState[State]:
            active = (carry[1] == Status.RUNNING) & flag.should_continue(carry[0].steps)
            active = _reduce_any(active)
            return jax.lax.cond(active, lambda: scan_level(depth - 1, carry), lambda: carry)

        body = jax.checkpoint(run_if_active, prevent_cse=False) if depth else run_iteration
        length = _BRANCH_COUNT if depth else tree.leaf_size
        return jax.lax.scan(lambda carry, _: (body(carry), None), carry, length=length)[0]

    return scan_level(tree.depth, carry)


@jax.custom_batching.custom_vmap
def _reduce_any(predicate: Array) -> Array:
    """Reduce `predicate` over all `vmap` axes; if batched, `cond` would run both branches."""
    return predicate.any()


@_reduce_any.def_vmap
def _reduce_batch(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return _reduce_any(flags), False
