"""Per-run records, appended to a NumPy or CSV file during a sweep."""

import io
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxdag.core.outcome import OUTCOME_NAMES, Outcome
from jaxdag.problems.solution import Solution
from jaxdag.storage.outputs import FileKind

RECORDS_FILE = FileKind(
    "the records of a sweep",
    rb"\A(\x93NUMPY(?s:.){6}\{'descr': \[\('run',|run,[^\n]*,steps_taken,distance,value)",
    (".npy", ".csv"),
)
_UNRANKED_MINIMUM = -1  # which of an Objective's minima is the lowest is known only at the end
_TAIL_BYTES = 256
# A column for each of more coordinates would make a header longer than `np.load` accepts.
_MAX_COORDINATES = 200
_MAX_HEADER_BYTES = 10**7


class EncodedRows(NamedTuple):
    dtype: np.dtype
    encoded: bytes


def encode_rows(
    suffix: str,
    run: np.ndarray,
    numbers: dict[str, np.ndarray],
    starts: np.ndarray | None,
    solution: Solution,
    ranked: bool,
) -> EncodedRows:
    """Encode a row per run. If `starts` is None, omit the start and end points."""
    columns = {"run": run, **numbers}
    endpoints = {} if starts is None else {"start": starts, "end": solution.point}
    for name, points in endpoints.items():
        if suffix == ".npy" and math.prod(points.shape[1:]) > _MAX_COORDINATES:
            columns[f"{name}_point"] = points
            continue
        for index in np.ndindex(points.shape[1:]):
            columns["_".join(map(str, (name, *index)))] = points[:, *index]
    outcome = solution.outcome.astype(np.int8)
    if not ranked:
        outcome = np.where(outcome == Outcome.GLOBAL, _UNRANKED_MINIMUM, outcome)
    columns |= {
        "outcome": outcome,
        "converged": solution.converged,
        "steps_taken": solution.steps.astype(np.int64),
        "distance": solution.distance,
        "value": solution.value,
        **solution.metrics,
    }
    fields = [(name, column.dtype, column.shape[1:]) for name, column in columns.items()]
    table = np.rec.fromarrays(list(columns.values()), dtype=np.dtype(fields))
    if suffix == ".npy":
        return EncodedRows(table.dtype, table.tobytes())
    columns["outcome"] = np.array([*OUTCOME_NAMES, "minimum"])[columns["outcome"]]
    text = pd.DataFrame(columns).to_csv(header=False, index=False, lineterminator="\n")
    return EncodedRows(table.dtype, text.encode())


class RecordOffset(NamedTuple):
    """The byte length of the complete rows, and their last bytes, which identify the file."""

    length: int = 0
    tail: bytes = b""

    def verify(self, path: Path) -> None:
        if not self.length:
            return
        if not path.exists() or path.stat().st_size < self.length:
            raise ValueError(f"{path} is missing or shorter than when the sweep was saved")
        with path.open("rb") as file:
            file.seek(self.length - len(self.tail))
            if file.read(len(self.tail)) != self.tail:
                raise ValueError(f"{path} does not hold the records that the sweep wrote there")


class _AsciiList(list[object]):
    """A list with an ASCII repr, as a .npy header is a Python literal in Latin-1."""

    def __repr__(self) -> str:
        return ascii(list(self))


class RecordFile:
    """A file of complete rows up to `end`. Rows after the checkpoint are truncated on resuming."""

    def __init__(
        self, path: Path, end: RecordOffset, node_names: Sequence[str] | None = None
    ) -> None:
        self.path, self.end, self.node_names = path, end, node_names
        self.dtype: np.dtype | None = None
        path.touch()
        os.truncate(path, end.length)
        if end.length and path.suffix.lower() == ".npy":
            # An earlier version may have used other column names, and its header must be kept.
            with path.open("rb") as file:
                np.lib.format.read_magic(file)
                self.dtype = np.lib.format.read_array_header_2_0(file, _MAX_HEADER_BYTES)[2]

    def append(self, rows: EncodedRows) -> None:
        if self.dtype is None:
            fields = [(self._label_column(name), *rest) for name, *rest in rows.dtype.descr]
            self.dtype = np.dtype(fields)
        with self.path.open("r+b") as file:
            file.seek(self.end.length)
            if not self.end.length:
                file.write(self._encode_header(0))
            file.write(rows.encoded)
            length = file.tell()
        self.end = RecordOffset(length, rows.encoded[-_TAIL_BYTES:])

    def flush(self, row_count: int) -> None:
        """Sync the first `row_count` rows to disk, with a valid header."""
        if self.dtype is not None and self.end.length:
            with self.path.open("r+b") as file:
                file.truncate(self.end.length)
                if self.path.suffix.lower() == ".npy":  # A CSV header has no row count.
                    file.write(self._encode_header(row_count))
                file.flush()
                os.fsync(file.fileno())

    def _label_column(self, column: str) -> str:
        """Rename a weight's column, such as end_0_1, after its nodes: end_dose->level."""
        match = re.fullmatch(r"(start|end)_(\d+)_(\d+)", column)
        if match is None or self.node_names is None:
            return column
        return f"{match[1]}_{self.node_names[int(match[2])]}->{self.node_names[int(match[3])]}"

    def _encode_header(self, row_count: int) -> bytes:
        assert self.dtype is not None and self.dtype.names is not None
        if self.path.suffix.lower() == ".csv":
            from jaxdag.data.tables import format_csv

            return format_csv(pd.DataFrame(columns=self.dtype.names)).encode()
        header = io.BytesIO()  # NumPy pads it, so that its length does not depend on `row_count`
        fields = {
            "descr": _AsciiList(self.dtype.descr),
            "fortran_order": False,
            "shape": (row_count,),
        }
        np.lib.format.write_array_header_2_0(header, fields)
        return header.getvalue()
