"""`compare`: several learners, or schedules with methods, on the same problems and starts."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from jaxtyping import ArrayLike
from numpy.typing import DTypeLike

from jaxdag.core import validation
from jaxdag.core.outcome import OUTCOME_NAMES
from jaxdag.core.parameters import Distribution
from jaxdag.core.precision import resolve_float_dtype
from jaxdag.core.schedule import ScheduleLike
from jaxdag.engine.devices import Device
from jaxdag.engine.job import resolve_method
from jaxdag.engine.metrics import MetricFunctions
from jaxdag.learners.learner import OVERRIDES, Learner, expand_learner
from jaxdag.methods.base import Method
from jaxdag.methods.stateful_schedule import Steering
from jaxdag.problems.base import Problem, ProblemDistribution
from jaxdag.storage import defaults
from jaxdag.storage.checkpoints import SweepOutput
from jaxdag.storage.outputs import FileName
from jaxdag.storage.serialization import serialize_arguments
from jaxdag.storage.study import build_argument
from jaxdag.sweeps.execution import ExecutionOptions, Study, run_study
from jaxdag.sweeps.placeholders import DrawPlaceholder
from jaxdag.sweeps.prepared_sweep import PreparedSweep
from jaxdag.sweeps.specification import MAX_CELLS
from jaxdag.sweeps.summary import Design
from jaxdag.sweeps.sweep import DEFAULT_STARTS

if TYPE_CHECKING:
    from distributed import Client

type Contender = Learner | ScheduleLike | tuple[ScheduleLike | Steering, Method]
"""A learner, a schedule with its method, or a schedule for the default method."""

MAX_CONTENDERS = 21  # Each holds a chunk's buffers on every thread, and needs a plot marker.


def compare(
    problem: Problem | ProblemDistribution | None = None,
    contenders: Mapping[str, Contender] | None = None,
    starts: Distribution | ArrayLike | Sequence[float] | None = None,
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
    """Sweep with each contender over the same runs, and measure how it differs from the first.

    Args:
        problem: As in `sweep`. By default, a small standard study on random graphs.
        contenders: By name, a `Learner` or a pair of a schedule and a method. By default, the
            built-in learners.
        starts: For all contenders. By default `Uniform(-2, 2)` or, if there is a learner among
            them, the empty graph. A learner that sets `start` then keeps it.
        precision: As in `sweep`. A cell stops once every contender has reached it.
        metrics, runs, seed, sampling, confidence, bins: As in `sweep`.
        out, records, checkpoint_every, overwrite: Likewise, so a comparison resumes.
        client, dtype, device, threads, chunk_size, progress: Likewise.

    Returns:
        A sweep's Dataset with the dimension `contender`. For each metric, `diff_NAME`,
        `diff_NAME_low` and `diff_NAME_high` are the mean difference from the first contender and
        its interval, over the `pairs` of runs in which neither failed. `diff_fraction` is the
        same for the outcomes, over all runs. `seconds_per_run` excludes `compile_seconds`.

    Raises:
        Interrupted: On Ctrl-C, once the finished runs are saved.

    Example:
        >>> import jaxdag as jd
        >>> flow = jd.GradientFlow()
        >>> contenders = {"fixed": (0.005, flow), "decreasing": ([0.05, 0.005], flow)}
        >>> result = jd.compare(jd.Bivariate(0.5), contenders, runs=100)
        >>> bool(result["diff_fraction_low"].sel(contender="decreasing", outcome="global") > 0)
        True
    """
    if problem is None:
        problem = build_argument("problem", defaults.STANDARD_PROBLEM)
        runs = defaults.STANDARD_RUNS if runs is None and precision is None else runs
    if contenders is None:
        learners = defaults.STANDARD_LEARNERS.items()
        contenders = {name: build_argument("learner", key) for name, key in learners}
    design = Design.create(runs, sampling, precision, confidence)
    seed, dtype = validation.validate_seed(seed), resolve_float_dtype(dtype)
    validation.validate_range("checkpoint_every", checkpoint_every, validation.NOT_NEGATIVE)
    study = build_comparison(problem, contenders, starts, metrics, design, bins, seed, dtype)
    if records is not None:
        _validate_same_draws(study, "their records would have different columns; omit records")
    if runs is None and precision is None:
        runs = min(prepared.choose_run_count(len(contenders)) for prepared in study.sweeps)
        study = study._replace(design=design._replace(runs=runs))
    output = SweepOutput(out, records, checkpoint_every, overwrite)
    return run_study(study, output, ExecutionOptions(client, device, threads, chunk_size, progress))


def build_comparison(
    problem: Problem | ProblemDistribution,
    contenders: Mapping[str, Contender],
    starts: Distribution | ArrayLike | Sequence[float] | None,
    metrics: MetricFunctions | None,
    design: Design,
    bins: dict[str, int] | None,
    seed: int,
    dtype: np.dtype,
) -> Study:
    """Validate every contender before any run. The arguments are those of `compare`."""
    resolve_method(problem, None)
    _validate_contenders(contenders)
    has_learner = any(isinstance(contender, Learner) for contender in contenders.values())
    sweeps, tables = [], []
    for name, contender in contenders.items():
        try:
            schedule, method = _unpack_contender(contender)
            parts = expand_learner(problem, schedule, starts, method)
            if parts.starts is None:
                parts = parts._replace(starts=0.0 if has_learner else DEFAULT_STARTS)
            reserved = "contender", "fraction", *OUTCOME_NAMES  # Tables select columns by name.
            sweeps.append(PreparedSweep.create(parts, metrics, design, bins, seed, dtype, reserved))
        except ValueError as error:
            raise ValueError(f"contender {name!r}: {error}") from None
        tables.append({"name": name, **_serialize_contender(sweeps[-1], contender)})
    problem_table = serialize_arguments(problem, 1.0, None, None)["problem"]
    description = {"problem": problem_table, "contenders": tables}
    study = Study(sweeps, list(contenders), description, design, seed, dtype)
    _validate_same_grids(study)
    if design.sobol:
        _validate_same_draws(study, "their Sobol points would differ; use random sampling")
    return study


def _unpack_contender(contender: Any) -> tuple[Any, Method | None]:
    if isinstance(contender, Method):
        raise ValueError("a method needs a schedule; pass the pair (schedule, method)")
    is_pair = isinstance(contender, tuple | list) and len(contender) == 2
    if is_pair and isinstance(contender[0], Method):
        raise ValueError("the schedule comes first, as in (schedule, method)")
    # Two numbers are a schedule of two stages.
    if is_pair and not isinstance(contender[1], int | float | np.number):
        return contender[0], contender[1]
    return contender, None


def _serialize_contender(prepared: PreparedSweep, contender: Contender) -> dict[str, Any]:
    """Return `contender` as JSON data, with the settings of the problem that it overrides."""
    table = dict(prepared.description)
    problem = table.pop("problem")
    if isinstance(contender, Learner):
        overridden = [name for name in OVERRIDES if getattr(contender, name) is not None]
        table |= {name: problem.get(name, 0) for name in overridden}  # A problem drops an l1 of 0.
    return table


def _validate_contenders(contenders: object) -> None:
    if not isinstance(contenders, Mapping):
        raise ValueError(
            "contenders must map names to learners or to pairs (schedule, method), such as "
            f'{{"DAGMA": learners.dagma(), "NOTEARS": learners.notears()}}; got {contenders!r:.80}'
        )
    if not 2 <= len(contenders) <= MAX_CONTENDERS:
        raise ValueError(
            f"compare takes from 2 to {MAX_CONTENDERS} contenders; got {len(contenders)}. For one, "
            "or for a Grid of a setting, use sweep"
        )
    for name in contenders:
        if not (isinstance(name, str) and name.isprintable() and name.strip()):
            raise ValueError(f"a contender's name must be one line of text; got {name!r:.80}")


def _validate_same_grids(study: Study) -> None:
    first = study.sweeps[0].specification.grids
    for name, prepared in zip(study.contenders, study.sweeps, strict=True):
        grids = prepared.specification.grids
        names = first | grids
        unequal = [k for k in names if not np.array_equal(first.get(k, []), grids.get(k, []))]
        if unequal or list(grids) != list(first):
            grid_name = [*unequal, *first][0]
            raise ValueError(
                f"{study.contenders[0]!r} and {name!r} differ in the Grid of {grid_name}. "
                "Give every contender the same grids, or make each value a contender"
            )
    prepared = study.sweeps[0]
    if (cells := len(study.sweeps) * prepared.cells * prepared.groups.size) > MAX_CELLS:
        raise ValueError(f"the contenders have {cells:,} cells in all; the limit is {MAX_CELLS:,}")


def _validate_same_draws(study: Study, consequence: str) -> None:
    def list_random_names(prepared: PreparedSweep) -> list[str]:
        starts = prepared.specification.parts[0].template.starts
        named = {"starts": starts} | prepared.specification.numbers
        return [name for name, value in named.items() if isinstance(value, DrawPlaceholder)]

    for name, prepared in zip(study.contenders, study.sweeps, strict=True):
        if list_random_names(prepared) != list_random_names(study.sweeps[0]):
            raise ValueError(
                f"{study.contenders[0]!r} and {name!r} draw different numbers, so {consequence}"
            )
