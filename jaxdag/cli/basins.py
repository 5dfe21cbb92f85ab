"""`jaxdag basins`"""

import math
import textwrap
from json import loads
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import jaxdag as jd
from jaxdag.cli.flags import MachineFlags, SweepFlags, get_flags
from jaxdag.cli.options import Json, Overwrite, Plot, with_flag_groups
from jaxdag.cli.printing import print_json, print_table
from jaxdag.cli.problem_flags import Seed, build_one_problem
from jaxdag.storage import defaults
from jaxdag.storage.outputs import check_outputs, get_image_kind, save_figure

if TYPE_CHECKING:
    from xarray import Dataset

_COLUMNS, _MAX_PRINTED_GRAPHS = ("graph", "score", "share"), 10
_DIGITS = {
    "exact_flow_share": 9,
    "basin_entropy": 3,
    "boundary_entropy": 3,
    "uncertainty_exponent": 3,
}


@with_flag_groups
def basins(
    flags: SweepFlags,
    machine: MachineFlags,
    box: Annotated[str, typer.Option(help="LOW,HIGH or XLOW,XHIGH,YLOW,YHIGH.")] = "-2,2",
    resolution: Annotated[
        int | None, typer.Option(help="Starts per axis. Default 512, or 64 on more nodes.")
    ] = None,
    edge: Annotated[
        list[str] | None, typer.Option(help="On more nodes, SOURCE:TARGET for x, and again for y.")
    ] = None,
    seed: Seed = 0,
    start: Annotated[
        list[str] | None, typer.Option(help="Plot the trajectory from x,y. Repeatable.")
    ] = None,
    plot: Plot = None,
    out: Annotated[Path | None, typer.Option(help="Write the map here (.nc or .csv).")] = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Map the outcome of each start on a grid. On two nodes with no schedule, mu is tau / 4."""
    from jaxdag.cli.flag_conversion import build_argument, has_schedule, parse_points
    from jaxdag.storage.exports import BASIN_MAP_FILE, save_basin_map

    check_outputs([(plot, get_image_kind("basins")), (out, BASIN_MAP_FILE)], overwrite, flags.files)
    if start and plot is None:
        raise ValueError("--start adds a trajectory to the figure, so it needs --plot FILE")
    bounds, points = build_argument("box", box), parse_points(start)
    if not isinstance(bounds, list) or len(bounds) not in (2, 4):
        raise ValueError(f"--box must be LOW,HIGH or XLOW,XHIGH,YLOW,YHIGH; got {box!r}")
    region = jd.Uniform(*bounds) if len(bounds) == 2 else jd.Uniform(bounds[::2], bounds[1::2])
    problem, schedule, method, names, _ = build_one_problem(flags, seed)
    if names is None and not has_schedule(flags):
        schedule = build_argument("schedule", defaults.FIXED_MU)
    if (edge and names is None) or (start and names is not None):
        raise ValueError("--start is for two nodes, and --edge for --nodes or a wider --data")
    plane = None if names is None else _parse_plane(edge, names)

    options = {"plane": plane, "resolution": resolution, **get_flags(machine)}
    result = jd.basins(problem, schedule, region, method, **options)
    if names is not None:
        result = result.assign_coords(coordinate=names, coordinate_2=names)
    if out is not None:
        save_basin_map(result, out, overwrite)
    if plot is not None:
        paths = [jd.trajectory(problem, schedule, point, method) for point in points]
        save_figure(jd.plot_basins(result, paths), plot, "basins", overwrite)
    if json:
        data = {name: result[name].to_series().to_dict() for name in ("count", "fraction")}
        data["specification"] = loads(result.attrs["specification"])
        if names is not None:
            data["minima"] = [dict(zip(_COLUMNS, row, strict=True)) for row in _list_graphs(result)]
        print_json({**result.attrs, "mu": result["mu"].values.tolist(), **data})
    else:
        _print_basins(result)


def _parse_plane(edges: list[str] | None, names: list[str]) -> list[tuple[int, int]]:
    """Return the node indices of the two `edges`; by default, edge (0, 1) and its reverse."""
    if not edges:
        return [(0, 1), (1, 0)]
    pairs = {f"{a}:{b}": (i, j) for i, a in enumerate(names) for j, b in enumerate(names)}
    if len(edges) != 2 or not set(edges) <= set(pairs):
        raise ValueError(
            f"pass --edge twice, as SOURCE:TARGET among the nodes {names!r:.200}; got {edges}"
        )
    return [pairs[edge] for edge in edges]


def _list_graphs(result: "Dataset") -> list[tuple[str, float, float]]:
    """Return the edges, score and basin fraction of each graph, by descending fraction."""
    from jaxdag.graphs.frequencies import format_edges
    from jaxdag.landscape.basins import count_cells_per_minimum

    fractions = count_cells_per_minimum(result) / result["minimum"].size
    graphs, scores = result["minimum_graph"].values, result["minimum_score"].values
    names = result["coordinate"].values
    return [
        (format_edges(graphs[k], names), float(scores[k]), float(fractions[k]))
        for k in (-fractions).argsort(kind="stable")
    ]


def _print_basins(result: "Dataset") -> None:
    outcomes = result[["count", "fraction"]].to_dataframe().itertuples()
    rows = [[name, f"{count:,}", f"{fraction:.4%}"] for name, count, fraction in outcomes if count]
    mus, resolution = result["mu"].values, result.attrs["resolution"]
    title = f"{resolution} x {resolution} starts, mu = {mus[0]:.6g}"
    if len(mus) > 1:
        title += f" to {mus[-1]:.6g}"
    measures = [
        f"{name.replace('_', ' ')}: {result.attrs[name]:.{digits}g}"
        for name, digits in _DIGITS.items()
        if math.isfinite(result.attrs.get(name, math.nan))
    ]
    if math.isnan(result.attrs["boundary_entropy"]):
        measures.append("There is no boundary between basins to measure.")
    print_table(title, ["outcome", "starts", "share"], rows, "\n".join(measures))
    if "minimum_graph" in result:
        rows = [
            [textwrap.shorten(edges, 70), score, f"{fraction:.2%}"]
            for edges, score, fraction in _list_graphs(result)[:_MAX_PRINTED_GRAPHS]
        ]
        print_table("The largest basins", _COLUMNS, rows)
