"""A flag with which the host cancels a running compiled program.

XLA cannot interrupt a program, and a Python callback would exclude it from the compilation cache.
So the program takes a small array, which its loops read in every iteration, and the host writes
into that array's memory. The result of a cancelled program is undefined, and is discarded.
"""

import contextvars
import ctypes
from concurrent.futures import CancelledError
from typing import NamedTuple

import jax
import numpy as np
from jax import Array


class CancellationFlag(NamedTuple):
    """Two equal flags, or None for a program that cannot be cancelled."""

    flags: Array | None = None

    @classmethod
    def for_device(cls, device: jax.Device) -> CancellationFlag:
        """Allocate the flags on `device`, whose memory the host must be able to write."""
        with jax.default_device(device), jax.core.eval_context():
            flags = jax.device_put(np.zeros(2, bool))
        # jaxlib caches the address on first access. Two concurrent first accesses can both fill the
        # cache, after which every access fails. So read it before any worker thread can.
        flags.unsafe_buffer_pointer()
        return cls(flags)

    def request(self) -> None:
        if self.flags is not None:
            ctypes.memset(self.flags.unsafe_buffer_pointer(), 1, self.flags.nbytes)

    def should_continue(self, count: Array) -> Array | bool:
        """Return False once cancelled. `count` is any integer that varies between iterations.

        It selects the flag to read, so that XLA cannot hoist the read out of the loop.
        """
        return True if self.flags is None else ~self.flags[count & 1]


NEVER_CANCELLED = CancellationFlag()
_CURRENT_FLAG = contextvars.ContextVar("cancellation_flag", default=NEVER_CANCELLED)


def get_cancellation_flag() -> CancellationFlag:
    """Return the flag of this thread's current job. Compiled programs take it as an argument."""
    return _CURRENT_FLAG.get()


def use_cancellation_flag(flag: CancellationFlag) -> contextvars.Token[CancellationFlag]:
    """Set this thread's flag until the returned context manager exits."""
    return _CURRENT_FLAG.set(flag)


def raise_if_cancelled() -> None:
    """Check the flag on the host, before uninterruptible work such as compilation."""
    flags = get_cancellation_flag().flags
    if flags is not None and ctypes.string_at(flags.unsafe_buffer_pointer(), 1) != b"\0":
        raise CancelledError
