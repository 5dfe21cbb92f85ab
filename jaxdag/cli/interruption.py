"""Ctrl-C and SIGTERM in the commands that have a partial result."""

import sys
from collections.abc import Callable, Mapping

import typer

import jaxdag as jd


def call_interruptible[Result](
    function: Callable[..., Result], arguments: Mapping[str, object], subject: str, hint: str
) -> tuple[Result, str | None]:
    """Return `function(**arguments)` and None or, after Ctrl-C, the partial result and a message.

    The message starts with `subject` and ends with `hint`. On SIGTERM it is printed immediately.
    """
    try:
        return function(**arguments), None
    except jd.Interrupted as interruption:
        return interruption.result, f"{subject} was {interruption}. {hint}."
    except SystemExit:
        print(f"{subject} was terminated. {hint}.", file=sys.stderr)
        raise


def report_interruption(message: str | None) -> None:
    """Unless `message` is None, print it and exit with the status of Ctrl-C."""
    if message is not None:
        print(message, file=sys.stderr)
        raise typer.Exit(130)
