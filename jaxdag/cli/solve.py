"""`jaxdag solve`"""

from pathlib import Path
from typing import Annotated

import typer

import jaxdag as jd
from jaxdag.cli.flags import MachineFlags, SweepFlags, get_flags
from jaxdag.cli.options import Json, Overwrite, Plot, with_flag_groups
from jaxdag.cli.printing import print_json, print_table
from jaxdag.cli.problem_flags import Seed, build_one_problem
from jaxdag.storage.outputs import check_outputs, get_image_kind, save_figure

_MAX_ROWS = 40


@with_flag_groups
def solve(
    flags: SweepFlags,
    machine: MachineFlags,
    start: Annotated[list[str] | None, typer.Option(help="A start, x,y. Repeatable.")] = None,
    starts: Annotated[Path | None, typer.Option(help="A table of starts, x and y.")] = None,
    runs: Annotated[
        int | None, typer.Option(help="On more nodes, the number of starts. Default: up to 1000.")
    ] = None,
    seed: Seed = 0,
    out: Annotated[Path | None, typer.Option(help="A CSV with a row per run or graph.")] = None,
    plot: Plot = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Solve one problem from several starts, and list the final points.

    On two nodes, --plot shows the first 40 trajectories. On more, the command lists the distinct
    final graphs, and --plot shows the best.
    """
    from jaxdag.cli import solve_graphs
    from jaxdag.cli.flag_conversion import parse_points
    from jaxdag.storage import exports

    check_outputs([(plot, get_image_kind("solve"))], overwrite)  # before the slow steps
    setup = build_one_problem(flags, seed)
    kind = exports.FINAL_POINTS_FILE if setup.names is None else solve_graphs.GRAPHS_FILE
    check_outputs([(plot, get_image_kind("solve")), (out, kind)], overwrite, [starts, *flags.files])
    if setup.names is not None:
        if start or starts:
            raise ValueError("--start and --starts are for two nodes; --runs draws starts on more")
        solution = solve_graphs.solve_from_starts(setup, runs, seed, machine)
        solve_graphs.report_graphs(setup, solution, out, plot, overwrite, json)
        return

    if runs is not None:
        raise ValueError("--runs needs --nodes, or --data with more than two columns")
    if bool(start) == (starts is not None):
        raise ValueError("pass either --start X,Y or --starts FILE")
    points = parse_points(start) if starts is None else exports.read_starts(starts, flags.header)
    problem, schedule, method = setup.problem, setup.schedule, setup.method
    if plot is not None and not isinstance(getattr(problem, "a", None), float):
        raise ValueError("--plot takes two nodes and one number for --a")

    solution = jd.solve(problem, schedule, points, method, **get_flags(machine))
    table = exports.tabulate_final_points(points, solution)
    if out is not None:
        exports.save_table(table, out, kind, overwrite)
    if plot is not None:
        paths = [jd.trajectory(problem, schedule, point, method) for point in points[:_MAX_ROWS]]
        figure = jd.plot_trajectories(problem, paths, solution.outcome[:_MAX_ROWS])
        save_figure(figure, plot, "solve", overwrite)
    if json:
        print_json({"runs": table.to_dict("records")})
        return
    counts = table["outcome"].value_counts(sort=False)
    caption = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    if len(table) > _MAX_ROWS:
        caption += f". These are the first {_MAX_ROWS} runs; --out and --json have all."
    print_table("", list(table), table[:_MAX_ROWS].itertuples(index=False), caption)
