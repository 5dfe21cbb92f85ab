"""Compilation of the programs that process a chunk, and reuse of their result buffers."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdag.core.progress import set_compiling
from jaxdag.engine.cancellation import get_cancellation_flag, raise_if_cancelled
from jaxdag.engine.plan import Plan
from jaxdag.tracing.compilation import jit

_JIT_LOCK = threading.Lock()
_tracing_locks: weakref.WeakValueDictionary[int, threading.Lock] = weakref.WeakValueDictionary()
"""One lock per job, because user code may start another job while it is being traced."""


class _ThreadState(threading.local):
    """The buffer pools and the compilation mode of one worker thread."""

    pool_id = 0
    is_compile_only = False
    has_traced = False
    """Whether this thread was the first to trace the current program."""

    def __init__(self) -> None:
        self.last_calls: dict[object, tuple[object, Callable[..., Any], list[jax.Array]]] = {}
        """By function and `pool_id`: the cancellation flag, the executable and the results."""


_thread = _ThreadState()


@contextlib.contextmanager
def use_buffer_pool(pool_id: int) -> Iterator[None]:
    """Select a pool, so that jobs that alternate on a thread keep their executables and buffers."""
    _thread.pool_id = pool_id
    try:
        yield
    finally:
        _thread.pool_id = 0


@contextlib.contextmanager
def compile_only() -> Iterator[None]:
    """Make compiled functions return the shapes of their results, without executing.

    The first thread to reach a program compiles it. The others continue to the next program.
    """
    _thread.is_compile_only = True
    try:
        yield
    finally:
        _thread.is_compile_only = False


def compile_function[Result](function: Callable[..., Result], plan: Plan) -> Callable[..., Result]:
    """Return `function(plan, ...)` compiled over the other arguments, for a worker thread.

    With `Backend.REUSES_BUFFERS`, each call overwrites the results of the thread's last call, so
    copy what must be kept. New arrays for each chunk would cost a third of a CPU sweep's time.
    """
    with _JIT_LOCK:  # Otherwise each thread could create and compile its own copy.
        jitted, donating = _jit_function(function, plan)
    reuses_buffers = plan.backend.REUSES_BUFFERS

    def call_function(*arguments: object) -> Result:
        raise_if_cancelled()
        try:
            return precompile(*arguments) if _thread.is_compile_only else execute(*arguments)
        finally:
            set_compiling(False)

    def precompile(*arguments: object) -> Result:
        _thread.has_traced = False
        with _get_tracing_lock():
            buffers = jax.tree.leaves(jitted.eval_shape(*arguments)) if reuses_buffers else []
            buffers = [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) for buffer in buffers]
            shapes = donating.eval_shape(buffers, *arguments)
        if _thread.has_traced:
            donating.compile(buffers, *arguments)
        return shapes

    def execute(*arguments: object) -> Result:
        if not reuses_buffers:
            return donating([], *arguments)
        key, flag = (function, _thread.pool_id), get_cancellation_flag()
        last_flag, executable, buffers = _thread.last_calls.pop(key, (None, donating, []))
        if last_flag is not flag:  # Both calls below traverse all arguments, so once per job.
            with _get_tracing_lock():
                shapes = jitted.eval_shape(*arguments)
            buffers = _reuse_or_allocate(buffers, jax.tree.leaves(shapes))
            executable = donating.compile(buffers, *arguments)
        results = executable(buffers, *arguments)
        _thread.last_calls[key] = flag, executable, jax.tree.leaves(results)
        return results

    return call_function


def _get_tracing_lock() -> threading.Lock:
    """Return the lock that keeps a job's threads from each tracing the same program."""
    return _tracing_locks.setdefault(id(get_cancellation_flag()), threading.Lock())


def _reuse_or_allocate(buffers: list[jax.Array], shapes: list[jax.ShapeDtypeStruct]) -> list[Any]:
    """Return an earlier job's `buffers` if they match `shapes`, and new arrays otherwise."""
    if [(x.shape, x.dtype) for x in buffers] == [(x.shape, x.dtype) for x in shapes]:
        return buffers
    return [np.empty(x.shape, x.dtype) for x in shapes]


@functools.cache
def _jit_function(function: Callable[..., object], plan: Plan) -> tuple[jit, jit]:
    """Return the jitted function, and a variant whose first argument is the donated buffers."""
    jitted = jit(functools.partial(function, plan))

    def call_reusing_buffers(buffers: object, *arguments: object) -> object:
        set_compiling(True)  # This body runs only when there is a program to compile.
        results = jitted(*arguments)
        _thread.has_traced = True
        raise_if_cancelled()  # Between tracing and compilation.
        # A weakly typed result, donated to the next call, would cause a recompilation.
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), results)

    options = plan.backend.get_compiler_options(plan)
    return jitted, jit(
        call_reusing_buffers, donate_argnums=0, keep_unused=True, compiler_options=options
    )
