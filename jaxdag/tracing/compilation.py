"""`jax.jit` for programs that may contain a user's code.

JAX retains executables for the lifetime of the jitted function, which in a library is that of the
process. Here, the executables for a user's code are in an LRU cache keyed by that code's trace.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.backend import get_default_device
from jax.extend.core import Jaxpr, get_opaque_trace_state

from jaxdag.tracing import cache
from jaxdag.tracing.jaxpr_fingerprint import TracedProgram, isolate_trace_cache
from jaxdag.tracing.platforms import get_limits

MAX_CACHED_PROGRAMS = 8
"""Each uses about 40 MB."""

_USER_PROGRAM_KEY = "jaxdag_in_users_program"
_LOCK = threading.Lock()


def is_under_transformation() -> bool:
    """Return whether the caller is inside `jit`, `vmap`, `grad` or another transformation."""
    with jax.core.eval_context():
        eager_state = get_opaque_trace_state()
    return get_opaque_trace_state() != eager_state


def mark_user_program() -> contextlib.AbstractContextManager[None]:
    """Mark what is traced in this block, and later its derivatives, as part of a user's program.

    Any argument may be a constant there. XLA would move it into the kernel of `call_in_one_kernel`
    and may abort the process on the unused parameter, so that function emits no kernel there.
    """
    return set_xla_metadata(**{_USER_PROGRAM_KEY: True})


def _is_in_user_program() -> bool:
    """Read the current XLA metadata from an equation that is traced under it."""
    (equation,) = jax.make_jaxpr(jax.lax.neg)(0).eqns
    return _USER_PROGRAM_KEY in (equation.ctx.xla_metadata or {})


def call_in_one_kernel(
    function: Callable[..., tuple[jax.Array, ...]], *arguments: jax.Array
) -> Any:
    """Call `function` so that a CPU runs it without returning to XLA's scheduler between steps.

    This speeds up a loop of small operations. `function` may contain only arithmetic and slices.
    """
    if not get_limits().supports_small_calls or _is_in_user_program():
        return function(*arguments)
    first, *rest = jax.jit(function)(*arguments)
    # Metadata on one result applies to the call that produced it.
    return set_xla_metadata(first, xla_cpu_small_call="true", inlineable="false"), *rest


def list_programs(tree: Any) -> tuple[TracedProgram, ...]:
    """Return the `_program` of each node of `tree` that represents a user's code."""
    programs = []

    def visit_node(node: object) -> bool:
        if (program := getattr(node, "_program", None)) is not None:
            programs.append(program)
        return False

    jax.tree.leaves(tree, is_leaf=visit_node)
    return tuple(programs)


@functools.lru_cache(maxsize=MAX_CACHED_PROGRAMS)
def _get_jit_cache(programs: tuple[TracedProgram, ...]) -> dict[jit, Any]:
    return {}


class _Executable:
    """Compiled by the first thread that needs it, while the others wait on `lock`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.compiled: jax.stages.Compiled | None = None


class jit:
    """`jax.jit(function, **options)` for positional arguments, with executables cached on disk."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self.function, self.options = function, options
        self._default_jitted = jax.jit(function, **options)
        static = options.get("static_argnums", ())
        self._static_indices = (static,) if isinstance(static, int) else static
        self._executables: weakref.WeakKeyDictionary[Jaxpr, dict[Hashable, _Executable]]
        self._executables = weakref.WeakKeyDictionary()

    def __call__(self, *arguments: Any) -> Any:
        if is_under_transformation() or jax.config.jax_disable_jit:
            return self.get_jitted(arguments)(*arguments)
        return self.compile(*arguments)(*self._drop_static(arguments))

    def compile(self, *arguments: Any) -> jax.stages.Compiled:
        """Return the executable for the types of `arguments`. It takes the non-static ones.

        JAX returns the same jaxpr object while the types and its configuration stay the same.
        """
        traced = self.trace(*arguments)
        leaves = jax.tree.leaves(self._drop_static(arguments))
        committed = {x.sharding for x in leaves if isinstance(x, jax.Array) and x.committed}
        devices = {device for sharding in committed for device in sharding.device_set}
        if len(devices) > 1:
            return traced.lower().compile()
        device = devices.pop() if devices else get_default_device()
        with _LOCK:
            by_placement = self._executables.setdefault(traced.jaxpr, {})
            executable = by_placement.setdefault((device, *committed), _Executable())
        with executable.lock:
            if executable.compiled is None:
                options = self.options, sorted(map(repr, committed))
                executable.compiled = cache.load_or_compile(traced, device, options)
        return executable.compiled

    def _drop_static(self, arguments: tuple[object, ...]) -> list[object]:
        return [x for index, x in enumerate(arguments) if index not in self._static_indices]

    def eval_shape(self, *arguments: Any) -> Any:
        return self.get_jitted(arguments).eval_shape(*arguments)

    def lower(self, *arguments: Any) -> jax.stages.Lowered:
        return self.trace(*arguments).lower()

    def trace(self, *arguments: Any) -> jax.stages.Traced:
        return self.get_jitted(arguments).trace(*arguments)

    def get_jitted(self, arguments: Any) -> Any:
        """Return the jitted function for the user's code in `arguments`."""
        programs = list_programs(arguments)
        if not programs:
            return self._default_jitted

        version = hash(programs)  # JAX retains it, so it must not reference the programs.

        def call_isolated(*arguments: Any) -> Any:
            with isolate_trace_cache(version):
                return self.function(*arguments)

        with _LOCK:  # Otherwise, each thread could create and compile a separate function.
            jitted = _get_jit_cache(programs)
            if self not in jitted:
                jitted[self] = jax.jit(call_isolated, **self.options)
            return jitted[self]
