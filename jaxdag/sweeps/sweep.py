"""`sweep`: statistics of outcomes and metrics over random starts, grids and distributions."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import xarray as xr
from jaxtyping import ArrayLike
from numpy.typing import DTypeLike

from jaxdag.core import validation
from jaxdag.core.parameters import Distribution
from jaxdag.core.precision import resolve_float_dtype
from jaxdag.core.schedule import ScheduleLike
from jaxdag.engine.devices import Device
from jaxdag.engine.metrics import MetricFunctions
from jaxdag.learners.learner import Learner, expand_learner
from jaxdag.methods.base import Method
from jaxdag.methods.stateful_schedule import Steering
from jaxdag.problems.base import Problem, ProblemDistribution
from jaxdag.storage import defaults
from jaxdag.storage.checkpoints import SweepOutput
from jaxdag.storage.outputs import FileName
from jaxdag.storage.study import build_argument
from jaxdag.sweeps.execution import ExecutionOptions, Study, run_study
from jaxdag.sweeps.prepared_sweep import PreparedSweep
from jaxdag.sweeps.summary import Design

if TYPE_CHECKING:
    from distributed import Client

DEFAULT_STARTS = build_argument("starts", defaults.STARTS)


def sweep(
    problem: Problem | ProblemDistribution,
    schedule: ScheduleLike | Steering | Learner,
    starts: Distribution | ArrayLike | Sequence[float] | None = None,
    method: Method | None = None,
    *,
    metrics: MetricFunctions | None = None,
    runs: int | float | None = None,
    seed: int = 0,
    sampling: str = "random",
    precision: float | Mapping[str, float] | None = None,
    confidence: float = 0.95,
    bins: dict[str, int] | None = None,
    out: FileName | Sequence[FileName] | None = None,
    records: FileName | None = None,
    checkpoint_every: float | None = None,
    overwrite: bool = False,
    client: "Client | str | None" = None,
    dtype: DTypeLike = "float64",
    device: Device = None,
    threads: int | None = None,
    chunk_size: int | None = None,
    progress: bool | None = None,
) -> xr.Dataset:
    """Count where `runs` homotopies end, in each cell of the grids, in constant memory.

    Any number in the problem, schedule or method may be a `Grid`, which becomes a dimension of
    the result, or a distribution, which is drawn per run. A run's draws depend only on the seed
    and its index, so all cells see the same draws.

    Args:
        What to run.

        problem: Such as `Bivariate(0.5)`, or random graphs such as `ErdosRenyi(5)`.
        schedule: One mu, one per stage, a schedule from `jaxdag.schedules`, or a `Learner`.
        starts: The distribution of the starts, or one point. By default `Uniform(-2, 2)`, or a
            learner's own start.
        method: What minimises each stage. By default gradient flow to its limit or, with L1 or
            more than 5 nodes, ADMM or L-BFGS.
        metrics: By name, JAX functions of one run's `(solution, problem)` that return a number.
            Their means join those that a problem on d nodes has anyway, such as the SHD.

        How to sample.

        runs: Per cell. By default 10**6, or a lower power of ten if the sweep would take more than
            about an hour of one core. With `precision`, the maximum, and no limit by default.
        seed: Fixes every draw.
        sampling: "random", or "sobol" for 16 independently scrambled Sobol sequences.
        precision: Stop a cell once the intervals of all its fractions have this half-width or, as
            in {"shd": 0.1}, once that of one metric's mean has.
        confidence: The level of the intervals.
        bins: Splits drawn numbers into equally likely bins, as in {"a": 20}.

        What to save.

        out: A .nc, .csv or .json file, or a list of them. The sweep saves checkpoints; the
            same call resumes it, and a larger `runs` extends it.
        records: A .npy or .csv file that gets a row per run.
        checkpoint_every: Seconds between saves. By default, saving takes about 1% of the time.
        overwrite: Replace files of a different sweep. Those of this sweep are still resumed.

        Where and how to compute.

        client: A `dask.distributed.Client`, or the address of a scheduler, to run on.
        dtype: "float64" or "float32".
        device: "cpu", "gpu", "gpu:1" or a `jax.Device`. By default, all local devices.
        threads: By default, one per core.
        chunk_size: The maximum runs per call of the compiled program. It changes no count.
        progress: Whether to show a bar. By default, only on a terminal.

    Returns:
        A Dataset with `count`, `fraction`, `ci_low` and `ci_high` for each cell and outcome, and
        `converged`, `mean_distance` and `mean_steps` for each cell. A metric adds `mean_NAME`,
        `mean_NAME_low` and `mean_NAME_high`, over all runs but the `failed`. `example_run` and
        `worst_NAME` hold run indices for `replay`. docs/formats.md lists all variables.

    Raises:
        Interrupted: On Ctrl-C, once the finished runs are saved.

    Example:
        >>> import jaxdag as jd
        >>> result = jd.sweep(jd.Bivariate(0.5), 0.05, runs=100)
        >>> float(result.fraction.sel(outcome="global"))
        1.0
    """
    design = Design.create(runs, sampling, precision, confidence)
    seed, dtype = validation.validate_seed(seed), resolve_float_dtype(dtype)
    validation.validate_range("checkpoint_every", checkpoint_every, validation.NOT_NEGATIVE)
    parts = expand_learner(problem, schedule, starts, method)
    parts = parts._replace(starts=DEFAULT_STARTS) if parts.starts is None else parts
    prepared = PreparedSweep.create(parts, metrics, design, bins, seed, dtype)
    if runs is None and precision is None:
        design = design._replace(runs=prepared.choose_run_count(contenders=1))
    study = Study([prepared], [], prepared.description, design, seed, dtype)
    output = SweepOutput(out, records, checkpoint_every, overwrite)
    return run_study(study, output, ExecutionOptions(client, device, threads, chunk_size, progress))
