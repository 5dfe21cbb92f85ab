"""`jaxdag figures`"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, cast

import typer

import jaxdag as jd
from jaxdag.cli.options import Json, Overwrite, Text
from jaxdag.cli.printing import print_json
from jaxdag.storage.outputs import check_outputs, get_image_kind, save_figure


class Format(StrEnum):
    PNG = "png"
    PDF = "pdf"
    SVG = "svg"


def figures(
    out: Annotated[Path, typer.Option(help="The output directory.")] = Path("figures"),
    only: Annotated[Text, typer.Option(help="A subset, such as 1,9,escape. Default: all.")] = None,
    format: Annotated[Format, typer.Option(case_sensitive=False)] = Format.PNG,
    seed: Annotated[int, typer.Option(help="Seed of the random starts.")] = 0,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Compute Figures 1 to 13 of Deng et al. 2023 and the saddle-escape experiment."""
    from jaxdag.experiments.figures import FIGURES, Escapes
    from jaxdag.storage.exports import ESCAPES_FILE, save_table
    from jaxdag.storage.serialization import match_name

    names = [match_name(name, FIGURES, "figure") for name in (only.split(",") if only else FIGURES)]
    if (out := out.expanduser()).is_file():
        raise ValueError(f"--out must be a directory, but {out} is a file")
    out.mkdir(parents=True, exist_ok=True)
    stems = {name: f"figure{name:0>2}" if name.isdigit() else name for name in names}
    images = {name: out / f"{stem}.{format}" for name, stem in stems.items()}
    tables = [out / f"escape_{key}.csv" for key in ("two_wells", "g")] if "escape" in names else []
    check_outputs([(path, get_image_kind("figures")) for path in images.values()], overwrite)
    check_outputs([(path, ESCAPES_FILE) for path in tables], overwrite)
    for name, path in images.items():
        data = jd.figure_data(name, seed)
        save_figure(jd.plot_figure(data), path, "figures", overwrite)
        if name == "escape":
            for result, table in zip(cast("Escapes", data), tables, strict=True):
                save_table(result.to_dataframe().reset_index(), table, ESCAPES_FILE, overwrite)
        if not json:
            print(path, *(tables if name == "escape" else []), sep="\n", flush=True)
    if json:
        print_json({"files": [str(path) for path in (*images.values(), *tables)]})
