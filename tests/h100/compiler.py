"""XLA's compiler for an H100, without a device. It reports kernels and memory, and runs nothing."""

import contextlib
import re
import subprocess
import tempfile
from importlib import resources
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

import jaxdag as jd
from jaxdag.engine import devices, executables
from jaxdag.engine.gpu.backend import GpuBackend
from jaxdag.engine.plan import Plan
from jaxdag.sweeps.reductions import compute_sums
from jaxdag.tracing.platforms import LIMITS
from jaxdag.tracing.traced_function import get_shapes

H100 = """gpu_device_info { threads_per_block_limit: 1024 threads_per_warp: 32
 shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
 shared_memory_per_core: 233472 threads_per_core_limit: 2048 core_count: 132 fpus_per_core: 128
 block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
 memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98
 device_memory_size: 84942979072 registers_per_core_limit: 65536 registers_per_block_limit: 65536
 cuda_compute_capability { major: 9 } driver_version: "13.0.0" runtime_version: "13.0.0" }
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 } runtime_version { major: 13 }
device_description_str: "NVIDIA H100 80GB HBM3" """

# The memory for each of a device's two threads, given that JAX reserves 75% of it.
THREAD_BYTES_80_GB, THREAD_BYTES_8_GB = 30 * 10**9, 3 * 10**9


class GpuProgram(NamedTuple):
    """One of a sweep's programs, compiled."""

    plan: Plan
    hlo: str
    thunks: str
    """The launches, with their kernels and numbers of threads."""
    ptx: dict[str, str]
    """By the kernel's name."""
    result_bytes: int
    workspace_bytes: int

    def count_spilled_bytes(self, kernel):
        """Return the bytes per thread that `kernel` spills from registers to memory."""
        ptxas = resources.files("nvidia") / "cu13/bin/ptxas"
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "kernel.ptx").write_text(self.ptx[kernel])
            command = [ptxas, "-v", "-arch=sm_90a", "kernel.ptx"]
            log = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True)
        return int(re.search(r"(\d+) bytes stack frame", log.stderr)[1])


def _lower_function(jitted, arguments):
    topology = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1")
    sharding = jax.sharding.make_single_device_sharding(topology.devices[0])

    def to_shape(leaf):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return jitted.lower(*jax.tree.map(to_shape, get_shapes(arguments)))


_compiled = {}
"""By the program's text, as methods share most of a sweep's programs."""


def _compile_lowered(lowered, plan):
    options = plan.backend.get_compiler_options(plan)
    key = lowered.as_text(), str(options)
    if key in _compiled:
        return _compiled[key]
    with tempfile.TemporaryDirectory() as directory:
        dump = {"xla_dump_to": directory, "xla_dump_emitter_re": "ptx", "xla_gpu_autotune_level": 0}
        compiled = lowered.compile(options | dump)
        thunks = next(Path(directory).glob("*.thunk_sequence.txt")).read_text()
        files = [file.read_text() for file in Path(directory).glob("*.ptx")]
    ptx = {name: text for text in files for name in re.findall(r"\.entry (\w+)", text)}
    memory = compiled.memory_analysis()
    sizes = memory.output_size_in_bytes, memory.temp_size_in_bytes
    _compiled[key] = GpuProgram(plan, compiled.as_text(), thunks, ptx, *sizes)
    return _compiled[key]


@contextlib.contextmanager
def use_gpu_plans(free_bytes=THREAD_BYTES_80_GB):
    """Make API functions use GPU plans, with `free_bytes` of memory per thread."""
    backend = property(lambda _: GpuBackend())
    # Small linear systems keep the CPU's elimination, which needs no solver library.
    limits = LIMITS["gpu"]._replace(max_eliminated_rows=LIMITS["cpu"].max_eliminated_rows)
    with (
        mock.patch.multiple(devices.Workers, backend=backend, bytes_per_thread=free_bytes),
        mock.patch.dict(LIMITS, cpu=limits),
    ):
        yield


def compile_sweep(*arguments, free_bytes=THREAD_BYTES_80_GB, only=None, **options):
    """Return the programs of a large sweep, or `only` that one, by function name."""
    programs, original_jit, original_map = {}, executables._jit_function, devices.Workers.map

    class StopSweep(Exception):
        pass

    def mock_jit_function(function, plan):
        jitted, _ = original_jit(function, plan)
        name = getattr(function, "func", function).__name__

        def compile_program(buffers, *arguments):
            lowered = _lower_function(jitted, arguments)
            if only in (None, name):
                programs[name] = _compile_lowered(lowered, plan)
            # `compute_sums` is the last program that has a row for each run.
            if name == (only or compute_sums.__name__):
                raise StopSweep
            return jax.tree.map(
                lambda leaf: np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape), lowered.out_info
            )

        return jitted, compile_program

    def map_first_item(workers, function, items):
        return original_map(workers, function, [next(items)])

    with (
        use_gpu_plans(free_bytes),
        mock.patch.object(devices.Workers, "map", map_first_item),
        mock.patch.object(executables, "_jit_function", mock_jit_function),
        contextlib.suppress(StopSweep),
    ):
        jd.sweep(*arguments, runs=10**9, threads=1, **options)
    return programs
