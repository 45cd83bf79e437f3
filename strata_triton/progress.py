"""Progress of long work, on stderr."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_QUIET_SECONDS = 1.0  # quick work says nothing
_LOG_SECONDS = 5.0


@contextlib.contextmanager
def progress(label: str, total: float, enabled: bool = True) -> Iterator[Callable[[float], None]]:
    """Yield a function that adds to the work done. A terminal gets a bar, and a log a line now and then."""
    done, due = 0.0, time.monotonic() + _QUIET_SECONDS
    show: Callable[[float], None] | None = None
    with contextlib.ExitStack() as stack:

        def advance(amount: float) -> None:
            nonlocal done, due, show
            done += amount
            if not enabled or time.monotonic() < due:
                return
            if sys.stderr.isatty():
                show = show or stack.enter_context(_bar(label))
                show(done / total)
            else:
                print(f"{label}: {done / total:.0%}", file=sys.stderr, flush=True)
                due = time.monotonic() + _LOG_SECONDS

        yield advance


@contextlib.contextmanager
def _bar(label: str) -> Iterator[Callable[[float], None]]:
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=1.0)
        yield lambda share: bar.update(task, completed=share)
