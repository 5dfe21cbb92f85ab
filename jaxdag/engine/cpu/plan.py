"""The plan on a CPU: blocks that fit in a core's cache, and kernels worth their compile time."""

import math

import jax
import numpy as np

from jaxdag.engine.job import Job
from jaxdag.engine.plan import (
    VECTOR_LANES,
    Backend,
    Plan,
    Workload,
    floor_power_of_two,
    stagger_width,
)
from jaxdag.methods.warm_start import list_methods

# A block's points have about this many coordinates, which stay in a core's cache.
_BLOCK_COORDINATES = 2**10
# Synchronous lanes share their clock, which a kernel computes once per call. A block that is this
# many times wider amortises that cost.
_SYNCHRONOUS_WIDENING = 4
# A step on points of up to this size may be unrolled into kernels with hundreds of arguments.
# Calling one is slow, so its block has at least this many lanes.
_UNROLLED_COORDINATES, _UNROLLED_WIDTH = 100, 160
# Above this size, the step on a matrix is seldom short enough to unroll.
_UNROLLED_MATRIX = 81
# A step on points this small is always unrolled, and its program serves any number of runs.
_SMALL_COORDINATES = 16
# On larger points, unrolling takes seconds, which this many steps per coordinate amortise.
_STEPS_TO_UNROLL = 10**5
# A step that is not unrolled amortises its kernel calls over this many coordinates.
_ARRAY_BLOCK_COORDINATES, _ARRAY_WIDTH = 2**14, 64
# Matrices of up to this size are interleaved. LLVM leaves a loop over fewer lanes scalar.
_INTERLEAVED_COORDINATES, _INTERLEAVED_WIDTH = 900, 16
# With fewer runs, or with shorter chunks, too many of those lanes would be idle.
_INTERLEAVED_RUNS, _INTERLEAVED_FILLS = 64, 32
# Runs of this many steps justify a dedicated program, whose block they fill exactly.
_MANY_STEPS = 20_000
# Each of its lanes takes this many runs, unless the block would then have too few coordinates.
_RUNS_PER_LANE, _MIN_BLOCK_COORDINATES = 8, 1600
_WORD_LANES = 32  # Lanes are counted as bits, so a wider block must be a multiple of this.
# A chunk has this many runs per lane, to amortise the end of each stage, when most lanes are idle.
# With the fast path, runs are so short that more of them are needed to amortise the call too.
_FILLS, _FAST_PATH_FILLS = 16, 200
# A chunk's runs store or read at most this many elements of one kind, which bounds its memory.
_MAX_CHUNK_ELEMENTS = 2**21


def make_plan(
    backend: Backend, job: Job, dtype: np.dtype, workload: Workload, keep_stages: bool
) -> Plan:
    coordinates = max(2, math.prod(job.problem.shape))
    max_runs = max(1, _MAX_CHUNK_ELEMENTS // _count_run_elements(job, coordinates, keep_stages))

    def choose_width(block_coordinates: int, min_width: int = VECTOR_LANES) -> int:
        return floor_power_of_two(min(max_runs, max(min_width, block_coordinates // coordinates)))

    methods = list_methods(job.method)
    forms_hessian = any(method.FORMS_HESSIAN for method in methods)
    unrolls = not forms_hessian and _should_unroll(coordinates, workload)
    interleaves = max_runs >= _INTERLEAVED_WIDTH and not forms_hessian
    interleaves = interleaves and _should_interleave(job, workload)
    unrolls &= not (interleaves and coordinates > _UNROLLED_MATRIX)
    too_large = coordinates > _SMALL_COORDINATES and not unrolls
    on_arrays = coordinates > 2 and (too_large or not all(method.UNROLLS for method in methods))
    interleaves &= on_arrays or coordinates > _SMALL_COORDINATES
    if on_arrays and interleaves:
        width, fills = _INTERLEAVED_WIDTH, _INTERLEAVED_FILLS
    elif on_arrays:
        if forms_hessian:  # Each lane is slow, and saturates the vector registers by itself.
            width = choose_width(_BLOCK_COORDINATES, min_width=1)
        else:
            width = min(_ARRAY_WIDTH, choose_width(_ARRAY_BLOCK_COORDINATES, min_width=2))
        width = _reduce_width(width, coordinates, workload)
        fills = min(_FILLS, _RUNS_PER_LANE * width)  # A narrow block has few lanes to leave idle.
    else:
        widening = _SYNCHRONOUS_WIDENING if coordinates == 2 and job.method.is_synchronous else 1
        width = stagger_width(choose_width(_BLOCK_COORDINATES * widening))
        if unrolls and coordinates > 2 and max_runs >= _UNROLLED_WIDTH:
            width = max(width, _UNROLLED_WIDTH)
        knows_minima = job.problem.step_controller.knows_minima
        fills = _FAST_PATH_FILLS // widening if knows_minima else _FILLS
    fills = min(fills, max(1, max_runs // width))
    return Plan(width * fills, width, backend, dtype, keep_stages, not on_arrays, interleaves)


def _should_unroll(coordinates: int, workload: Workload) -> bool:
    if coordinates <= _SMALL_COORDINATES:
        return True
    fills_block = workload.runs >= _UNROLLED_WIDTH * workload.threads
    is_long = workload.runs * workload.steps >= _STEPS_TO_UNROLL * coordinates
    return coordinates <= _UNROLLED_COORDINATES and fills_block and is_long


def _should_interleave(job: Job, workload: Workload) -> bool:
    """Exclude problems with large arrays, for which XLA's matrix products are faster."""
    shape, max_size = job.problem.shape, max(_list_leaf_sizes(job), default=0)
    is_small = len(shape) == 2 and max(math.prod(shape), max_size) <= _INTERLEAVED_COORDINATES
    return is_small and workload.runs >= _INTERLEAVED_RUNS


def _reduce_width(width: int, coordinates: int, workload: Workload) -> int:
    """Reduce `width` for a few long runs, since an idle lane costs as much as an active one.

    Runs differ in length, so each lane should process several of them in sequence.
    """
    if workload.steps < _MANY_STEPS or workload.runs >= _RUNS_PER_LANE * width * workload.threads:
        return width
    per_thread = max(1, math.ceil(workload.runs / workload.threads))
    min_width = max(1, _MIN_BLOCK_COORDINATES // coordinates)
    target_width = min(_WORD_LANES, width, max(min_width, per_thread // _RUNS_PER_LANE))
    return math.ceil(per_thread / math.ceil(per_thread / target_width))


def _list_leaf_sizes(job: Job) -> list[int]:
    """Return the size of each of the problem's arrays in one run."""

    def get_size(leaf: np.ndarray, ndim: int) -> int:
        return math.prod(np.shape(leaf)[np.ndim(leaf) - ndim :])

    return jax.tree.leaves(jax.tree.map(get_size, job.problem, job.get_unbatched_ndims().problem))


def _count_run_elements(job: Job, coordinates: int, keep_stages: bool) -> int:
    """Include the problem's shared arrays, since each run creates intermediates of their size."""
    leaves = jax.tree.leaves((job.schedule, job.method))
    per_run_and_stage = any(np.ndim(leaf) == 2 and leaf.shape[1] > 1 for leaf in leaves)
    per_stage = coordinates if keep_stages else int(per_run_and_stage)
    return max(coordinates, sum(_list_leaf_sizes(job)), job.stages * per_stage)
