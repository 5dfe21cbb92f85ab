"""Build a single problem, on two nodes or more, for `solve` and `basins`."""

import dataclasses
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

import jaxdag as jd
from jaxdag.cli.flags import GraphFlags, SweepFlags, get_flags
from jaxdag.cli.printing import warn_edge_limit

if TYPE_CHECKING:
    from jaxdag.core.schedule import ScheduleLike
    from jaxdag.methods.base import Method
    from jaxdag.problems.base import Problem, ProblemDistribution

Seed = Annotated[int, typer.Option(help="Seed of the random draws on more than two nodes.")]


class ProblemArguments(NamedTuple):
    problem: "Problem"
    schedule: "ScheduleLike | jd.Learner"
    method: "Method | None"
    names: list[str] | None = None
    """The node names of a `LinearSEM`."""
    runs: int = 1
    """The default number of runs in a sweep of this problem."""


def build_one_problem(flags: SweepFlags, seed: int) -> ProblemArguments:
    from jaxdag.cli.flag_conversion import build_graph_run, build_run

    columns = [] if flags.data is None else jd.read_table(flags.data, header=flags.header).columns
    if not get_flags(flags, GraphFlags):
        if len(columns) <= 2:
            return ProblemArguments(**build_run(flags))
        flags = dataclasses.replace(flags, acyclicity="logdet")
    run = build_graph_run(flags)
    warn_edge_limit(run["problem"])
    problem = run["problem"] if len(columns) else _sample_problem(run["problem"], seed)
    assert isinstance(problem, jd.LinearSEM)
    names = list(problem.names or map(str, range(problem.nodes)))
    return ProblemArguments(problem, run["schedule"], run.get("method"), names, run["runs"])


def _sample_problem(graphs: "ProblemDistribution", seed: int) -> "Problem":
    import jax
    import numpy as np

    from jaxdag.core import validation
    from jaxdag.core.parameters import is_parameter
    from jaxdag.tracing import compilation

    if any(is_parameter(getattr(graphs, field.name)) for field in dataclasses.fields(graphs)):
        raise ValueError("a grid or a distribution works in sweep and tune only; pass numbers")
    rng = np.random.default_rng([validation.validate_count(seed, "seed", 0, 2**63), 1])
    with jax.enable_x64(True):
        uniforms = jax.numpy.asarray(rng.random((1, *graphs.uniform_shape)))
        batch = jax.device_get(compilation.jit(lambda u: graphs.quantile(u))(uniforms))
    ndims = batch.get_unbatched_ndims()
    return jax.tree.map(lambda x, ndim: x[0] if np.ndim(x) > ndim else x, batch, ndims)
