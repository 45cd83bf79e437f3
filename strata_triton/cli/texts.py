"""Text from a file or from standard input, which may hold any bytes, and may never end."""

from __future__ import annotations

import codecs
import sys
from collections.abc import Iterator

from ..support.errors import ArgumentError
from ..support.files import user_path
from ..support.sizes import MIB

_MOST_BYTES = 256 * MIB  # of a text, or of a line
_STDIN = "standard input"


def read_text(name: str) -> str:
    """A text file, or standard input for "-". UTF-8, or UTF-16 with its mark, as Windows tools write it."""
    source = _STDIN if name == "-" else name
    try:
        if name == "-":
            data = sys.stdin.buffer.read(_MOST_BYTES + 1)
        else:
            with user_path(name).open("rb") as file:
                data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ArgumentError(f"cannot read {source}: {error.strerror}; give a text file") from error
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return _decoded(data, "utf-16" if is_utf16 else "utf-8-sig", source)


def piped_lines() -> Iterator[str]:
    """Yield the lines of standard input as they come."""
    try:
        for number, line in enumerate(iter(lambda: sys.stdin.buffer.readline(_MOST_BYTES + 1), b""), 1):
            yield _decoded(line, "utf-8-sig", f"line {number} of {_STDIN}").rstrip("\r\n")
    except OSError as error:
        raise ArgumentError(f"cannot read {_STDIN}: {error.strerror}; give a text file") from error


def _decoded(data: bytes, encoding: str, source: str) -> str:
    if len(data) > _MOST_BYTES:
        raise ArgumentError(f"{source} is longer than {_MOST_BYTES // MIB} MiB; give a shorter text")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{source} is not UTF-8 at byte {error.start}; save it as UTF-8") from error
    if "\0" in text:
        raise ArgumentError(f"{source} holds NUL bytes, so it is no text; save it as UTF-8")
    return text
