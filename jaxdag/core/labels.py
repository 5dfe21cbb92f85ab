"""Align labelled inputs with node names. Labels compare as text. Imports neither pandas nor JAX."""

from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

type Names = tuple[str, ...]


def get_labels(axis: Iterable[Hashable]) -> Names | None:
    """Return the labels of `axis` as strings, or None for the default labels 0, 1, ..."""
    labels = tuple(map(str, axis))
    return None if labels == get_default_names(len(labels)) else labels


def get_default_names(node_count: int) -> Names:
    return tuple(map(str, range(node_count)))


def align_matrix[Value](
    matrix: Value, names: Sequence[Hashable] | None, parameter: str
) -> tuple[Value | np.ndarray, Names | None]:
    """Order the rows and columns of a labelled (d, d) matrix, or of each in a list, by `names`.

    An axis with the default labels follows the other axis. Unlabelled input is returned unchanged.

    Args:
        matrix: A DataFrame, a two-dimensional DataArray, a list of them, or any other value.
        names: The node order. Default: that of the first labelled matrix's columns. That order
            also applies if `names` are 0, 1, ... and the labels are not those numbers.
        parameter: The argument's name, for error messages.

    Returns:
        The aligned values, and the node names if any are known.
    """
    expected = None if names is None else tuple(map(str, names))
    if isinstance(matrix, list | tuple) and any(map(_is_labelled_matrix, matrix)):
        aligned = []
        for item in matrix:
            values, expected = align_matrix(item, expected, parameter)
            aligned.append(values)
        return np.array(aligned), expected
    if not _is_labelled_matrix(matrix):
        return matrix, expected
    labelled = cast("pd.DataFrame | xr.DataArray", matrix)
    frame = cast("pd.DataFrame", labelled.to_pandas() if hasattr(matrix, "coords") else matrix)
    rows, columns = map(get_labels, frame.axes)
    if frame.shape[0] != frame.shape[1]:
        if expected is not None and (rows or columns):  # Report the missing labels, if any.
            _find_indices(rows or expected, expected, f"the rows of {parameter}")
            _find_indices(columns or expected, expected, f"the columns of {parameter}")
        return matrix, expected
    default = get_default_names(len(frame))
    if rows is None and columns is None and set(expected or ()) != set(default):
        return frame.to_numpy(), expected
    labels = columns or rows or default
    is_numbered = set(labels) == set(default)  # A default axis then holds node numbers too.
    rows, columns = (axis or (default if is_numbered else labels) for axis in (rows, columns))
    is_positional = expected is None or (expected == default and not is_numbered)
    target = columns if is_positional else expected or default
    row_indices = _find_indices(rows, target, f"the rows of {parameter}")
    column_indices = _find_indices(columns, target, f"the columns of {parameter}")
    return frame.to_numpy()[np.ix_(row_indices, column_indices)], target


def align_vector[Value](vector: Value, names: Names, parameter: str) -> Value | np.ndarray:
    """Order a Series by `names`. Unlabelled input, or input for unnamed nodes, is unchanged."""
    if not hasattr(vector, "iloc") or np.ndim(vector) != 1:  # type: ignore[arg-type]
        return vector
    labels = tuple(map(str, vector.index))  # type: ignore[attr-defined]
    if set(labels) != set(names) and None in (get_labels(labels), get_labels(names)):
        return vector
    return np.asarray(vector)[_find_indices(labels, names, parameter)]


def _is_labelled_matrix(value: object) -> bool:
    return (hasattr(value, "iloc") or hasattr(value, "coords")) and getattr(value, "ndim", 0) == 2


def _find_indices(labels: Names, names: Names, description: str) -> list[int]:
    index_of = {label: index for index, label in enumerate(labels)}
    mismatches = {
        "missing": [name for name in names if name not in index_of],
        "unexpected": sorted(index_of.keys() - set(names)),
        "duplicate": [label for index, label in enumerate(labels) if index_of[label] != index],
    }
    if details := [f"{kind} {items!r:.200}" for kind, items in mismatches.items() if items]:
        raise ValueError(
            f"the labels of {description} do not match the node names: {', '.join(details)}. "
            "Rename them, or pass an array to match by position"
        )
    return [index_of[name] for name in names]
