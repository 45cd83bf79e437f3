"""The server's socket. It is bound before the long load, and listens after it."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator

from ..support.errors import ArgumentError


@contextlib.contextmanager
def _reported(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ArgumentError(
            f"cannot listen on {host!r}, port {port}: {cause}; choose another --host or --port"
        ) from None


def bind(host: str, port: int) -> socket.socket:
    with _reported(host, port), contextlib.ExitStack() as failure:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = failure.enter_context(socket.socket(family, kind, protocol))
        if os.name == "posix":  # on Windows it would let two servers share the port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        failure.pop_all()
        return listener


def listen(listener: socket.socket) -> None:
    with _reported(*listener.getsockname()[:2]):
        listener.listen()


def is_local(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
