"""The command line: parse flags and print results, with lazy imports that keep --help fast."""

import gc
import os
import signal
import sys
import warnings
from typing import Annotated

import typer

import jaxdag
from jaxdag.cli import (
    allocator,
    basins,
    bench,
    compare,
    critical,
    figures,
    fit,
    landscape,
    options,
    replay,
    solve,
    sweep,
    tune,
)
from jaxdag.core.interrupts import raise_terminated

app = typer.Typer(
    help="Run homotopies for gradient-based DAG learning and measure their outcomes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=options.GraphCommand)(sweep.sweep)
app.command(cls=options.GraphCommand)(solve.solve)
app.command(cls=options.GraphCommand)(compare.compare)
app.command()(replay.replay)
app.command()(landscape.landscape)
app.command(cls=options.GraphCommand)(basins.basins)
app.command()(critical.critical)
app.command(cls=options.GraphCommand)(tune.tune)
app.command()(fit.fit)
app.command()(figures.figures)
app.command()(bench.bench)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"jaxdag {jaxdag.__version__}")
        raise typer.Exit()


@app.callback()
def _declare_global_flags(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Declare the flags that precede the command name."""


def _format_error(error: Exception) -> str:
    if isinstance(error, FileNotFoundError) and error.filename:
        return f"there is no file {error.filename}. Check its name and its directory"
    if isinstance(error, OSError) and error.filename:
        return f"cannot open {error.filename}: {error.strerror}"
    return str(error) or "out of memory"


def main() -> None:
    """Run the command line as the process's entry point, with process-wide settings."""
    gc.set_threshold(10**6)  # Imports and tracing allocate many objects and few cycles.
    allocator.reuse_freed_memory()
    signal.signal(signal.SIGTERM, raise_terminated)
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        app()
    except (ValueError, OSError, OverflowError, MemoryError) as error:
        print(f"Error: {_format_error(error)}", file=sys.stderr)
        sys.exit(2)
    except SystemExit as system_exit:
        if system_exit.code in (130, 143):
            # The results are already saved, and a normal exit would wait for XLA's compiler.
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(system_exit.code)
        raise
    finally:
        gc.freeze()  # Skip the garbage collection at exit.
