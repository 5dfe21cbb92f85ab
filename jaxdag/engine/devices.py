"""Distribution of independent chunks over threads and local devices."""

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import joblib

from jaxdag.core import validation
from jaxdag.core.interrupts import wait_for_result
from jaxdag.engine.cancellation import use_cancellation_flag
from jaxdag.engine.cpu.backend import CpuBackend
from jaxdag.engine.gpu.backend import GpuBackend
from jaxdag.engine.plan import Backend
from jaxdag.tracing import blas

type Device = str | jax.Device | None
"""None for all local devices, or "cpu", "gpu", "gpu:1" or a `jax.Device`."""

_ITEMS_PER_THREAD = 4  # Submitted ahead, so that one slow item does not leave other threads idle.


def count_cores() -> int:
    """Return the usable core count, within the CPU affinity and a container's CPU quota."""
    return joblib.cpu_count()


def select_backend(platform: str) -> Backend:
    """Return the back end for a JAX platform name. Every accelerator is treated as a GPU."""
    return CpuBackend() if platform == "cpu" else GpuBackend()


def bind_threads(devices: Iterable[jax.Device]) -> Callable[[], jax.Device]:
    """Return a function that gives each calling thread a fixed device, assigned round-robin."""
    assignments: dict[int, jax.Device] = collections.defaultdict(itertools.cycle(devices).__next__)
    return lambda: assignments[threading.get_ident()]


_idle_pools: collections.deque[tuple[int, ThreadPoolExecutor]] = collections.deque(maxlen=1)


@contextlib.contextmanager
def _acquire_pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Yield the previous job's pool if it is idle, since its threads hold reusable buffers."""
    size = 0
    with contextlib.suppress(IndexError):
        size, pool = _idle_pools.pop()
    if size != threads:
        pool = ThreadPoolExecutor(threads, "jaxdag")
    try:
        yield pool
    except BaseException:
        # A thread that is compiling cannot be interrupted, so do not wait for it.
        pool.shutdown(wait=False, cancel_futures=True)
        raise
    _idle_pools.append((threads, pool))


class Workers(NamedTuple):
    """Threads that are divided evenly among some devices of one platform."""

    devices: tuple[jax.Device, ...]
    threads: int

    @property
    def backend(self) -> Backend:
        return select_backend(self.devices[0].platform)

    @property
    def bytes_per_thread(self) -> int:
        return self.backend.get_bytes_per_thread(self.devices, self.threads)

    def map[Item, Result](
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        abandoned: Callable[[], bool] = lambda: False,
    ) -> Generator[Result]:
        """Yield results in order, with few items pending. `function` runs with x64 enabled.

        Even a single item runs on a worker thread, so that the caller can receive Ctrl-C. Ctrl-C,
        an error or a true `abandoned()` cancels the running programs.
        """
        backend = self.backend
        flags = {device: backend.create_cancellation_flag(device) for device in self.devices}
        # Binding threads, not items, keeps each device within the budget of `bytes_per_thread`.
        get_thread_device = bind_threads(self.devices)

        def process_item(item: Item) -> Result:
            device = get_thread_device()
            with (
                jax.enable_x64(True),
                jax.default_device(device),
                blas.ONE_THREAD.enforce_limit(),
                jax.default_matmul_precision(backend.MATMUL_PRECISION),
                use_cancellation_flag(flags[device]),
            ):
                return function(item)

        pending: collections.deque[Future[Result]] = collections.deque()
        with _acquire_pool(self.threads) as pool:
            try:
                for item in items:
                    pending.append(pool.submit(process_item, item))
                    if len(pending) > _ITEMS_PER_THREAD * self.threads:
                        yield wait_for_result(pending.popleft(), abandoned)
                while pending:
                    yield wait_for_result(pending.popleft(), abandoned)
            except BaseException:
                for flag in flags.values():
                    flag.request()
                raise

    def call[Result](self, function: Callable[[], Result]) -> Result:
        """Return `function()`, computed on a worker thread so that Ctrl-C can cancel it."""
        (result,) = self.map(lambda _: function(), [None])
        return result


def choose_workers(device: Device = None, threads: int | None = None) -> Workers:
    devices = (device,) if isinstance(device, jax.Device) else _find_devices(device)
    if threads is None:
        backend = select_backend(devices[0].platform)
        threads = backend.count_default_threads(len(devices), count_cores())
    return Workers(devices, validation.validate_count(threads, "threads", 1, 4096))


def _find_devices(name: str | None) -> tuple[jax.Device, ...]:
    backend, _, index = str(name or "").lower().partition(":")
    try:
        devices = jax.local_devices(backend=backend or None)
        return (devices[int(index)],) if index else tuple(devices)
    except RuntimeError, IndexError, ValueError:
        available = ", ".join(f"{d.platform}:{i}" for i, d in enumerate(jax.local_devices()))
        raise ValueError(
            f"device {name!r} is not available; JAX sees {available}. "
            'For an NVIDIA GPU, install with: pip install ".[cuda]"'
        ) from None
