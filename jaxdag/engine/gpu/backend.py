"""The GPU back end."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxdag.core.outcome import Outcome, Status
from jaxdag.core.tree_linalg import select, zeros_like
from jaxdag.engine import kernels
from jaxdag.engine.cancellation import NEVER_CANCELLED, CancellationFlag
from jaxdag.engine.gpu.config import GpuConfig, get_gpu_config
from jaxdag.engine.gpu.fused_loop import repeat_in_kernel
from jaxdag.engine.job import Job
from jaxdag.engine.kernels import Block
from jaxdag.engine.lane_fusion import vmap_lanes
from jaxdag.engine.memory import get_free_device_bytes
from jaxdag.engine.plan import MIN_FILLS, Backend, Plan, Workload, floor_power_of_two
from jaxdag.engine.stages import StageTask
from jaxdag.engine.stepping import ExitCondition, LoopState, step_until, step_until_with_fused_test
from jaxdag.methods.base import State
from jaxdag.problems.solution import Solution

THREADS_PER_GPU = 2  # One keeps the GPU busy while the other runs host code.
_KERNEL_OPERATIONS = 1200  # Without a plan, cheap steps are repeated in a kernel up to this size.
# A chunk has this many runs per lane, to amortise the end of each stage, when most lanes are idle.
# `MIN_FILLS` suffices for the longer runs on more than two coordinates.
_FILLS = 8
# A step on arrays is about a hundred kernel launches, whose cost a wider block amortises.
_ARRAY_WIDENING = 4
# Each capacity needs a compilation, so a small job's capacity is a power of this base.
_CAPACITY_BASE = 4
# A chunk has at least this many coordinates, which take a GPU little longer than one.
_MIN_COORDINATES = 2**17


@dataclasses.dataclass(frozen=True)
class GpuBackend(Backend):
    """Blocks as wide as the device, stepped with few kernel launches."""

    config: GpuConfig = dataclasses.field(default_factory=get_gpu_config)

    PLATFORM = "gpu"
    USES_HOST_MEMORY = False
    MATMUL_PRECISION = "highest"  # The default multiplies float32 matrices with 10 bits.
    SHARD_COORDINATES, SCATTER_ADDRESSES, MAX_MASKED_BINS = 2**16, 2**18, len(Outcome)

    def count_default_threads(self, device_count: int, core_count: int) -> int:
        return THREADS_PER_GPU * device_count

    def get_bytes_per_thread(self, devices: Sequence[jax.Device], thread_count: int) -> int:
        return min(map(get_free_device_bytes, devices)) // math.ceil(thread_count / len(devices))

    def create_cancellation_flag(self, device: jax.Device) -> CancellationFlag:
        return NEVER_CANCELLED  # The host cannot write to device memory.

    def create_plan(
        self, job: Job, dtype: np.dtype, workload: Workload, keep_stages: bool = False
    ) -> Plan:
        """Choose powers of two: a width that saturates the device, a capacity that fits the job."""
        coordinates = max(2, math.prod(job.problem.shape))
        block_bytes = self.config.block_bytes * (1 if coordinates == 2 else _ARRAY_WIDENING)
        width = floor_power_of_two(block_bytes / (coordinates * dtype.itemsize))
        capacity = width * (_FILLS if coordinates == 2 else MIN_FILLS)
        runs = max(workload.runs / workload.threads, _MIN_COORDINATES / coordinates)
        if runs < capacity:
            capacity = min(capacity, _CAPACITY_BASE ** math.ceil(math.log(runs, _CAPACITY_BASE)))
        return Plan(capacity, min(width, capacity), self, dtype, keep_stages)

    def get_compiler_options(self, plan: Plan | None = None) -> dict[str, object]:
        if plan is None or not self.config.cuda_graphs:
            return {}
        return {"xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CONDITIONAL,WHILE"}

    def step_block(
        self, block: Block, plan: Plan, flag: CancellationFlag, until: ExitCondition
    ) -> LoopState[State]:
        with jax.named_scope("stepping"):
            return super().step_block(block, plan, flag, until)

    def step_lanes(
        self, block: Block, plan: Plan, flag: CancellationFlag, until: ExitCondition
    ) -> LoopState[State]:
        """Use three launches per iteration for a scalar step: one to step, two to count lanes."""
        cost, initial = kernels.count_step_operations(block), (block.state, block.status)

        def step(task: StageTask, lanes: LoopState[State]) -> LoopState[State]:
            return kernels.advance_lane(Block(task, *lanes), 1)

        if cost is None:
            return step_until(functools.partial(vmap_lanes(step), block.task), initial, flag, until)

        step_count = max(1, self.config.operations // cost)

        def iterate(lanes: LoopState[State]) -> LoopState[State]:
            state, status = repeat_in_kernel(step, step_count, block.task, lanes)
            # That kernel cannot overwrite its arguments, so XLA would launch a copy per array.
            # This condition always holds. The select moves the copies into the counting kernel.
            return select(status >= Status.RUNNING, (state, status), zeros_like(lanes))

        return step_until_with_fused_test(iterate, initial, until)

    def step_without_unrolling(
        self, block: Block, flag: CancellationFlag, until: ExitCondition
    ) -> LoopState[State]:
        cost = kernels.count_step_operations(block)
        step_count = 1 if cost is None else max(1, _KERNEL_OPERATIONS // cost)
        step = kernels.build_block_step(block.task, vmap_lanes, step_count)
        return step_until(kernels.apply_twice(step), block[1:], flag, until)

    def count_transferred_rows(self, plan: Plan, run_count: int) -> int:
        """Round `run_count` up to a power of two, because each row count compiles two programs."""
        return 2 ** max(0, run_count - 1).bit_length()

    def pad_chunk(self, chunk: Job, ndims: Job, plan: Plan, run_count: int) -> Job:
        def pad_leaf(leaf: jax.Array, ndim: int) -> jax.Array:
            return _pad_rows(leaf, plan.capacity) if jnp.ndim(leaf) > ndim else leaf

        is_full = self.count_transferred_rows(plan, run_count) >= plan.capacity
        return chunk if is_full else jax.tree.map(pad_leaf, chunk, ndims)

    def trim_solution(self, solution: Solution, plan: Plan, run_count: int) -> Solution:
        row_count = self.count_transferred_rows(plan, run_count)
        return _take_first_rows(solution, row_count) if row_count < plan.capacity else solution


# Padding is added and removed on the device, so that it is never transferred.
@functools.partial(jax.jit, static_argnums=1)
def _pad_rows(rows: jax.Array, capacity: int) -> jax.Array:
    return jnp.zeros((capacity, *rows.shape[1:]), rows.dtype).at[: len(rows)].set(rows)


@functools.partial(jax.jit, static_argnums=1)
def _take_first_rows(solution: Solution, row_count: int) -> Solution:
    return jax.tree.map(lambda leaf: leaf[:row_count], solution)
