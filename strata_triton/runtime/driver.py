"""Who calls `Engine.step`: one of the threads that wait for a reply, for all of them, or a background thread."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from .. import device as devices
from ..support.errors import ArgumentError, DeviceError
from .engine import Engine
from .sequence import Sequence

_CLOSED = "the model is closed; load it again"


class Driver:
    """Holds the only lasting reference to an engine, so that `close` frees its memory at once."""

    def __init__(self, engine: Engine) -> None:
        self._engine: Engine | None = engine
        self.lock = threading.RLock()  # the thread that steps the engine has it
        self._waiters: dict[threading.Event, Callable[[], object]] = {}  # each with what its thread is waiting for
        self._background = ThreadPoolExecutor(1, "model")  # its thread starts with the first `submit`

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise ArgumentError(_CLOSED)
        return self._engine

    def run_until(self, is_done: Callable[[], object]) -> None:
        """Step the engine until a condition holds, or sleep while another thread does."""
        woken = threading.Event()
        try:
            self._waiters[woken] = is_done
            while not is_done():
                if self.lock.acquire(blocking=False):
                    try:
                        self._lead(is_done)
                    finally:
                        self.lock.release()
                else:
                    woken.wait()
                    woken.clear()
        finally:
            self._waiters.pop(woken, None)
            self._wake_all()  # one of them must step from now on

    def _lead(self, is_done: Callable[[], object]) -> None:
        while not is_done():
            self.engine.step()
            for woken, has_arrived in self._waiters.copy().items():
                if has_arrived():
                    woken.set()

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
