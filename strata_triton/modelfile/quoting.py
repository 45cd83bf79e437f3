"""A file's names and values in an error, which stays one short line whatever they hold."""

from __future__ import annotations

_LONGEST = 400


def one_line(text: str) -> str:
    """Make text one short line. The middle gives way: a message starts with its subject and ends with its remedy."""
    return _shortened("".join(part if part.isprintable() else ascii(part)[1:-1] for part in _shortened(text)))


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2 - 3]}...{text[-_LONGEST // 2 :]}"
