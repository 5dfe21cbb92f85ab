"""A limit of one BLAS thread while jaxdag's programs run.

JAX uses SciPy's LAPACK. From about 50 nodes it starts worker threads, which busy-wait on the cores
that the chunks need and halve their speed. The thread count is process-wide, so the first program
to begin lowers it, and the last to end restores it.
"""

import contextlib
import importlib
import threading
from collections.abc import Iterator

from threadpoolctl import OpenBLASController, ThreadpoolController


class _ThreadLimit:
    def __init__(self) -> None:
        self.lock, self.exit_stack = threading.Lock(), contextlib.ExitStack()
        self.user_count = 0
        self.libraries: ThreadpoolController | None = None

    def find_libraries(self) -> None:
        """Locate BLAS once a program uses LAPACK. Until then, SciPy need not be imported."""
        with self.lock:
            if self.libraries is None:
                importlib.import_module("scipy.linalg")
                self.libraries = ThreadpoolController().select(user_api="blas")
                if self.user_count:
                    self._apply_limit()

    def _apply_limit(self) -> None:
        if self.libraries is not None:
            # Only the controlling thread, which last set a limit, may change it. One thread lowers
            # the limit and another may restore it, so each releases control.
            self.exit_stack.callback(OpenBLASController.clear_controlling_thread)
            self.exit_stack.callback(self.libraries.limit(limits=1).restore_original_limits)
            OpenBLASController.clear_controlling_thread()

    @contextlib.contextmanager
    def enforce_limit(self) -> Iterator[None]:
        with self.lock:
            self.user_count += 1
            if self.user_count == 1:
                self._apply_limit()
        try:
            yield
        finally:
            with self.lock:
                self.user_count -= 1
                if not self.user_count:
                    self.exit_stack.close()


ONE_THREAD = _ThreadLimit()
