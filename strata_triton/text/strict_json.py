"""JSON from outside, held to what can safely be walked and written out again."""

from __future__ import annotations

import json
from typing import Any

DEEPEST = 64
_TOO_DEEP = f"it is nested more than {DEEPEST} levels deep"
_DECODER = json.JSONDecoder(strict=False)  # models put line breaks inside strings


def checked(value: Any) -> Any:
    """Raises ValueError for deep nesting, NaN, infinity, half a character, or what is not JSON at all."""
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except UnicodeEncodeError:
        raise ValueError("it holds half of a surrogate pair") from None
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
    try:
        return checked(json.loads(text))
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def first_value(text: str) -> tuple[Any, str]:
    """The value that the text starts with, and the rest."""
    try:
        value, end = _DECODER.raw_decode(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    return checked(value), text[end:]
