"""Interleaved timing of several functions, and running a peer on all cores."""

import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jaxdag.benchmarking.hardware import time_call
from jaxdag.engine.devices import count_cores


def time_interleaved(functions, rounds):
    """Time each of `functions` in round-robin order, so that machine load affects all equally."""
    best = {contender: time_call(function, 1) for contender, function in functions.items()}
    for _ in range(rounds):
        for contender, function in functions.items():
            start_time = time.perf_counter()
            function()
            best[contender] = best[contender]._replace(
                warm=min(best[contender].warm, time.perf_counter() - start_time)
            )
    return best


def map_blocks(function, arrays, block_size, threads=None):
    """Apply a jitted function to blocks of rows on all cores, in float64."""

    def apply_to_block(offset):
        with jax.enable_x64(True):
            return np.asarray(function(*(array[offset : offset + block_size] for array in arrays)))

    with ThreadPoolExecutor(threads or count_cores()) as pool:
        return np.concatenate(list(pool.map(apply_to_block, range(0, len(arrays[0]), block_size))))
