"""Signal handlers that last for a block."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType


@contextlib.contextmanager
def handling(number: int, handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def hangup_as_termination() -> contextlib.AbstractContextManager[None]:
    """Have SIGHUP do what SIGTERM does, unless it is ignored, as under nohup."""
    if not hasattr(signal, "SIGHUP") or signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        return contextlib.nullcontext()
    return handling(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[None]:
    """Hold back Ctrl-C until the end of a short block."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield  # nothing can raise here
        return
    interrupted: list[FrameType | None] = []
    try:
        with handling(signal.SIGINT, lambda _, frame: interrupted.append(frame)):
            yield
    finally:
        if interrupted:
            handler(signal.SIGINT, interrupted.pop())
