"""The CPU back end."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree, PyTreeDef

from jaxdag.engine import kernels
from jaxdag.engine.cancellation import CancellationFlag
from jaxdag.engine.cpu.interleaving import call_interleaved, move_lanes_first, move_lanes_last
from jaxdag.engine.cpu.plan import make_plan
from jaxdag.engine.cpu.segments import MAX_KERNEL_OPERANDS, split_program
from jaxdag.engine.cpu.unchecked_steps import can_run_unchecked, run_unchecked_steps
from jaxdag.engine.cpu.unrolling import ScalarProgram, unroll
from jaxdag.engine.job import Job
from jaxdag.engine.kernels import Block
from jaxdag.engine.lane_fusion import fuse_lanes, get_lane_shapes, vmap_lanes
from jaxdag.engine.memory import get_free_host_bytes
from jaxdag.engine.plan import WIDE_BLOCK_LANES, Backend, Plan, Workload
from jaxdag.engine.stepping import ExitCondition, LoopState, step_until
from jaxdag.methods.base import State

_KERNEL_OPERATIONS = 300  # Cheap steps are repeated inside a kernel up to this size.
# A step on arrays is unrolled up to this size, which takes up to 20 s to compile.
_MAX_UNROLLED_OPERATIONS, _MAX_UNROLLED_ELEMENTS = 8000, 800


@dataclasses.dataclass(frozen=True)
class CpuBackend(Backend):
    """One chunk per core, in blocks that fit in its cache."""

    PLATFORM = "cpu"
    USES_HOST_MEMORY = ESTIMATES_MEMORY = REUSES_BUFFERS = PRECOMPILES = True
    # A thread gains nothing from a larger chunk. A constant also keeps the plan, and with it the
    # rounding of the results, independent of the machine unless memory is scarce.
    MAX_CHUNK_BYTES = 2**30
    SHARD_COORDINATES, SCATTER_ADDRESSES = 400, 2**9

    def count_default_threads(self, device_count: int, core_count: int) -> int:
        return max(core_count, device_count)

    def get_bytes_per_thread(self, devices: Sequence[jax.Device], thread_count: int) -> int:
        return get_free_host_bytes() // thread_count

    def create_cancellation_flag(self, device: jax.Device) -> CancellationFlag:
        return CancellationFlag.for_device(device)

    def create_plan(
        self, job: Job, dtype: np.dtype, workload: Workload, keep_stages: bool = False
    ) -> Plan:
        return make_plan(self, job, dtype, workload, keep_stages)

    def get_compiler_options(self, plan: Plan | None = None) -> dict[str, object]:
        options: dict[str, object] = {
            "xla_cpu_prefer_vector_width": 512,
            # Each core has its own chunk; XLA's threads would only evict a block from its cache.
            "xla_cpu_multi_thread_eigen": False,
            "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
        }
        if plan is not None and plan.interleaves and not plan.may_unroll:
            # At level 3, LLVM unrolls a loop over so few lanes and leaves it scalar.
            options["xla_backend_optimization_level"] = 2
        return options

    def use_for_tracing(self) -> contextlib.AbstractContextManager[object]:
        return jax.default_device(jax.local_devices(backend="cpu")[0])

    def step_lanes(
        self, block: Block, plan: Plan, flag: CancellationFlag, until: ExitCondition
    ) -> LoopState[State]:
        leaves, structure = jax.tree.flatten(get_lane_shapes(block))
        is_small = sum(leaf.size for leaf in leaves) <= _MAX_UNROLLED_ELEMENTS
        if plan.may_unroll and is_small and kernels.count_step_operations(block) is None:
            program = _unroll_step(structure, *leaves)
            if program is not None:
                return _step_unrolled(block, program, flag, until)
        # Classification may run a flow, which forms Hessians, under the same plan.
        if plan.interleaves and not block.task.method.FORMS_HESSIAN:
            return _step_interleaved(block, flag, until)
        return self.step_without_unrolling(block, flag, until)

    def step_without_unrolling(
        self, block: Block, flag: CancellationFlag, until: ExitCondition
    ) -> LoopState[State]:
        task, cost = block.task, kernels.count_step_operations(block)
        step_count = 1 if cost is None else max(1, _KERNEL_OPERATIONS // cost)
        step = kernels.build_block_step(task, fuse_lanes if cost else vmap_lanes, step_count)
        # A step of many kernels is slow to compile, and copies are a small part of its time.
        iterate = step if cost is None else kernels.apply_twice(step)
        if step_count > 1 and len(block.status) >= WIDE_BLOCK_LANES and can_run_unchecked(task):
            return step_until(
                lambda x: iterate(run_unchecked_steps(task, x)), block[1:], flag, until
            )
        return step_until(iterate, block[1:], flag, until)


def _advance_once(lane: Block) -> LoopState[State]:
    return kernels.advance_lane(lane, 1)


def _step_interleaved(
    block: Block, flag: CancellationFlag, until: ExitCondition
) -> LoopState[State]:
    task, state, status = move_lanes_last(block)

    def step(lanes: LoopState[State]) -> LoopState[State]:
        return call_interleaved(_advance_once, Block(task, *lanes))

    return move_lanes_first(step_until(step, (state, status), flag, until))


@functools.lru_cache(maxsize=16)
def _unroll_step(structure: PyTreeDef, *leaves: jax.ShapeDtypeStruct) -> ScalarProgram | None:
    return unroll(_advance_once, jax.tree.unflatten(structure, leaves), _MAX_UNROLLED_OPERATIONS)


def _step_unrolled(
    block: Block, program: ScalarProgram, flag: CancellationFlag, until: ExitCondition
) -> LoopState[State]:
    """Step with the state stored as one array of lanes per element (a structure of arrays)."""
    width, segments = len(block.status), split_program(program)
    segment_kernels = [jax.jit(fuse_lanes(jax.jit(segment.evaluate))) for segment in segments]

    def split_elements(tree: PyTree[Array]) -> list[Array]:
        rows = [row for leaf in jax.tree.leaves(tree) for row in leaf.reshape(width, -1).T]
        # A few kernels copy the rows, where XLA would compile one for each slice.
        groups = itertools.batched(rows, MAX_KERNEL_OPERANDS, strict=False)
        return [row for group in groups for row in fuse_lanes(lambda lane: lane)(group)]

    task = split_elements(vmap_lanes(lambda lane: lane.task)(block))

    def step(lanes: LoopState[list[Array]]) -> LoopState[list[Array]]:
        values = dict(enumerate([*task, *lanes[0], lanes[1]]))
        for segment, kernel in zip(segments, segment_kernels, strict=True):
            results = kernel([values[index] for index in segment.inputs])
            values.update(zip(segment.outputs, results, strict=True))
        *state, status = (
            values[index] if index in values else jnp.full(width, program.constants[index])
            for index in program.outputs
        )
        return state, status

    initial = split_elements(block.state), block.status
    elements, status = step_until(kernels.apply_twice(step), initial, flag, until)
    rows = iter(elements)

    def join_elements(leaf: Array) -> Array:
        return jnp.stack([next(rows) for _ in range(leaf.size // width)]).T.reshape(leaf.shape)

    return jax.tree.map(join_elements, block.state), status
