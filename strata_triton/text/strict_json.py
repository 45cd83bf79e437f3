"""JSON from outside, held to what can safely be walked and written out again."""

from __future__ import annotations

import json
import re
from typing import Any

DEEPEST = 64
_TOO_DEEP = f"it is nested more than {DEEPEST} levels deep"
_HALF = re.compile("[\ud800-\udfff]")


class _HalfError(ValueError):
    pass


def without_halves(text: str) -> str:
    """Replace each half of a surrogate pair, which a program leaves behind when it cuts UTF-16 text."""
    return _HALF.sub("\ufffd", text)


def checked(value: Any) -> Any:
    """Raise ValueError for deep nesting, NaN, infinity, half a character, or what is not JSON at all."""
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except UnicodeEncodeError:
        raise _HalfError("it holds half of a surrogate pair") from None
    except TypeError as error:
        raise ValueError(str(error)) from None
    level = [value]
    for _ in range(DEEPEST + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if not containers:
            return value
        level = [
            item
            for container in containers
            for item in (container.values() if isinstance(container, dict) else container)
        ]
    raise ValueError(_TOO_DEEP)


def loads(text: str | bytes) -> Any:
    """Parse and check a text. Half a character becomes U+FFFD."""
    try:
        value = json.loads(text)
        return checked(value)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except _HalfError:
        return loads(without_halves(json.dumps(value, ensure_ascii=False)))
