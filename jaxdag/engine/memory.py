"""Free memory of the host and of accelerators."""

import functools
import math
import sys
from pathlib import Path

import jax
import psutil

_ASSUMED_BYTES = 4 * 2**30  # For an accelerator that does not report its memory.
_CGROUP_ROOT, _CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def get_free_device_bytes(device: jax.Device) -> int:
    """Return the bytes that JAX may still allocate. By default it reserves 75% of a device."""
    statistics = device.memory_stats() or {}
    return statistics.get("bytes_limit", _ASSUMED_BYTES) - statistics.get("bytes_in_use", 0)


def get_free_host_bytes() -> int:
    """Return the bytes that this process may still allocate, within cgroup and `ulimit` limits."""
    free_bytes = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        usage = process.memory_info()
        free_bytes.append(read_cgroup_limit(_CGROUP_ROOT, _CGROUP_MEMBERSHIP) - usage.rss)
        for resource, used in [(psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)]:
            limit, _ = process.rlimit(resource)
            if limit != psutil.RLIM_INFINITY:
                free_bytes.append(limit - used)
    return max(0, int(min(free_bytes)))


@functools.cache
def read_cgroup_limit(root: Path, membership_file: Path) -> float:
    """Return the lowest memory limit of the process's cgroup (v1 or v2) and its ancestors."""
    limit_files = []
    for line in _read_if_present(membership_file).splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for directory in (group, *group.parents):
            if not controllers:
                limit_files.append(root / directory / "memory.max")
            elif "memory" in controllers.split(","):
                limit_files.append(root / "memory" / directory / "memory.limit_in_bytes")
    limits = (_read_if_present(path).strip() for path in limit_files)
    return min((int(limit) for limit in limits if limit.isdecimal()), default=math.inf)


def _read_if_present(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
