"""A pool of threads whose start Ctrl-C cannot cut in two.

`Thread.start` waits for the new thread. An interrupt there leaves a thread running that its owner has not listed.
Nobody tells it to stop, so the process never exits.
"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

from . import host
from .signals import deferred_interrupt


class ThreadPool(ThreadPoolExecutor):
    """The first task starts all the threads. They may use all the process's cores, even if their starter may not."""

    def __init__(self, count: int, name: str) -> None:
        super().__init__(count, f"strata_triton-{name}", host.confine, (set(),))

    def _adjust_thread_count(self) -> None:
        # A full pool skips the base class's semaphore too, which an interrupt can leave locked.
        while len(self._threads) < self._max_workers:
            with deferred_interrupt():
                super()._adjust_thread_count()
