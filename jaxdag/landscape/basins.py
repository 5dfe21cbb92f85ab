"""`basins`: the outcome and step count of each start on a grid."""

import functools
import json
import math
from collections.abc import Sequence

import diffrax
import jax
import numpy as np
import xarray as xr
from numpy.typing import ArrayLike, DTypeLike

import jaxdag
from jaxdag.bivariate.separatrix import DEFAULT_BOX, get_box_corners
from jaxdag.core import validation
from jaxdag.core.outcome import OUTCOME_NAMES, Outcome
from jaxdag.core.parameters import Uniform
from jaxdag.core.precision import resolve_float_dtype
from jaxdag.core.progress import show_progress_bar
from jaxdag.core.schedule import ScheduleLike
from jaxdag.engine.job import make_job
from jaxdag.engine.solve import solve
from jaxdag.graphs.frequencies import GraphFrequencies
from jaxdag.landscape.basin_measures import ENTROPY_BOX_SIZE, basin_entropy, uncertainty_exponent
from jaxdag.landscape.basin_plane import Direction, Plane, get_coordinate_axes, get_node_coordinates
from jaxdag.learners.learner import Learner, expand_learner
from jaxdag.methods.base import Method
from jaxdag.methods.flow import GradientFlow
from jaxdag.problems.base import Problem
from jaxdag.problems.graph import GraphProblem
from jaxdag.problems.sem.model import get_node_names
from jaxdag.statistics.minima import Minima
from jaxdag.storage.migration import FORMAT_VERSION
from jaxdag.storage.serialization import serialize_arguments

MAX_RESOLUTION = 2**14
_MAX_ELEMENTS = 10**8  # in all starts on a plane
# The 2-D runs per call of `solve`. A map keeps only a tenth of what that returns.
_BAND_RUNS = 2**20


def basins(
    problem: Problem,
    schedule: ScheduleLike | Learner,
    starts: Uniform = DEFAULT_BOX,
    method: Method | None = None,
    *,
    plane: Sequence[Direction] | None = None,
    origin: ArrayLike | None = None,
    resolution: int | None = None,
    dtype: DTypeLike = "float64",
    device: str | jax.Device | None = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> xr.Dataset:
    """Run from the centre of each cell of a grid, and map where the runs end.

    Args:
        problem: Any one problem. Unless its points have two coordinates, give a `plane`.
        schedule: The values of mu, the same for all runs, or a `Learner`.
        starts: The box, as the `Uniform` that a sweep would draw from.
        method: Default: as in `sweep`.
        plane: The map's two axes. Each is a direction of a point's shape, or the index of a
            coordinate, such as the edges in `[(0, 1), (1, 0)]` or `[("a", "b"), ("b", "a")]`.
        origin: The start at (0, 0) on that plane. Default: zero.
        resolution: The number of cells along each side. Default: 512, or 64 on a plane.
        dtype: "float64" or "float32".
        device: Such as "cpu" or "gpu:1". Default: all of JAX's local devices.
        threads: The maximum number of cores.
        progress: Whether to show a progress bar. Default: on a terminal.

    Returns:
        `outcome`, `steps` and `converged` over (y, x), and the `count` and `fraction` of each
        `label`. Where the runs' minima are listed, each cell's row among them is `minimum`.
        Measures of the map are in the attributes.

    Example:
        >>> import jaxdag as jd
        >>> result = jd.basins(jd.Bivariate(0.5), 0.005, resolution=32)
        >>> print(f"{result['fraction'].sel(label='global').item():.1f}")
        0.5
    """
    (low, high), dtype = get_box_corners(starts), resolve_float_dtype(dtype)
    problem, schedule, _, method = expand_learner(problem, schedule, starts, method)
    if not isinstance(problem, Problem):
        raise ValueError(f"basins takes one problem, such as Bivariate(0.5); got {problem!r:.80}")
    map_plane = Plane.from_axes(problem, plane, origin)
    job = make_job(problem, schedule, map_plane.origin, method, None, dtype)
    resolution = _resolve_resolution(resolution, map_plane.origin.size, plane is not None)
    if per_run := list(job.get_run_counts()):
        raise ValueError(f"{per_run[0]} has a value per run; a map takes one for all its starts")
    x, y = np.linspace(low, high, 2 * resolution + 1)[1::2].T

    names = ["outcome", "steps", "converged"]
    band_rows = max(1, 2 * _BAND_RUNS // (resolution * map_plane.origin.size))
    if problem.judge.compares_runs or isinstance(problem, GraphProblem):
        # Minima that are only known by search must be ranked over the whole map at once.
        names, band_rows = [*names, "minimum"], resolution
    solve_band = functools.partial(solve, dtype=dtype, device=device, threads=threads)
    bands = []
    with show_progress_bar("Mapping", resolution, progress) as advance:
        for row in range(0, resolution, band_rows):
            points = np.stack(np.meshgrid(x, y[row : row + band_rows], copy=False), axis=-1)
            seeded = job.method.with_seed(row)  # each band gets its own noise, if there is any
            band = points.reshape(-1, 2)
            band = band if plane is None else map_plane.to_points(band)
            solution = solve_band(job.problem, job.schedule, band, seeded)
            bands.append({name: getattr(solution, name).reshape(-1, resolution) for name in names})
            advance(len(points))
    maps = {name: np.concatenate([band[name] for band in bands]) for name in names}

    labels = maps["outcome"]
    if "minimum" in maps:
        labels = np.where(maps["minimum"] < 0, labels, len(Outcome) + maps["minimum"])
    entropy = basin_entropy(labels)
    result = xr.Dataset(
        {name: (("y", "x"), values) for name, values in maps.items()},
        coords={"x": x, "y": y, "label": OUTCOME_NAMES, "mu": ("stage", job.schedule)},
        attrs={
            "format_version": FORMAT_VERSION,
            "specification": json.dumps(serialize_arguments(problem, schedule, starts, job.method)),
            "resolution": resolution,
            "dtype": dtype.name,
            "basin_entropy": entropy.overall,
            "boundary_entropy": entropy.boundary,
            "uncertainty_exponent": uncertainty_exponent(labels),
            **{f"{part.__name__}_version": part.__version__ for part in (jaxdag, jax, diffrax)},
        },
    )
    result["count"] = "label", [np.count_nonzero(maps["outcome"] == k.value) for k in Outcome]
    result["fraction"] = result["count"] / resolution**2
    if solution.minima is not None:
        result = result.assign(_tabulate_minima(solution.minima))
    if plane is not None:
        node_coordinates = get_node_coordinates(get_node_names(problem))
        return map_plane.annotate_dataset(result.assign_coords(node_coordinates))
    if (annotations := problem.build_basin_annotations(job.schedule, starts)) is None:
        return result
    if not _is_set_by_first_flow(job.schedule, job.method):
        del annotations.attrs["exact_flow_share"]
    return result.merge(annotations, combine_attrs="no_conflicts")


def count_cells_per_minimum(result: xr.Dataset) -> np.ndarray:
    """Return the number of cells that end at each row of a map's minima."""
    row = result["minimum"].values
    return np.bincount(row[row >= 0], minlength=result.sizes["row"])


def _is_set_by_first_flow(schedule: ArrayLike, method: Method) -> bool:
    """Return whether each run ends in the basin that the exact flow at the first mu reaches."""
    is_exact = isinstance(method, GradientFlow) and method.finds_limit and method.steering is None
    return is_exact and bool((np.diff(schedule) <= 0).all())


def _resolve_resolution(resolution: int | None, point_size: int, is_plane: bool) -> int:
    maximum = MAX_RESOLUTION
    if is_plane:
        maximum = min(maximum, math.isqrt(_MAX_ELEMENTS // point_size))
    if resolution is None:
        resolution = min(64 if is_plane else 512, maximum)
    return validation.validate_count(resolution, "resolution", ENTROPY_BOX_SIZE, maximum)


def _tabulate_minima(minima: Minima | GraphFrequencies) -> dict[str, xr.Variable]:
    columns = {"point": minima.point, "value": minima.value, "is_global": minima.is_global}
    if isinstance(minima, GraphFrequencies):
        columns |= {"graph": minima.graph, "score": minima.score}
    return {
        f"minimum_{name}": xr.Variable(("row", *get_coordinate_axes(column.ndim - 1)), column)
        for name, column in columns.items()
    }
