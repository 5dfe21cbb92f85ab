"""Labels, scales and cell edges for an axis over a grid of numbers, names or booleans."""

import numpy as np
import xarray as xr


def is_numeric(values: np.ndarray) -> bool:
    return values.dtype.kind in "fi"


def format_value(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def choose_scale(values: np.ndarray) -> str:
    """Return "log" if `values` are spaced clearly more evenly on that scale, else "linear"."""
    if not is_numeric(values) or len(values) < 3 or values[0] <= 0:
        return "linear"
    linear, log = (gaps.std() / gaps.mean() for gaps in np.diff([values, np.log(values)]))
    return "log" if log < linear / 2 or (log < linear and values[-1] > 30 * values[0]) else "linear"


def get_edges(values: np.ndarray) -> np.ndarray:
    """Return the edges of the cells whose centres are `values`."""
    is_log = choose_scale(values) == "log"
    padded = np.pad(np.log(values) if is_log else values, 1, "reflect", reflect_type="odd")
    midpoints = (padded[1:] + padded[:-1]) / 2
    return np.exp(midpoints) if is_log else midpoints


def split_by_grids[T: (xr.Dataset, xr.DataArray)](
    sweeps: dict[str, T], grids: list[str]
) -> list[tuple[str, T]]:
    """Return a (label, slice) pair for each sweep and each combination of values of `grids`."""
    return [
        (label, sweep.isel(dict(zip(grids, index, strict=True))))
        for label, sweep in sweeps.items()
        for index in np.ndindex(*(sweep.sizes[grid] for grid in grids))
    ]
