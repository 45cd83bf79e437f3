"""Uvicorn around the routes."""

from __future__ import annotations

import asyncio
import logging
import socket

import uvicorn

from ..api import Model
from ..options import Sampling
from ..support.quoting import printable
from .app import App
from .connections import LoopErrors, TimedProtocol
from .listening import is_local, listen, url_of
from .options import ServerOptions

_log = logging.getLogger(__name__)

_IDLE_SECONDS = 120  # longer than clients keep a connection, or one would close just as it is used again
_CLOSING_SECONDS = 5


class Server(uvicorn.Server):
    def __init__(self, llm: Model, defaults: Sampling, options: ServerOptions, listener: socket.socket) -> None:
        self.app, self._listener = App(llm, defaults, options, is_local(listener)), listener
        config = uvicorn.Config(
            self.app,
            interface="asgi3",
            http=TimedProtocol,
            loop="asyncio",  # uvloop, where installed, drops new connections when descriptors run out
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=_CLOSING_SECONDS,
        )
        super().__init__(config)

    def serve_until_stopped(self) -> None:
        listen(self._listener)
        _log.info("Serving %s at %s", printable(self.app.name), url_of(self._listener))
        _log.info("Open that address in a browser to chat, or give it to an OpenAI or Anthropic client.")
        try:
            self.run([self._listener])
        finally:
            self.app.jobs.close()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_exception_handler(LoopErrors())
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.app.jobs.refuse_all()  # or it would wait for every reply to end
        await super().shutdown(sockets)
