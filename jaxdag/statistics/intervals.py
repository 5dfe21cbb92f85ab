"""Confidence intervals for fractions and means, and alpha spending for sequential stopping."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from jaxdag.statistics.moments import Moments, pool_moments

MAX_RUNS = 10**15  # Sums are float64, which counts exactly up to 9e15.
_INTERIM_FRACTION = 0.2  # Of alpha, divided among all interim analyses before the final one.
_SPENDING_RATE = 0.15  # Of the remaining alpha, spent by each analysis if none is final.
_MIN_EXPONENT = 8  # The first analysis has at least 2^8 runs; fewer would miss rare events.
_CONSTANT_RTOL = 1e-6  # Values that agree to this tolerance give no estimate of the variance.

Interval = tuple[np.ndarray, np.ndarray]


def compute_clopper_pearson_interval(
    count: np.ndarray, runs: np.ndarray, alpha: np.ndarray | float
) -> Interval:
    """Return the exact binomial interval, whose coverage is at least 1 - `alpha`."""
    from scipy import special  # Slow to import, and the default sweep does not need it.

    def compute_lower_bound(count: np.ndarray) -> np.ndarray:
        bound = special.betaincinv(np.maximum(count, 1), runs - count + 1, alpha / 2)
        return np.where(count == 0, 0.0, bound)

    return compute_lower_bound(count), 1 - compute_lower_bound(runs - count)


def compute_scrambling_interval(counts: np.ndarray, alpha: np.ndarray | float) -> Interval:
    """Return Student's interval, from `counts` of shape (..., scramblings, outcomes).

    The sample variance is zero if all scramblings agree, so the interval is widened by the
    largest fraction that all runs together could have missed.
    """
    from scipy import special

    scramblings, sizes = counts.shape[-2], counts.sum(axis=-1, keepdims=True)
    runs = np.maximum(sizes.sum(axis=-2), 1)
    fraction = counts.sum(axis=-2) / runs
    scatter = ((counts - fraction[..., None, :] * sizes) ** 2).sum(axis=-2)
    error = np.sqrt(scatter * scramblings / (scramblings - 1))
    margin = (-special.stdtrit(scramblings - 1, alpha / 2) * error - np.log(alpha / 2)) / runs
    high = np.where(sizes.sum(axis=-2) == 0, 1, np.minimum(fraction + margin, 1))
    return np.maximum(fraction - margin, 0), high


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def compute_mean_interval(
    groups: np.ndarray, bounds: np.ndarray, alpha: np.ndarray | float
) -> Interval:
    """Return Student's interval, widened on each side for rare values that the sample may lack.

    If the true mean were a margin away from the sample mean, values at some deviation would be
    missing, which would add margin * deviation to the variance. Each bound includes that term, as
    Wilson's interval does for a fraction, so a skewed metric gets an asymmetric interval.

    Args:
        groups: `Moments` of shape (..., scramblings, metrics, 5).
        bounds: The lower and upper bound of each metric, of shape (..., metrics, 2).
        alpha: One minus the confidence.
    """
    from scipy import special

    pooled, t_margin = _compute_t_margin(groups, alpha)
    runs, mean = pooled.runs, pooled.mean

    def compute_margin(deviation: np.ndarray) -> np.ndarray:
        shift = special.ndtri(alpha / 2) ** 2 * abs(deviation) / (2 * runs)
        return shift + np.hypot(shift, t_margin)

    # A fraction may attain its bounds. Other metrics' bounds would dominate the interval, so their
    # deviation is that of the sample's extremes or, for a constant sample, its magnitude.
    lower, upper = bounds[..., 0], bounds[..., 1]
    is_fraction = (lower == 0) & (upper == 1)
    is_constant = pooled.maximum - pooled.minimum <= _CONSTANT_RTOL * abs(mean)
    size, cases = np.maximum(abs(mean), 1), [is_fraction, is_constant]
    left = np.select(cases, [0, np.maximum(mean - size, lower)], pooled.minimum)
    right = np.select(cases, [1, np.minimum(mean + size, upper)], pooled.maximum)
    low = np.where(runs > 0, np.maximum(mean - compute_margin(mean - left), lower), np.nan)
    high = np.where(runs > 0, np.minimum(mean + compute_margin(right - mean), upper), np.nan)
    return low, high


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def compute_difference_interval(
    groups: np.ndarray, values: np.ndarray, bounds: np.ndarray, alpha: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean of paired differences, and the lower and upper bound of its interval.

    Most differences are zero, and a few large ones determine the mean. Student's interval is too
    narrow if the sample underrepresents those, so each bound also allows for z^2 more of them, as
    Wilson's interval does for an outcome that never occurred.

    Args:
        groups: `Moments` of the differences, of shape (..., scramblings, metrics, 5).
        values: `Moments` of both contenders' values, of shape (..., metrics, 5).
        bounds: The lower and upper bound of each value, of shape (..., metrics, 2).
        alpha: One minus the confidence.
    """
    from scipy import special

    (pooled, t_margin), marginal = _compute_t_margin(groups, alpha), Moments.from_array(values)
    mean, limit = np.where(pooled.runs > 0, pooled.mean, np.nan), bounds[..., 1] - bounds[..., 0]
    # If all differences are equal, the range or magnitude of the values estimates a rare one.
    size = np.maximum(abs(marginal.minimum), abs(marginal.maximum))
    span = marginal.maximum - marginal.minimum
    fallback = np.where((span <= _CONSTANT_RTOL * size) | (limit == 1), np.maximum(size, 1), span)
    is_constant = pooled.maximum - pooled.minimum <= _CONSTANT_RTOL * size
    below, above = mean - pooled.minimum, pooled.maximum - mean
    std = np.sqrt(marginal.scatter / marginal.runs)
    max_deviation = np.where(is_constant, fallback, np.maximum.reduce([below, above, std]))
    weight = special.ndtri(alpha / 2) ** 2
    weight = weight / (pooled.runs + weight)

    def compute_margin(deviation: np.ndarray) -> np.ndarray:
        # A rare large difference is possible even on a side where none was observed.
        return np.maximum(np.hypot(t_margin, weight * deviation), weight * max_deviation)

    low, high = mean - compute_margin(below), mean + compute_margin(above)
    return mean, np.maximum(low, -limit), np.minimum(high, limit)


def _compute_t_margin(groups: np.ndarray, alpha: np.ndarray | float) -> tuple[Moments, np.ndarray]:
    """Return the moments pooled over the scramblings, and the half-width of Student's interval."""
    from scipy import special

    parts = Moments.from_array(groups)
    pooled = Moments.from_array(pool_moments(groups, axis=groups.ndim - 3))
    if groups.shape[-3] == 1:
        samples, scatter = pooled.runs, pooled.scatter
    else:  # Sobol points are dependent; only the scramblings are independent samples.
        samples = (parts.runs > 0).sum(axis=-2)
        scatter = ((parts.total - parts.runs * pooled.mean[..., None, :]) ** 2).sum(axis=-2)
    error = np.sqrt(scatter * samples / (samples - 1)) / pooled.runs
    return pooled, np.where(samples > 1, -special.stdtrit(samples - 1, alpha / 2) * error, np.inf)


class InterimAnalyses(NamedTuple):
    """The run counts at which a cell may stop, fixed in advance, and the alpha spent on each.

    The alphas sum to at most 1 - confidence, so the coverage holds wherever the cell stops.
    """

    runs: np.ndarray
    alphas: np.ndarray

    @classmethod
    def create(cls, precision: float | None, confidence: float, sobol: bool) -> InterimAnalyses:
        alpha = 1 - confidence
        if precision is None:
            return cls(np.array([MAX_RUNS]), np.array([alpha]))
        # With fewer than 3 / precision runs, no interval of a fraction is narrow enough.
        exponent = max(_MIN_EXPONENT, math.ceil(math.log2(3 / precision)))
        if sobol:
            return cls.from_doublings(confidence, exponent)
        doublings = 2 ** np.arange(exponent, 51)
        # Most of alpha goes to the final analysis, where even a fraction of 1/2 is precise enough.
        z = NormalDist().inv_cdf(1 - alpha * (1 - _INTERIM_FRACTION) / 2)
        last = math.ceil((z / (2 * precision)) ** 2 + 2 / precision)
        interim = doublings[doublings < last]
        fractions = np.full(len(interim), _INTERIM_FRACTION / max(len(interim), 1))
        return cls(np.append(interim, last), alpha * np.append(fractions, 1 - _INTERIM_FRACTION))

    @classmethod
    def from_doublings(cls, confidence: float, exponent: int = _MIN_EXPONENT) -> InterimAnalyses:
        """Return analyses at 2^exponent runs and each doubling, for an unknown final run count."""
        doublings = 2 ** np.arange(exponent, 51)
        fractions = _SPENDING_RATE * (1 - _SPENDING_RATE) ** np.arange(len(doublings))
        return cls(doublings, (1 - confidence) * fractions)

    def get_alpha(self, run_counts: np.ndarray, stopped: np.ndarray | bool) -> np.ndarray:
        """Return each cell's alpha. One that has not `stopped` gets all of its unspent alpha."""
        index = np.minimum(np.searchsorted(self.runs, run_counts), len(self.runs) - 1)
        remaining = np.cumsum(self.alphas[::-1])[::-1]
        return np.where(stopped, self.alphas[index], remaining[index])


def compute_wilson_interval(
    count: np.ndarray, runs: np.ndarray | int, confidence: float
) -> Interval:
    """Return Wilson's score interval for a binomial fraction."""
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    margin = z * np.sqrt(count / np.maximum(runs, 1) * (runs - count) + z * z / 4)
    low, high = ((count + z * z / 2 + sign * margin) / (runs + z * z) for sign in (-1, 1))
    return np.where(count == 0, 0.0, low), np.where(count == runs, 1.0, high)
