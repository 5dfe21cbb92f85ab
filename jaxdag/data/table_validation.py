"""Validate tables of observations. Does not import JAX."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxdag.data.summary_rows import MIN_ROWS, find_summary_row

type Table = ArrayLike | pd.DataFrame

# Case-insensitive markers of a missing value. Those with a "#" are spreadsheet errors.
MISSING_VALUES = (
    "", "*", "?", "na", "n/a", "nan", "null",
    "#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#spill!", "#calc!",
    "#error!",
)  # fmt: skip
BOOLEANS = {"true": "1", "false": "0"}  # Case-insensitive.


def compute_covariance(table: Table, *, may_be_singular: bool = False) -> pd.DataFrame:
    """Return the labelled covariance of `table`, centred and divided by its row count."""
    frame = to_frame(table)
    rows = validate_observations(frame, extra_rows=2 - frame.shape[1] if may_be_singular else 1)
    return pd.DataFrame(np.cov(rows.to_numpy().T, bias=True), rows.columns, rows.columns)


def to_frame(table: Table) -> pd.DataFrame:
    """Convert a two-dimensional table to a DataFrame. An array's columns are named 0, 1, ..."""
    if isinstance(table, pd.DataFrame):
        return table
    if np.ndim(table) != 2:
        raise ValueError(
            "The data must be a table with a row per observation and a column per variable, as "
            f"pandas.read_csv returns; got {type(table).__name__} of shape {np.shape(table)}."
        )
    return pd.DataFrame(np.asanyarray(table), columns=getattr(table, "columns", None), copy=False)


def validate_observations(
    frame: pd.DataFrame, *, extra_rows: int = 1, drop_incomplete: bool = False
) -> pd.DataFrame:
    """Return `frame` as float64. Raise unless its columns are numeric, finite and not constant.

    Args:
        frame: One row per observation. It is not changed.
        extra_rows: The minimum of the row count minus the column count.
        drop_incomplete: Drop the rows with a missing value instead of raising.
    """
    if frame.shape[1] < 2:
        raise ValueError(f"The data must have 2 or more columns, not {frame.shape[1]}.")
    numbers = to_numeric(frame.set_axis(range(1, len(frame) + 1)), "in data row")
    if is_covariance(numbers) or has_row_per_column(frame.index, frame.columns):
        raise ValueError(
            "This looks like a covariance matrix, not rows of observations. To fit it, give its "
            "sample size: fit(covariance, samples=N), or jaxdag fit --samples N."
        )
    _reject_summary_row(numbers, frame.index)
    _reject_unnamed_index(numbers)
    min_rows = numbers.shape[1] + extra_rows
    if drop_incomplete:
        numbers = drop_incomplete_rows(numbers, min_rows)
    if len(numbers) < min_rows:
        raise ValueError(
            f"Too few rows: {numbers.shape[1]} columns need at least {min_rows}, but there are "
            f"{len(numbers)}. Each row must be one observation; otherwise add rows or drop columns."
        )
    _validate_finite(numbers)
    _reject_constant_columns(numbers)
    return numbers


def drop_incomplete_rows(numbers: pd.DataFrame, min_rows: int) -> pd.DataFrame:
    """Drop the rows with a missing value. Raise if that leaves fewer than `min_rows`."""
    complete, missing_counts = numbers.dropna(), numbers.isna().sum()
    if len(complete) < min_rows <= len(numbers):
        largest = missing_counts[missing_counts > 0].nlargest(10)
        details = ", ".join(f"{count} in column {name!r}" for name, count in largest.items())
        raise ValueError(
            f"Too few complete rows: {len(complete)} of {len(numbers)}, and {min_rows} are "
            f"required. Missing values: {details}. Fill them in, or leave such columns out."
        )
    return complete


def to_numeric(frame: pd.DataFrame, row_prefix: str) -> pd.DataFrame:
    """Convert to float64, with NaN for missing values. Raise, naming every column that has text.

    Args:
        frame: Columns of any type, with distinct row labels.
        row_prefix: The text that precedes a row label in the error message, such as "on line".
    """
    if frame.columns.has_duplicates:
        name = frame.columns[frame.columns.duplicated()].tolist()[0]
        raise ValueError(f"Two columns are named {name!r}. Rename or remove one.")
    numbers, errors = frame.copy(deep=False), []
    for index, (name, dtype) in enumerate(frame.dtypes.items()):
        if dtype.kind in "fiub":
            continue
        column = frame.iloc[:, index]
        if isinstance(dtype, pd.CategoricalDtype) and not dtype.ordered and column.nunique() > 2:
            raise ValueError(
                f"Column {name!r} has {column.nunique()} unordered categories, which have no "
                f"linear effect. Encode it with pandas.get_dummies(table, columns=[{name!r}], "
                "drop_first=True), convert it with astype(float) if it is a quantity, or drop it."
            )
        cells = column.dropna().astype(str).str.strip()
        cells = cells.str.lower().map(BOOLEANS).fillna(cells)
        cells = cells[~cells.str.lower().isin(MISSING_VALUES)]
        text = cells[pd.to_numeric(cells, errors="coerce").isna()]
        if len(text):
            errors.append(f"column {name!r} holds {text.iloc[0]!r} {row_prefix} {text.index[0]}")
        else:
            numbers.isetitem(index, cells.astype(float).reindex(frame.index))
    if errors:
        raise ValueError(
            f"Found text in place of numbers: {'; '.join(errors)}. Write numbers like -1234.5, "
            "or leave such columns out (jaxdag fit --ignore COLUMN)."
        )
    values = numbers.to_numpy(np.float64, na_value=np.nan)
    return pd.DataFrame(values, frame.index, frame.columns, copy=False)


def is_covariance(numbers: pd.DataFrame) -> bool:
    """Return whether `numbers` is a symmetric matrix, or one triangle, with a positive diagonal."""
    matrix = numbers.to_numpy(np.float64)
    if matrix.shape[0] != matrix.shape[1] or not (np.diag(matrix) > 0).all():
        return False
    deviations = np.sqrt(np.diag(matrix))
    return not (np.abs(matrix - matrix.T) > 1e-6 * np.outer(deviations, deviations)).any()


def has_row_per_column(labels: pd.Index | pd.Series, names: pd.Index) -> bool:
    """Return whether each column name also labels a row, as in a covariance or a part of one."""
    are_strings = labels.dtype.kind == names.dtype.kind == "O"
    return are_strings and len(names) > 1 and set(names) <= set(labels)


def _validate_finite(numbers: pd.DataFrame) -> None:
    if np.isfinite(numbers.to_numpy()).all():
        return
    missing, infinite = numbers.isna(), np.isinf(numbers)
    if incomplete := missing.index[missing.any(axis=1)].tolist():
        raise ValueError(
            f"Values are missing from {_format_columns(missing)}, in {len(incomplete)} of "
            f"{len(numbers)} rows, first in data row {incomplete[0]}. Fill them in, or drop those "
            "rows: fit(drop_incomplete=True), table.dropna(), or the flag --drop-incomplete."
        )
    raise ValueError(f"Values are infinite in {_format_columns(infinite)}. Drop those rows.")


def _reject_constant_columns(numbers: pd.DataFrame) -> None:
    values = numbers.to_numpy()
    low, high = values.min(0), values.max(0)
    magnitude = np.maximum(-low, high)
    # Halving first keeps the range of huge numbers finite.
    is_constant = pd.DataFrame([high / 2 - low / 2 <= magnitude * 1e-15], columns=numbers.columns)
    if is_constant.any(axis=None):
        raise ValueError(f"Values are constant in {_format_columns(is_constant)}. Drop them.")


def _reject_unnamed_index(numbers: pd.DataFrame) -> None:
    name, column = str(numbers.columns[0]), numbers.iloc[:, 0].to_numpy()
    is_counter = len(column) >= MIN_ROWS and column[0] in (0, 1) and (np.diff(column) == 1).all()
    if name in ("0", "Unnamed: 0") and is_counter:
        raise ValueError(
            "The first column has no name and counts the rows, like a saved index. Leave it out "
            "(X[:, 1:], index_col=0, or jaxdag fit --ignore 0). If it is a variable, name it."
        )


def _reject_summary_row(numbers: pd.DataFrame, labels: pd.Index) -> None:
    if (summary := find_summary_row(numbers.to_numpy())) is not None:
        label = labels[summary.row_index]
        suffix = f" ({label!r})" if isinstance(label, str) else ""
        raise ValueError(
            f"Data row {summary.row_index + 1}{suffix} of {len(numbers)} {summary.reason} in most "
            "columns, so it is not an observation. Remove it and any other summary row. To keep "
            "it, pass the covariance and the sample size instead of the rows."
        )


def _format_columns(mask: pd.DataFrame) -> str:
    """Return the names of the columns in which `mask` has a true entry, for an error message."""
    names = mask.columns[mask.any()].tolist()
    return f"column{'s' if len(names) > 1 else ''} {', '.join(map(repr, names))}"
