"""Flag groups that commands share. `flag_conversion.py` converts them to objects.

A flag of a graph, schedule or method has the name of the corresponding Python argument, and is
a string, so that it can be a grid or a distribution. A new flag needs only its line here.
"""

import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxdag.cli.options import DropIncomplete, Header, Switch, Text, make_option
from jaxdag.storage import defaults

_problem = functools.partial(make_option, "Problem")
_graph = functools.partial(make_option, "Random graphs")
_learning = functools.partial(make_option, "Learning on random graphs, or on wider --data")
_schedule = functools.partial(make_option, "Schedule")
_method = functools.partial(make_option, "Method")
_machine = functools.partial(make_option, "Machine")


@dataclass
class ProblemFlags:
    a: Annotated[
        Text, _problem(f"The true edge weight. Default {defaults.EDGE_WEIGHT}.", "--a")
    ] = None
    data: Annotated[Path | None, _problem("A table of two columns, instead of --a.")] = None
    header: Header = None
    drop_incomplete: DropIncomplete = False


@dataclass
class GraphFlags:
    nodes: Annotated[Text, _graph("Draw a graph on 2 to 200 nodes for each run.")] = None
    graph: Annotated[Text, _graph("erdos-renyi (default) or scale-free.")] = None
    hubs: Annotated[Text, _graph("Of a scale-free graph: children (default) or parents.")] = None
    edges_per_node: Annotated[Text, _graph("Default 1.")] = None
    low: Annotated[Text, _graph("The minimum absolute weight. Default 0.5.")] = None
    high: Annotated[Text, _graph("The maximum absolute weight. Default 2.")] = None
    samples: Annotated[Text, _graph("Rows of data per graph, or population (default).")] = None
    noise: Annotated[Text, _graph("gaussian (default), exponential, gumbel or uniform.")] = None
    noise_ratio: Annotated[Text, _graph("Noise variances are uniform from 1 to this.")] = None
    standardize: Annotated[
        Text, _graph("Scale columns to variance 1. Takes no value, or grid:false,true.")
    ] = None
    learner: Annotated[Text, _learning("fast, dagma, notears, golem or a tuned FILE.json.")] = None
    start_learner: Annotated[Text, _learning("A learner whose result starts --learner.")] = None
    effort: Annotated[Text, _learning("Multiplies the steps of fast. Default 1.")] = None
    equal_variances: Annotated[Switch, _learning("GOLEM's likelihood. Default on.")] = None
    loss: Annotated[Text, _learning("least-squares (default), likelihood-ev or -nv.")] = None
    acyclicity: Annotated[Text, _learning("logdet (default), polynomial or expm.")] = None
    l1: Annotated[Text, _learning("The L1 weight. Default 0, or the learner's value.")] = None
    threshold: Annotated[Text, _learning("Smaller weights are not edges. Default 0.3.")] = None


@dataclass
class ScheduleFlags:
    mu: Annotated[Text, _schedule("One mu, or one per stage: 0.04,0.01,0.001.")] = None
    schedule: Annotated[
        Text, _schedule("algorithm2 (default), algorithm3, algorithm4, lower-end or geometric.")
    ] = None
    mu0: Annotated[Text, _schedule("The first mu.")] = None
    relative: Annotated[Switch, _schedule("mu0 is a multiple of tau.", "--relative")] = None
    decay: Annotated[Text, _schedule("The ratio of a geometric schedule.")] = None
    last: Annotated[Text, _schedule("The last mu, instead of --decay.")] = None
    margin: Annotated[Text, _schedule("Algorithm 4's margin on mu0.")] = None
    stages: Annotated[int | None, _schedule("The number of stages.")] = None
    floor: Annotated[Text, _schedule("The minimum mu.")] = None
    beta: Annotated[Text, _schedule("Algorithm 6's tolerance. Default 0.01, if admissible.")] = None
    delta: Annotated[Text, _schedule("Algorithm 6's minimum relative decrease of mu.")] = None
    run_anyway: Annotated[Switch, _schedule("Run even if inadmissible.", "--run-anyway")] = None


@dataclass
class MethodFlags:
    method: Annotated[
        Text,
        _method(
            "flow, gd, algorithm6, hbgd, hbppa, admm, orthant-lbfgs, adam, sgd, rmsprop, adagrad, "
            "lbfgs. Default: flow, or on larger graphs and with --l1, admm or orthant-lbfgs."
        ),
    ] = None
    horizon: Annotated[Text, _method("Flow time per stage. Default: to the limit.")] = None
    certify: Annotated[Switch, _method("Stop a flow in a trapping region. Default on.")] = None
    solver: Annotated[Text, _method("rodas3, rodas4, tsit5, kvaerno3, ...")] = None
    rtol: Annotated[Text, _method("The flow's error per step.")] = None
    step_size: Annotated[Text, _method("A number, or curvature:SCALE. Default: safe.")] = None
    momentum: Annotated[Text, _method("Heavy ball's momentum.")] = None
    penalty: Annotated[Text, _method("ADMM's penalty, in noise variances. Default 2.")] = None
    damping: Annotated[Text, _method("ADMM's damping. Default 0.3.")] = None
    steps: Annotated[Text, _method("Exactly this many steps per stage.")] = None
    tol: Annotated[Text, _method("Stop a stage at this gradient norm.")] = None
    max_steps: Annotated[Text, _method("The step limit per stage.")] = None
    printed: Annotated[Switch, _method("Algorithm 6's step; may diverge.", "--printed")] = None


@dataclass
class RunFlags(MethodFlags, ScheduleFlags, ProblemFlags):
    """The problem, schedule and method."""

    tuned: Annotated[
        Path | None, typer.Option(help="Take the schedule and method from `jaxdag tune --out`.")
    ] = None

    @property
    def files(self) -> list[Path | None]:
        """The input files that these flags name."""
        learners = (getattr(self, name, None) for name in ("learner", "start_learner"))
        return [self.data, self.tuned, *(Path(name) for name in learners if name)]


@dataclass
class SweepFlags(GraphFlags, RunFlags):
    """The problem, schedule and method, on any number of nodes."""


@dataclass
class MachineFlags:
    dtype: Annotated[Text, _machine("float64 (default) or float32.")] = None
    device: Annotated[Text, _machine("cpu, gpu or gpu:1. Default: JAX's choice.")] = None
    threads: Annotated[int | None, _machine("Default: one per core.")] = None


def get_flags(flags: object, *groups: type) -> dict[str, Any]:
    """Return the flags that differ from their defaults: all of them, or those of `groups`."""
    fields = [field for group in groups or [type(flags)] for field in dataclasses.fields(group)]
    values = {field: getattr(flags, field.name, field.default) for field in fields}
    return {field.name: value for field, value in values.items() if value != field.default}


def reject_flags(names: Iterable[str], message: str) -> None:
    """Unless `names` is empty, raise a ValueError of `message` with FLAG set to the first name."""
    if name := next(iter(names), None):
        raise ValueError(message.replace("FLAG", f"--{name.replace('_', '-')}", 1))
