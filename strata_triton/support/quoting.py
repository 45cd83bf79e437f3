"""Text from a file, a hub or a client, made fit for a terminal or a log."""

from __future__ import annotations

_LONGEST = 400


def printable(text: str) -> str:
    """Spell out line breaks and control characters, so that the text can neither forge a line nor steer a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def one_line(text: str) -> str:
    """Make text one short line. The middle gives way: a message starts with its subject and ends with its remedy."""
    return _shortened(printable(_shortened(text)))


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2 - 3]}...{text[-_LONGEST // 2 :]}"
