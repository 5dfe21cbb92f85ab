"""Run the chunks of a sweep on the workers of a Dask cluster."""

import collections
import contextlib
import functools
import io
import itertools
import logging
import math
import os
import pickle
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import diffrax
import jax
import jaxlib

import jaxdag
from jaxdag.core.interrupts import wait_for_result
from jaxdag.engine.devices import Device, Workers, bind_threads, choose_workers
from jaxdag.engine.gpu.backend import THREADS_PER_GPU
from jaxdag.engine.plan import Backend
from jaxdag.storage.locks import Locks

if TYPE_CHECKING:
    from distributed import Client
    from distributed import Future as DaskFuture

_TASK_SECONDS = 0.3
_TASKS_PER_SECOND = 200  # well within what a scheduler handles
# Dask fails a task once four workers have died with it. The limit ends one that crashes them all.
_MAX_SUBMISSIONS = 10

_RESERVATION_LOCK = threading.Lock()
_reservations = contextlib.ExitStack()


@contextlib.contextmanager
def connect(client: Client | str, device: Device) -> Iterator[Cluster]:
    """Yield a `Cluster` for a `distributed.Client`, which stays open, or a scheduler address."""
    try:
        import distributed
    except ImportError:
        raise ValueError('client requires Dask; install with: pip install ".[dask]"') from None
    with contextlib.ExitStack() as stack:
        if isinstance(client, str):
            try:
                connection = distributed.Client(client, timeout=10, set_as_default=False)
                client = stack.enter_context(connection)
            except OSError as error:
                message = f"no Dask scheduler answers at {client}. Start one with: dask scheduler"
                raise OSError(message) from error
        if not isinstance(client, distributed.Client):
            raise ValueError(f"client must be a Dask Client or an address; got {client!r:.80}")
        try:
            yield Cluster(client, device)
        except (distributed.KilledWorker, CancelledError) as error:
            raise OSError(f"the cluster failed: {error}") from error


class Cluster:
    """Implements the interface of `Workers`, and resubmits the tasks of workers that die."""

    def __init__(self, client: Client, device: Device) -> None:
        self.client, self.device, self.seconds_per_item = client, device, float("inf")
        if not client.nthreads():
            logging.getLogger(__name__).warning("waiting for a Dask worker to join")
        description = _DaskTask(client, _describe_worker, device, _get_versions())
        self.backend, self.bytes_per_thread = description.wait_for_result()
        self._refresh_thread_count()

    def _refresh_thread_count(self) -> None:
        self.threads = max(1, sum(self.client.nthreads().values()))
        self.refresh_time = time.monotonic()

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Yield results in order. Each task batches enough items to amortise its scheduling."""
        # A task's result, unlike scattered data, can be recomputed when its worker is lost.
        function_task = _DaskTask(self.client, bytes, dumps(function))
        pending: collections.deque[_DaskTask[bytes]] = collections.deque()
        items = iter(items)
        try:
            while True:
                if time.monotonic() > self.refresh_time + 1:  # Workers may join or leave.
                    self._refresh_thread_count()
                    for task in pending:
                        task.resubmit_if_killed()
                seconds = max(_TASK_SECONDS, self.threads / _TASKS_PER_SECOND)
                count = max(1, int(seconds / self.seconds_per_item))
                while len(pending) < 3 * self.threads and (
                    batch := list(itertools.islice(items, count))
                ):
                    arguments = function_task, pickle.dumps(batch), self.device, _get_versions()
                    pending.append(_DaskTask(self.client, _run_batch, *arguments))
                if not pending:
                    return
                results, self.seconds_per_item = pickle.loads(pending[0].wait_for_result())
                pending.popleft()
                yield from results
        finally:
            for task in pending:
                task.future.release()


class _DaskTask[Result]:
    """A Dask task that is resubmitted after `KilledWorker`. An argument may be such a task."""

    future: DaskFuture[Result]

    def __init__(self, client: Client, function: Callable[..., Result], *arguments: object) -> None:
        self.client, self.function, self.arguments = client, function, arguments
        self.submission_count = 0
        self._submit()

    def _submit(self) -> None:
        arguments = list(self.arguments)
        for index, argument in enumerate(arguments):
            if isinstance(argument, _DaskTask):
                argument.resubmit_if_killed()
                arguments[index] = argument.future
        self.future = self.client.submit(self.function, *arguments, pure=False)
        self.submission_count += 1

    def resubmit_if_killed(self) -> bool:
        """Return whether the task was resubmitted."""
        from distributed import KilledWorker

        if self.future.status != "error" or self.submission_count >= _MAX_SUBMISSIONS:
            return False
        if is_killed := isinstance(self.future.exception(), KilledWorker):
            self._submit()
        return is_killed

    def wait_for_result(self) -> Result:
        from distributed import KilledWorker

        while True:
            try:
                return wait_for_result(cast("Future[Result]", self.future))
            except KilledWorker:
                if not self.resubmit_if_killed():
                    raise


def dumps(function: Callable[..., Any]) -> bytes:
    """Serialise as `cloudpickle.dumps` does, with support for unpickling a `jax.custom_vjp`."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if type(value) is jax.custom_vjp:
                return object.__new__, (jax.custom_vjp,), vars(value)
            return super().reducer_override(value)

    file = io.BytesIO()
    Pickler(file).dump(function)
    return file.getvalue()


def _get_versions() -> dict[str, str]:
    return {module.__name__: module.__version__ for module in (jaxdag, jax, jaxlib, diffrax)}


def _check_versions(expected_versions: dict[str, str]) -> None:
    """Raise on a version mismatch. Every task calls this, as workers may join during a sweep."""
    for name, version in _get_versions().items():
        if version != (expected := expected_versions[name]):
            raise ValueError(
                f"the Dask worker on {socket.gethostname()} has {name} {version}, but the client "
                f"has {expected}; install {name}=={expected} on every worker"
            )


def _describe_worker(device: Device, versions: dict[str, str]) -> tuple[Backend, int]:
    _check_versions(versions)
    workers, _ = _get_process_workers(device)
    return workers.backend, workers.bytes_per_thread


@functools.lru_cache(maxsize=4)  # Unpickling traces user code, so do it once per sweep.
def _load_function(function: bytes) -> Callable[[Any], Any]:
    with jax.enable_x64(True):  # Otherwise the JAX arrays in it would be rounded to float32.
        return pickle.loads(function)


def _run_batch(function: bytes, batch: bytes, device: Device, versions: dict[str, str]) -> bytes:
    import distributed

    _check_versions(versions)
    start_time, worker = time.perf_counter(), distributed.get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    _, get_thread_device = _get_process_workers(device)
    workers, items = Workers((get_thread_device(),), threads=1), pickle.loads(batch)
    results = list(
        workers.map(_load_function(function), items, abandoned=lambda: task.state == "cancelled")
    )
    return pickle.dumps((results, (time.perf_counter() - start_time) / len(results)))


def _get_process_workers(device: Device) -> tuple[Workers, Callable[[], jax.Device]]:
    """Return this Dask worker's devices and threads, and the lookup of a thread's device."""
    import distributed

    worker = distributed.get_worker()
    directory = Path(worker.local_directory).parent  # shared by the workers of one host
    with _RESERVATION_LOCK:
        return _reserve_devices(choose_workers(device).devices, worker.state.nthreads, directory)


@functools.cache
def _reserve_devices(
    devices: tuple[jax.Device, ...], thread_count: int, directory: Path
) -> tuple[Workers, Callable[[], jax.Device]]:
    """Reserve a device for every two threads, with file locks that last until the process exits.

    Workers that find no free device are distributed over `devices` by their process ID.
    """
    device_count = math.ceil(thread_count / THREADS_PER_GPU)
    reserved: list[jax.Device] = []
    for index, device in enumerate(devices):
        if len(devices) > 1 and len(reserved) < device_count:
            path = directory / f"jaxdag-{socket.gethostname()}-{device.platform}-{index}"
            with contextlib.suppress(OSError):
                _reservations.enter_context(Locks([path]).acquire())
                reserved.append(device)
    offset = os.getpid() % len(devices)
    selected = tuple(reserved) or (devices[offset:] + devices[:offset])[:device_count]
    return Workers(selected, thread_count), bind_threads(selected)
