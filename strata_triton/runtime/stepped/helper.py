"""A thread that talks to the card while the host thread computes. They take turns at the GIL, and never contend."""

from __future__ import annotations

import queue
import threading
import weakref

import numpy as np

from ...device import Work
from ...kernels.cpu.pool import Handover
from ...kernels.cpu.spinning import FOR_EVER, PATIENCE, raise_and_wait, raise_to, yielder
from ...support import host

_Jobs = queue.SimpleQueue[tuple[int, Work, Work] | None]


def _serve(jobs: _Jobs, counters: np.ndarray, errors: list[BaseException]) -> None:
    posted, drained, done = (row.ctypes.data for row in counters)
    while job := jobs.get():
        number = job[0]
        try:
            job[1]()
            raise_to(drained, number)
            job[2]()
        except BaseException as error:
            errors.append(error)
            raise_to(drained, number)
        del job
        raise_and_wait(done, number, posted, number + 1, PATIENCE, yielder())


def _stop(jobs: _Jobs, thread: threading.Thread) -> None:
    jobs.put(None)
    if thread is not threading.current_thread():
        thread.join()


class Helper:
    def __init__(self, to_sibling: bool) -> None:
        self._to_sibling, self._cpus, self._count = to_sibling, set[int](), 0
        self._jobs, self._errors, self._counters = _Jobs(), list[BaseException](), np.zeros((3, 16), np.int64)
        self._addresses = [row.ctypes.data for row in self._counters]
        raise_to(self._addresses[0], 0)  # compiled here, where a failure is seen
        raise_and_wait(self._addresses[0], 0, self._addresses[0], 0, 0, yielder())
        self._thread = threading.Thread(
            None, _serve, "strata_triton-helper", (self._jobs, self._counters, self._errors), daemon=True
        )
        self.close = weakref.finalize(self, _stop, self._jobs, self._thread)  # at exit too
        self._thread.start()

    def follow(self) -> None:
        """Move beside the calling thread, which is the user's and so is not pinned itself."""
        if self._to_sibling and (cpus := host.siblings()) != self._cpus:
            host.confine(cpus, self._thread.native_id or 0)
            self._cpus = cpus

    def post(self, until_drained: Work, afterwards: Work) -> Handover:
        self._count += 1
        self._jobs.put((self._count, until_drained, afterwards))
        return Handover(self._count, *self._addresses)

    def check(self) -> None:
        """Raise what a job raised."""
        if self._errors:
            raise self._errors.pop()

    def wait(self, handover: Handover) -> None:
        raise_and_wait(handover.posted, handover.job, handover.done, handover.job, FOR_EVER, yielder())

    def drain(self) -> None:
        """After a failure: wait for what was posted, and forget its errors."""
        self.wait(self.post(lambda: None, lambda: None))
        self._errors.clear()
