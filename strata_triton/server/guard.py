"""Who may ask: the Host and Origin headers, and the key."""

from __future__ import annotations

import ipaddress
import re
import secrets
import socket

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .options import ServerOptions
from .refusals import RefusalError

_NAME_AND_PORT = re.compile(r"(\[.*\]|[^:]*)(?::\d*)?")


class Guard:
    """A web page can reach a local server from its own origin, or by pointing its own name at it. Neither passes."""

    def __init__(self, app: ASGIApp, options: ServerOptions, is_local: bool, open_paths: set[str]) -> None:
        """The `open_paths` need no key."""
        self._app, self._options, self._is_local, self._open_paths = app, options, is_local, open_paths
        machine_names = [] if is_local else [name := socket.gethostname().lower(), f"{name}.local"]
        self._hosts = {"localhost", options.host.lower(), *machine_names, *options.hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._check(scope) if scope["type"] == "http" else None
        await (refusal.response(scope) if refusal else self._app)(scope, receive, send)

    def _check(self, scope: Scope) -> RefusalError | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self._expects(host):
            return RefusalError(403, f"the Host {host[:200]!r} is not expected; allow it with --allow-host")
        origins = {f"http://{host}", f"https://{host}", *self._options.origins}  # our own page may be behind a proxy
        if origin is not None and not {"*", origin.lower()} & origins:
            return RefusalError(403, f"the origin {origin[:200]!r} is not allowed; allow it with --allow-origin")
        if scope["path"] not in self._open_paths and not self._has_key(headers):
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or as 'x-api-key'"
            return RefusalError(401, message, code="invalid_api_key")
        return None

    def _expects(self, host: str) -> bool:
        name = match[1] if (match := _NAME_AND_PORT.fullmatch(host)) else ""
        if {"*", name} & self._hosts:
            return True
        try:  # an address, unlike a name, cannot be pointed elsewhere
            return ipaddress.ip_address(name.strip("[]")).is_loopback or not self._is_local
        except ValueError:
            return False

    def _has_key(self, headers: Headers) -> bool:
        if (key := self._options.api_key) is None:
            return True
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = [headers.get("x-api-key", ""), token.strip() * (scheme.lower() == "bearer")]
        return any(secrets.compare_digest(offered.encode(), key.encode()) for offered in given)
