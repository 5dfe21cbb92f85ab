"""Detect a row that is not an observation of the same population as the other rows.

A row is a summary if, in most columns, it equals one statistic of the other rows or lies far beyond
their tail. Both tests bound the probability that an observation would do the same.
"""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

type Values = Float[np.ndarray, "rows columns"]
type Indices = Int[np.ndarray, " candidates"]

MIN_ROWS = 5  # Fewer rows may be consecutive integers, or sum to the next row, by chance.
_MAX_SUMMARY_ROWS = 8  # The length of pandas' `describe`.
_MAX_COLUMNS = 16  # Bounds the cost on wide tables.
_MATCH_LEVEL, _OUTLIER_LEVEL = 2e-5, 1e-4
_MAX_CELL_PROBABILITY = 0.04  # A more probable match, as on a coarse scale, is not evidence.
_TAIL_ROWS = 40
_MIN_SCORE = 0.01  # Keeps the logarithm finite.
_MIN_TAIL_INDEX = 0.3  # Ties in discrete data would otherwise give an estimate of 0.


class SummaryRow(NamedTuple):
    row_index: int
    reason: str


def find_summary_row(values: Values) -> SummaryRow | None:
    """Return the row with the strongest evidence of being a summary, or None. NaN is missing."""
    frame = pd.DataFrame(np.where(np.isfinite(values[:200]), values[:200], np.nan))
    distinct_counts = frame.nunique().to_numpy()
    columns = np.argsort(-distinct_counts, kind="stable")[:_MAX_COLUMNS]
    values = values[:, columns[distinct_counts[columns] > 0]]
    if len(values) <= MIN_ROWS or values.shape[1] < 2:
        return None
    values = np.where(np.isfinite(values), values, np.nan)
    with np.errstate(all="ignore"):
        return _find_matching_row(values) or _find_outlying_row(values)


def _compute_outlier_scores(values: Values) -> Float[np.ndarray, " rows"]:
    """Return the robust z-score that each row reaches in more than half of the columns."""
    deviations = abs(values - np.nanmedian(values, axis=0))
    scales = np.nanquantile(deviations, 0.75, axis=0)
    scores = np.nan_to_num(deviations / np.where(scales > 0, scales, np.inf))
    return np.sort(scores, axis=1)[:, (values.shape[1] - 1) // 2]


def _find_outlying_row(values: Values) -> SummaryRow | None:
    """Test each gap among the largest scores against a Pareto tail fitted to the scores below it.

    In such a tail, rank times the gap between log scores is exponential, with the tail index as its
    mean (Renyi's representation). The test therefore keeps its level on heavy-tailed data.
    """
    scores, tail_count = _compute_outlier_scores(values), min(_TAIL_ROWS, len(values) // 4)
    order = np.argsort(-scores)[: _MAX_SUMMARY_ROWS + tail_count + 1]
    gaps = -np.diff(np.log(np.maximum(scores[order], _MIN_SCORE)))
    spacings = gaps * np.arange(1, len(gaps) + 1)
    for rank in range(min(_MAX_SUMMARY_ROWS, tail_count)):
        tail_index = max(spacings[rank + 1 :][:tail_count].mean(), _MIN_TAIL_INDEX)
        if (1 + gaps[rank] / (tail_index * tail_count)) ** -tail_count < _OUTLIER_LEVEL:
            return SummaryRow(int(order[0]), "lies far outside the range of the other rows")
    return None


def _find_matching_row(values: Values) -> SummaryRow | None:
    """Compare each candidate row with the statistics of each of its reference ranges."""
    row_count, column_count = values.shape
    units = np.nanmax(abs(values), axis=0) + np.finfo(float).tiny
    scaled = values / units  # Squares of these cannot overflow.
    cumulative = _CumulativeMoments(scaled, units)
    rows = _select_candidates(scaled, cumulative)
    starts, stops, multiplicity = _list_reference_ranges(rows, row_count)
    statistics = cumulative.compute_statistics(starts, stops)  # (ranges, candidates, columns)
    count = statistics["count"] * units

    cells, get_resolution = scaled[rows], np.vectorize(_get_resolution, otypes=[float])
    cell_resolution = get_resolution(values[rows]) / units + 2e-6 * abs(cells)
    column_resolution = get_resolution(values[:20]).min(axis=0) / units
    # A statistic may have been computed before the rows were rounded. Integers count as exact.
    is_rounded = column_resolution * units < 0.5
    total_tolerance = is_rounded * column_resolution * np.sqrt(count)
    deviation = np.fmax(statistics["standard deviation"], column_resolution)
    density = 0.4 / deviation / (1 + ((cells - statistics["mean"]) / deviation) ** 2 / 2)
    # Correlated columns are not independent evidence.
    correlation = np.nan_to_num(pd.DataFrame(values[:1000]).rank().corr().to_numpy())
    dependence = (1 - np.tril(correlation**2, -1).max(axis=1).clip(max=1)) ** -0.5
    subset_counts = np.array([math.comb(column_count, k) for k in range(column_count + 1)])
    # A duplicated observation may equal the minimum or maximum of the other rows.
    is_unique = np.array([(values == row).all(axis=1).sum() < 2 for row in values[rows]])

    best_probability, best_row = _MATCH_LEVEL, None
    for name, expected in statistics.items():
        tolerance = total_tolerance if name == "total" else column_resolution / np.sqrt(count)
        error = abs(cells - expected)
        is_match = (error <= cell_resolution / 2 + tolerance) & (count >= MIN_ROWS)
        is_majority = (2 * is_match.sum(axis=-1) > column_count) & is_unique
        if not is_majority.any():
            continue
        radius = np.maximum(error, np.minimum(cell_resolution, column_resolution) / 2)
        frequency = cumulative.compute_frequency(cells - radius, cells + radius)
        probability = np.maximum(2 * radius * density, frequency) * dependence
        is_evidence = is_match & (probability < _MAX_CELL_PROBABILITY)
        evidence_count = is_evidence.sum(axis=-1)
        joint = probability.prod(axis=-1, where=is_evidence) * subset_counts[evidence_count]
        joint = np.where(is_majority & (evidence_count > 1), joint * multiplicity, 1).min(axis=0)
        if joint.min() < best_probability:
            best_probability = joint.min()
            best_row = SummaryRow(int(rows[joint.argmin()]), f"equals the {name} of other rows")
    return best_row


class _CumulativeMoments:
    """Column statistics of any circular range of rows, from prefix sums of `values / units`."""

    def __init__(self, scaled: Values, units: Float[np.ndarray, " columns"]) -> None:
        self.units, self.median = units, np.nanmedian(scaled, axis=0)
        self.sorted = np.sort(scaled, axis=0)
        centred = np.nan_to_num(scaled - self.median)
        powers = np.stack([np.isfinite(scaled), centred, centred**2])
        self.sums = np.pad(powers, ((0, 0), (1, 0), (0, 0))).cumsum(axis=1)
        # A row of extremes repeats each of them once. More ties indicate a bounded scale.
        extremes = {"minimum": np.nanmin(scaled, axis=0), "maximum": np.nanmax(scaled, axis=0)}
        self.order_statistics = {
            name: np.where((scaled == value).sum(axis=0) == 2, value, np.nan)
            for name, value in extremes.items()
        }
        # A row of medians is central in each column, so this is the median of the other rows.
        counts, columns = np.isfinite(scaled).sum(axis=0), np.arange(scaled.shape[1])
        middle = np.clip([counts // 2 - 1, (counts + 1) // 2], 0, len(scaled) - 1)
        self.order_statistics["median"] = self.sorted[middle, columns].mean(axis=0)

    def compute_statistics(self, starts: np.ndarray, stops: np.ndarray) -> dict[str, np.ndarray]:
        cycles, indices = np.divmod([starts, stops], len(self.sorted))
        bounds = self.sums[:, indices] + np.einsum("...,pc->p...c", cycles, self.sums[:, -1])
        count, total, squares = bounds[:, 1] - bounds[:, 0]
        variance = (squares - total**2 / count) / (count - 1)
        return {
            "total": total + count * self.median,
            "mean": total / count + self.median,
            "count": count / self.units,
            "standard deviation": np.sqrt(variance),
            "population standard deviation": np.sqrt(variance * (count - 1) / count),
            "standard error": np.sqrt(variance / count),
            "variance": variance * self.units,
            "population variance": variance * (count - 1) / count * self.units,
            **{name: np.broadcast_to(x, count.shape) for name, x in self.order_statistics.items()},
        }

    def compute_frequency(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Return the fraction of each column in [low, high], excluding the cell and one tie."""
        counts = [
            column.searchsorted(high[..., j], "right") - column.searchsorted(low[..., j])
            for j, column in enumerate(self.sorted.T)
        ]
        return (np.stack(counts, axis=-1) - 2) / len(self.sorted)


def _select_candidates(scaled: Values, cumulative: _CumulativeMoments) -> Indices:
    """Return the first and last rows, the largest outliers and the rows nearest each statistic."""
    indices = np.arange(len(scaled))
    scores = _compute_outlier_scores(scaled)
    groups = [indices[:_MAX_SUMMARY_ROWS], indices[-_MAX_SUMMARY_ROWS:]]
    groups.append(np.argsort(-scores)[:_MAX_SUMMARY_ROWS])
    statistics = cumulative.compute_statistics(np.array(0), np.array(len(scaled)))
    statistics["total"] /= 2  # A row of totals doubles each column's sum.
    for expected in statistics.values():
        distances = np.fmin(abs(scaled - expected) / statistics["standard deviation"], 1)
        groups.append(np.argpartition(distances.sum(axis=1), 2)[:2])
    return np.unique(np.concatenate(groups))


def _list_reference_ranges(rows: Indices, row_count: int) -> tuple[np.ndarray, ...]:
    """Return the starts, stops and multiple-testing factors of the ranges that `rows` summarise.

    A row may summarise the rows above it, those below it, or all but adjacent summary rows.
    """
    ranges = [(0 * rows, rows, 1), (rows + 1, 0 * rows + row_count, 1)]
    ranges += [
        (rows + 1 + after, rows + row_count - before, 1 if before == after == 0 else 30)
        for before in range(3)
        for after in range(_MAX_SUMMARY_ROWS)
    ]
    starts, stops, factors = map(np.array, zip(*ranges, strict=True))
    distance_to_end = np.minimum(rows + 1, row_count - rows)
    return starts, stops, factors[:, None] * np.minimum(distance_to_end**2, row_count)


def _get_resolution(number: float) -> float:
    """Return the unit of the last decimal digit: 0.01 for 3.14, and 1 for 300."""
    digits, _, exponent = repr(float(number)).removesuffix(".0").partition("e")
    return 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))
