"""Threads whose start Ctrl-C cannot cut in two.

`Thread.start` waits for the new thread. An interrupt there leaves a thread running that its owner has not listed.
Nobody tells it to stop, so the process never exits.
"""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from types import FrameType

from . import host


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[None]:
    """Hold back Ctrl-C until the end of a short block."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield  # nothing can raise here
        return
    interrupted: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: interrupted.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if interrupted:
            handler(signal.SIGINT, interrupted.pop())


class ThreadPool(ThreadPoolExecutor):
    """The first task starts all the threads. They may use all the process's cores, even if their starter may not."""

    def __init__(self, count: int, name: str) -> None:
        super().__init__(count, f"strata_triton-{name}", host.confine, (set(),))

    def _adjust_thread_count(self) -> None:
        # A full pool skips the base class's semaphore too, which an interrupt can leave locked.
        while len(self._threads) < self._max_workers:
            with deferred_interrupt():
                super()._adjust_thread_count()
