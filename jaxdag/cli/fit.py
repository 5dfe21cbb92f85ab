"""`jaxdag fit`: learn a graph from a table."""

import csv
import warnings
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

import jaxdag as jd
from jaxdag.cli.options import DropIncomplete, Header, Json, Overwrite
from jaxdag.cli.printing import print_json
from jaxdag.storage.outputs import IMAGE_SUFFIXES, check_output, get_image_kind, save_figure

if TYPE_CHECKING:
    import pandas as pd

    from jaxdag.fitting.result import NoiseModel

_FORMATS = (".csv", ".dot", *IMAGE_SUFFIXES)


def fit(
    data: Annotated[
        Path, typer.Argument(help="CSV or TSV file with one row per observation, or a covariance.")
    ],
    out: Annotated[
        list[Path] | None,
        typer.Option(
            "--out", "--plot", help=f"Write the graph here ({', '.join(_FORMATS)}). Repeatable."
        ),
    ] = None,
    overwrite: Overwrite = False,
    forbid: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SOURCE:TARGET",
            help="Forbid an edge. Either node may be a pattern, as in '*:age'. Repeatable.",
        ),
    ] = None,
    require: Annotated[
        list[str] | None, typer.Option(metavar="SOURCE:TARGET", help="Require an edge. Repeatable.")
    ] = None,
    tier: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN,...",
            help="Names or patterns of columns that no later --tier causes. Repeatable.",
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Exclude a column. Repeatable.")
    ] = None,
    header: Header = None,
    drop_incomplete: DropIncomplete = False,
    samples: Annotated[
        int | None, typer.Option(help="The file is a covariance of this many observations.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            help="free-variance, the default, ignores units. equal-variance decides directions by "
            "assuming that all noise terms have one variance."
        ),
    ] = None,
    penalty: Annotated[
        float | None, typer.Option(help="BIC penalty per edge; by default about 2 log(rows).")
    ] = None,
    learner: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|FILE",
            help="Run fast, dagma, notears, golem or a tuned file instead of the BIC search.",
        ),
    ] = None,
    bootstrap: Annotated[
        int, typer.Option(metavar="N", help="Report each edge's frequency in N resamples.")
    ] = 0,
    seed: Annotated[int, typer.Option(help="Seed of the search and the resamples.")] = 0,
    threads: Annotated[int | None, typer.Option(help="The maximum number of threads.")] = None,
    json: Json = False,
) -> None:
    """Learn a graph from a table of observations and print its edges."""
    from jaxdag.storage import graphs

    kinds = {".csv": graphs.EDGES_FILE, ".dot": graphs.DOT_FILE}
    for path in out or ():
        kind = kinds.get(path.suffix.lower(), get_image_kind("fit"))
        check_output(path, kind._replace(suffixes=_FORMATS), overwrite, inputs=[data])

    table, samples = _read_data(data, header, ignore or [], samples)
    with warnings.catch_warnings():
        # The printed result starts with this warning.
        warnings.filterwarnings("ignore", ".*this learner unreliable")
        result = jd.fit(
            table,
            samples=samples,
            drop_incomplete=drop_incomplete,
            forbidden=[_parse_edge(text, table.columns) for text in forbid or ()],
            required=[_parse_edge(text, table.columns) for text in require or ()],
            tiers=[_parse_tier(text, table.columns) for text in tier or ()],
            model=cast("NoiseModel | None", model),  # `jd.fit` validates it.
            penalty=penalty,
            learner=learner,
            bootstrap=bootstrap,
            seed=seed,
            threads=threads,
        )
    # Write the files before printing, which fails if standard output is a closed pipe.
    for path in out or ():
        _write_graph(result, path, overwrite)
    dropped_count = len(table) - result.samples if samples is None else 0
    if json:
        print_json(_serialize_result(result, dropped_count))
        return
    suffix = f" ({dropped_count} incomplete left out)" if dropped_count else ""
    *warning_lines, summary = result.summary.splitlines()
    print(*warning_lines, f"{result.samples} rows{suffix}, {summary}", sep="\n")
    _print_edges(result.edges)


def _serialize_result(result: "jd.Fit", dropped_row_count: int) -> dict[str, object]:
    fields = "warning", "samples", "model", "equal_variance_p", "learner"
    data = {name: getattr(result, name) for name in fields}
    data |= {"names": result.names.tolist(), "incomplete_rows": dropped_row_count}
    if result.bootstrap is not None:
        data |= {"resamples": result.bootstrap.resamples, "failed": result.bootstrap.failed}
    return data | {"edges": result.edges.to_dict("records")}


def _read_data(
    path: Path, header: bool | None, ignore: list[str], samples: int | None
) -> tuple["pd.DataFrame", int | None]:
    """Return the observations and None, or a covariance matrix and its sample size."""
    from jaxdag.data.tables import CovarianceFileError, read_covariance, read_table

    if samples is None:
        try:
            return read_table(path, header=header, ignore=ignore), None
        except CovarianceFileError:
            pass
    matrix, stored_samples = read_covariance(path, header=header, ignore=ignore)
    if samples is None and stored_samples is None:
        raise ValueError(f"{path} contains a covariance matrix; pass its sample size: --samples N")
    return matrix, stored_samples if samples is None else samples


def _parse_edge(text: str, columns: Iterable[Hashable]) -> tuple[Hashable, Hashable]:
    """Split `text` at the colon that gives the most column names, as a name may contain a colon."""
    from jaxdag.fitting.edge_constraints import is_pattern

    names = {str(name): name for name in columns}
    splits = [(text[:i], text[i + 1 :]) for i, char in enumerate(text) if char == ":"]
    splits = [pair for pair in splits if all(node in names or is_pattern(node) for node in pair)]
    if not splits:
        raise ValueError(
            f"{text!r} is not SOURCE:TARGET with two columns. The columns begin {list(names)[:10]}."
        )
    source, target = max(splits, key=lambda pair: sum(node in names for node in pair))
    return names.get(source, source), names.get(target, target)


def _parse_tier(text: str, columns: Iterable[Hashable]) -> list[Hashable]:
    """Parse `text` as one column name or as a CSV row, where a name with a comma is quoted."""
    names = {str(name): name for name in columns}
    fields = [text] if text in names else next(csv.reader([text], skipinitialspace=True), [])
    return [names.get(field, field) for field in fields]


def _write_graph(result: "jd.Fit", path: Path, overwrite: bool) -> None:
    if path.suffix.lower() == ".csv":
        result.to_csv(path, overwrite=overwrite)
    elif path.suffix.lower() == ".dot":
        result.to_dot(path, overwrite=overwrite)
    else:
        save_figure(jd.plot_graph(result), path, "fit", overwrite)


def _print_edges(edges: "pd.DataFrame") -> None:
    rows = edges.itertuples(index=False)
    labels = [f"{row.source} {'->' if row.directed else '--'} {row.target}" for row in rows]
    width = max(map(len, labels), default=0)
    for label, row in zip(labels, edges.itertuples(index=False), strict=True):
        line = f"{label:{width}}  {row.weight: .4g}"
        if "frequency" in edges:
            directions = f"-> {row.forward:4.0%}  <- {row.backward:4.0%}  -- {row.undecided:4.0%}"
            line = f"{line:{width + 12}}  in {row.frequency:4.0%}:  {directions}"
        print(line)
