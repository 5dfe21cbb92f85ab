"""Check of the evaluation order of `lax.reduce_window`, on which the fused kernels depend.

StableHLO allows any reduction tree and any number of copies of the initial value. `fuse_lanes` and
`repeat_in_kernel` require a left fold that starts from one copy, and otherwise use `vmap`.
"""

import functools
import itertools

import jax
import numpy as np
from jax import Array

from jaxdag.tracing import compilation

_TESTED_PLATFORMS = "cpu", "gpu"
_LANE_COUNT, _WINDOW_LENGTH = 65, 37

type _Hashes = tuple[Array | np.ndarray, Array | np.ndarray]


def supports_left_fold() -> bool:
    """Return whether the default device evaluates each window as a left fold."""
    device = jax.default_device.value
    if not isinstance(device, jax.Device):
        device = jax.local_devices(backend=device)[0]
    return device.platform in _TESTED_PLATFORMS and _is_left_fold(device)


def _update_hashes(hashes: _Hashes, elements: _Hashes) -> _Hashes:
    """Apply a non-associative, non-commutative update, so that any other order is detected."""
    return 31 * hashes[0] + elements[0], 33 * hashes[1] + (elements[1] ^ hashes[0])


def _reduce_windows(elements: _Hashes, initial: _Hashes) -> tuple[_Hashes, _Hashes]:
    """Apply the window shapes of `fuse_lanes` and `repeat_in_kernel`."""
    first_column = elements[0][:, 0], elements[1][:, 0]
    return (
        jax.lax.reduce_window(first_column, initial, _update_hashes, (1,)),
        jax.lax.reduce_window(elements, initial, _update_hashes, (1, _WINDOW_LENGTH)),
    )


@functools.cache
def _is_left_fold(device: jax.Device) -> bool:
    values = np.arange(2 * _LANE_COUNT * _WINDOW_LENGTH, dtype=np.uint32)
    first, second = values.reshape(2, _LANE_COUNT, _WINDOW_LENGTH)
    initial: _Hashes = np.array(3, np.uint32), np.array(5, np.uint32)
    columns = zip(first.T, second.T, strict=True)
    prefixes = list(itertools.accumulate(columns, _update_hashes, initial=initial))
    with jax.default_device(device), jax.core.eval_context():  # The caller is being traced.
        short, long = compilation.jit(_reduce_windows)((first, second), initial)
    return np.array_equal(short, prefixes[1]) and np.array_equal(np.squeeze(long), prefixes[-1])
