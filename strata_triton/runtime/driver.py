"""Who calls `Engine.step`: one of the threads that wait for a reply, for all of them, or a background thread."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator

from .. import device as devices
from ..support.errors import ArgumentError, DeviceError
from ..support.threads import ThreadPool
from .engine import Engine
from .sequence import Sequence

_CLOSED = "the model is closed; load it again"
_FORKED = (
    "this process was forked from one that had loaded a model, whose threads stayed behind; "
    "start processes with multiprocessing's 'spawn' method, or share the model between threads"
)
_loaders: set[int] = set()  # the processes that have loaded a model; a fork inherits this


def begin_load() -> None:
    """Raise in a fork of a process that has loaded a model, where OpenMP would wait for its threads for ever."""
    if _loaders - {os.getpid()}:
        raise ArgumentError(_FORKED)
    _loaders.add(os.getpid())


class Driver:
    """Holds the only lasting reference to an engine, so that `close` frees its memory at once."""

    def __init__(self, engine: Engine) -> None:
        self._engine: Engine | None = engine
        self.lock = threading.RLock()  # the thread that steps the engine has it
        self._waiters: dict[threading.Event, Callable[[], object]] = {}  # each with what its thread is waiting for
        self._background = ThreadPool(1, "model")  # its thread starts with the first `submit`
        self._process = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that has loaded the model."""
        return os.getpid() != self._process

    @property
    def engine(self) -> Engine:
        if self.is_inherited:
            raise ArgumentError(_FORKED)
        if self._engine is None:
            raise ArgumentError(_CLOSED)
        return self._engine

    @contextlib.contextmanager
    def turn(self, is_done: Callable[[], object]) -> Iterator[Callable[[], bool]]:
        """Sleep until a condition holds, or no other thread steps the engine. Yields whether to take another step."""

        def goes_on() -> bool:
            for other, has_arrived in self._waiters.copy().items():
                if has_arrived():
                    other.set()
            return is_leader and not is_done()

        if self.is_inherited:  # a thread that is gone may have the lock
            raise ArgumentError(_FORKED)
        woken, is_leader = threading.Event(), False
        try:
            self._waiters[woken] = is_done
            while not (is_done() or (is_leader := self.lock.acquire(blocking=False))):
                woken.wait()
                woken.clear()
            yield goes_on
        finally:
            self._waiters.pop(woken, None)
            if is_leader:
                self.lock.release()
                self._wake_all()  # one of them must step from now on

    def run_until(self, is_done: Callable[[], object]) -> None:
        """Step the engine until a condition holds, or sleep while another thread does."""
        with self.turn(is_done) as goes_on:
            while goes_on():
                self.engine.step()

    def _wake_all(self) -> None:
        for woken in self._waiters.copy():
            woken.set()

    def submit(self, sequence: Sequence) -> None:
        """Have the background thread run a sequence to its end. This does not wait."""
        self.engine.add(sequence)
        self._background.submit(self.run_until, lambda: sequence.has_left)

    def close(self) -> None:
        engine, self._engine = self._engine, None  # the thread that has the lock stops at its next step
        try:
            with self.lock:
                if engine is None:
                    return
                self._background.shutdown(wait=False, cancel_futures=True)
                for sequence in engine.admission.sequences():
                    sequence.fail(ArgumentError(_CLOSED))
                cards = dict.fromkeys([engine.device, *engine.runner.other_devices])
                try:
                    engine.close()
                except DeviceError:
                    cards.clear()  # freeing memory would wait for a card that may never answer
                    raise
                finally:
                    del engine
                    for card in cards:
                        devices.release_cached(card)
                        devices.release_pinned(card)
        finally:
            self._wake_all()
