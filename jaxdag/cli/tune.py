"""`jaxdag tune`"""

import dataclasses
import functools
import itertools
import time
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxdag as jd
from jaxdag.cli.flags import GraphFlags, MachineFlags, SweepFlags, get_flags
from jaxdag.cli.interruption import call_interruptible, report_interruption
from jaxdag.cli.options import Json, Overwrite, Plot, Text, make_option, with_flag_groups
from jaxdag.cli.printing import get_optimum_label, print_json, print_table, warn_edge_limit
from jaxdag.storage import defaults
from jaxdag.storage.outputs import check_outputs, get_image_kind, save_figure

_tuning = functools.partial(make_option, "Tuning")
_MAX_PAIRED_COLUMNS = 3
_MIN_ITERATIONS = 20  # Fewer iterations are no evidence that the setting is optimal.


@dataclasses.dataclass
class TaskFlags(SweepFlags):
    """The flags of what is tuned. The model's loss is --model-loss, as --loss is tuning's."""

    loss: Annotated[
        Text, _tuning("f: least-squares (default), likelihood-ev or -nv.", "--model-loss")
    ] = None


@dataclasses.dataclass
class TuningFlags:
    over: Annotated[Text, _tuning("Any of mu, l1, s and method parameters, as in mu,l1.")] = None
    tuning_loss: Annotated[
        Text, _tuning("shd (default on graphs), distance (default otherwise) or failure.", "--loss")
    ] = None
    gradient: Annotated[Text, _tuning("auto (default), exact or smoothed.")] = None
    iterations: Annotated[int | None, _tuning("Default 500, or as many as --seconds allow.")] = None
    seconds: Annotated[float | None, _tuning("Time limit; 300 without --iterations.")] = None
    batch: Annotated[int | None, _tuning("Runs per iteration. Default 400 for two nodes.")] = None
    learning_rate: Annotated[float | None, _tuning("Default 0.1, or 0.3 if smoothed.")] = None
    runs: Annotated[float | None, _tuning("Validation runs. Default 1e5 for two nodes.")] = None
    seed: Annotated[int | None, _tuning("Default 0.")] = None


@with_flag_groups
def tune(
    flags: TaskFlags,
    tuning: TuningFlags,
    machine: MachineFlags,
    starts: Annotated[
        Text, typer.Option(help=f"Default {defaults.STARTS}, or on graphs the empty graph.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Save the result as this .json file.")] = None,
    plot: Plot = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Find the best schedule or learner for a budget: tune --a uniform:0.5,2 --out tuned.json

    On two nodes it starts from --mu0 0.3 --decay 0.6 --stages 10 --method gd --steps 100, unless
    flags override them. With --nodes it starts from --learner, or from `sweep`'s defaults on
    large graphs.
    """
    from jaxdag.cli.flag_conversion import build_argument, build_run
    from jaxdag.storage.tuned import TUNED_FILE

    outputs = [(out, TUNED_FILE._replace(suffixes=(".json",))), (plot, get_image_kind("tune"))]
    check_outputs(outputs, overwrite, flags.files)
    options = get_flags(tuning) | get_flags(machine)
    if options.pop("dtype", "float64") != "float64":
        raise ValueError("tune computes in float64; its result also runs with --dtype float32")
    options["loss"] = options.pop("tuning_loss", None)
    if starts is not None:
        options["starts"] = build_argument("starts", starts)

    is_graph = bool(get_flags(flags, GraphFlags))
    run = _build_graph_task(flags) if is_graph else build_run(flags, defaults.TUNE)
    warn_edge_limit(run["problem"])
    start_time = time.perf_counter()
    hint = "Ctrl-C keeps the best setting so far"
    result, interruption = call_interruptible(jd.tune, run | options, "Tuning", hint)
    seconds = time.perf_counter() - start_time
    if out is not None:
        result.save(out, overwrite=overwrite)
    if plot is not None:
        save_figure(jd.plot_tuning(result), plot, "tune", overwrite)
    if json:
        print_json(result.to_dict() | {"history": result.history.tolist()})
    else:
        _print_stages(result)
        reason = _explain_no_gain(len(result.history), tuning.iterations, interruption is not None)
        _print_validation(result, seconds, out, get_optimum_label(run["problem"]), reason)
    report_interruption(interruption)


def _build_graph_task(flags: TaskFlags) -> dict[str, Any]:
    """Return the problem and a learner, so that the tuned file stores every learning flag."""
    from jaxdag.cli.flag_conversion import build_graph_run
    from jaxdag.core.parameters import is_parameter

    run = build_graph_run(flags, max_flow_nodes=0)  # A flow with no horizon has no step budget.
    problem, learner = run["problem"], run["schedule"]
    if not isinstance(learner, jd.Learner):
        settings = {key: getattr(problem, key) for key in ("loss", "acyclicity", "l1", "threshold")}
        fixed = {key: value for key, value in settings.items() if not is_parameter(value)}
        defaults = {key: x for key, x in fixed.items() if key not in problem.explicit_settings}
        learner = jd.Learner(learner, run["method"], defaults=defaults, **fixed)
    return {"problem": problem, "schedule": learner}


def _print_stages(result: "jd.Tuned") -> None:
    """Print each hyperparameter by stage, with its initial value if the table's width allows."""
    names = list(result.stages.data_vars)
    phases = ("before", "after") if len(names) <= _MAX_PAIRED_COLUMNS else ("after",)
    columns = {}
    for name, when in itertools.product(names, phases):
        heading = f"{name} {when}" if len(phases) > 1 else str(name)
        columns[heading] = result.stages[name].sel(when=when).values
    by_stage = zip(*columns.values(), strict=True)
    rows = [[stage, *map("{:.5g}".format, values)] for stage, values in enumerate(by_stage)]
    print_table("", ["stage", *columns], rows)


def _explain_no_gain(completed: int, requested: int | None, is_interrupted: bool) -> str:
    """Explain why `completed` iterations, of the `requested` --iterations, found no improvement."""
    if is_interrupted:
        return "Nothing better was found before the interruption."
    if completed >= _MIN_ITERATIONS:
        return "Nothing better was found."
    if completed == requested:
        return "There were too few iterations to find anything better; raise --iterations."
    return "The time was too short to find anything better; raise --seconds."


def _print_validation(
    result: "jd.Tuned", seconds: float, out: Path | None, optimum: str, unimproved_reason: str
) -> None:
    from jaxdag.statistics.intervals import compute_wilson_interval

    rows, intervals = [], []
    for when in ("before", "after"):
        loss, sweep = getattr(result, f"loss_{when}"), getattr(result, when)
        count = sweep["count"].values.reshape(-1, sweep.sizes["outcome"]).sum(axis=0)
        successes = count[0]
        if result.loss == "shd":
            completed = sweep["count"].sum("outcome") - sweep["failed"]
            successes = round(float((sweep["mean_exact"] * completed).sum()))
        low, high = compute_wilson_interval(successes, count.sum(), sweep.attrs["confidence"])
        intervals.append((low, high))
        loss_interval = f"{loss.low:.4g} to {loss.high:.4g}"
        success = f"{successes / count.sum():.3%}", f"{100 * low:.3f} to {100 * high:.3f}"
        rows.append([when, f"{loss.mean:.4g}", loss_interval, f"{loss.failed:,}", *success])
    gain = result.gain
    summary = f"Run by run, the loss fell by {gain.mean:.4g} ({gain.low:.4g} to {gain.high:.4g})."
    flag = "--learner" if result.learner.loss else "--tuned"
    saved = "--out FILE.json would save it." if out is None else f"Use it with {flag} {out}"
    if not result.improved:
        summary = unimproved_reason
        saved = "The given setting stays." if out is None else f"{out} holds the given setting."
    elif result.loss == "distance" and intervals[1][1] < intervals[0][0]:
        summary = f"Runs end nearer, but fewer in the {optimum}'s basin; try --loss failure."
    columns = ["", result.loss, "95% interval", "failed", optimum, "95% interval"]
    caption = (
        f"{summary} Tuning on the {result.gradient} gradient took {seconds:.1f} s, with "
        f"compilation and checks. Iterations: {len(result.history):,}. {saved}"
    )
    print_table(f"Checked on {gain.runs:,} fresh runs", columns, rows, caption)
