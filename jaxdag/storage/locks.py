"""File locks that stop two sweeps from writing the same files.

An `flock` lock is released when its process ends or is killed. Many cluster file systems lack it.
There the owner rewrites its lock file as a heartbeat, and a file that stops changing is stale.
"""

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from jaxdag.storage.outputs import get_sidecar_path

HEARTBEAT_SECONDS = 0.25
MAX_MISSED_HEARTBEATS = 20  # a lock file that is unchanged for this many heartbeats is stale


class Locks:
    """Exclusive locks on `paths`."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        self._owner = uuid.uuid4().hex
        self._heartbeat_paths: list[Path] = []

    @contextlib.contextmanager
    def acquire(self) -> Iterator[None]:
        """Hold all the locks during the block, or raise an OSError."""
        with contextlib.ExitStack() as stack:
            for path in self.paths:
                lock = get_sidecar_path(path, "lock")
                if _try_flock(stack.enter_context(lock.open("a")), path):
                    stack.callback(lock.unlink, missing_ok=True)
                else:
                    self._heartbeat_paths.append(path)
            if self._heartbeat_paths:
                stack.enter_context(self._run_heartbeat())
            yield

    def verify_ownership(self) -> None:
        """Raise an OSError if another process took over a lock while this one was suspended."""
        for path in self._heartbeat_paths:
            if not self._is_owner(path):
                raise _make_locked_error(path)

    @contextlib.contextmanager
    def _run_heartbeat(self) -> Iterator[None]:
        self._wait_until_stale()
        for path in self._heartbeat_paths:
            get_sidecar_path(path, "lock").write_text(self._owner)
        stop = threading.Event()
        thread = threading.Thread(target=self._write_heartbeats, args=[stop], daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            for path in filter(self._is_owner, self._heartbeat_paths):
                get_sidecar_path(path, "lock").unlink()

    def _wait_until_stale(self) -> None:
        """Compare contents, not timestamps, since the clocks of two machines may differ."""
        contents = {path: text for path in self._heartbeat_paths if (text := _read_lock(path))}
        for _ in range(MAX_MISSED_HEARTBEATS if contents else 0):
            time.sleep(HEARTBEAT_SECONDS)
            for path, text in contents.items():
                if _read_lock(path) != text:
                    raise _make_locked_error(path)

    def _write_heartbeats(self, stop: threading.Event) -> None:
        while not stop.wait(HEARTBEAT_SECONDS):
            for path in filter(self._is_owner, self._heartbeat_paths):
                lock = get_sidecar_path(path, "lock")
                # "r+" does not truncate, which matters as an empty file means unlocked.
                with contextlib.suppress(OSError), lock.open("r+") as file:
                    file.write(f"{self._owner} {uuid.uuid4().hex}")

    def _is_owner(self, path: Path) -> bool:
        return _read_lock(path).startswith(self._owner)


def _try_flock(file: IO[str], path: Path) -> bool:
    """Lock `file` until it is closed. If `flock` is unsupported, close it and return False."""
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise _make_locked_error(path) from None
    except ImportError, OSError:
        file.close()
        return False
    if os.fstat(file.fileno()).st_nlink == 0:  # its owner unlinked it just after we opened it
        raise _make_locked_error(path)
    return True


def _read_lock(path: Path) -> str:
    try:
        return get_sidecar_path(path, "lock").read_text("latin-1")
    except FileNotFoundError:
        return ""


def _make_locked_error(path: Path) -> OSError:
    return OSError(f"another sweep is writing {path}. Wait for it, or choose another file")
