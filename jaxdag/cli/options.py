"""Single options that several commands share, and the adapters between flag groups and typer."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from jaxdag.storage.outputs import IMAGE_SUFFIXES

Text = str | None
Switch = bool | None

Json = Annotated[bool, typer.Option("--json", help="Print JSON for scripts.")]
Plot = Annotated[
    Path | None, typer.Option(help=f"Plot the result to this file ({', '.join(IMAGE_SUFFIXES)}).")
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace files that this command did not write.")
]
Header = Annotated[
    bool | None,
    typer.Option(
        "--header/--no-header",
        help="Whether a first row of numbers, such as years, names the columns.",
        show_default=False,
    ),
]
DropIncomplete = Annotated[
    bool, typer.Option("--drop-incomplete", help="Drop the rows with a missing value.")
]


def make_option(panel: str, text: str, *names: str) -> typer.models.OptionInfo:
    """Return an option with the help `text`, which --help lists under the title `panel`."""
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False)


class GraphCommand(TyperCommand):
    """A command that accepts --standardize without a value, which typer does not support."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        tokens = [
            f"{token}=true" if token == "--standardize" and next_token.startswith("-") else token
            for token, next_token in itertools.pairwise([*args, "--"])
        ]
        return super().parse_args(ctx, tokens)


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` so that typer sees one flag per field of each dataclass parameter."""
    declared = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        p.name: p.annotation for p in declared if dataclasses.is_dataclass(p.annotation)
    }
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    def run_command(**values: object) -> None:
        for name, group in groups.items():
            values[name] = group(**{key: values.pop(key) for key in fields[name]})
        command(**values)

    parameters = [parameter for parameter in declared if parameter.name not in groups]
    parameters += [parameter for group in fields.values() for parameter in group.values()]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run_command.__name__, run_command.__doc__ = command.__name__, command.__doc__
    return run_command
