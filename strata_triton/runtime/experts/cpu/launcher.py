"""The launcher: a thread that talks to the card while the main thread computes experts outside the GIL."""

from __future__ import annotations

import queue
import threading
import weakref

import numpy as np

from ....device import Work
from ....kernels.cpu.pool import Handover
from ....kernels.cpu.spinning import FOR_EVER, PATIENCE, raise_and_wait, raise_to, yielder
from ....support import host
from ....support.signals import deferred_interrupt

_Jobs = queue.SimpleQueue[tuple[int, Work | None, Work, Work] | None]


def _serve(jobs: _Jobs, counters: np.ndarray, errors: list[BaseException]) -> None:
    posted, drained, done = (row.ctypes.data for row in counters)
    while job := jobs.get():
        number, adopt_stream, first, second = job
        try:
            if adopt_stream:
                adopt_stream()
            first()
            raise_to(drained, number)
            second()
        except BaseException as error:
            errors.append(error)
            raise_to(drained, number)
        del job, first, second  # they would keep a closed model alive
        raise_and_wait(done, number, posted, number + 1, PATIENCE, yielder())


def _stop(jobs: _Jobs, thread: threading.Thread) -> None:
    jobs.put(None)
    if thread is not threading.current_thread():
        thread.join()


class Launcher:
    """A job has two halves. Counters in memory tell the main thread when each is done, so it needs no GIL to wait."""

    def __init__(self, to_sibling: bool) -> None:
        self._to_sibling, self._cpus, self._count = to_sibling, set[int](), 0
        self._adopt_stream: Work | None = None
        self._jobs, self._errors, self._counters = _Jobs(), list[BaseException](), np.zeros((3, 16), np.int64)
        self._addresses = [row.ctypes.data for row in self._counters]
        raise_to(self._addresses[0], 0)  # compiled here, where a failure is seen
        raise_and_wait(self._addresses[0], 0, self._addresses[0], 0, 0, yielder())
        self._thread = threading.Thread(
            None, _serve, "strata_triton-launcher", (self._jobs, self._counters, self._errors), daemon=True
        )
        with deferred_interrupt():
            self._thread.start()
            self.close = weakref.finalize(self, _stop, self._jobs, self._thread)  # at exit too

    def follow(self, adopt_stream: Work) -> None:
        """Take up the calling thread's stream, and move to its SMT sibling. That thread, the user's, is not pinned."""
        self._adopt_stream = adopt_stream
        if self._to_sibling and (cpus := host.siblings()) != self._cpus:
            host.confine(cpus, self._thread.native_id or 0)
            self._cpus = cpus

    def post(self, first: Work, second: Work) -> Handover:
        """Give the thread a job. Pass the handover to the pool's `serve`, or to `wait`, to follow its progress."""
        self._count += 1
        self._jobs.put((self._count, self._adopt_stream, first, second))
        self._adopt_stream = None
        return Handover(self._count, *self._addresses)

    def check(self) -> None:
        """Raise the error of a job that has failed."""
        if self._errors:
            raise self._errors.pop()

    def wait(self, handover: Handover) -> None:
        raise_and_wait(handover.posted, handover.job, handover.done, handover.job, FOR_EVER, yielder())

    def drain(self) -> None:
        """Wait for the jobs of a step that has failed, and forget their errors."""
        self.wait(self.post(lambda: None, lambda: None))
        self._errors.clear()
