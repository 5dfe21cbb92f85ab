"""Progress output on standard error: a progress bar, and a notice during compilation."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress, SpinnerColumn

_NOTICE = "Compiling"


def _show_on_terminal(is_compiling: bool) -> None:
    if sys.stderr.isatty():
        line = f"{_NOTICE}..."
        print(line if is_compiling else " " * len(line), end="\r", file=sys.stderr, flush=True)


_displays: list[Callable[[bool], None]] = [_show_on_terminal]
"""A stack of callbacks. The top one is called when compilation begins and ends."""
_compiling_threads: set[int] = set()
_LOCK = threading.Lock()


def set_compiling(is_compiling: bool) -> None:
    """Record whether this thread is compiling. The notice is shown while any thread is."""
    with _LOCK:
        was_compiling = bool(_compiling_threads)
        if is_compiling:
            _compiling_threads.add(threading.get_ident())
        else:
            _compiling_threads.discard(threading.get_ident())
        if bool(_compiling_threads) != was_compiling:
            _displays[-1](not was_compiling)


@contextlib.contextmanager
def _push_display(display: Callable[[bool], None]) -> Iterator[None]:
    _displays.append(display)
    try:
        yield
    finally:
        _displays.remove(display)


@contextlib.contextmanager
def show_progress_bar(label: str, total: int, show: bool | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar. `show=None` shows it only on a terminal."""
    if not (sys.stderr.isatty() if show is None else show):
        with _push_display(lambda is_compiling: None):
            yield lambda amount: None
        return
    columns = SpinnerColumn(), *Progress.get_default_columns()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4)
    task = bar.add_task(label, total=total)

    def update_label(is_compiling: bool) -> None:
        bar.update(task, description=_NOTICE if is_compiling else label)

    with bar, _push_display(update_label):
        yield lambda amount: bar.advance(task, amount)
