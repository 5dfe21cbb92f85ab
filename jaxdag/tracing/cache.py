"""Executables on disk, so that a second process does not compile them again.

JAX's own persistent cache applies to a whole process, so a library must not enable it. This one
stores only jaxdag's programs, through JAX's public serialisation. The key covers the jaxpr with its
constants, the compiler's versions and options, and the device, down to a CPU's instruction set. It
does not depend on Python source: whatever the user's code or jaxdag's does is in the jaxpr.
"""

import contextlib
import copyreg
import hashlib
import os
import re
import stat
import sys
import tempfile
import threading
import warnings
import zlib
from pathlib import Path

import jax
import jaxlib
import platformdirs
from jax.experimental import serialize_executable, topologies
from jax.extend.core import Primitive, primitives

from jaxdag.tracing import lapack
from jaxdag.tracing.hashing import JaxprHash
from jaxdag.tracing.private_api import disable_jax_cache

DEFAULT_MAX_BYTES = 500 * 10**6
_FORMAT_VERSION = 2
_SUFFIX = ".program"
# Listing the directory is slow, so a process evicts at its first write, and then each time that it
# has written this fraction of the size limit.
_EVICTION_INTERVAL = 0.02
_bytes_until_eviction: dict[tuple[Path, int], float] = {}

_BUILT_IN_PRIMITIVES = {
    value
    for value in (*vars(primitives).values(), *vars(jax.lax).values())
    if isinstance(value, Primitive)
} - {value for value in vars(jax.lax.linalg).values() if isinstance(value, Primitive)}
_UNEXPORTED_PRIMITIVE_NAMES = {"platform_index", "xla_metadata_value"}
_PICKLE_LOCK = threading.Lock()
_CALLBACK = re.compile(r"custom_call @\w*callback")


def load_or_compile(
    traced: jax.stages.Traced, device: jax.Device, options: object
) -> jax.stages.Compiled:
    """Return the executable of `traced` for `device`. The cache key includes `repr(options)`."""
    jaxpr_hash, on_cpu = JaxprHash(traced.lojax.jaxpr), device.platform == "cpu"

    def lower_program() -> jax.stages.Lowered:
        return lapack.lower_for_cpu(traced, jaxpr_hash.primitives) if on_cpu else traced.lower()

    lowered = None if on_cpu and _can_skip_lowering(jaxpr_hash) else lower_program()
    text = "" if lowered is None else lowered.as_text()
    directory, entry = get_directory(), None
    # A callback is an address in this process.
    if directory is not None and not traced.jaxpr.effects and not _CALLBACK.search(text):
        parts = _FORMAT_VERSION, jaxpr_hash.digest, text, options, _describe_compiler(device)
        entry = directory / (hashlib.sha256(repr(parts).encode()).hexdigest() + _SUFFIX)
        # Reading, unpickling and XLA each raise their own errors, and all are a cache miss.
        with contextlib.suppress(Exception):
            return serialize_executable.deserialize_and_load(
                read_entry(entry), traced.in_tree, traced.out_tree, device.client, [device]
            )
    with disable_jax_cache():
        compiled = (lowered or lower_program()).compile()
    if entry is not None:
        with contextlib.suppress(Exception):  # A full disk, or a program that JAX cannot serialise.
            write_entry(entry, _serialize(compiled))
    return compiled


def _serialize(compiled: jax.stages.Compiled) -> bytes:
    """Serialise `compiled`, with each array type pickled as a call to its constructor.

    In JAX 0.12.2 an unpickled `ShapedArray` has a copy of the default layout, which compares
    unequal to it. The results of the executable would have that type, and `grad` would reject them.
    """
    with _PICKLE_LOCK:
        copyreg.pickle(jax.core.ShapedArray, _reduce_array_type)
        try:
            return serialize_executable.serialize(compiled)[0]
        finally:
            del copyreg.dispatch_table[jax.core.ShapedArray]


def _reduce_array_type(aval: jax.core.ShapedArray) -> tuple[type, tuple[object, ...]]:
    arguments = aval.shape, aval.dtype.name, aval.weak_type
    if jax.core.ShapedArray(*arguments) != aval:
        raise TypeError(f"{aval} is not determined by its shape and dtype")
    return jax.core.ShapedArray, arguments


def _can_skip_lowering(jaxpr_hash: JaxprHash) -> bool:
    """Return whether the jaxpr and JAX's version determine a lowering that has no side effect.

    Another library's primitive has a rule of unknown version. Lowering a call to LAPACK loads the
    library, without which the executable would crash.
    """
    return jaxpr_hash.is_complete and all(
        (primitive in _BUILT_IN_PRIMITIVES or primitive.name in _UNEXPORTED_PRIMITIVE_NAMES)
        and not lapack.calls_lapack(primitive)
        for primitive in jaxpr_hash.primitives
    )


def _describe_compiler(device: jax.Device) -> tuple[object, ...]:
    settings = sorted(item for item in jax.config.values.items() if "cache" not in item[0])
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    versions = jax.__version__, jaxlib.__version__, device.client.platform_version
    on_cpu = device.platform == "cpu"
    instruction_set = topologies.TopologyDescription([device]).serialize() if on_cpu else None
    return versions, settings, flags, device.id, device.device_kind, instruction_set


def get_directory() -> Path | None:
    """Return the cache directory, or None if there is no cache. JAX's settings apply to it."""
    if not jax.config.jax_enable_compilation_cache or not _get_max_bytes():
        return None
    try:
        parent = jax.config.jax_compilation_cache_dir or platformdirs.user_cache_dir("jaxdag")
        directory = Path(parent, "jaxdag-programs").expanduser()
        if "://" in parent:  # Only JAX can reach a URL such as gs://bucket.
            return None
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.stat()
    except OSError, RuntimeError:  # The second means that there is no home directory.
        return None
    if _is_writable_by_others(status):
        warnings.warn(
            f"compiled programs are not cached, because other users can write to {directory} "
            f"(mode {stat.S_IMODE(status.st_mode):o}, owner {status.st_uid}). Delete it, or set "
            "JAX_COMPILATION_CACHE_DIR to a directory of your own",
            stacklevel=1,
        )
        return None
    return directory


def _get_max_bytes() -> int:
    max_bytes = jax.config.jax_compilation_cache_max_size
    return DEFAULT_MAX_BYTES if max_bytes < 0 else max_bytes


def _is_writable_by_others(status: os.stat_result) -> bool:
    if sys.platform == "win32":  # Its mode bits do not reflect the access control list.
        return False
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return bool(is_shared) or status.st_uid not in (0, os.geteuid())


def read_entry(entry: Path) -> bytes:
    """Return the content, verified by zlib's checksum, and record the use in the file's mtime."""
    with entry.open("rb") as file:
        # Checking the open file leaves no interval in which it could be replaced.
        if _is_writable_by_others(os.fstat(file.fileno())):
            raise PermissionError(f"other users can write to {entry}")
        name, _, content = zlib.decompress(file.read()).partition(b"\n")
    if name != entry.name.encode():
        raise ValueError(f"{entry} holds the entry {name!r}")
    with contextlib.suppress(OSError):  # A read-only directory is still usable.
        os.utime(entry)
    return content


def write_entry(entry: Path, content: bytes) -> None:
    """Write the entry atomically, and evict others if the size limit requires it."""
    compressed = zlib.compress(entry.name.encode() + b"\n" + content, level=1)
    directory, max_bytes = entry.parent, _get_max_bytes()
    interval = _EVICTION_INTERVAL * max_bytes
    if len(compressed) > max_bytes - interval:
        return
    # With this suffix, the temporary file of a killed process is evicted like any entry.
    descriptor, temporary_path = tempfile.mkstemp(_SUFFIX, dir=directory)
    try:
        with open(descriptor, "wb") as file:
            file.write(compressed)
        os.replace(temporary_path, entry)
    finally:
        Path(temporary_path).unlink(missing_ok=True)
    remaining = _bytes_until_eviction.get((directory, max_bytes), 0) - len(compressed)
    _bytes_until_eviction[directory, max_bytes] = interval if remaining < 0 else remaining
    if remaining < 0:
        _evict_entries(directory, max_bytes - interval)


def _evict_entries(directory: Path, max_bytes: float) -> None:
    """Delete the least recently used entries until the others total at most `max_bytes`."""
    entries = []
    for entry in directory.glob(f"*{_SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):  # Another process may be evicting too.
            status = entry.stat()
            entries.append((status.st_mtime, status.st_size, entry))
    total_bytes = 0
    for _, size, entry in sorted(entries, reverse=True):
        total_bytes += size
        if total_bytes > max_bytes:
            entry.unlink(missing_ok=True)
