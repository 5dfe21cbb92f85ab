"""Every use of JAX's private API, each with the reason why no public API suffices.

Nothing here runs on import. If a JAX release removes a name, its workaround is skipped.
"""

import contextlib
import inspect
import pkgutil
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

_CANONICALIZE = "jax._src.dtypes:canonicalize_value"
_ENABLE_CACHE = "jax._src.config:enable_compilation_cache"
_LOWERING_KEYWORD = "_private_parameters"


def _find_function(name: str) -> Callable[..., object] | None:
    try:
        return pkgutil.resolve_name(name)
    except ImportError, AttributeError:
        return None


def lower_with_rules(
    traced: jax.stages.Traced, rules: Mapping[Primitive, Callable[..., object]]
) -> jax.stages.Lowered:
    """Lower one program with `rules` overriding the lowering of their primitives.

    The public `mlir.register_lowering` would change the user's programs too, and rewriting the
    jaxpr would miss the primitives that JAX emits during lowering.
    """
    if not rules or _LOWERING_KEYWORD not in inspect.signature(traced.lower).parameters:
        return traced.lower()
    parameters = mlir.LoweringParameters(override_lowering_rules=tuple(rules.items()))  # type: ignore[arg-type]
    return traced.lower(**{_LOWERING_KEYWORD: parameters})  # type: ignore[arg-type]


def disable_jax_cache() -> contextlib.AbstractContextManager[object]:
    """Disable JAX's persistent cache on this thread, for one of jaxdag's compilations.

    It would store each program a second time, and it loads entries without checking who can write
    them. The public `jax.config.update` would disable it for the user's threads too.
    """
    enable_cache = _find_function(_ENABLE_CACHE)
    if enable_cache is None or not jax.config.jax_compilation_cache_dir:
        return contextlib.nullcontext()
    return enable_cache(False)  # type: ignore[return-value]


_LOCK = threading.Lock()
_copying_threads: list[int] = []
"""A thread's identifier occurs once for each `copy_numpy_constants` block that it is in."""
_original_function = contextlib.ExitStack()
_copies: weakref.WeakValueDictionary[Hashable, np.ndarray] = weakref.WeakValueDictionary()


@contextlib.contextmanager
def copy_numpy_constants() -> Iterator[None]:
    """Make traces on this thread read the current values of NumPy arrays, at the current precision.

    JAX memoises the conversion of each array by its identity. Once the user's own `jit` has read an
    array in float32, a float64 trace gets that rounded and possibly outdated copy, and no public
    function invalidates it. The wrapper exists only while jaxdag traces, and passes the calls of
    other threads through unchanged.
    """
    with _LOCK:
        if not _copying_threads:
            _wrap_canonicalize()
        _copying_threads.append(threading.get_ident())
    try:
        yield
    finally:
        with _LOCK:
            _copying_threads.remove(threading.get_ident())
            if not _copying_threads:
                _original_function.close()


def _wrap_canonicalize() -> None:
    canonicalize = _find_function(_CANONICALIZE)
    if canonicalize is None:
        return

    def canonicalize_copy(value: object) -> object:
        if type(value) is not np.ndarray or threading.get_ident() not in _copying_threads:
            return canonicalize(value)
        # Traces share one copy until the array changes.
        key = id(value), value.shape, jax.dtypes.canonicalize_dtype(value.dtype)
        copy = _copies.get(key)
        if copy is None or copy.tobytes() != np.asarray(value, copy.dtype).tobytes():
            copy = _copies[key] = canonicalize(value.copy())  # type: ignore[assignment]
        return copy

    module_name, _, name = _CANONICALIZE.partition(":")
    module = pkgutil.resolve_name(module_name)
    setattr(module, name, canonicalize_copy)
    _original_function.callback(setattr, module, name, canonicalize)
