"""A comparison as a table for a paper, in Markdown, LaTeX or CSV."""

import functools
import json
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from jaxdag.data.tables import format_csv
from jaxdag.statistics.estimates import (
    UNDEFINED,
    count_failed_pairs,
    count_failed_runs,
    get_difference_estimates,
    get_mean_estimates,
    stack_estimates,
)
from jaxdag.storage.outputs import FileKind
from jaxdag.storage.results import METRIC_TITLES, get_metric_names, select_default_metrics
from jaxdag.storage.serialization import match_name

TABLE_FORMATS = {".md": "markdown", ".tex": "latex", ".csv": "csv"}
COMPARISON_TABLE_FILE = FileKind(
    "a table from jaxdag compare",
    rb"\A(\\begin\{tabular\}[^\n]*\n\\hline\n)?[^\n]*contender[^\n]*s per run[^\n]*compiling",
    tuple(TABLE_FORMATS),
)
MAX_ROWS = 10_000

Escape = Callable[[str], str]

# pdfLaTeX fails on these characters, which are common in contender names such as "small mu".
_MATH_SYMBOLS = {
    unicodedata.lookup(f"GREEK {case} LETTER {name.replace('ambda', 'amda')}"): name
    for case, names in {
        "SMALL": "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho "
        "sigma tau upsilon phi chi psi omega",
        "CAPITAL": "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega",
    }.items()
    for name in names.split()
} | {"≤": "leq", "≥": "geq", "≈": "approx", "∞": "infty"}

_LATEX = str.maketrans(
    {char: rf"\{char}" for char in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
    # After the \\ that ends a row, these two would be read as its options.
    | {"[": "{[}", "*": "{*}", "-": "-{}", "\N{MINUS SIGN}": "$-$"}
    | {sign: rf"$\{command}$" for sign, command in _MATH_SYMBOLS.items()}
)


class Quantity(NamedTuple):
    """A metric or an outcome's fraction. The arrays are from `stack_estimates`."""

    title: str
    estimates: xr.DataArray
    difference: xr.DataArray


def validate_comparison(result: object, caller: str) -> None:
    if not isinstance(result, xr.Dataset) or "diff_fraction" not in result:
        raise ValueError(f"{caller} takes the result of compare; got {type(result).__name__}")
    if not {"contender", "outcome"} <= set(result.dims):
        raise ValueError(f"{caller} needs the dimensions contender and outcome; select with a list")


def get_baseline_name(result: xr.Dataset) -> str:
    """Return the name of the first contender, which a slice of `result` may no longer contain."""
    return json.loads(result.attrs["specification"])["contenders"][0]["name"]


def select_quantities(result: xr.Dataset, names: Sequence[str] | None) -> list[Quantity]:
    """Return the metrics and outcomes in `names`; by default, the main and the observed ones."""
    metrics, outcomes = get_metric_names(result), result["outcome"].values.tolist()
    if names is None:
        observed = [name for name in outcomes if result["count"].sel(outcome=name).any()]
        # Omit the outcomes if all runs are unranked, as is usual on d nodes.
        omits_outcomes = metrics and observed == ["unranked"]
        names = select_default_metrics(metrics) + ([] if omits_outcomes else observed)

    quantities = []
    for name in [names] if isinstance(names, str) else names:
        if name in metrics:
            estimates = get_mean_estimates(result, name)
            difference = get_difference_estimates(result, name)
            quantities.append(Quantity(METRIC_TITLES.get(name, name), estimates, difference))
        elif name in outcomes:
            part = result.sel(outcome=name, drop=True)
            estimates = stack_estimates(*(100 * part[k] for k in ("fraction", "ci_low", "ci_high")))
            paired = (100 * part[f"diff_fraction{suffix}"] for suffix in ("", "_low", "_high"))
            quantities.append(Quantity(f"{name} (%)", estimates, stack_estimates(*paired)))
        else:
            raise ValueError(f"{name!r} is not among {', '.join(metrics + outcomes)}")
    return quantities


def comparison_table(
    result: xr.Dataset, form: str = "markdown", metrics: Sequence[str] | None = None
) -> str:
    """Format a comparison for a paper, with a row per contender and per paired difference.

    Args:
        result: From `compare`.
        form: "markdown", "latex" or "csv". LaTeX needs no package. CSV has all digits, and a
            column for each bound of an interval.
        metrics: The metrics and outcomes that get a column. By default the SHD, TPR and FDR, your
            own metrics, and the outcomes that occurred.

    Returns:
        The table. Names in it are escaped, so that they stay text. If any run failed, the column
        "failed" counts them, whatever `metrics` is. A metric that is undefined for some runs has
        a column that counts those. In the row of a difference, these are counts of pairs.

    Example:
        >>> import jaxdag as jd
        >>> flow = jd.GradientFlow()
        >>> contenders = {"fixed": (0.005, flow), "falling": ([0.05, 0.005], flow)}
        >>> result = jd.compare(jd.Bivariate(0.5), contenders, runs=100)
        >>> jd.comparison_table(result, "latex").splitlines()[2]
        'contender & global (\\\\%) & spurious (\\\\%) & s per run & compiling (s) \\\\\\\\'
    """
    validate_comparison(result, "comparison_table")
    form = match_name(form, TABLE_FORMATS.values(), "form")
    table = ComparisonTable.from_result(result, metrics)
    if form == "csv":
        return format_csv(table.to_dataframe())
    labels, rows = len(table.labels.columns), table.format_rows()
    return _to_markdown(rows, labels) if form == "markdown" else _to_latex(rows, labels)


class ComparisonTable(NamedTuple):
    """Each cell has a block of rows: its contenders, and then their differences from the first."""

    labels: pd.DataFrame
    """The grids and the contender."""
    failed: np.ndarray
    """For each row, the number of failed runs or pairs."""
    estimates: list[tuple[str, np.ndarray]]
    """Titles, each with `stack_estimates` in the shape (cells, rows in a block, 5)."""
    times: dict[str, np.ndarray]

    @classmethod
    def from_result(cls, result: xr.Dataset, names: Sequence[str] | None) -> ComparisonTable:
        cell = result["converged"].transpose(..., "contender")
        if 2 * cell.size > MAX_ROWS:
            raise ValueError(f"a table has at most {MAX_ROWS:,} rows; slice it with result.isel")
        contenders, baseline = result["contender"].values, get_baseline_name(result)
        is_other = contenders != baseline

        def stack_rows(values: xr.DataArray, paired: xr.DataArray) -> np.ndarray:
            """Return an array of shape (cells, rows in a block, ...)."""
            arrays = (x.broadcast_like(cell).transpose(*cell.dims, ...) for x in (values, paired))
            a, b = (x.values.reshape(-1, len(contenders), *x.shape[cell.ndim :]) for x in arrays)
            return np.concatenate([a, b[:, is_other]], axis=1)

        labels = {str(grid): stack_rows(cell[grid], cell[grid]).ravel() for grid in cell.dims[:-1]}
        differences = [f"{name} \N{MINUS SIGN} {baseline}" for name in contenders[is_other]]
        block = [*contenders.tolist(), *differences]
        labels["contender"] = np.tile(block, cell.size // len(contenders))
        failed = stack_rows(count_failed_runs(result), count_failed_pairs(result)).ravel()
        quantities = select_quantities(result, names)
        estimates = [(q.title, stack_rows(q.estimates, q.difference)) for q in quantities]
        keys = {"s per run": "seconds_per_run", "compiling (s)": "compile_seconds"}
        times = {t: stack_rows(result[k], np.nan * result[k]).ravel() for t, k in keys.items()}
        return cls(pd.DataFrame(labels), failed, estimates, times)

    def to_dataframe(self) -> pd.DataFrame:
        columns = _get_count_column("failed", self.failed)
        for title, estimates in self.estimates:
            mean, low, high, _, undefined = estimates.reshape(-1, 5).T
            columns.append(pd.DataFrame({title: mean, f"{title} low": low, f"{title} high": high}))
            columns += _get_count_column(f"{title} {UNDEFINED}", undefined)
        return pd.concat([self.labels, *columns, pd.DataFrame(self.times)], axis=1)

    def format_rows(self) -> list[list[str]]:
        """Return the headings and the rows as strings."""
        columns = []
        for name, values in self.labels.items():
            entries = (f"{x:.6g}" if isinstance(x, float) else str(x) for x in values)
            columns.append([str(name).replace("_", " "), *entries])
        columns += _format_counts("failed", self.failed)
        for title, estimates in self.estimates:
            columns.append([title, *(x for block in estimates for x in _format_estimates(block))])
            columns += _format_counts(f"{title} {UNDEFINED}", estimates[..., -1].ravel())
        for title, times in self.times.items():
            columns.append([title, *("" if math.isnan(x) else f"{x:.3g}" for x in times)])
        return [list(row) for row in zip(*columns, strict=True)]


def _get_count_column(title: str, counts: np.ndarray) -> list[pd.DataFrame]:
    """Return one nullable integer column of `counts`, or no column if none is positive."""
    return [pd.DataFrame({title: counts}, dtype="Int64")] if (counts > 0).any() else []


def _format_counts(title: str, counts: np.ndarray) -> list[list[str]]:
    columns = _get_count_column(title, counts)
    return [[title, *column[title].astype("string").fillna("")] for column in columns]


def _format_estimates(block: np.ndarray) -> list[str]:
    """Format means and intervals to the second significant digit of the narrowest width."""
    with np.errstate(invalid="ignore"):
        widths = block[:, 2] - block[:, 1]
    narrowest = widths[widths > 0].min(initial=np.inf)
    decimals = 1 - math.floor(math.log10(narrowest)) if narrowest < np.inf else 3
    spec = f"z.{max(decimals, 0)}f" if -6 <= decimals <= 8 else "z.4g"
    return [
        UNDEFINED if math.isnan(mean) else f"{mean:{spec}} [{low:{spec}}, {high:{spec}}]"
        for mean, low, high, _, _ in block.tolist()
    ]


def _escape_rows(
    rows: list[list[str]], labels: int, text: Escape, number: Escape
) -> list[list[str]]:
    """Escape the headings and the first `labels` columns with `text`, the rest with `number`."""
    body = [[*map(text, row[:labels]), *map(number, row[labels:])] for row in rows[1:]]
    return [list(map(text, rows[0])), *body]


def _to_markdown(rows: list[list[str]], labels: int) -> str:
    escape = functools.partial(re.sub, r"[\\`*_\[\]<>|&~$]", r"\\\g<0>")
    heading, *body = _escape_rows(rows, labels, escape, str)
    rule = ["---"] * labels + ["---:"] * (len(heading) - labels)
    return "".join(f"| {' | '.join(row)} |\n" for row in (heading, rule, *body))


def _to_latex(rows: list[list[str]], labels: int) -> str:
    def format_number(entry: str) -> str:
        if entry in ("", UNDEFINED):
            return entry
        entry = re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", entry)
        return "${}$".format(entry.replace("inf", r"\infty").replace(" [", r"\ ["))

    escaped = _escape_rows(rows, labels, lambda text: text.translate(_LATEX), format_number)
    lines = [rf"\begin{{tabular}}{{{'l' * labels}{'r' * (len(rows[0]) - labels)}}}"]
    for index, row in enumerate(escaped):
        if index <= 1 or row[: labels - 1] != escaped[index - 1][: labels - 1]:
            lines.append(r"\hline")
        lines.append(" & ".join(row) + r" \\")
    return "\n".join([*lines, r"\hline", r"\end{tabular}", ""])
