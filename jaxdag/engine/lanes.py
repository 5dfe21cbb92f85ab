"""One stage of a chunk of runs, on a block of lanes that is refilled as runs finish."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jaxdag.core.outcome import Status
from jaxdag.core.tree_linalg import Point, select
from jaxdag.engine.cancellation import CancellationFlag
from jaxdag.engine.kernels import Block, run_fast_path
from jaxdag.engine.lane_fusion import is_shared, vmap_lanes
from jaxdag.engine.plan import Plan
from jaxdag.engine.stages import Progress, StageTask
from jaxdag.engine.stepping import ExitCondition, LoopState
from jaxdag.methods.base import State, get_carry

# A refill costs about this many iterations, so it waits until that much lane time has been idle.
_REFILL_COST = 0.8


class _Queue(NamedTuple):
    """The runs that still need a lane. If `runs` is None, they are the first `length` runs."""

    length: Array
    runs: Array | None = None

    def get_run(self, position: Array, fill_value: int) -> Array:
        run = position if self.runs is None else _take_rows(self.runs, position, len(self.runs))
        return jnp.where(position < self.length, run, fill_value)


class _RefillState(NamedTuple):
    """A block between two refills."""

    run: Array
    """The run index in each lane. An empty lane has `plan.capacity`, which is out of range."""
    dequeued: Array
    """The number of runs that have left the queue."""
    lanes: LoopState[State]
    progress: Progress


class LaneDriver(NamedTuple):
    """The `Driver` for a chunk, whose rows after the first `runs` are padding.

    Every leaf of its arguments has a leading run axis, or is shared (see `to_shared_leaf`).
    """

    plan: Plan
    runs: Array
    flag: CancellationFlag

    def map_runs[Tree](self, function: Callable[..., Tree], *arguments: PyTree[Array]) -> Tree:
        return vmap_lanes(function)(*arguments)

    def minimise(self, task: StageTask, progress: Progress, previous: Point | None) -> Progress:
        plan, queue, controller = self.plan, _Queue(self.runs), task.stage.problem.step_controller
        if task.method.fast_path_step is not None and controller.knows_minima:
            queue, progress = self._apply_fast_path(task, progress)
        elif task.method.max_restarts:  # Most runs skip a restart, and `init_lanes` is expensive.
            pending = (jnp.arange(plan.capacity) < self.runs) & (progress.status < Status.DIVERGED)
            indices = jnp.flatnonzero(pending, size=plan.capacity).astype(jnp.int32)
            queue = _Queue(pending.sum(dtype=jnp.int32), indices)

        def init_lanes(run: Array, progress: Progress) -> LoopState[State]:
            inputs = _take_rows((task, progress, previous), run, plan.capacity)
            state, status = vmap_lanes(StageTask.init_state)(*inputs)
            return state, jnp.where(run < plan.capacity, status, Status.INVALID)

        def refill_and_step(block: _RefillState) -> _RefillState:
            run, dequeued, lanes, progress = block
            free = lanes[1] != Status.RUNNING
            rank = _cumsum_mask(free)
            next_run = queue.get_run(jnp.maximum(dequeued + rank - 1, 0), plan.capacity)
            run = jnp.where(free, next_run, run)
            dequeued += rank[-1]
            lanes = jax.vmap(select)(free, init_lanes(run, progress), lanes)
            condition = self._get_refill_condition(task, dequeued < queue.length)
            lanes = self._step_block(task, run, lanes, condition)
            return _RefillState(run, dequeued, lanes, _write_progress(progress, run, lanes))

        def has_queued_runs(block: _RefillState) -> Array:
            return (block.dequeued < queue.length) & self.flag.should_continue(block.dequeued)

        run = jnp.zeros(plan.width, jnp.int32)
        empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(init_lanes, run, progress))
        first = _RefillState(run, jnp.int32(0), empty, progress)
        last = jax.lax.while_loop(has_queued_runs, refill_and_step, first)
        return self._finish_last_runs(task, last) if plan.narrow_width else last.progress

    def _step_block(
        self, task: StageTask, run: Array, lanes: LoopState[State], condition: ExitCondition
    ) -> LoopState[State]:
        block = Block(_take_rows(task, run, self.plan.capacity), *lanes)
        return self.plan.backend.step_block(block, self.plan, self.flag, condition)

    def _get_refill_condition(self, task: StageTask, has_queued: Array) -> ExitCondition:
        """Exit when a refill is worth its cost or, with an empty queue, at `narrow_width` runs."""
        width, narrow = self.plan.width, self.plan.narrow_width
        if task.method.is_synchronous:
            # No run may join a running block. Counting iterations would add a ninth kernel to
            # each, and XLA uses a slower scheduler for more than eight.
            return ExitCondition(jnp.where(has_queued, 0, narrow), cost=lambda active: 0)
        budget = _REFILL_COST * width
        return ExitCondition(narrow, budget, lambda count: jnp.where(has_queued, width - count, 0))

    def _finish_last_runs(self, task: StageTask, block: _RefillState) -> Progress:
        """Move the active runs to the narrow block, and step them until they finish."""
        width, running = self.plan.width, block.lanes[1] == Status.RUNNING
        active = _enqueue(_Queue(jnp.int32(0), block.run), running, jnp.arange(width))
        lane = active.get_run(jnp.arange(self.plan.narrow_width), fill_value=width)
        run, lanes = _take_rows((block.run, block.lanes), lane, width)
        run = jnp.where(lane < width, run, self.plan.capacity)
        lanes = self._step_block(task, run, lanes, ExitCondition())
        return _write_progress(block.progress, run, lanes)

    def _apply_fast_path(self, task: StageTask, progress: Progress) -> tuple[_Queue, Progress]:
        """Apply the fast path to contiguous slices, without gathers, and queue unfinished runs."""
        width, capacity = self.plan.fast_path_width, self.plan.capacity

        def try_block(loop: tuple[Array, _Queue, Progress]) -> tuple[Array, _Queue, Progress]:
            index, queue, progress = loop
            offset = index * width
            run = offset + jnp.arange(width, dtype=jnp.int32)

            def read_rows(leaf: Array) -> Array:
                if is_shared(leaf, capacity):
                    return leaf
                return jax.lax.dynamic_slice_in_dim(leaf, offset, width)

            def write_rows(leaf: Array, rows: Array) -> Array:
                return jax.lax.dynamic_update_slice_in_dim(leaf, rows, offset, 0)

            after, pending = run_fast_path(*jax.tree.map(read_rows, (task, progress)))
            pending &= run < self.runs
            queue = jax.lax.cond(
                pending.any(), lambda: _enqueue(queue, pending, run), lambda: queue
            )
            return index + 1, queue, jax.tree.map(write_rows, progress, after)

        def has_blocks_left(loop: tuple[Array, _Queue, Progress]) -> Array:
            return (loop[0] * width < self.runs) & self.flag.should_continue(loop[0])

        queue = _Queue(jnp.int32(0), jnp.zeros(capacity, jnp.int32))
        return jax.lax.while_loop(has_blocks_left, try_block, (jnp.int32(0), queue, progress))[1:]


def _take_rows[Tree](tree: Tree, rows: Array, length: int) -> Tree:
    """Gather `rows` from the leaves of this `length`. An index out of range reads the last row."""
    rows = jnp.minimum(rows, length - 1)

    def take_leaf_rows(leaf: Array) -> Array:
        if is_shared(leaf, length):
            return leaf
        return leaf.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return jax.tree.map(take_leaf_rows, tree)


def _cumsum_mask(flags: Array) -> Array:
    """Return `cumsum(flags)` by population counts, which XLA runs seven times faster."""
    bits = jnp.arange(min(32, len(flags)), dtype=jnp.uint32)[None]
    groups = flags.reshape(-1, bits.size).astype(jnp.uint32)
    words = (groups << bits).sum(axis=1, dtype=jnp.uint32, keepdims=True)
    totals = jax.lax.population_count(words)
    within = jax.lax.population_count(words << (31 - bits))
    return (jnp.cumsum(totals, axis=0) - totals + within).ravel().astype(jnp.int32)


# Both functions below write every lane, because skipping some would be an unpredictable branch.
_SCATTER_OPTIONS: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}


def _enqueue(queue: _Queue, mask: Array, runs: Array) -> _Queue:
    """Append the runs where `mask` is true. The others are written past the queue's new length."""
    assert queue.runs is not None
    rank, lane = _cumsum_mask(mask), jnp.arange(len(mask), dtype=jnp.int32)
    position = queue.length + jnp.where(mask, rank - 1, rank[-1] + lane - rank)
    extended = queue.runs.at[position].set(runs.astype(jnp.int32), **_SCATTER_OPTIONS)
    return _Queue(queue.length + rank[-1], extended)


def _write_progress(progress: Progress, run: Array, lanes: LoopState[State]) -> Progress:
    """Write each lane to its run's row. A run's step count is added only once it has finished."""
    state, status = lanes
    steps = jnp.where(status == Status.RUNNING, 0, state.steps)
    point, status, carry = jax.tree.map(
        lambda rows, values: rows.at[run].set(values, **_SCATTER_OPTIONS),
        (progress.point, progress.status, progress.carry),
        (state.point, status, get_carry(state)),
    )
    return Progress(point, status, progress.steps.at[run].add(steps, **_SCATTER_OPTIONS), carry)
