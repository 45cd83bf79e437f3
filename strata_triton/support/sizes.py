"""Byte counts, to and from text."""

from __future__ import annotations

import numbers
import re
from decimal import Decimal

from .errors import ArgumentError

MIB, GIB = 1 << 20, 1 << 30
_SIZE = re.compile(r"([0-9]{1,19}\.?[0-9]{0,19}|\.[0-9]{1,19})\s*(?:([kmgt])(ib?|b)?|b)?")


def parse_size(name: str, value: object) -> int:
    """GB is 10**9 bytes, and GiB or G alone is 2**30."""
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip().lower())):
        unit = (1000 if match[3] == "b" else 1024) ** ("kmgt".index(match[2]) + 1) if match[2] else 1
        return int(Decimal(match[1]) * unit)
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= float(value) < 1e30:
        return int(value)  # type: ignore[call-overload]
    raise ArgumentError(f"{name} must be a number of bytes, or text such as '12GiB' or '500 MB', not {value!r}")


def size_text(size: int) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (1 << 10, "KiB")):
        if size >= unit:
            return f"{size / unit:.2f} {name}"
    return f"{size} B"
