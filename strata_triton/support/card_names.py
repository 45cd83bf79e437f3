"""Cards as the options name them: "xpu:1", "xpu:1@14GiB", or a number among the main card's kind."""

from __future__ import annotations

import re
from typing import NamedTuple

from .errors import ArgumentError
from .sizes import parse_size

_DEVICE = re.compile(r"cpu(:0)?|(xpu|cuda)(:[0-9]{1,3})?|[0-9]{1,3}")


class CardName(NamedTuple):
    device: str
    size: int | None


def parse_card(option: str, value: object) -> CardName:
    device, at, size = (part.strip() for part in str(value).partition("@"))
    if not _DEVICE.fullmatch(device.lower()):
        raise ArgumentError(f"{option} must name a card, such as 'xpu:1', 'cuda:1@14GiB' or 'cpu@2GiB', not {value!r}")
    return CardName(device.lower(), parse_size(f"the size of {option} {device}", size) if at else None)


def listed_cards(option: str, value: object) -> tuple[str, ...]:
    """Return the cards named in a list, or in text with commas."""
    given = value if isinstance(value, list | tuple) else [] if value is None else [value]
    names = tuple(name for item in given for name in str(item).split(","))
    for name in names:
        parse_card(option, name)
    return names
