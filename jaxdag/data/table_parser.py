"""Parse a delimited text file: detect its separator, header and data rows."""

import csv
import io
import itertools
import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from jaxdag.data.table_validation import BOOLEANS, MISSING_VALUES

Lines = dict[int, str]  # Keyed by line number.
Cells = list[str]
Rows = dict[int, Cells]  # Keyed by the row's first line number.

_NUMBER = re.compile(r"[-+]?((\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|inf(inity)?|nan)", re.IGNORECASE)
# Not the spreadsheet errors #N/A and #DIV/0!, nor a header that starts with "#" or "# of".
_COMMENT = re.compile(r"#+ (?!of .*[,;|\t])|#(?! |N/A|[A-Z/0]+[!?])[^,;|\t]*$")
_HEAD_ROWS = 200  # Rows inspected to detect the layout.


class TableParser:
    """The non-blank lines of a file, split into comments and content, and their separator."""

    def __init__(self, text: str) -> None:
        lines = {n: line for n, line in enumerate(text.split("\n"), 1) if line.strip(' \t,;|"')}
        self.comments = {n: line for n, line in lines.items() if _COMMENT.match(line)}
        self.lines = {n: line for n, line in lines.items() if n not in self.comments}
        if not self.lines:
            raise ValueError("the file is empty.")
        # The comma is tested last because it is also a decimal mark. Titles are at the top, so only
        # the second half of the head is inspected.
        head = [re.sub(r'"[^"]*"', "x", line) for line in list(self.lines.values())[:_HEAD_ROWS]]
        sample = head[len(head) // 2 :]
        common = [sep for sep in "\t;|," if 2 * sum(sep in line for line in sample) >= len(sample)]
        self.separator = common[0] if common else " "

    def _split_rows(self, lines: Lines) -> Iterator[tuple[int, Cells]]:
        """Yield each row's line number and cells. A quoted cell may span several lines."""
        numbers, texts = list(lines), list(lines.values())
        if self.separator == " ":
            texts = [text.strip().replace("\t", " ") for text in texts]
        terminated = (text + "\n" for text in texts)
        reader = csv.reader(terminated, delimiter=self.separator, skipinitialspace=True)
        while reader.line_num < len(numbers):
            yield numbers[reader.line_num], next(reader)

    def read_head(self, row_count: int = _HEAD_ROWS) -> Rows:
        """Return the first `row_count` rows, with whitespace stripped from their cells."""
        head = itertools.islice(self._split_rows(self.lines), row_count)
        return {n: [cell.strip() for cell in cells] for n, cells in head}

    def read_frame(self, header: bool | None) -> pd.DataFrame:
        """Return the cells, with any column names, indexed by line number."""
        head = self.read_head()
        start = _find_data_start(head)
        names = _find_names(head, start)
        if names is None:
            names = self._parse_comment_header(head, start, header)
        if names is None and (_is_header(head, start) if header is None else header):
            names, start = head[start], min((n for n in head if n > start), default=0)
            if not start:
                raise ValueError("there are no rows under the header.")
        _reject_thousands_points([cells for n, cells in head.items() if n >= start])
        frame = self._read_body(start, len(head[start]))
        return frame.dropna(axis=1, how="all") if names is None else _name_columns(frame, names)

    def _parse_comment_header(self, head: Rows, start: int, header: bool | None) -> Cells | None:
        """Return the column names in a line that starts with "#", directly above the data."""
        line = max((n for n in self.comments if n < start), default=None)
        if line is None:
            return None
        [(_, cells)] = self._split_rows({line: self.comments[line].lstrip("# ")})
        if len(cells) != len(head[start]):
            return None
        names = [cell.strip() for cell in cells]
        # The "#" abbreviates "number" above a column of counts.
        first_cells = [row[0] for n, row in head.items() if n >= start]
        is_count = all(cell.isdecimal() or cell.lower() in MISSING_VALUES for cell in first_cells)
        if self.separator != " " and is_count:
            return [self.comments[line].split(self.separator)[0].strip(), *names[1:]]
        # numpy.savetxt writes its header as a comment.
        return names if line == start - 1 and not header else None

    def _read_body(self, start: int, width: int) -> pd.DataFrame:
        lines = {n: line for n, line in self.lines.items() if n >= start}
        # pandas would pad a short row with NaN, although its cells may be misaligned.
        widths = {n: len(cells) for n, cells in self._split_rows(lines)}
        if ragged := [n for n in widths if widths[n] != width]:
            raise ValueError(
                f"line {ragged[0]} has {widths[ragged[0]]} cells but line {start} has {width}. "
                "Give every row the same cells, and remove any notes among the data."
            )
        return pd.read_csv(
            io.BytesIO("\n".join(lines.values()).encode()),
            sep=r"\s+" if self.separator == " " else self.separator,
            header=None,
            na_values=MISSING_VALUES,
            skipinitialspace=True,
            low_memory=False,
        ).set_axis(np.fromiter(widths, int))


def _reject_thousands_points(rows: list[Cells]) -> None:
    """Raise if a column such as 839, 960, 1.038 probably uses "." as a thousands separator."""
    for column in zip(*rows, strict=False):
        cells = [cell for cell in column if re.search(r"\d", cell)]
        grouped = [cell for cell in cells if re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", cell)]
        integers = [cell for cell in cells if re.fullmatch(r"-?\d{1,3}", cell)]
        has_hundreds = any(abs(int(cell)) >= 100 for cell in integers)
        if grouped and has_hundreds and len(grouped) + len(integers) == len(cells) > 5:
            raise ValueError(
                f"the point in {grouped[0]} is ambiguous, as its column has integers such as "
                f"{integers[0]}. Remove any thousands separator, or add decimals to all numbers."
            )


def _find_data_start(rows: Rows) -> int:
    counts = {n: sum(map(_is_number, cells)) for n, cells in rows.items()}
    if not (max_count := max(counts.values())):
        raise ValueError(
            f"found no rows of numbers; line {max(rows)} holds {rows[max(rows)][:3]}. "
            "Write one row per line, with plain numbers and no units."
        )
    start = next(n for n in rows if 2 * counts[n] > max_count)
    # Preceding rows are data too, if they differ from it only by missing values.
    for n in reversed([n for n in rows if n < start]):
        cells, below = rows[n], rows[start]
        if len(cells) != len(below):
            break
        text = [lower for cell, lower in zip(cells, below, strict=True) if _is_text(cell)]
        is_data = not text or (counts[n] > 0 and all(map(_is_text, text)))
        # In two columns, one number and one typo make an invalid row, not a header.
        if not is_data and (len(cells) != 2 or not any(map(_NUMBER.fullmatch, cells))):
            break
        start = n
    return start


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) or cell.lower() in BOOLEANS


def _is_text(cell: str) -> bool:
    return not _is_number(cell) and cell.lower() not in MISSING_VALUES


def _find_names(rows: Rows, start: int) -> Cells | None:
    """Return the row of names above line `start`, or None if there are only titles."""
    above = [n for n in rows if n < start]
    if not above:
        return None
    line, names = above[-1], rows[above[-1]]
    cell_count = max(sum(map(bool, cells)) for n, cells in rows.items() if n >= start)
    if line - 1 in rows and sum(map(bool, rows[line - 1])) >= max(2, cell_count - 1):
        raise ValueError(
            f"lines {line - 1} and {line} both look like headers. Keep one row of column names, "
            "and remove any row of units."
        )
    is_title = cell_count > 1 and names[0] and not any(names[1:])
    return None if is_title else names


def _is_header(rows: Rows, start: int) -> bool:
    """Return whether the numeric row at `start` names the columns. Raise if that is ambiguous."""
    first = rows[start]
    body = [cells for n, cells in rows.items() if n >= start and len(cells) == len(first)]
    indices = [str(i) for i in range(len(first))]
    if len(body) > 1 and first == ["", *indices[:-1]]:  # An array saved by pandas with its index.
        return True
    numerals = [cell.replace(",", ".") for cells in body for cell in cells]
    values = pd.to_numeric(numerals, errors="coerce").astype(float).reshape(len(body), -1)
    values = values[:, np.isfinite(values[0]) & np.isfinite(values[1:]).any(0)]
    if not values.size or not _resembles_labels(values[0], values[1:]):
        return False
    if first == indices and len(first) > 2:  # The same without the index.
        return True
    raise ValueError(
        f"line {start} is ambiguous: {', '.join(first[:4])} could be column labels or data. Say "
        "which with --header or --no-header (in Python, header=True or header=False)."
    )


def _resembles_labels(first: np.ndarray, others: np.ndarray) -> bool:
    """Return whether `first`, unlike the `others`, resembles years, ids or wavelengths."""
    row_count, width = others.shape
    if len(set(first)) < width or first.min() < 0:
        return False
    table = np.vstack([first, np.where(np.isfinite(others), others, np.nan)])
    steps = np.diff(table)
    # A feature is tested only if a data row would rarely have it by chance.
    features = []
    if width > 2 or row_count >= 10 or first.tolist() == [0, 1]:
        features.append(~(table % 1 > 0).any(1))  # Integers.
    if width > 2:
        features.append(np.isclose(steps, steps[:, :1], atol=0).all(1))  # Evenly spaced.
    if width > 5:
        features.append((steps > 0).all(1))  # Increasing.
    if any(feature[0] and feature[1:].mean() < 0.1 for feature in features):
        return True
    low, high = np.nanmin(table[1:], 0), np.nanmax(table[1:], 0)
    margin = (high - low) * (0.1 + 10 / row_count)
    is_outlier = (first < low - margin) | (first > high + margin)
    return row_count > 2 and is_outlier.mean() >= 0.5


def _name_columns(frame: pd.DataFrame, names: Cells) -> pd.DataFrame:
    width, is_nonempty = frame.shape[1], frame.notna().any()
    if len(names) == width - 1:  # R writes no header cell for its row names.
        names = ["", *names] if is_nonempty.iloc[-1] else [*names, ""]
    if len(names) < width or any(names[width:]):
        raise ValueError(
            f"the header has {len(names)} cells but line {frame.index[0]} has {width}. "
            "Use one separator throughout, and a point as the decimal mark."
        )
    labels = [name or f"Unnamed: {i}" for i, name in enumerate(names[:width])]
    is_used = is_nonempty.to_numpy() | [bool(name) for name in names[:width]]
    return frame.set_axis(labels, axis=1).loc[:, is_used]
