"""Progress of long work, on stderr."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

Advance = Callable[[float], None]

_FIRST_LINE_SECONDS = 1.0  # quick work leaves nothing in a log
_NEXT_LINE_SECONDS = 5.0
_showing = threading.Lock()


@contextlib.contextmanager
def progress(label: str, total: float, enabled: bool = True) -> Iterator[Advance]:
    """Yield a function that adds to the work done. Work inside other work is not shown."""
    if not (enabled and _showing.acquire(blocking=False)):
        yield lambda amount: None
        return
    try:
        with (_bar if sys.stderr.isatty() else _lines)(label, total) as advance:
            yield advance
    finally:
        _showing.release()


@contextlib.contextmanager
def _bar(label: str, total: float) -> Iterator[Advance]:
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn

    columns = SpinnerColumn(), *Progress.get_default_columns()  # the spinner turns while kernels compile
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda amount: bar.advance(task, amount)


@contextlib.contextmanager
def _lines(label: str, total: float) -> Iterator[Advance]:
    done, due = 0.0, time.monotonic() + _FIRST_LINE_SECONDS

    def advance(amount: float) -> None:
        nonlocal done, due
        done += amount
        if time.monotonic() >= due:
            print(f"{label}: {done / total:.0%}", file=sys.stderr, flush=True)
            due = time.monotonic() + _NEXT_LINE_SECONDS

    yield advance
