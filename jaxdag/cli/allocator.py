"""Process-wide allocator settings, which the command line may change and the library must not."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def reuse_freed_memory() -> None:
    """Stop glibc from unmapping each chunk's arrays, which causes page faults in the next chunk.

    glibc itself raises both thresholds to these values once a large array has been freed.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**26)
