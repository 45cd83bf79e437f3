"""Cards and workers as the options name them: "xpu:1", "xpu:1@14GiB", a card's number, or "tcp://host:port"."""

from __future__ import annotations

import contextlib
import re
import urllib.parse
from collections.abc import Callable
from typing import NamedTuple

from . import settings
from .errors import ArgumentError
from .sizes import parse_size

WORKER_KEY = "STRATA_WORKER_KEY"
_DEVICE = re.compile(r"cpu(:0)?|(xpu|cuda)(:[0-9]{1,3})?|[0-9]{1,3}")


class CardName(NamedTuple):
    device: str
    size: int | None


class Address(NamedTuple):
    """Where a worker listens."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"tcp://[{self.host}]:{self.port}" if ":" in self.host else f"tcp://{self.host}:{self.port}"


def worker_key() -> str:
    return settings.current().switches.get(WORKER_KEY, "")


def parse_card(option: str, value: object) -> CardName:
    device, at, size = (part.strip() for part in str(value).partition("@"))
    if not _DEVICE.fullmatch(device.lower()):
        raise ArgumentError(f"{option} must name a card, such as 'xpu:1', 'cuda:1@14GiB' or 'cpu@2GiB', not {value!r}")
    return CardName(device.lower(), parse_size(f"the size of {option} {device}", size) if at else None)


def parse_peer(option: str, value: object) -> CardName | Address:
    text = str(value).strip()
    if _DEVICE.fullmatch(text.partition("@")[0].strip().lower()):
        return parse_card(option, value)
    with contextlib.suppress(ValueError):
        url = urllib.parse.urlsplit(text.removesuffix("/"))
        is_plain = url.scheme == "tcp" and not any(url[2:]) and "@" not in url.netloc and text.isprintable()
        if is_plain and url.hostname and url.port:
            return Address(url.hostname, url.port)
    raise ArgumentError(
        f"{option} must name a card, such as 'xpu:1', 'cuda:1@14GiB' or 'cpu@2GiB', "
        f"or a worker as 'tcp://host:port', not {value!r}"
    )


def listed(parse: Callable[[str, object], object], option: str, value: object) -> tuple[str, ...]:
    """Return the names in a list, or in text with commas, once `parse` has accepted each."""
    given = value if isinstance(value, list | tuple) else [] if value is None else [value]
    names = tuple(name for item in given for name in str(item).split(","))
    for name in names:
        parse(option, name)
    return names
