"""One engine for many requests."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from .. import device as devices
from ..support.errors import ArgumentError, DeviceError
from .engine import Engine


class SharedEngine:
    """Lets threads and half-read streams take turns, and knows whose tokens the cache holds."""

    def __init__(self, engine: Engine) -> None:
        self._engine: Engine | None = engine
        self._owner: object = None
        self.lock = threading.RLock()

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise ArgumentError("the model is closed; load it again")
        return self._engine

    @contextlib.contextmanager
    def turn(self, owner: object) -> Iterator[bool]:
        """Hold the engine. Yields whether the cache is as `owner` left it."""
        with self.lock:
            previous, self._owner = self._owner, None  # if the turn fails, the cache is nobody's
            yield previous is owner
            self._owner = owner

    def close(self) -> None:
        with self.lock:
            if self._engine is None:
                return
            engine, self._engine = self._engine, None
            used = dict.fromkeys([engine.device, *engine.other_devices])
            try:
                engine.close()
            except DeviceError:
                used.clear()  # freeing memory would wait for a card that may never answer
                raise
            finally:
                del engine
                for device in used:
                    devices.release_cached(device)
                    devices.release_pinned(device)
