"""Read arguments that stand bare between tags, so that only the tool's schema tells their types."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable

from .call_reader import CallReader
from .calls import OpenCall, typed
from .literals import BRACKETS, LiteralReader, escaped, json_text
from .scanner import MismatchError, Scan

_LONGEST_SCALAR = 64  # characters, beyond which bare text is no number or word of JSON


class BareValueReader(CallReader):
    def _bare_argument(self, call: OpenCall, key: str, ends: tuple[str, ...], padding: str = "") -> Scan[None]:
        """Read a value up to the tag that ends it, which is one of the `ends`. Its `padding` is dropped."""
        scanner, kinds = self._scanner, call.write_key(key)
        yield from scanner.takes(padding)
        start, openers = scanner.at, [*"[(" * ("array" in kinds), *"{" * ("object" in kinds)]
        if openers and "string" not in kinds:
            yield from scanner.blanks()
            if (yield from scanner.sees(*openers)):
                if (yield from self._container(call, ends)):
                    return
                call.write_key(key)  # part of the value has been sent, and of two equal keys the later one counts
            scanner.at = start
        text = _BareText(call, kinds)
        yield from self._bare_text(call, text.add, may_hold_tags="string" in kinds or not kinds)
        text.end()

    def _container(self, call: OpenCall, ends: tuple[str, ...]) -> Scan[bool]:
        """Read an array or an object, and return whether that was all of the argument."""
        reader = LiteralReader(self._scanner, call.write)
        try:
            yield from reader.value()
        except MismatchError:
            reader.abandon()
            return False
        yield from self._scanner.blanks()
        return (yield from self._scanner.ends_or_sees(*ends))

    @abstractmethod
    def _bare_text(self, call: OpenCall, emit: Callable[[str], None], may_hold_tags: bool) -> Scan[None]:
        """Pass on a value's text as it comes, and stop at the tag that ends it."""


class _BareText:
    """Writes an XML argument's text: at once if that can only be a string, and otherwise when its type is known."""

    def __init__(self, call: OpenCall, kinds: set[str]) -> None:
        self._call, self._kinds = call, kinds
        self._held: str | None = ""
        self.add("")

    def add(self, piece: str) -> None:
        if self._held is None:
            self._call.write(escaped(piece))
            return
        self._held += piece
        if self._is_string(self._held.strip()):
            self._call.write('"' + escaped(self._held))
            self._held = None

    def _is_string(self, start: str) -> bool:
        kinds = self._kinds or {"string", "array", "object"}
        may_be_container = start[:1] in BRACKETS and kinds & {"array", "object"}
        return kinds == {"string"} or ("string" in kinds and len(start) > _LONGEST_SCALAR and not may_be_container)

    def end(self) -> None:
        self._call.write('"' if self._held is None else json_text(typed(self._held, self._kinds, is_text=True)))
