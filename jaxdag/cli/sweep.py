"""`jaxdag sweep`"""

import functools
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxdag as jd
from jaxdag.cli.flags import GraphFlags, MachineFlags, SweepFlags, get_flags, reject_flags
from jaxdag.cli.interruption import call_interruptible, report_interruption
from jaxdag.cli.options import Json, Overwrite, Plot, Text, make_option, with_flag_groups
from jaxdag.cli.printing import get_optimum_label, print_json, warn_edge_limit
from jaxdag.storage import defaults
from jaxdag.storage.outputs import FileKind, check_outputs, get_image_kind, save_figure

_sampling = functools.partial(make_option, "Sampling")
_file = functools.partial(make_option, "Files")

Scheduler = Annotated[Text, make_option("Machine", "Run on the Dask cluster at this address.")]
Study = Annotated[Path | None, typer.Argument(help="A .toml study, or a .nc or .json to rerun.")]


@dataclass
class SamplingFlags:
    starts: Annotated[Text, _sampling(f"A distribution or a point: {defaults.STARTS}.")] = None
    runs: Annotated[Text, _sampling("Runs per cell. Default 1e6, or fewer if slow.")] = None
    seed: Annotated[int | None, _sampling("Default 0.")] = None
    sampling: Annotated[Text, _sampling("random (default) or sobol.")] = None
    precision: Annotated[Text, _sampling("Target half-width per cell: 0.01, or shd=0.1.")] = None
    confidence: Annotated[Text, _sampling("The intervals' confidence level. Default 0.95.")] = None
    bins: Annotated[Text, _sampling("Bins for sampled parameters, such as a=20,mu=10.")] = None


@dataclass
class FileFlags:
    out: Annotated[
        list[Path] | None, _file("A .nc, .csv or .json result, with checkpoints. Repeatable.")
    ] = None
    records: Annotated[Path | None, _file("A .npy or .csv file with a row per run.")] = None
    checkpoint_every: Annotated[
        float | None, _file("Seconds between checkpoints. Default: an overhead of 1%.")
    ] = None

    @property
    def resume_hint(self) -> str:
        return "The same command resumes it" if self.out else "--out FILE would keep its runs"


@with_flag_groups
def sweep(
    flags: SweepFlags,
    sampling_flags: SamplingFlags,
    files: FileFlags,
    machine: MachineFlags,
    study: Study = None,
    scheduler: Scheduler = None,
    plot: Plot = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Count the outcomes of homotopies, and score their graphs. With no schedule, compare four.

    A number may be a grid (grid:0.5,1,2  linspace:0.2,3,8  logspace:1e-4,1e-2,8) or sampled per run
    (uniform:0.2,3  loguniform:1e-4,1e-2  normal:1,0.1).
    """
    from jaxdag.cli.sweep_tables import print_sweeps
    from jaxdag.storage import results

    validate_outputs(flags, study, files, [(plot, get_image_kind("sweep"))], overwrite)
    options = build_options(sampling_flags, files, machine)
    options |= {"client": scheduler, "overwrite": overwrite}
    sweeps = _build_sweeps(flags, study, options, is_single=bool(get_flags(files)))
    datasets, hint, start_time = {}, files.resume_hint, time.perf_counter()
    for label, arguments in sweeps.items():
        warn_edge_limit(arguments["problem"])
        datasets[label], interruption = call_interruptible(jd.sweep, arguments, "The sweep", hint)
        if interruption is not None:
            break
    if json:
        print_json({"sweeps": [{"label": k, **results.to_dict(v)} for k, v in datasets.items()]})
    else:
        seconds = time.perf_counter() - start_time
        print_sweeps(datasets, seconds, get_optimum_label(arguments["problem"]))
    report_interruption(interruption)
    if plot is not None:
        save_figure(jd.plot_sweep(datasets.get("", datasets)), plot, "sweep", overwrite)


def validate_outputs(
    flags: SweepFlags,
    study: Path | None,
    files: FileFlags,
    other_outputs: list[tuple[Path | None, FileKind]],
    overwrite: bool,
) -> None:
    """Raise a ValueError if an output of `sweep` or `compare` is an input or another output."""
    from jaxdag.storage.checkpoints import SweepOutput
    from jaxdag.storage.study_files import list_learner_files

    inputs = [*flags.files, *(list_learner_files(study) if study else ())]
    check_outputs(other_outputs, overwrite, [*inputs, study])
    # The sweep validates the content of its files. Without `overwrite` it only extends them, so
    # a result can then be both `study` and an output.
    sweep_kind = FileKind("the sweep's result or records", b"")
    outputs = [(path, sweep_kind) for path in SweepOutput(files.out, files.records, None).paths]
    check_outputs([*outputs, *other_outputs], True, [*inputs, study if overwrite else None])


def build_options(
    sampling: SamplingFlags, files: FileFlags, machine: MachineFlags
) -> dict[str, Any]:
    """Return the keyword arguments of `jd.sweep` and `jd.compare` that these flags set."""
    from jaxdag.storage.study import build_argument

    options = {key: build_argument(key, value) for key, value in get_flags(sampling).items()}
    return options | get_flags(machine) | get_flags(files)


def _build_sweeps(
    flags: SweepFlags, study: Path | None, options: dict[str, Any], is_single: bool
) -> dict[str, dict[str, Any]]:
    """Return the arguments of each sweep, by label. A single sweep has an empty label."""
    from jaxdag.cli import flag_conversion as conversion
    from jaxdag.storage.study import build_argument

    if study is not None:
        reject_flags(
            get_flags(flags).keys() - {"tuned"}, f"FLAG cannot go with a study; edit {study}"
        )
        arguments = jd.read_study(study, **options, **conversion.read_tuned(flags))
        if "contenders" in arguments:
            raise ValueError(f"{study} has contenders; run it with jaxdag compare")
        return {"": arguments}
    if get_flags(flags, GraphFlags):
        return {"": conversion.build_graph_run(flags, options)}
    run, floor = conversion.build_run(flags), defaults.FLOOR
    if is_single or conversion.has_schedule(flags):
        return {"": run | options}
    if conversion.is_slow(flags):
        run["runs"], floor = defaults.SLOW_RUNS, defaults.SLOW_FLOOR
    return {
        label: run | options | {"schedule": build_argument("schedule", table)}
        for label, table in defaults.build_default_schedules(floor, run["problem"].mu_unit).items()
    }
