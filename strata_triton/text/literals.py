"""Read a value that a model has written as JSON or as a Python literal, and write it out as JSON meanwhile."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any, ClassVar

from .scanner import MismatchError, Scan, Scanner
from .strict_json import DEEPEST, without_halves

QUOTES = ('"', "'")
BRACKETS = {"[": "]", "(": ")", "{": "}"}

_DEEPEST = DEEPEST - 8  # so that the value can come back inside a request's body
_WORD = re.compile(r"[\w.+-]*")
_HEX = tuple("0123456789abcdefABCDEF")
_UNESCAPED = {quote: re.compile(rf"[^\\{quote}]*") for quote in QUOTES}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "/": "/", "\\": "\\", '"': '"', "'": "'"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def escaped(text: str) -> str:
    """Return a piece of a JSON string, without quotes."""
    return json_text(text)[1:-1]


class LiteralReader:
    """It writes what `json.dumps` would. Trailing commas, bare keys and raw line breaks in strings are accepted."""

    quotes: ClassVar[tuple[str, ...]] = QUOTES
    bare_key: ClassVar[re.Pattern[str]] = _WORD

    def __init__(self, scanner: Scanner, write: Callable[[str], object]) -> None:
        self._scanner, self._write = scanner, write
        self._closers: list[str] = []
        self._due = ""  # a comma or a key, which is written only once its value has begun

    def _put(self, text: str) -> None:
        self._write(self._due + text)
        self._due = ""

    def abandon(self) -> None:
        """Complete what has been written of a value that has turned out to be none."""
        self._write("".join(reversed(self._closers)) or "null")

    def value(self) -> Scan[None]:
        yield from self._scanner.blanks()
        if opener := (yield from self._scanner.takes(*self.quotes, *BRACKETS)):
            if len(self._closers) == _DEEPEST:
                raise MismatchError
            pair = '""' if opener in self.quotes else "{}" if opener == "{" else "[]"
            self._put(pair[0])
            self._closers.append(pair[1])
            if opener in self.quotes:
                yield from self._string(opener, lambda piece: self._write(escaped(piece)))
            else:
                yield from self._items(opener)
            self._write(self._closers.pop())
            return
        word = yield from self._scanner.span(_WORD)
        try:
            self._put(json_text(json.loads(_PYTHON_WORDS.get(word, word))))
        except ValueError:
            raise MismatchError from None

    def _items(self, opener: str) -> Scan[None]:
        is_first = True
        while (yield from has_item(self._scanner, BRACKETS[opener], is_first)):
            self._due = "" if is_first else ", "
            if opener == "{":
                self._due += json_text((yield from self.key())) + ": "
            yield from self.value()
            is_first = False

    def key(self) -> Scan[str]:
        """Move past a key and its colon, to the value. Nothing is written."""
        scanner, pieces = self._scanner, list[str]()
        if quote := (yield from scanner.takes(*self.quotes)):
            yield from self._string(quote, pieces.append)
        elif word := (yield from scanner.span(self.bare_key)).strip():
            pieces.append(word)
        else:
            raise MismatchError
        yield from scanner.blanks()
        yield from scanner.expect(":")
        yield from scanner.blanks()
        return "".join(pieces)

    def _string(self, quote: str, emit: Callable[[str], object]) -> Scan[None]:
        return _escaped_string(self._scanner, quote, emit)


def has_item(scanner: Scanner, closer: str, is_first: bool) -> Scan[bool]:
    """Move to a container's next item, or else past its end."""
    yield from scanner.blanks()
    has_comma = yield from scanner.takes(",")
    yield from scanner.blanks()
    if (yield from scanner.takes(closer)):
        return False
    if not (is_first or has_comma):
        raise MismatchError
    return True


def read_value(scanner: Scanner, reader: type[LiteralReader] = LiteralReader) -> Scan[Any]:
    pieces: list[str] = []
    yield from reader(scanner, pieces.append).value()
    return json.loads("".join(pieces))


def value_of(text: str) -> Any:
    """Return the value that a whole text spells, or else the text itself."""
    scanner = Scanner()
    scanner.feed(text.rstrip(), last=True)
    try:
        next(read_value(scanner))
    except StopIteration as done:
        if scanner.at == len(scanner.text):
            return done.value
    except MismatchError:
        pass
    return text


def _escaped_string(scanner: Scanner, quote: str, emit: Callable[[str], object]) -> Scan[None]:
    while True:
        yield from scanner.span(_UNESCAPED[quote], emit)
        if (yield from scanner.expect(quote, "\\")) == quote:
            return
        if letter := (yield from scanner.takes(*_ESCAPES)):
            emit(_ESCAPES[letter])
        elif (code := (yield from _code(scanner, "u", 4))) is not None:
            if 0xD800 <= code < 0xDC00:
                start, low = scanner.at, (yield from _code(scanner, "\\u", 4)) or 0
                if 0xDC00 <= low < 0xE000:
                    code = 0x10000 + (code - 0xD800 << 10) + low - 0xDC00
                else:
                    scanner.at = start
            emit(without_halves(chr(code)))
        elif (code := (yield from _code(scanner, "x", 2))) is not None:
            emit(chr(code))
        else:
            emit("\\")  # as in a regular expression or a Windows path


def _code(scanner: Scanner, prefix: str, digits: int) -> Scan[int | None]:
    """Move past a prefix and a hexadecimal number, and return that. Without them, the cursor stays."""
    start = scanner.at
    for words in [(prefix,)] + [_HEX] * digits:
        if not (yield from scanner.takes(*words)):
            scanner.at = start
            return None
    return int(scanner.text[scanner.at - digits : scanner.at], 16)
