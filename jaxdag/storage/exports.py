"""The files of the commands `solve`, `basins` and `figures`."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from jaxdag.core.outcome import OUTCOME_NAMES
from jaxdag.data.tables import read_table
from jaxdag.problems.solution import Solution
from jaxdag.storage.outputs import FileKind, FileName, write_output

FINAL_POINTS_FILE = FileKind("a table from jaxdag solve", rb"\Ax0,y0,x,y,outcome,converged,steps\n")
BASIN_MAP_FILE = FileKind(
    "a basin map",
    rb"\Ax,y,outcome,[a-z_,]*steps[a-z_,]*\n|\A\x89HDF(?s:.)*?basin_entropy",
    (".nc", ".csv"),
)
ESCAPES_FILE = FileKind(
    "a table of escapes", rb"\A[^\n]*momentum[^\n]*,median_steps,longest_steps\b"
)


def read_starts(path: Path, header: bool | None) -> np.ndarray:
    """Read the points in a table of two columns, or with the columns x0 and y0, or x and y."""
    table = read_table(path, header=header, only=("x0", "y0", "x", "y"))
    table = table.rename(columns=lambda name: str(name).strip().lower())
    for names in (["x0", "y0"], ["x", "y"]):
        if set(names) <= set(table.columns):
            return table[names].to_numpy(float)
    if table.shape[1] != 2:
        raise ValueError(f"{path} must have two columns, or columns x and y; got {table.shape[1]}")
    return table.to_numpy(float)


def tabulate_final_points(starts: np.ndarray, solution: Solution) -> pd.DataFrame:
    """Return a table with a row per two-node run."""
    points = np.hstack(np.broadcast_arrays(starts, solution.point))
    return pd.DataFrame(points, columns=["x0", "y0", "x", "y"]).assign(
        outcome=pd.Categorical.from_codes(solution.outcome, OUTCOME_NAMES),
        converged=solution.converged,
        steps=solution.steps,
    )


def save_table(table: pd.DataFrame, path: FileName, kind: FileKind, overwrite: bool) -> None:
    """Write CSV. The table holds no text from the user, so nothing needs escaping."""
    write_output(path, table.to_csv(index=False, lineterminator="\n"), kind, overwrite)


def save_basin_map(result: xr.Dataset, path: Path, overwrite: bool) -> None:
    """Write the Dataset as NetCDF, or a row per start as CSV."""
    maps = [name for name in result.data_vars if result[name].dims == ("y", "x")]
    if path.suffix.lower() == ".nc":
        content, encoding = io.BytesIO(), {name: {"zlib": True, "complevel": 1} for name in maps}
        result.to_netcdf(content, engine="h5netcdf", encoding=encoding)  # type: ignore[call-overload]
        write_output(path, content.getvalue(), BASIN_MAP_FILE, overwrite)
    else:
        table = result[maps].to_dataframe(["x", "y"]).reset_index()
        table["outcome"] = pd.Categorical.from_codes(table["outcome"], result["label"].values)
        save_table(table, path, BASIN_MAP_FILE, overwrite)
