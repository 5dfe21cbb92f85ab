"""`jaxdag critical`"""

from typing import Annotated

import typer

import jaxdag as jd
from jaxdag.cli.flags import MachineFlags, RunFlags, get_flags
from jaxdag.cli.options import Json, with_flag_groups
from jaxdag.cli.printing import print_json
from jaxdag.storage import defaults


@with_flag_groups
def critical(
    flags: RunFlags,
    machine: MachineFlags,
    starts: Annotated[str, typer.Option(help="A distribution, or one point.")] = defaults.STARTS,
    share: Annotated[float, typer.Option(help="Minimum fraction of global runs.")] = 1.0,
    runs: Annotated[float, typer.Option(help="Runs per value tried.")] = 1e4,
    seed: int = 0,
    json: Json = False,
) -> None:
    """Find the success threshold of the one parameter given as a grid: --mu grid:0.001,0.1."""
    from jaxdag.cli.flag_conversion import build_argument, build_run

    run = build_run(flags) | {"starts": build_argument("starts", starts)}
    result = jd.critical_value(**run, share=share, runs=runs, seed=seed, **get_flags(machine))
    if json:
        print_json({key: value for key, value in result._asdict().items() if key != "scan"})
    else:
        print(f"{result.name} = {result.value:.6g}")
        print(f"It succeeds at {result.succeeds:.9g} and fails at {result.fails:.9g}.")
