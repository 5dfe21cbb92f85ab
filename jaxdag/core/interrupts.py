"""Deferral of SIGINT and SIGTERM to safe points.

Python can raise `KeyboardInterrupt` at any instruction. Inside a finaliser the exception is
dropped, and elsewhere it may leave a lock acquired or a counter half updated. SIGTERM, which a
batch system sends before it kills a job, would terminate the process with nothing saved.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from types import FrameType

_Handler = Callable[[int, FrameType | None], object]

_SIGNALS = signal.SIGTERM, signal.SIGINT
_POLL_SECONDS = 0.1


class Terminated(SystemExit):
    """Raised on SIGTERM. After the `finally` blocks, the process exits with status 143."""


def raise_terminated(signum: int, frame: FrameType | None) -> None:
    """Handle SIGTERM by raising `Terminated`."""
    raise Terminated(128 + signum)


class _DeferredHandler:
    """A signal handler that records the signal and calls `handler` only in `deliver_signal`."""

    def __init__(self, signum: int, handler: _Handler) -> None:
        self.signum, self.handler, self.is_pending = signum, handler, False

    def __call__(self, signum: int, frame: FrameType | None) -> None:
        self.is_pending = True

    def deliver_signal(self) -> None:
        if self.is_pending:
            self.is_pending = False
            self.handler(self.signum, None)


def _get_handlers() -> dict[int, _Handler | int | None]:
    """Return the handler of each signal, or none outside the main thread, which receives them."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    return {signum: signal.getsignal(signum) for signum in _SIGNALS if on_main_thread}


@contextlib.contextmanager
def defer_signals() -> Iterator[None]:
    """Defer SIGINT and SIGTERM until `wait_for_result` polls or the block exits.

    SIGTERM then raises `Terminated`, unless the user has installed a handler for it.
    """
    with contextlib.ExitStack() as stack:
        for signum, previous in _get_handlers().items():
            is_default_sigterm = (signum, previous) == (signal.SIGTERM, signal.SIG_DFL)
            handler = raise_terminated if is_default_sigterm else previous
            if callable(handler) and not isinstance(handler, _DeferredHandler):
                deferred = _DeferredHandler(signum, handler)
                stack.callback(deferred.deliver_signal)
                stack.callback(signal.signal, signum, previous)
                signal.signal(signum, deferred)
        yield


def wait_for_result[Result](
    future: Future[Result], abandoned: Callable[[], bool] = lambda: False
) -> Result:
    """Wait for a thread pool's or Dask's `future`, delivering deferred signals meanwhile.

    Raises `CancelledError` once `abandoned()` returns True.
    """
    while not abandoned():
        for handler in _get_handlers().values():
            if isinstance(handler, _DeferredHandler):
                handler.deliver_signal()
        try:
            future.exception(timeout=_POLL_SECONDS)
        except TimeoutError:
            continue
        return future.result()
    raise CancelledError
