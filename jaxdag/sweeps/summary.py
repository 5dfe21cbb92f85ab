"""A sweep's statistical design, and the conversion of its sums to fractions and intervals."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import xarray as xr

from jaxdag.core import validation
from jaxdag.core.outcome import FAILURES, OUTCOME_NAMES, Outcome
from jaxdag.statistics import intervals
from jaxdag.statistics.accumulator import SweepAccumulator
from jaxdag.statistics.example_runs import demote_examples
from jaxdag.statistics.intervals import MAX_RUNS, InterimAnalyses, Interval
from jaxdag.statistics.minima import merge_minima
from jaxdag.statistics.moments import Moments, pool_moments
from jaxdag.statistics.sampling import SCRAMBLINGS
from jaxdag.storage import schema
from jaxdag.storage.serialization import match_name
from jaxdag.sweeps.groups import Groups

MAX_DEFAULT_RUNS = 10**6
NON_FAILURES = [outcome for outcome in Outcome if outcome not in FAILURES]
_PRECISION = validation.Rule("from 1e-7 to 0.25", lambda v: (v >= 1e-7) & (v <= 0.25))


class MetricBounds(NamedTuple):
    """The metrics of a sweep."""

    names: tuple[str, ...]
    bounds: np.ndarray
    """The lower and upper bound of each, of shape (cells, metrics, 2)."""


NO_METRICS = MetricBounds((), np.empty((1, 0, 2)))


class Design(NamedTuple):
    """The run count, the sampling scheme, the stopping precision and the confidence level."""

    runs: int
    sampling: str
    precision: float | None
    confidence: float
    metric: str | None = None
    """The metric whose mean `precision` applies to. None if it applies to the fractions."""

    @classmethod
    def create(
        cls,
        runs: float | None,
        sampling: str,
        precision: float | Mapping[str, float] | None,
        confidence: float,
    ) -> Design:
        if runs is None:
            runs = MAX_DEFAULT_RUNS if precision is None else MAX_RUNS
        metric, rule = None, _PRECISION
        if isinstance(precision, Mapping):
            if len(precision) != 1 or None in (*precision, *precision.values()):
                raise ValueError(
                    f'precision takes one metric, as in {{"shd": 0.1}}; got {precision!r:.80}'
                )
            [(metric, precision)], rule = precision.items(), validation.POSITIVE
        return cls(
            validation.validate_count(runs, "runs", 1, MAX_RUNS),
            match_name(sampling, ("random", "sobol"), "sampling"),
            None if precision is None else validation.validate_scalar("precision", precision, rule),
            validation.validate_scalar("confidence", confidence, validation.FRACTION),
            metric,
        )

    @property
    def settings(self) -> dict[str, float | str | None]:
        """The attributes of a result, in which a precision on a metric is written "shd=0.1"."""
        settings = schema.to_table(self)
        if self.metric is not None:
            settings["precision"] = f"{self.metric}={self.precision!r}"
        return settings

    @property
    def expected_run_count(self) -> int:
        """Per cell. A precision on a metric is usually reached within three interim analyses."""
        return self.runs if self.metric is None else min(self.runs, int(self.analyses.runs[2]))

    def validate_metric(self, names: tuple[str, ...]) -> None:
        if self.metric is not None and self.metric not in names:
            raise ValueError(
                f"precision names the metric {self.metric!r}, but this sweep has "
                f"{', '.join(names) or 'none'}"
            )

    @property
    def sobol(self) -> bool:
        return self.sampling == "sobol"

    @property
    def scramblings(self) -> int:
        return SCRAMBLINGS if self.sobol else 1

    @property
    def analyses(self) -> InterimAnalyses:
        if self.metric is not None:
            return InterimAnalyses.from_doublings(self.confidence)
        return InterimAnalyses.create(self.precision, self.confidence, self.sobol)

    def compute_fraction_interval(
        self, counts: np.ndarray, run_counts: np.ndarray, stopped: np.ndarray | bool
    ) -> Interval:
        """Return the intervals for `counts` of shape (cells, bins, scramblings, outcomes)."""
        alpha = self.analyses.get_alpha(run_counts, stopped)[:, None, None]
        if self.sobol:
            return intervals.compute_scrambling_interval(counts, alpha)
        count, runs = counts[:, :, 0], counts.sum(axis=-1)
        if self.precision is None:
            return intervals.compute_wilson_interval(count, runs, self.confidence)
        return intervals.compute_clopper_pearson_interval(count, runs, alpha)

    def compute_mean_intervals(
        self, accumulator: SweepAccumulator, metrics: MetricBounds, stopped: np.ndarray | bool
    ) -> Interval:
        """Return the intervals of the metrics' means, of shape (cells, bins, metrics)."""
        alpha = self.analyses.get_alpha(accumulator.run_counts, stopped)[:, None, None]
        moments = split_by_scrambling(accumulator.moments, self.scramblings)
        return intervals.compute_mean_interval(moments, metrics.bounds[:, None], alpha)

    def stop_precise_cells(
        self, accumulator: SweepAccumulator, run_count: int, metrics: MetricBounds = NO_METRICS
    ) -> None:
        assert self.precision is not None
        run_counts = accumulator.run_counts
        cells = ~accumulator.stopped & (run_counts == run_count)
        if self.metric is None:
            counts = accumulator.count_outcomes()[cells, None]
            low, high = self.compute_fraction_interval(counts, run_counts[cells], True)
            accumulator.stopped[cells] = (high - low).max(axis=(1, 2)) / 2 <= self.precision
            return
        low, high = self.compute_mean_intervals(accumulator, metrics, True)
        half_width = (high - low)[cells, 0, metrics.names.index(self.metric)] / 2
        # If the mean is undefined, as when every run has failed, the cell would never stop.
        accumulator.stopped[cells] = (half_width <= self.precision) | np.isnan(half_width)


schema.declare_keys(Design, "runs sampling precision confidence -")


def split_by_scrambling(moments: np.ndarray, scramblings: int) -> np.ndarray:
    """Reshape an array from (cells, groups, ...) to (cells, bins, scramblings, ...)."""
    cells, groups, *rest = moments.shape
    return moments.reshape(cells, groups // scramblings, scramblings, *rest)


def _build_example_variables(
    accumulator: SweepAccumulator, grids: dict[str, np.ndarray], metrics: MetricBounds
) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
    """Return the variables of run indices, padded with -1 and pooled over bins."""
    shape = tuple(map(len, grids.values()))

    def to_indices(runs: np.ndarray) -> np.ndarray:
        integers = np.where(np.isfinite(runs), runs, -1).astype(np.int64)
        return integers.reshape(*shape, *runs.shape[1:])

    examples = accumulator.example_runs
    first = to_indices(demote_examples(examples.first_runs, accumulator.has_lower_minimum()))
    return {"example_run": ((*grids, "outcome", "example"), first)} | {
        f"worst_{name}": ((*grids, "example"), to_indices(examples.worst_runs[:, index, :, 1]))
        for index, name in enumerate(metrics.names)
    }


def _build_mean_variables(
    accumulator: SweepAccumulator, design: Design, metrics: MetricBounds
) -> dict[str, np.ndarray]:
    """Return, by cell and bin, each metric's mean and interval and the excluded run counts."""
    moments = split_by_scrambling(accumulator.moments, design.scramblings)
    pooled = Moments.from_array(pool_moments(moments, axis=2))
    low, high = design.compute_mean_intervals(accumulator, metrics, accumulator.stopped)
    counts = split_by_scrambling(accumulator.count_outcomes(), design.scramblings)
    counts = counts.sum(axis=2).astype(np.int64)
    failed = counts[..., FAILURES].sum(axis=-1)
    columns = {
        "mean_{}": np.where(pooled.runs > 0, pooled.mean, np.nan),
        "mean_{}_low": low,
        "mean_{}_high": high,
        "undefined_{}": (counts.sum(axis=-1) - failed)[..., None] - pooled.runs.astype(np.int64),
    }
    return {"failed": failed} | {
        template.format(name): column[..., index]
        for index, name in enumerate(metrics.names)
        for template, column in columns.items()
    }


def summarise_sweep(
    accumulator: SweepAccumulator,
    grids: dict[str, np.ndarray],
    groups: Groups,
    design: Design,
    metrics: MetricBounds = NO_METRICS,
) -> xr.Dataset:
    """Return the Dataset of a sweep. Fractions and means are NaN where no run has finished."""
    cell_dims = (*grids, *groups.names)
    outcome_dims = (*cell_dims, "outcome")
    shape = (*map(len, grids.values()), *groups.bins, len(Outcome))
    # Groups are bins and then scramblings, and only the intervals distinguish the scramblings.
    split = (len(accumulator.sums), -1, groups.scramblings, len(Outcome))
    counts = accumulator.count_outcomes().reshape(split)
    run_counts, reached = accumulator.run_counts, accumulator.stopped
    low, high = design.compute_fraction_interval(counts, run_counts, accumulator.stopped)
    count = counts.sum(axis=2).reshape(shape)
    sums = (x.reshape(split).sum(axis=2) for x in np.moveaxis(accumulator.sums, -1, 0))
    _, converged, distance, steps, rescaled = (column.reshape(shape) for column in sums)
    runs = count.sum(axis=-1)
    with np.errstate(invalid="ignore"):
        mean_distance = distance[..., NON_FAILURES].sum(-1) / count[..., NON_FAILURES].sum(-1)
        variables = {
            "count": (outcome_dims, count.astype(np.int64)),
            "fraction": (outcome_dims, count / runs[..., None]),
            "ci_low": (outcome_dims, low.reshape(shape)),
            "ci_high": (outcome_dims, high.reshape(shape)),
            "converged": (cell_dims, converged.sum(axis=-1) / runs),
            "mean_distance": (cell_dims, mean_distance),
            "mean_steps": (cell_dims, steps.sum(axis=-1) / runs),
        }
    if runs.any() and not np.isnan(rescaled).any():
        variables["rescaled"] = cell_dims, rescaled.sum(axis=-1).astype(np.int64)
    if metrics.names:
        means = _build_mean_variables(accumulator, design, metrics)
        variables |= {name: (cell_dims, x.reshape(shape[:-1])) for name, x in means.items()}
        if design.metric is not None:
            reached = reached & np.isfinite(means[f"mean_{design.metric}_low"][:, 0])
    if design.precision is not None:
        variables["reached_precision"] = cell_dims, reached.reshape(shape[:-1])
    variables |= _build_example_variables(accumulator, grids, metrics)
    coordinates = {**grids, **groups.build_coordinates(), "outcome": OUTCOME_NAMES}
    result = xr.Dataset(variables, coordinates)
    if accumulator.minima is None:
        return result
    minima = accumulator.minima._replace(cell=accumulator.minima.cell // groups.scramblings)
    minima = merge_minima([minima]).select_reached()
    for name, column in (schema.to_table(minima) | {"is_global": minima.is_global}).items():
        # A point that is a matrix has the axes coordinate and coordinate_2.
        axes = ["minimum", "coordinate", *(f"coordinate_{k}" for k in range(2, column.ndim))]
        result[f"minimum_{name}"] = axes[: column.ndim], column
    note = "the lowest minimum found, which may not be the lowest there is"
    return result.assign_attrs(global_means=note)
