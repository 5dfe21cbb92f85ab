"""`jaxdag compare`"""

import dataclasses
import functools
import re
import shlex
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxdag as jd
from jaxdag.cli import sweep
from jaxdag.cli.flags import (
    GraphFlags,
    MachineFlags,
    MethodFlags,
    ScheduleFlags,
    get_flags,
    reject_flags,
)
from jaxdag.cli.interruption import call_interruptible, report_interruption
from jaxdag.cli.options import Json, Overwrite, Plot, make_option, with_flag_groups
from jaxdag.cli.printing import print_json, warn_edge_limit
from jaxdag.cli.sweep import FileFlags, SamplingFlags, Scheduler, Study, SweepFlags
from jaxdag.storage import defaults
from jaxdag.storage.outputs import get_image_kind, save_figure, write_output

_contenders = functools.partial(make_option, "Contenders")


@dataclass
class CompareFlags(SweepFlags):
    learner: Annotated[
        list[str] | None, _contenders("dagma, notears, golem, fast or FILE.json. Repeatable.")
    ] = None  # type: ignore[assignment]
    contender: Annotated[
        list[str] | None,
        _contenders('A name and flags: "slow: --method gd --steps 100". Repeatable.'),
    ] = None

    @property
    def files(self) -> list[Path | None]:
        contenders = _split_contenders(self).values()
        names = [c[key] for c in contenders for key in c.keys() & {"learner", "tuned"}]
        return [self.data, self.tuned, *map(Path, names)]


@with_flag_groups
def compare(
    flags: CompareFlags,
    sampling_flags: SamplingFlags,
    files: FileFlags,
    machine: MachineFlags,
    study: Study = None,
    table: Annotated[
        list[Path] | None, make_option("Files", "A .md, .tex or .csv table. Repeatable.")
    ] = None,
    metric: Annotated[
        list[str] | None, typer.Option(help="Show this metric or outcome. Repeatable.")
    ] = None,
    scheduler: Scheduler = None,
    plot: Plot = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Run learners or methods on the same graphs and starts, and pair each with the first.

    With no flags, it compares the built-in learners on 50 graphs with 10 nodes, 2 edges per node
    and 100 samples. A comparison of learners keeps each default that no flag overrides; --samples
    population is exact data. Flags outside --contender apply to all contenders, and may be grids.
    """
    from jaxdag.cli.sweep_tables import print_comparison
    from jaxdag.plots.comparison_tables import COMPARISON_TABLE_FILE, TABLE_FORMATS
    from jaxdag.storage import results

    tables = [(path, COMPARISON_TABLE_FILE) for path in table or ()]
    outputs = [(plot, get_image_kind("compare")), *tables]
    sweep.validate_outputs(flags, study, files, outputs, overwrite)
    options = sweep.build_options(sampling_flags, files, machine)
    options |= {"client": scheduler, "overwrite": overwrite}
    arguments = _read_study(flags, study, options) if study else _build_arguments(flags, options)
    _validate_metrics(metric or (), arguments["problem"])
    warn_edge_limit(arguments["problem"])

    start_time = time.perf_counter()
    hint = files.resume_hint
    result, interruption = call_interruptible(jd.compare, arguments, "The comparison", hint)
    if json:
        print_json(results.to_dict(result))
    else:
        print_comparison(result, metric, time.perf_counter() - start_time)
    report_interruption(interruption)
    for path, kind in tables:
        text = jd.comparison_table(result, TABLE_FORMATS[path.suffix.lower()], metric)
        write_output(path, text, kind, overwrite)
    if plot is not None:
        save_figure(jd.plot_comparison(result, metric), plot, "compare", overwrite)


def _validate_metrics(names: Iterable[str], problem: object) -> None:
    """Raise a ValueError for an unknown metric name, before any run is computed."""
    from jaxdag.core.outcome import OUTCOME_NAMES

    if isinstance(problem, jd.ErdosRenyi | jd.ScaleFree):  # Any SEM with a truth has their metrics.
        problem = jd.LinearSEM.from_weights([[0, 1], [0, 0]])
    known = [*getattr(problem, "metric_bounds", ()), *OUTCOME_NAMES]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"--metric is one of {', '.join(known)}; got {unknown[0]!r}")


def _read_study(flags: CompareFlags, study: Path, options: dict[str, Any]) -> dict[str, Any]:
    reject_flags(get_flags(flags), f"FLAG cannot go with a study; edit {study}")
    arguments = jd.read_study(study, **options)
    if "contenders" not in arguments:
        raise ValueError(f"{study} has no [[contenders]]; add some, or use jaxdag sweep")
    return arguments


def _build_arguments(flags: CompareFlags, options: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `jd.compare`. Each contender is parsed like the flags of a sweep."""
    from jaxdag.cli.flag_conversion import build_graph_run, build_problem, build_run
    from jaxdag.learners.learner import OVERRIDES
    from jaxdag.storage.serialization import parse_value
    from jaxdag.storage.study import build_argument

    flags_by_name = _split_contenders(flags)
    shared = {key: x for key, x in get_flags(flags).items() if key not in ("learner", "contender")}
    has_learner = any("learner" in settings for settings in flags_by_name.values())
    contenders, run_counts = {}, []
    if has_learner and not shared.keys() & {"a", "data"}:
        standard = {key: str(x) for key, x in defaults.STANDARD_PROBLEM.items() if key != "name"}
        shared = standard | shared
        run_counts.append(defaults.STANDARD_RUNS)
    for name, settings in flags_by_name.items():
        conflicts = [key for key in OVERRIDES if key in shared and key in settings]
        conflicts = [key for key in conflicts if shared[key] != settings[key]]
        message = f"FLAG has one value for all contenders and another for {name!r}"
        reject_flags(conflicts, f"{message}; pass it to each contender instead")
    sweeps = {name: SweepFlags(**shared | settings) for name, settings in flags_by_name.items()}
    is_graph = any(get_flags(group, GraphFlags) for group in sweeps.values())

    for name, group in sweeps.items():
        try:
            # --data is a d-node problem only with a graph flag, which another contender may set.
            if is_graph and not get_flags(group, GraphFlags):
                group = dataclasses.replace(group, loss="least-squares")
            run = build_graph_run(group, options) if is_graph else build_run(group)
        except ValueError as error:
            raise ValueError(f"contender {name!r}: {error}") from None
        run_counts += [run["runs"]] if "runs" in run else []
        contenders[name] = run["schedule"]
        if not isinstance(run["schedule"], jd.Learner):
            settings = {k: parse_value(x, k) for k, x in get_flags(group).items() if k in OVERRIDES}
            start = None if has_learner else build_argument("starts", defaults.STARTS)
            contenders[name] = jd.Learner(run["schedule"], run["method"], start=start, **settings)
    # The overrides belong to the contenders. Any `learner` makes `build_problem` use d nodes.
    problem_flags = {key: x for key, x in shared.items() if key not in OVERRIDES}
    problem = build_problem(SweepFlags(**problem_flags, learner="dagma" if is_graph else None))
    run_count = {"runs": min(run_counts)} if run_counts and "precision" not in options else {}
    return {"problem": problem, "contenders": contenders} | run_count | options


def _split_contenders(flags: CompareFlags) -> dict[str, dict[str, Any]]:
    """Return the flags that are specific to each contender, by contender name."""
    titles = {key: title for title, key in defaults.STANDARD_LEARNERS.items()}
    learners = flags.learner or ([] if flags.contender else list(titles))
    names = [name.strip() for text in learners for name in text.split(",")]
    pairs = [(titles.get(name.lower(), name), {"learner": name}) for name in names]
    for text in flags.contender or ():
        if (match := re.fullmatch(r"(?:(.*?):\s*)??(--.*)", text.strip(), re.DOTALL)) is None:
            raise ValueError(f'--contender must look like "slow: --method gd"; got {text!r}')
        pairs.append((match[1] or match[2], _parse_contender(match[2])))
    labels = [name for name, _ in pairs]
    if duplicates := [name for name in labels if labels.count(name) > 1]:
        raise ValueError(f"two contenders are named {duplicates[0]!r}; rename one with --contender")
    return dict(pairs)


def _parse_contender(text: str) -> dict[str, Any]:
    from jaxdag.learners.learner import OVERRIDES

    parsed: dict[str, Any] = {}

    def record_flags(flags: SweepFlags) -> None:
        parsed.update(get_flags(flags))
        allowed = {*get_flags(flags, ScheduleFlags, MethodFlags), *OVERRIDES}
        allowed |= {"tuned", "learner", "equal_variances", "effort", "start_learner"}
        disallowed = parsed.keys() - allowed
        reject_flags(disallowed, "FLAG is the same for all contenders; pass it outside --contender")

    parser = typer.Typer(add_completion=False)
    parser.command()(with_flag_groups(record_flags))
    tokens = shlex.split(text)
    typer.main.get_command(parser).main(tokens, "--contender", standalone_mode=False)
    if "--help" in tokens:
        raise typer.Exit()
    return parsed
