"""The progress of work on many bytes: a bar on a terminal, and otherwise lines in the log."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rorqual.util.units import format_size

log = logging.getLogger(__name__)

_LINE_SECONDS = 10
_FEW_BYTES = 16 << 20  # They are done too soon to be worth a line.

Advance = Callable[[int], None]


@contextmanager
def progress(what: str, total: int, done: int = 0) -> Iterator[Advance]:
    """Give a function that takes each further count of bytes."""
    show = _bar if sys.stderr and sys.stderr.isatty() else _lines
    with show(what, total, done) as advance:
        yield advance


@contextmanager
def _bar(what: str, total: int, done: int) -> Iterator[Advance]:
    from rich.console import Console  # Only a first start pays for the import.
    from rich.markup import escape
    from rich.progress import DownloadColumn, Progress

    columns = (*Progress.get_default_columns(), DownloadColumn(binary_units=True))
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        yield partial(bar.advance, bar.add_task(escape(what), total=total, completed=done))


@contextmanager
def _lines(what: str, total: int, done: int) -> Iterator[Advance]:
    started = shown = time.monotonic()
    level = logging.INFO if total > _FEW_BYTES else logging.DEBUG

    def show(ending: str = "") -> None:
        share = 100 * done // max(total, 1)
        log.log(level, "%s: %d%% of %s%s", what, share, format_size(total), ending)

    def advance(count: int) -> None:
        nonlocal done, shown
        done += count
        if time.monotonic() - shown >= _LINE_SECONDS:
            shown = time.monotonic()
            show()

    show()
    yield advance
    show(f", in {time.monotonic() - started:.1f} s")
