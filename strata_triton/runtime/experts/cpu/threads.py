"""The CPU's worker threads. They spin while decode steps follow each other, and sleep when those stop.

OpenMP would end each layer by waiting for every one of them, also for those that were asleep or had lost their core.
"""

from __future__ import annotations

import queue
import threading
import weakref

from ....device import Work
from ....support.signals import deferred_interrupt


def _stand_by(assist: Work, calls: queue.SimpleQueue[bool], asleep: list[None]) -> None:
    while True:
        asleep.append(None)
        if not calls.get():
            return
        assist()


def _dismiss(calls: queue.SimpleQueue[bool], threads: list[threading.Thread]) -> None:
    for _ in threads:
        calls.put(False)
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join()


class WorkerThreads:
    """Each of them calls `assist` whenever it is woken, and that returns once there has been no work for a while."""

    def __init__(self, assist: Work, count: int) -> None:
        self._calls, self._asleep, threads = queue.SimpleQueue[bool](), list[None](), list[threading.Thread]()
        self.close = weakref.finalize(self, _dismiss, self._calls, threads)  # at exit too
        for _ in range(count):
            thread = threading.Thread(
                None, _stand_by, "strata_triton-worker", (assist, self._calls, self._asleep), daemon=True
            )
            with deferred_interrupt():
                thread.start()
                threads.append(thread)

    def wake(self) -> None:
        for _ in range(len(self._asleep)):
            self._calls.put(True)
            self._asleep.pop()
