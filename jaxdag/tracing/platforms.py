"""Per-platform limits for the layers that cannot import the engine's back ends."""

from typing import NamedTuple

import jax


class Limits(NamedTuple):
    max_eliminated_rows: int
    """Up to this size, Gaussian elimination in all lanes at once is faster than a library call."""
    max_swept_nodes: int
    """A larger matrix is inverted by blocks: it exceeds the L1 cache, or costs many launches."""
    supports_small_calls: bool
    """Whether XLA can compile a loop of small operations as one kernel."""


LIMITS = {"cpu": Limits(12, 64, True), "gpu": Limits(0, 13, False)}


def get_limits() -> Limits:
    """Return the limits for the program being traced. Workers set the default device."""
    device = jax.default_device.value or jax.default_backend()
    return LIMITS.get(getattr(device, "platform", device), LIMITS["gpu"])
