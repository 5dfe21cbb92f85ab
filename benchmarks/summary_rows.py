"""False alarms and detections of the check for summary rows, on simulated tables."""

from collections.abc import Callable

import numpy as np
import pandas as pd

import jaxdag as jd
from jaxdag.data.summary_rows import find_summary_row

STATISTICS = ("sum", "mean", "std", "var", "sem", "count", "min", "max")

type Sampler = Callable[[np.random.Generator, tuple[int, int]], np.ndarray]


def mix_columns(rng: np.random.Generator, noise: np.ndarray) -> np.ndarray:
    weights = jd.graphs.erdos_renyi(noise.shape[1], 2, rng)
    return noise @ np.linalg.inv(np.eye(len(weights)) - weights)


def draw_gaussian(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    return mix_columns(rng, rng.normal(size=shape))


SAMPLERS: dict[str, Sampler] = {
    "Gaussian": draw_gaussian,
    "Cauchy": lambda rng, shape: mix_columns(rng, rng.standard_cauchy(shape)),
    "log-normal": lambda rng, shape: np.exp(draw_gaussian(rng, shape).clip(-30, 30)),
    "counts": lambda rng, shape: rng.poisson(rng.lognormal(1, 1.5, (shape[0], 1)), shape),
    "ratings": lambda rng, shape: (3 + draw_gaussian(rng, shape)).round().clip(1, 5),
    "indicators": lambda rng, shape: rng.random(shape) < 0.02 * rng.exponential(1, (shape[0], 1)),
}


def draw_table(sampler: Sampler, seed: int, min_rows: int = 6) -> np.ndarray:
    """Up to 2,000 rows and 2 to 20 columns, both log-uniform, with 1 to 6 decimals."""
    rng = np.random.default_rng([seed, 2])
    row_count, column_count = np.exp(rng.uniform(np.log([min_rows, 2]), np.log([2001, 21])))
    return sampler(rng, (int(row_count), int(column_count))).astype(float).round(1 + seed % 6)


def is_detected(statistic: str, seed: int) -> bool:
    rows = draw_table(draw_gaussian, seed, min_rows=30)
    index = (0, len(rows) // 3, len(rows))[seed // 6 % 3]
    summary = pd.DataFrame(rows).agg(statistic).round(1 + seed % 6)
    match = find_summary_row(np.insert(rows, index, summary, axis=0))
    return match is not None and match.row_index == index


def run_suite(quick: bool) -> list[dict[str, str | int]]:
    table_count, rows = 5 if quick else 500, []
    for name, sampler in SAMPLERS.items():
        matches = (find_summary_row(draw_table(sampler, seed)) for seed in range(table_count))
        rejected_count = sum(match is not None for match in matches)
        rows.append({"observations": name, "tables": table_count, "rejected": rejected_count})
    for statistic in STATISTICS:
        detected_count = sum(is_detected(statistic, seed) for seed in range(table_count // 5))
        rows.append({"summary": statistic, "tables": table_count // 5, "detected": detected_count})
    return rows
