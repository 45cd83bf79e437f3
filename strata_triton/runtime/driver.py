"""Who calls `Engine.step`: the threads that wait for a reply, in turns, or a background thread for a server."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from .. import device as devices
from ..support.errors import ArgumentError, DeviceError
from .engine import Engine
from .scheduler import Sequence

_CLOSED = "the model is closed; load it again"


class Driver:
    """Holds the only lasting reference to an engine, so that `close` frees its memory at once."""

    def __init__(self, engine: Engine) -> None:
        self._engine: Engine | None = engine
        self.lock = threading.RLock()
        self._background = ThreadPoolExecutor(1, "model")  # its thread starts with the first `submit`

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise ArgumentError(_CLOSED)
        return self._engine

    @contextlib.contextmanager
    def turn(self, sequence: Sequence) -> Iterator[None]:
        """Hold the engine, with a sequence in its queue. The caller steps it for as long as it wants tokens."""
        with self.lock:
            self.engine.add(sequence)
            try:
                yield
            finally:
                self.engine.remove(sequence)

    def submit(self, sequence: Sequence) -> None:
        """Have the background thread run a sequence to its end. This does not wait."""
        self.engine.add(sequence)
        self._background.submit(self._empty_the_queue)

    def _empty_the_queue(self) -> None:
        while True:
            with self.lock:
                if self._engine is None or not self._engine.scheduler.queue:
                    return
                self._engine.step()

    def close(self) -> None:
        with self.lock:
            if self._engine is None:
                return
            engine, self._engine = self._engine, None
            self._background.shutdown(wait=False)
            for sequence in engine.scheduler.queue:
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
