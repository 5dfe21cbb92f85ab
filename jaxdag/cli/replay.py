"""`jaxdag replay`"""

import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import jaxdag as jd
from jaxdag.cli.options import Json, Overwrite, Plot, Text
from jaxdag.cli.printing import print_json, print_table
from jaxdag.storage.outputs import check_outputs, get_image_kind, save_figure

if TYPE_CHECKING:
    from xarray import DataArray, Dataset

    from jaxdag.sweeps.replay import Replay

_MAX_PRINTED_CELLS = 60


def replay(
    result: Annotated[Path, typer.Argument(help="The .nc file of a sweep or a comparison.")],
    run: Annotated[int | None, typer.Argument(help="The run's index in its cell.")] = None,
    cell: Annotated[
        list[str] | None, typer.Option(help="Such as nodes=20 or contender=DAGMA. Repeatable.")
    ] = None,
    outcome: Annotated[Text, typer.Option(help="Select the first run with this outcome.")] = None,
    worst: Annotated[Text, typer.Option(help="Select the worst run by this metric.")] = None,
    device: Annotated[Text, typer.Option(help="cpu, gpu or gpu:1.")] = None,
    plot: Plot = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Recompute one run of a saved sweep. With no run, list its example runs."""
    from jaxdag.storage.results import read_result
    from jaxdag.sweeps.replay import validate_grid_names

    check_outputs([(plot, get_image_kind("replay"))], overwrite, [result, Path(f"{result}.nc")])
    selectors = [choice for choice in (run, outcome, worst) if choice is not None]
    if len(selectors) > 1 or (plot and not selectors):
        raise ValueError("choose the run by one of its index, --outcome and --worst")
    if not all("=" in text for text in cell or ()):
        raise ValueError(f"--cell must look like nodes=20; got {cell}")
    pairs = (text.split("=", 1) for text in cell or ())
    values: dict[str, Any] = {name.strip().replace("-", "_"): value for name, value in pairs}
    saved = read_result(result)
    # A name that is not a grid, such as "run", could collide with a parameter of `jd.replay`.
    validate_grid_names(values, [str(name) for name in saved["converged"].dims])
    if run is None:
        examples = _list_examples(saved, values, is_single=bool(selectors))
        if not selectors:
            _print_examples(examples, json)
            return
        run = _select_run(examples[0], outcome, worst)
    replayed = jd.replay(saved, run, device=device, **values)
    if plot is not None:
        save_figure(jd.plot_replay(replayed), plot, "replay", overwrite)
    if json:
        print_json(_serialize_run(replayed))
    else:
        _print_run(replayed)


def _list_examples(
    result: "Dataset", cell: dict[str, str], is_single: bool
) -> list[dict[str, Any]]:
    """Return the grid values and the runs by outcome and metric, for each cell matching `cell`."""
    import numpy as np

    from jaxdag.storage.results import get_metric_names
    from jaxdag.sweeps.replay import locate_cell

    if "example_run" not in result:
        raise ValueError("this result stores no example runs; pass the index of a run")
    grids = {str(name): result[name].values for name in result["example_run"].dims[:-2]}
    required = {name: grids[name] for name in grids if is_single or name in cell}
    indices = locate_cell(result, grids if cell.keys() - grids.keys() else required, cell)
    result = result.isel({name: [i] for name, i in indices.items()})

    def list_runs(runs: "DataArray") -> list[int]:
        return [run for run in runs.values.tolist() if run >= 0]

    entries = []
    for index in itertools.islice(np.ndindex(result["example_run"].shape[:-2]), _MAX_PRINTED_CELLS):
        selection = result.isel(dict(zip(grids, index, strict=True)))
        by_outcome = {runs["outcome"].item(): list_runs(runs) for runs in selection["example_run"]}
        worst = {name: list_runs(selection[f"worst_{name}"]) for name in get_metric_names(result)}
        values = {name: selection[name].item() for name in grids}
        entries.append({"cell": values, "outcome": by_outcome, "worst": worst})
    return entries


def _select_run(entry: dict[str, Any], outcome: str | None, worst: str | None) -> int:
    flag, name = ("worst", worst) if outcome is None else ("outcome", outcome)
    if name not in entry[flag] and str(name).lower() in entry[flag]:
        name = str(name).lower()
    if name not in entry[flag]:
        raise ValueError(
            f"--{flag} is one of {', '.join(entry[flag]) or 'none here'}; got {name!r}"
        )
    if not entry[flag][name]:
        raise ValueError(f"this cell has no run for --{flag} {name}")
    return entry[flag][name][0]


def _print_examples(examples: list[dict[str, Any]], json: bool) -> None:
    if json:
        print_json({"kept": examples})
        return
    rows = [
        [*entry["cell"].values(), f"--{flag} {name}", ", ".join(map(str, runs))]
        for entry in examples
        for flag in ("outcome", "worst")
        for name, runs in entry[flag].items()
        if runs
    ]
    caption = "Pass a run's index, or one of these flags to select the first run in its row."
    if len(examples) == _MAX_PRINTED_CELLS:
        caption += f" At most {_MAX_PRINTED_CELLS} cells are shown; choose others with --cell."
    print_table("Example runs", [*examples[0]["cell"], "kind", "runs"], rows, caption)


def _get_scalars(run: "Replay") -> dict[str, Any]:
    solution = run.solution
    names = "converged", "steps", "distance", "value"
    scalars = {name: getattr(solution, name) for name in names}
    scalars = {name: value.item() for name, value in (scalars | solution.metrics).items()}
    return {"outcome": jd.Outcome(solution.outcome).name.lower(), **scalars}


def _serialize_run(run: "Replay") -> dict[str, Any]:
    from jaxdag.storage.serialization import serialize_value

    parts = {name: getattr(run, name) for name in ("problem", "schedule", "start")}
    parts |= {"point": run.solution.point, "stages": run.solution.stages}
    serialized = {name: serialize_value(part) for name, part in parts.items()}
    return {"run": run.run, "cell": run.cell, **_get_scalars(run), **serialized}


def _summarize_run(run: "Replay") -> dict[str, Any]:
    """Return the informative values in order: the outcome, the graph metrics, then the rest."""
    from jaxdag.core.outcome import FAILURES
    from jaxdag.statistics.estimates import UNDEFINED

    scalars = {name: x for name, x in _get_scalars(run).items() if x == x}  # Drop NaN.
    if jd.Outcome(run.solution.outcome) not in FAILURES:
        scalars |= {name: UNDEFINED for name in run.solution.metrics if name not in scalars}
    # Omit these two, which are not failures: most graphs have no known optimum to rank against,
    # and most learners stop after a fixed number of steps.
    if scalars["outcome"] == "unranked":
        del scalars["outcome"]
    if not scalars["converged"]:
        del scalars["converged"]
    leading = ["outcome", *run.problem.metric_bounds]
    return {name: scalars[name] for name in leading if name in scalars} | scalars


def _print_run(run: "Replay") -> None:
    import numpy as np

    print_table("", ["run", str(run.run)], (run.cell | _summarize_run(run)).items())
    problem, W = run.problem, run.solution.point
    if not isinstance(problem, jd.LinearSEM):
        assert run.solution.stages is not None
        stages = zip(run.schedule.tolist(), run.solution.stages.tolist(), strict=True)
        rows = [[stage, mu, *point] for stage, (mu, point) in enumerate(stages, 1)]
        print_table("Stages", ["stage", "mu", "x", "y"], [["start", "", *run.start], *rows])
        return
    is_edge = (abs(W) > problem.threshold) & ~np.eye(len(W), dtype=bool)
    names = problem.names or range(problem.nodes)
    if problem.truth is None:
        rows = [[f"{names[i]} -> {names[j]}", float(W[i, j])] for i, j in np.argwhere(is_edge)]
        print_table("Weights above the threshold", ["edge", "end"], rows)
    elif (is_wrong := is_edge != (problem.truth != 0)).any():
        truth = np.asarray(problem.truth)
        rows = [
            [f"{names[i]} -> {names[j]}", W[i, j].item(), truth[i, j].item()]
            for i, j in np.argwhere(is_wrong)
        ]
        title = "Weights on the wrong side of the threshold"
        caption = "A reversed edge has two rows here, and counts once in the SHD."
        print_table(title, ["edge", "end", "truth"], rows, caption)
