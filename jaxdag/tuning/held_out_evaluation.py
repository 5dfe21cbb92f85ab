"""The comparison of tuned and initial hyperparameters, on draws that training did not use."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import xarray as xr

from jaxdag.core.outcome import FAILURES
from jaxdag.graphs.metrics import UNBOUNDED, Bounds
from jaxdag.statistics.intervals import compute_difference_interval, compute_mean_interval
from jaxdag.statistics.moments import Moments, compute_moments
from jaxdag.tuning.hyperparameters import Raw


class Estimate(NamedTuple):
    """A mean and its confidence interval, over `runs` less the `failed` runs."""

    mean: float
    low: float
    high: float
    runs: int
    failed: int


def estimate_loss(losses: np.ndarray, confidence: float, bounds: Bounds) -> Estimate:
    """Return the interval that `sweep` reports for a metric. `losses` is NaN for a failed run."""
    moments = _compute_moments(losses)
    low, high = compute_mean_interval(moments[None], np.array(bounds), 1 - confidence)
    summary = Moments.from_array(moments)
    return _build_estimate(losses, np.where(summary.runs > 0, summary.mean, np.nan), low, high)


def estimate_gain(
    after: np.ndarray, before: np.ndarray, confidence: float, bounds: Bounds
) -> Estimate:
    """Return the interval that `compare` reports for the paired difference `before - after`."""
    gains, pooled = before - after, _compute_moments(np.append(after, before))
    interval = compute_difference_interval(
        _compute_moments(gains)[None], pooled, np.array(bounds), 1 - confidence
    )
    return _build_estimate(gains, *interval)


def _compute_moments(values: np.ndarray) -> np.ndarray:
    return compute_moments(values, np.array([len(values)]))


def _build_estimate(
    values: np.ndarray, mean: np.ndarray, low: np.ndarray, high: np.ndarray
) -> Estimate:
    return Estimate(mean.item(), low.item(), high.item(), len(values), int(np.isnan(values).sum()))


def is_better(
    after: np.ndarray, before: np.ndarray, confidence: float, bounds: Bounds = UNBOUNDED
) -> bool:
    """Return whether the paired losses fell significantly, with no more failures (NaN)."""
    new, old = (estimate_loss(losses, confidence, bounds) for losses in (after, before))
    gain = estimate_gain(after, before, confidence, bounds)
    return new.failed <= old.failed and new.mean < old.mean and gain.low > 0


def select_iterate(
    iterates: list[Raw],
    start: Raw,
    compute_losses: Callable[[Raw], np.ndarray],
    before: np.ndarray,
    confidence: float,
    bounds: Bounds = UNBOUNDED,
) -> tuple[Raw, np.ndarray] | None:
    """Return the latest of a few `iterates` that improves on `before`, and its losses."""
    for length in dict.fromkeys(max(1, len(iterates) // 3**k) for k in range(4) if iterates):
        raw = iterates[length - 1]
        after = compute_losses(raw)
        if np.isnan(after).sum() > np.isnan(before).sum():
            # Distant starts mostly diverge in the first stage, so restore its initial values.
            raw = {name: np.append(start[name][0], raw[name][1:]) for name in raw}
            after = compute_losses(raw)
        if is_better(after, before, confidence, bounds):
            return raw, after
    return None


def has_regression(after: list[xr.Dataset], before: list[xr.Dataset], loss: str | None) -> bool:
    """Return whether `after` has more failed runs or, if sweeps measure `loss`, a larger mean."""

    def sum_failure_fractions(sweeps: list[xr.Dataset]) -> float:
        return sum(float(sweep["fraction"].isel(outcome=FAILURES).mean()) for sweep in sweeps)

    def sum_mean_losses(sweeps: list[xr.Dataset]) -> float:
        return sum(float(sweep[f"mean_{loss}"].mean()) for sweep in sweeps)

    is_worse = loss in ("distance", "shd") and sum_mean_losses(after) > sum_mean_losses(before)
    return sum_failure_fractions(after) > sum_failure_fractions(before) or is_worse
