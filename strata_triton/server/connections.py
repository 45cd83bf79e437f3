"""Keep idle and unfinished connections from using up the server's file descriptors, or its log."""

from __future__ import annotations

import asyncio
import errno
import logging
import math
import time
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from .bodies import LARGEST_BODY

_log = logging.getLogger(__name__)

REQUEST_SECONDS = 30.0  # in which a request must arrive, beside the time for its bytes
_SLOWEST_BYTES_PER_SECOND = 100_000
_QUIET_SECONDS = 60.0


class TimedProtocol(H11Protocol):
    """Uvicorn's own limit applies only between two requests."""

    _timer: asyncio.TimerHandle | None = None
    _began, _received = 0.0, 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch()

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        super().data_received(data)

    def handle_events(self) -> None:
        super().handle_events()
        self._watch()

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._stop_timer()

    def _watch(self) -> None:
        if self.conn.their_state not in (h11.IDLE, h11.SEND_BODY) or self.timeout_keep_alive_task:
            self._stop_timer()
        elif self._timer is None:
            self._began = self.loop.time()
            self._close_when_due()

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._received = None, 0

    def _close_when_due(self) -> None:
        due = self._began + REQUEST_SECONDS + min(self._received, LARGEST_BODY) / _SLOWEST_BYTES_PER_SECOND
        if self.loop.time() < due:
            self._timer = self.loop.call_at(due, self._close_when_due)
        else:
            self.transport.abort()


class LoopErrors:
    """An event loop's exception handler. Asyncio reports a lack of descriptors thousands of times a second."""

    def __init__(self) -> None:
        self._reported = -math.inf

    def __call__(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM):
            if time.monotonic() >= self._reported + _QUIET_SECONDS:
                self._reported = time.monotonic()
                _log.warning("new connections must wait: %s; close some, or raise `ulimit -n`", error.strerror)
        elif "_start_serving" not in context["message"]:  # its retries outlive the socket when the server stops
            loop.default_exception_handler(context)
