"""Progress of long work, on stderr."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO

Advance = Callable[[float], None]

_FIRST_LINE_SECONDS = 1.0  # quick work leaves nothing in a log
_NEXT_LINE_SECONDS = 5.0
_showing = threading.Lock()


class _Forgiving:
    """A stream whose failures do not fail the work that it reports on. A closed one raises ValueError."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def isatty(self) -> bool:
        with contextlib.suppress(OSError, ValueError):
            return self._stream.isatty()
        return False

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._stream.write(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._stream.flush()


@contextlib.contextmanager
def progress(label: str, total: float | None, enabled: bool = True) -> Iterator[Advance]:
    """Yield a function that adds to the work done. Work inside other work is not shown.

    Without a `total` the work is counted, and nothing shows until there has been some.
    """
    if not (enabled and sys.stderr and _showing.acquire(blocking=False)):
        yield lambda amount: None
        return
    try:
        stream = _Forgiving(sys.stderr)
        with (_bar if stream.isatty() else _lines)(label, total, stream) as advance:
            yield advance
    finally:
        _showing.release()


@contextlib.contextmanager
def _bar(label: str, total: float | None, stream: Any) -> Iterator[Advance]:
    from rich.console import Console
    from rich.progress import Progress, ProgressColumn, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns: list[ProgressColumn] = [SpinnerColumn(), *Progress.get_default_columns()]  # it turns while kernels compile
    if total is None:
        columns[1:] = TextColumn("{task.description}: {task.completed:.0f}"), TimeElapsedColumn()
    with Progress(*columns, console=Console(file=stream), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total, visible=total is not None)
        yield lambda amount: bar.update(task, advance=amount, visible=True)


@contextlib.contextmanager
def _lines(label: str, total: float | None, stream: Any) -> Iterator[Advance]:
    done, due = 0.0, time.monotonic() + _FIRST_LINE_SECONDS

    def advance(amount: float) -> None:
        nonlocal done, due
        done += amount
        if time.monotonic() >= due:
            print(f"{label}: {done:.0f}" if total is None else f"{label}: {done / total:.0%}", file=stream, flush=True)
            due = time.monotonic() + _NEXT_LINE_SECONDS

    yield advance
