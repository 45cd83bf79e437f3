"""The server's own flags, checked before the long load."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..support.errors import ArgumentError

_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s*]+")
_HOST = re.compile(r"\*|\[[0-9a-f:.]+\]|[\w.-]+")


@dataclass(frozen=True)
class ServerOptions:
    host: str = "127.0.0.1"
    port: int = 8080
    api_key: str | None = None
    max_queue: int = 512
    origins: Sequence[str] = ()
    hosts: Sequence[str] = ()
    alias: str | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise ArgumentError(f"--port must be from 0 to 65535, not {self.port}")
        if self.max_queue < 0:
            raise ArgumentError(f"--max-queue must be at least 0, not {self.max_queue}")
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise ArgumentError("--api-key must be printable ASCII without spaces, and not empty")
        if self.alias is not None and not (self.alias.strip() and self.alias.isprintable()):
            raise ArgumentError(f"--alias must be a name on one line, not {self.alias!r}")
        object.__setattr__(self, "origins", [origin.lower().rstrip("/") for origin in self.origins])
        object.__setattr__(self, "hosts", [host.lower() for host in self.hosts])
        for origin in self.origins:
            if not _ORIGIN.fullmatch(origin):
                raise ArgumentError(f"--allow-origin must be like http://localhost:3000, or *, not {origin!r}")
        for host in self.hosts:
            if not _HOST.fullmatch(host):
                raise ArgumentError(f"--allow-host must be a name without scheme or port, or *, not {host!r}")
