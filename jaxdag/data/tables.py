"""Read tables of observations and covariance matrices, and format CSV."""

import contextlib
import csv
import re
import warnings
from collections.abc import Collection, Hashable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from jaxdag.core.labels import align_matrix
from jaxdag.data.table_parser import TableParser
from jaxdag.data.table_validation import BOOLEANS, has_row_per_column, is_covariance, to_numeric

_DECIMAL_COMMA = r"[-+]?\d*,\d+(?:[eE][-+]?\d+)?"
_THOUSANDS = r"[-+]?[1-9]\d{0,2},\d{3}"


class CovarianceFileError(ValueError):
    """`read_table` received a covariance file, which requires `read_covariance`."""


def read_table(
    path: str | Path,
    *,
    header: bool | None = None,
    ignore: Collection[str] = (),
    only: Collection[str] = (),
) -> pd.DataFrame:
    """Read a table of numbers from a delimited text file.

    Titles, blank rows, # comments and a saved index are skipped. Any other text raises a
    ValueError that gives the line and the column.

    Args:
        path: A UTF-8 file whose cells are separated by commas, tabs, semicolons, bars or spaces.
        header: Whether a first row of numbers, such as years, names the columns. By default it
            is data if it resembles the other rows, and rejected as ambiguous if it does not.
        ignore: Names of columns to drop.
        only: Lowercase column names. If two or more columns match, the others are dropped.

    Returns:
        The numbers as float64, with NaN for missing values. Without a header the columns are
        named 0, 1, ...

    Example:
        >>> import jaxdag as jd, pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "doses.csv")
        ...     _ = path.write_text("dose;level\\n1,5;3\\n2,5;*\\n")
        ...     jd.read_table(path).to_dict("list")
        {'dose': [1.5, 2.5], 'level': [3.0, nan]}
    """
    with _open_table(path) as parser:
        if _parse_tetrad(parser) is None:
            cells = parser.read_frame(header)
            if not _is_undetected_covariance(cells, ignore):
                frame = drop_saved_index(_select_columns(cells, ignore, only))
                return _parse_numbers(frame).reset_index(drop=True)
    raise CovarianceFileError(
        f"{path} holds a covariance matrix, not rows of observations. Read it with "
        "read_covariance, or pass it to jaxdag fit."
    )


def read_covariance(
    path: str | Path, *, header: bool | None = None, ignore: Collection[str] = ()
) -> tuple[pd.DataFrame, int | None]:
    """Read a covariance or correlation matrix, for `fit(matrix, samples=samples)`.

    Args:
        path: Either Tetrad's form (a line with the sample size, a line of names, and the lower
            triangle), or a square table as for `read_table`, with or without labels for its
            rows. One triangle of the table may be empty.
        header: As for `read_table`.
        ignore: Names of variables to drop.

    Returns:
        The labelled matrix, and the sample size, or None if the file does not state it.

    Example:
        >>> import jaxdag as jd, pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "covariance.txt")
        ...     _ = path.write_text("120\\nx y\\n1\\n0.5 2\\n")
        ...     matrix, samples = jd.read_covariance(path)
        >>> matrix.to_numpy().tolist(), samples
        ([[1.0, 0.5], [0.5, 2.0]], 120)
    """
    with _open_table(path) as parser:
        tetrad = _parse_tetrad(parser)
        cells, samples = tetrad or (_drop_row_labels(parser.read_frame(header)), None)
        matrix = _parse_numbers(cells)
        if not is_covariance(matrix):
            raise ValueError(
                f"this {len(matrix)} x {matrix.shape[1]} table is no covariance, which is square "
                "and symmetric, with a positive diagonal. For observations, omit the sample size."
            )
        matrix = matrix.set_axis(matrix.columns)
        names = _select_columns(matrix, ignore).columns
        return matrix.fillna(matrix.T).loc[names, names], samples


def format_csv(frame: pd.DataFrame, *, index: bool = False) -> str:
    """Return `frame` as CSV, with a quote before any text that a spreadsheet would evaluate."""
    safe = frame.rename(index=_escape_formula, columns=_escape_formula)
    safe = safe.rename_axis(index=_escape_formula(frame.index.name))
    for position, dtype in enumerate(safe.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            safe.isetitem(position, safe.iloc[:, position].map(_escape_formula))
    return safe.to_csv(index=index, lineterminator="\n")


def drop_saved_index(frame: pd.DataFrame) -> pd.DataFrame:
    """Drop the row labels that pandas and R save as columns, and those of a labelled matrix.

    A column that may instead hold measurements is reported: by a warning if its values are
    non-negative integers, as in a shuffled index, and otherwise by a ValueError.
    """
    is_index = _find_index_columns(frame)
    for name, column in frame.loc[:, is_index].items():
        text = column.dropna().astype(str).str.lower().replace(BOOLEANS).str.replace(",", ".")
        values = pd.to_numeric(text, errors="coerce").dropna()
        if 2 * len(values) <= len(text) or str(name).lower() == "id":
            continue
        description = f"column {name!r} (values {', '.join(map(str, column[:3]))}, ...)"
        if ((values % 1 != 0) | (values < 0)).any():
            raise ValueError(
                f"{description} has no name in the header, and is not a row index. Name it, or "
                f"leave it out (jaxdag fit --ignore {name!r})."
            )
        is_counter = values.is_monotonic_increasing or values.max() - values.min() < len(values)
        if not (is_counter and values.is_unique):
            message = f"Dropped {description} as a row index. If it is a variable, rename it."
            warnings.warn(message, stacklevel=3)
    return frame.loc[:, ~is_index]


def _find_index_columns(frame: pd.DataFrame) -> np.ndarray:
    def is_index(name: Hashable, column: pd.Series) -> bool:
        if re.fullmatch(r"Unnamed: 0(\.\d+)*", str(name)):
            return True
        is_id = str(name).lower() in ("index", "level_0", "id", "row", "#") and column.is_unique
        if is_id and (pd.to_numeric(column, errors="coerce") % 1 == 0).all():
            return True
        return column.dtype.kind == "O" and has_row_per_column(column, frame.columns.drop(name))

    return np.array([is_index(name, column) for name, column in frame.items()], bool)


def _escape_formula(value: object) -> object:
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


@contextlib.contextmanager
def _open_table(path: str | Path) -> Iterator[TableParser]:
    """Yield a parser for `path`, and prefix errors raised in the block with `path`."""
    try:
        yield TableParser(Path(path).read_text(encoding="utf-8-sig").replace("\N{MINUS SIGN}", "-"))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None


def _parse_tetrad(parser: TableParser) -> tuple[pd.DataFrame, int] | None:
    """Return the cells and sample size of a covariance in Tetrad's format, or None."""

    def read_nonempty(count: int) -> dict[int, list[str]]:
        rows = {n: [cell for cell in cells if cell] for n, cells in parser.read_head(count).items()}
        return {n: cells for n, cells in rows.items() if cells != ["/covariance"]}

    head = list(read_nonempty(4).values())
    if len(head) < 3 or len(head[1]) < 2 or not " ".join(head[0]).isdecimal():
        return None
    [samples], names = head[:2]
    rows = dict(list(read_nonempty(len(names) + 4).items())[2:])
    widths = [len(cells) for cells in rows.values()]
    cells = pd.DataFrame({n: pd.Series(row) for n, row in rows.items()}).T
    is_full = widths == [len(names)] * len(names) and is_covariance(_parse_numbers(cells))
    if is_full or widths == list(range(1, len(names) + 1)):
        return cells.set_axis(names, axis=1), int(samples)
    return None


def _drop_row_labels(cells: pd.DataFrame) -> pd.DataFrame:
    """Return a matrix without its row labels, with the rows in the order of the columns."""
    labels, names = cells.iloc[:, 0], cells.columns[1:]
    if has_row_per_column(labels, names):
        return cells.iloc[[labels.tolist().index(name) for name in names], 1:]
    if str(cells.columns[0]) == "Unnamed: 0" and labels.dtype.kind == "O":
        labelled = cells.iloc[:, 1:].set_axis(labels)
        align_matrix(labelled, names, "the covariance")  # Raises if the labels differ.
    return drop_saved_index(cells)


def _is_undetected_covariance(cells: pd.DataFrame, ignore: Collection[str]) -> bool:
    """Return whether `cells` is a covariance that `validate_observations` would not detect.

    It detects a square covariance from which no column is dropped.
    """
    frame = cells.loc[:, ~_find_index_columns(cells)]
    is_square = len(frame) == frame.shape[1]
    if is_square and not ignore:
        return False
    if has_row_per_column(cells.iloc[:, 0], cells.columns[1:]):
        return True
    with contextlib.suppress(ValueError):  # A covariance contains no text.
        return is_square and is_covariance(_parse_numbers(frame))
    return False


def _select_columns(
    frame: pd.DataFrame, ignore: Collection[str], only: Collection[str] = ()
) -> pd.DataFrame:
    names = frame.columns.astype(str)
    if unknown := set(ignore) - set(names):
        raise ValueError(f"there is no column {min(unknown)!r} to ignore.")
    is_included = ~names.isin(ignore)
    is_requested = is_included & names.str.lower().isin(only)
    return frame.loc[:, is_requested if is_requested.sum() > 1 else is_included]


def _parse_numbers(cells: pd.DataFrame) -> pd.DataFrame:
    """Convert `cells`, indexed by line number, to floats. Accepts a decimal point or comma."""
    text = cells.select_dtypes(exclude="number")
    strings = pd.Series(text.to_numpy().ravel()).dropna().astype(str).str.strip()
    # 1,234 may have a thousands separator; 0,25 or 12,5 in any cell implies a decimal comma.
    has_decimal_comma = strings.str.fullmatch(_DECIMAL_COMMA) & ~strings.str.fullmatch(_THOUSANDS)
    if not has_decimal_comma.any():
        return to_numeric(cells.astype(dict.fromkeys(text, object)), "on line")
    for name, column in cells.items():
        has_point = column.astype(str).str.contains(r"\d\.\d") if name in text else column % 1 > 0
        if has_point.any():
            raise ValueError(
                f"column {name!r} has a point on line {has_point.idxmax()}, but other numbers "
                "have a decimal comma. Use one decimal mark and no thousands separator."
            )
    return to_numeric(cells.replace(r"^(\s*[-+]?\d*),(?=\d)", r"\1.", regex=True), "on line")
