"""`jaxdag landscape`"""

from typing import Annotated

import typer

import jaxdag as jd
from jaxdag.cli.flags import ProblemFlags
from jaxdag.cli.options import Json, Overwrite, Plot, with_flag_groups
from jaxdag.cli.printing import print_json, print_table
from jaxdag.storage.outputs import check_outputs, get_image_kind, save_figure


@with_flag_groups
def landscape(
    flags: ProblemFlags,
    mu: Annotated[float, typer.Option(help="The weight of f in g.")] = 0.005,
    plot: Plot = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """List tau and the stationary points of g = mu f + h. --plot shows them against mu."""
    from jaxdag.cli.flag_conversion import build_problem

    check_outputs([(plot, get_image_kind("landscape"))], overwrite, [flags.data])
    problem = build_problem(flags)
    if not isinstance(problem, jd.Bivariate) or not isinstance(problem.a, float):
        raise ValueError("landscape takes two nodes and one number for --a")
    tau, stationary = float(jd.tau(problem)), jd.stationary_points(problem, mu)
    if plot is not None:
        save_figure(jd.plot_bifurcation(problem, mu), plot, "landscape", overwrite)
    columns = ["label", "kind", "x", "y", "g", "eig_min", "eig_max"]
    entries = zip(stationary.label, stationary.kind.tolist(), *stationary, strict=True)
    rows = [
        [label, kind, *point.tolist(), float(value), *eigenvalues.tolist()]
        for label, kind, point, eigenvalues, value in entries
        if kind != "absent"
    ]
    if json:
        points = [dict(zip(columns, row, strict=True)) for row in rows]
        print_json({"a": problem.a, "mu": mu, "tau": tau, "points": points})
    else:
        title = f"a = {problem.a:g}, tau = {tau:.6g}, mu = {mu:g} = {mu / tau:.4g} tau"
        print_table(title, columns, rows)
