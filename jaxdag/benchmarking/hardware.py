"""Timing of calls, and a description of the hardware."""

import platform
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax

import jaxdag
from jaxdag.engine.devices import count_cores


class Timing[Result](NamedTuple):
    result: Result
    warm: float
    """The minimum duration of the calls after the first, in seconds."""
    first: float


def time_call[Result](function: Callable[[], Result], repeats: int = 3) -> Timing[Result]:
    seconds = []
    for _ in range(1 + repeats):
        start_time = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start_time)
    return Timing(result, min(seconds[1:]), seconds[0])


def describe_hardware() -> dict[str, str | int | bool | None]:
    """Return hardware and versions. The full CPU name and AVX-512 are known only on Linux."""
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    name = re.search(r"model name\s*: (.*)", text)
    return {
        "cpu": name[1] if name else platform.processor() or platform.machine(),
        "cores": count_cores(),
        "avx512": "avx512f" in text if text else None,
        "device": jax.devices()[0].device_kind,
        "system": platform.system(),
        "python": platform.python_version(),
        "jax": jax.__version__,
        "jaxdag": jaxdag.__version__,
    }
