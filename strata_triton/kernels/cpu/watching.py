"""Watch numba's compiler, which runs in the middle of whichever batch first needs a kernel."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

from numba.core import event

from ...support.progress import Advance, progress


class _Clock(threading.local):
    depth, began, seconds = 0, 0.0, 0.0


_clock = _Clock()


class _Timer(event.Listener):
    """The compiler's lock is also held while a cached kernel is read from the disk."""

    def on_start(self, _: event.Event) -> None:
        if not _clock.depth:
            _clock.began = time.perf_counter()
        _clock.depth += 1

    def on_end(self, _: event.Event) -> None:
        _clock.depth = max(_clock.depth - 1, 0)  # another thread may have had the lock since before this module
        if not _clock.depth and _clock.began:
            _clock.seconds += time.perf_counter() - _clock.began


event.register("numba:compiler_lock", _Timer())


def seconds() -> float:
    """Return the time that this thread has spent compiling kernels and loading cached ones."""
    return _clock.seconds


class _Counter(event.Listener):
    def __init__(self, advance: Advance) -> None:
        self._advance = advance

    def on_start(self, _: event.Event) -> None:
        pass

    def on_end(self, compiled: event.Event) -> None:
        is_ours = compiled.data["dispatcher"].py_func.__module__.startswith(__package__)
        self._advance(is_ours)


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    """Count the kernels that a block compiles. How many there will be is not known."""
    with (
        progress("Compiling the CPU's kernels, once", None) as advance,
        event.install_listener("numba:compile", _Counter(advance)),
    ):
        yield
