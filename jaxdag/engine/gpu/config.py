"""The settings of GPU programs whose best values require a measurement on the device."""

import contextvars
from typing import NamedTuple


class GpuConfig(NamedTuple):
    """The defaults follow from a model of an H100. `jaxdag bench` also times other values."""

    block_bytes: int = 2**24
    """The size of a block's points. The default is a million lanes for two nodes in float64."""
    operations: int = 10_500
    """Cheap steps are repeated inside a kernel until it has about this many operations."""
    cuda_graphs: bool = False
    """Whether loops run as CUDA graphs, without a host synchronisation per iteration."""


_CONFIG: contextvars.ContextVar[GpuConfig | None] = contextvars.ContextVar("config", default=None)


def get_gpu_config() -> GpuConfig:
    return _CONFIG.get() or GpuConfig()


def use_gpu_config(config: GpuConfig) -> contextvars.Token[GpuConfig | None]:
    """Make API functions plan with `config` until the returned context manager exits."""
    return _CONFIG.set(config)
