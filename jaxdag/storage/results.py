"""A sweep's result as NetCDF, tidy CSV and JSON."""

import contextlib
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xarray as xr

from jaxdag.statistics.accumulator import SweepAccumulator
from jaxdag.statistics.example_runs import ExampleRuns
from jaxdag.statistics.minima import Minima
from jaxdag.statistics.moments import EMPTY_MOMENTS
from jaxdag.statistics.paired_statistics import PairedStatistics
from jaxdag.storage import records, schema
from jaxdag.storage.migration import FORMAT_VERSION, read_version, upgrade_checkpoint
from jaxdag.storage.outputs import FileKind, FileName

if TYPE_CHECKING:
    import h5py

RESULT_FILE = FileKind(
    "the result of a sweep",
    rb'\A([^\n]*,count,fraction,ci_low,ci_high,|\{"format_version": \d+, "specification": )',
    (".nc", ".csv", ".json"),
)
METRIC_TITLES = {"shd": "SHD", "tpr": "TPR", "fdr": "FDR", "exact": "exact recovery"}
_GROUP = "checkpoint"
_JSON_ATTRIBUTES = ("specification", "bins", "metrics", "plans")
_TABLES: dict[str, type] = {"kept": ExampleRuns, "minima": Minima, "pairs": PairedStatistics}
# With a true graph, these metrics are shown only on request.
_MINOR_METRICS = ("exact", "edges", "score", "varsortability")
_NO_RECORDS = records.RecordOffset()


class CorruptFileError(ValueError):
    """The file is not a complete NetCDF file."""


class Checkpoint(NamedTuple):
    """The state that a NetCDF result stores in addition to the Dataset, to resume its sweep."""

    accumulator: SweepAccumulator
    identity: dict[str, Any]
    written: list[str]
    """The sweep's other files, which it may replace, relative to the result's directory."""
    record_end: records.RecordOffset = _NO_RECORDS
    version: int = FORMAT_VERSION


def to_netcdf(result: xr.Dataset, checkpoint: Checkpoint) -> bytes:
    """Encode the file in memory, since HDF5 does not recover from a failed write."""
    import h5py

    buffer, accumulator = io.BytesIO(), checkpoint.accumulator
    result.to_netcdf(buffer, engine="h5netcdf")  # type: ignore[call-overload]
    arrays = {"sums": accumulator.sums, "stopped": accumulator.stopped.astype(np.int8)}
    if accumulator.moments.size:
        arrays["moments"] = accumulator.moments
    tables = accumulator.example_runs, accumulator.minima, accumulator.pairs
    for part, table in zip(_TABLES, tables, strict=True):
        if table is not None:
            arrays |= {f"{part}/{key}": column for key, column in schema.to_table(table).items()}
    with h5py.File(buffer, "a") as file:
        group = file.create_group(_GROUP, track_order=True)
        group.attrs["identity"] = json.dumps(checkpoint.identity)
        group.attrs["written"] = json.dumps(checkpoint.written)
        group.attrs["record_bytes"] = checkpoint.record_end.length
        group.attrs["record_tail"] = checkpoint.record_end.tail.hex()
        for name, array in arrays.items():
            group.create_dataset(name, data=array, fletcher32=bool(array.size))
    return buffer.getvalue()


@contextlib.contextmanager
def _open_hdf5(path: Path) -> Iterator["h5py.File"]:
    import h5py

    content = io.BytesIO(path.read_bytes())  # HDF5 would lock the file itself
    try:
        with h5py.File(content, "r") as file:
            read_version(file.attrs, path)
            yield file
    except OSError, KeyError, RuntimeError:
        raise CorruptFileError(f"{path} is truncated, damaged or not a result of a sweep") from None


def read_attributes(path: Path) -> dict[str, Any]:
    """Read the global attributes. NetCDF stores a scalar as an array of length 1."""
    with _open_hdf5(path) as file:
        return {key: x[0] if np.shape(x) == (1,) else x for key, x in file.attrs.items()}


def read_result(source: xr.Dataset | FileName) -> xr.Dataset:
    """Return the Dataset of a sweep. For a CSV or JSON export, read its checkpoint."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if not path.is_file():
            raise ValueError(f"there is no file {path}")
        if path.suffix.lower() != ".nc" and not (path := Path(f"{path}.nc")).is_file():
            raise ValueError(f"give the .nc file that was written with {source}")
        read_attributes(path)  # Rejects a corrupt file and a newer format version.
        source = xr.load_dataset(io.BytesIO(path.read_bytes()), engine="h5netcdf")
    if not isinstance(source, xr.Dataset) or "specification" not in source.attrs:
        raise ValueError(f"this is not the result of a sweep or its file: {source!r:.80}")
    if "resolution" in source.attrs:
        raise ValueError("this is a basin map, not a sweep. To follow one start, use solve")
    return source


def read_checkpoint(path: Path) -> Checkpoint:
    with _open_hdf5(path) as file:
        if _GROUP not in file:
            raise ValueError(f"{path} holds no checkpoint of a sweep")
        group, attrs = file[_GROUP], file[_GROUP].attrs
        stored = {
            name: {key: x[:] for key, x in item.items()} if name in _TABLES else item[:]
            for name, item in group.items()
        }
        arrays = upgrade_checkpoint(stored)
        examples, minima, pairs = (
            cls(**schema.to_fields(cls, arrays[part])) if part in arrays else None
            for part, cls in _TABLES.items()
        )
        assert examples is not None
        sums, plans = arrays["sums"], json.loads(file.attrs.get("plans", "[]"))
        moments = arrays.get("moments", np.tile(EMPTY_MOMENTS, (*sums.shape[:2], 0, 1)))
        stopped, tail = arrays["stopped"].astype(bool), bytes.fromhex(attrs.get("record_tail", ""))
        accumulator = SweepAccumulator(sums, stopped, moments, examples, minima, pairs, plans)
        identity, written = json.loads(attrs["identity"]), json.loads(attrs["written"])
        end = records.RecordOffset(int(attrs["record_bytes"]), tail)
        return Checkpoint(accumulator, identity, written, end, read_version(file.attrs, path))


def get_metric_names(result: xr.Dataset) -> list[str]:
    """Return the names of the metrics whose means are in `result`."""
    names = json.loads(result.attrs.get("metrics", "[]"))
    return [name for name in names if f"mean_{name}" in result]


def select_default_metrics(names: list[str]) -> list[str]:
    """Return the metrics among `names` that a figure or a table shows by default."""
    return [name for name in names if "shd" not in names or name not in _MINOR_METRICS]


def to_csv(result: xr.Dataset) -> bytes:
    """Encode `result` as CSV with a row per cell and outcome."""
    from jaxdag.data.tables import format_csv

    table = result.drop_dims(["minimum", "example"], errors="ignore")
    frame = table.to_dataframe(result["count"].dims).reset_index()
    return format_csv(frame).encode()


def to_json(result: xr.Dataset) -> bytes:
    return json.dumps(to_dict(result), allow_nan=False).encode() + b"\n"


def to_dict(result: xr.Dataset) -> dict[str, Any]:
    """Return the attributes, and a table for each cell and each minimum. NaN becomes None."""
    data = {**result.attrs, "cells": list_cells(result)}
    data |= {key: json.loads(data[key]) for key in _JSON_ATTRIBUTES if key in data}
    minima = {
        str(name).removeprefix("minimum_"): _to_json_list(column.values)
        for name, column in result.items()
        if "minimum" in column.dims
    }
    return data | {"minima": _to_rows(minima)} if minima else data


def list_cells(result: xr.Dataset, max_cells: int | None = None) -> list[dict[str, Any]]:
    """Return the coordinates and variables of each cell, or of the first `max_cells`."""
    cell, outcomes = result["converged"], result["outcome"].values.tolist()
    columns: dict[str, Any] = {}
    for name in (*cell.dims, *cell.coords, *result.drop_dims("minimum", errors="ignore")):
        variable = result[name].variable
        extra_dims = {dim: size for dim, size in variable.sizes.items() if dim not in cell.dims}
        values = variable.set_dims({**cell.sizes, **extra_dims}).values
        rows = _to_json_list(values.reshape(cell.size, *extra_dims.values())[:max_cells])
        if "outcome" in extra_dims:
            rows = [dict(zip(outcomes, row, strict=True)) for row in rows]
        columns[str(name)] = rows
    return _to_rows(columns)


def _to_json_list(values: np.ndarray) -> list[Any]:
    if values.dtype.kind != "f":
        return values.tolist()
    return np.where(np.isfinite(values), values.astype(object), None).tolist()  # type: ignore[call-overload]


def _to_rows(columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
