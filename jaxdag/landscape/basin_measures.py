"""Basin entropy and the uncertainty exponent of a 2-D array of labels."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxdag.core import validation

ENTROPY_BOX_SIZE = 5
_SHIFTS = np.array([1, 2, 4, 8, 16])


class BasinEntropy(NamedTuple):
    overall: float
    """The mean over boxes of the Gibbs entropy of their labels, in nats."""
    boundary: float
    """The mean over the boxes with several labels, or NaN. Above log 2 suggests a fractal."""


def basin_entropy(labels: ArrayLike, box: int = ENTROPY_BOX_SIZE) -> BasinEntropy:
    """Measure how mixed the labels of a map are within small boxes.

    Args:
        labels: A 2-D array, such as the `outcome` of `basins`.
        box: The side of a box, in cells. Cells that fill no box are left out.

    Returns:
        The mean entropy in nats of all boxes, `overall`, and of the mixed ones, `boundary`.

    Example:
        >>> import jaxdag as jd
        >>> entropy = jd.basin_entropy([[0, 1, 1, 1], [0, 1, 1, 1]], box=2)
        >>> print(f"{entropy.overall:.3f} {entropy.boundary:.3f}")
        0.347 0.693
    """
    labels = _validate_labels(labels)
    box = validation.validate_count(box, "box", 1, min(labels.shape))
    ny, nx = (length // box for length in labels.shape)  # the box count along each axis
    tiles = labels[: ny * box, : nx * box].reshape(ny, box, nx, box)
    boxes = tiles.swapaxes(1, 2).reshape(ny * nx, box * box)
    mixed = np.sort(boxes[(boxes != boxes[:, :1]).any(axis=1)], axis=1)
    if not len(mixed):
        return BasinEntropy(0.0, np.nan)
    is_segment_start = np.ones(mixed.shape, bool)  # where a segment of equal labels begins
    is_segment_start[:, 1:] = mixed[:, 1:] != mixed[:, :-1]
    fractions = np.diff(np.flatnonzero(is_segment_start), append=is_segment_start.size) / box**2
    total = -float(np.sum(fractions * np.log(fractions)))
    return BasinEntropy(total / len(boxes), total / len(mixed))


def uncertainty_exponent(labels: ArrayLike) -> float:
    """Fit the power of eps by which the fraction of pairs eps apart with different labels grows.

    The fit uses eps from 1 to 16 cells, and to a sixteenth of the map at most.

    Args:
        labels: A 2-D array, such as the `outcome` of `basins`.

    Returns:
        1 for a smooth boundary, and towards 0 for a fractal one, whose dimension is 2 minus this.
        NaN if the map has one label or fewer than 32 cells a side.

    Example:
        >>> import jaxdag as jd
        >>> halves = [[0] * 128 + [1] * 128] * 256
        >>> print(f"{jd.uncertainty_exponent(halves):.1f}")
        1.0
    """
    labels = _validate_labels(labels)
    shifts = _SHIFTS[min(labels.shape) >= 16 * _SHIFTS]
    uncertain = [
        sum(np.count_nonzero(m[k:] != m[:-k]) / m[k:].size for m in (labels, labels.T))
        for k in shifts
    ]
    if len(shifts) < 2 or not all(uncertain):
        return np.nan
    return float(np.polyfit(np.log(shifts), np.log(uncertain), 1)[0])


def _validate_labels(labels: ArrayLike) -> np.ndarray:
    array = np.asarray(labels)
    if array.ndim != 2 or not array.size or np.any(array != array):
        raise ValueError(
            "labels must be a 2-D array without NaN, such as basins(...).outcome; "
            f"got shape {array.shape}"
        )
    return array
