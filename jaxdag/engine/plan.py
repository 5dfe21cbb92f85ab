"""The sizes of blocks and chunks, and the `Backend` that chooses and executes them.

A *lane* is one run's index in arrays that are stepped together. A *block* is such a set of lanes.
A *chunk* is the runs that one call of the compiled program takes; they queue for lanes.
"""

import abc
import contextlib
import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import jax
import numpy as np

from jaxdag.core import validation
from jaxdag.engine.cancellation import CancellationFlag
from jaxdag.engine.job import Job
from jaxdag.engine.kernels import Block
from jaxdag.engine.stepping import ExitCondition, LoopState, step_until
from jaxdag.methods.base import Method, State
from jaxdag.problems.solution import Solution

VECTOR_LANES = 8  # The lanes of one vector register.
MIN_FILLS = 4  # The runs per lane in a chunk that is limited by memory.
_STEPS_TO_TOLERANCE = 20_000  # The assumed step count of a stage without a fixed `steps`.
# From this width, steps are so cheap that loop overhead and cache conflicts become significant.
WIDE_BLOCK_LANES = 256
# Arrays a multiple of 4 KiB apart evict each other from the L1 cache, so the width of a wide
# block is an odd multiple of this.
_CACHE_STAGGER = 32
# The last runs of a stage move to a block this many times narrower, so one hard run costs little.
_NARROWING_FACTOR = 32
# The fast path processes this many wide blocks at once, to amortise its loop overhead.
_FAST_PATH_BLOCKS = 4


class Workload(NamedTuple):
    """The size of a job, which determines how much compilation time is worthwhile."""

    runs: float = math.inf
    threads: int = 1
    steps: float = math.inf
    """The step count of one run, over all its stages."""

    @classmethod
    def from_method(cls, runs: float, threads: int, method: Method, stages: int) -> Workload:
        stages *= 1 if method.steering is None else method.steering.EXPECTED_ATTEMPTS
        steps = getattr(method, "steps", None)
        if not (isinstance(steps, int | np.ndarray) and np.size(steps)):
            steps = _STEPS_TO_TOLERANCE
        total = stages * float(np.mean(steps))
        if (warm_start := method.warm_start) is not None:
            total += cls.from_method(runs, threads, warm_start.method, warm_start.stage_count).steps
        return cls(runs, threads, total)


class Plan(NamedTuple):
    """Everything about a chunk that is fixed when its program is compiled."""

    capacity: int
    """The maximum run count of a chunk, a multiple of `width`."""
    width: int
    """The lanes in a block."""
    backend: Backend
    dtype: np.dtype
    keep_stages: bool = False
    may_unroll: bool = True
    interleaves: bool = False
    """Whether a step that is not unrolled has the lanes on the last axis of its arrays."""

    @property
    def narrow_width(self) -> int:
        """The lane count for a stage's last runs, a multiple of `VECTOR_LANES`. 0 disables it."""
        return self.width // _NARROWING_FACTOR // VECTOR_LANES * VECTOR_LANES

    @property
    def fast_path_width(self) -> int:
        """The run count that the fast path processes at once. It divides the capacity."""
        blocks = _FAST_PATH_BLOCKS if self.width >= WIDE_BLOCK_LANES else 1
        return self.width * math.gcd(self.capacity // self.width, blocks)


class Backend(abc.ABC):
    """Everything that depends on the kind of device. Instances are hashable and picklable."""

    PLATFORM: ClassVar[str]
    USES_HOST_MEMORY: ClassVar[bool]
    """Whether all threads allocate from the host's memory, where results need no transfer."""
    MAX_CHUNK_BYTES: ClassVar[float] = math.inf
    ESTIMATES_MEMORY: ClassVar[bool] = False
    """Whether a plan is first checked against an upper estimate, which needs no further trace."""
    REUSES_BUFFERS: ClassVar[bool] = False
    """Whether a program's results overwrite those of the thread's previous call."""
    PRECOMPILES: ClassVar[bool] = False
    """Whether a sweep compiles its programs concurrently before its first chunk."""
    MATMUL_PRECISION: ClassVar[str | None] = None
    SHARD_COORDINATES: ClassVar[int]
    """The total size of the points that `tune` differentiates in one call."""
    SCATTER_ADDRESSES: ClassVar[int]
    """A reduction by key is spread over this many accumulators, to avoid contention."""
    MAX_MASKED_BINS: ClassVar[int] = 0
    """Up to this many keys, a reduction by key uses one masked reduction per key instead."""

    @abc.abstractmethod
    def count_default_threads(self, device_count: int, core_count: int) -> int: ...

    @abc.abstractmethod
    def get_bytes_per_thread(self, devices: Sequence[jax.Device], thread_count: int) -> int:
        """Return the free memory per thread."""

    @abc.abstractmethod
    def create_cancellation_flag(self, device: jax.Device) -> CancellationFlag:
        """Return the cancellation flag for one job's programs on `device`."""

    @abc.abstractmethod
    def create_plan(
        self, job: Job, dtype: np.dtype, workload: Workload, keep_stages: bool = False
    ) -> Plan:
        """Return the fastest plan, regardless of the free memory."""

    @abc.abstractmethod
    def get_compiler_options(self, plan: Plan | None = None) -> dict[str, object]: ...

    def use_for_tracing(self) -> contextlib.AbstractContextManager[object]:
        """Return the context in which to trace this back end's programs outside a worker thread."""
        return contextlib.nullcontext()

    def step_block(
        self, block: Block, plan: Plan, flag: CancellationFlag, until: ExitCondition
    ) -> LoopState[State]:
        """Step a block until the exit condition, with the method's block kernel if it has one."""
        kernel = block.task.method.get_block_kernel(self.PLATFORM)
        if kernel is None:
            return self.step_lanes(block, plan, flag, until)
        return step_until(lambda lanes: kernel(block.task.stage, *lanes), block[1:], flag, until)

    @abc.abstractmethod
    def step_lanes(
        self, block: Block, plan: Plan, flag: CancellationFlag, until: ExitCondition
    ) -> LoopState[State]:
        """Apply `Method.step` to every lane until the exit condition, with the fastest kernels."""

    @abc.abstractmethod
    def step_without_unrolling(
        self, block: Block, flag: CancellationFlag, until: ExitCondition
    ) -> LoopState[State]:
        """Do what `step_lanes` does, without a plan and without transforming the step's jaxpr."""

    def count_transferred_rows(self, plan: Plan, run_count: int) -> int:
        """Return how many rows of a chunk of `run_count` runs the host sends and receives."""
        return plan.capacity

    def pad_chunk(self, chunk: Job, ndims: Job, plan: Plan, run_count: int) -> Job:
        """Extend the transferred rows to `plan.capacity`. `ndims` are the unbatched ndims."""
        return chunk

    def trim_solution(self, solution: Solution, plan: Plan, run_count: int) -> Solution:
        """Return the transferred rows of a chunk's solution."""
        return solution


def choose_chunk_size(runs: int, plan: Plan, threads: int, limit: int | None) -> int:
    """Return a size, at least one block, that gives each thread equally many equal chunks."""
    max_size = plan.capacity
    if limit is not None:
        max_size = min(max_size, validation.validate_count(limit, "chunk_size", 1, 2**62))
    chunk_count = threads * max(1, math.ceil(runs / (max_size * threads)))
    return min(max_size, max(plan.width, math.ceil(runs / chunk_count)))


def floor_power_of_two(count: float) -> int:
    return 2 ** max(0, math.floor(math.log2(count)))


def stagger_width(lanes: int) -> int:
    """Return the smallest width of at least `lanes` whose arrays have no cache conflicts."""
    padding = (_CACHE_STAGGER - lanes) % (2 * _CACHE_STAGGER)
    return lanes if lanes < WIDE_BLOCK_LANES else lanes + padding
