"""Compile a sweep's programs in parallel before its first run.

Tracing and part of compilation are single-threaded. So several threads evaluate the programs on
abstract shapes, and each compiles those that it reaches first.
"""

import collections

import jax
import numpy as np

from jaxdag.engine.chunks import run_chunk
from jaxdag.engine.devices import Workers
from jaxdag.engine.executables import compile_only
from jaxdag.sweeps.chunk_runner import ChunkRange, ChunkRunner
from jaxdag.tracing.compilation import MAX_CACHED_PROGRAMS

_MAX_THREADS = 3  # for the programs that draw, solve and label the runs
_compiled_keys: collections.deque[object] = collections.deque(maxlen=MAX_CACHED_PROGRAMS)
"""The cache keys of recent sweeps. Precompiling one again would only slow a small sweep."""


def precompile_programs(runner: ChunkRunner, workers: Workers) -> None:
    key = runner.plan, jax.tree.structure(runner.specification.template)
    # Only the engine's solver accepts shapes in place of arrays.
    is_supported = workers.backend.PRECOMPILES and runner.solver is run_chunk
    if workers.threads == 1 or not is_supported or key in _compiled_keys:
        return

    def compile_on_thread(_: int) -> None:
        with compile_only():
            runner.compile_programs(ChunkRange(np.zeros(1, int), 0, 1))

    list(workers.map(compile_on_thread, range(min(workers.threads, _MAX_THREADS))))
    _compiled_keys.append(key)
