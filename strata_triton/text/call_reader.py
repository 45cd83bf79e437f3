"""Read a block of tool calls, with the slips that models make. Each format has its own reader, over this one."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from .calls import ARGUMENT_KEYS, Delta, OpenCall, typed
from .literals import BRACKETS, QUOTES, LiteralReader, has_item, json_text, read_value, value_of
from .scanner import BEFORE_TAG, CutError, MismatchError, Scan, Scanner
from .schemas import Schema
from .tools import meant_name

_JSON_NAMES = {quote: re.compile(rf"[^<\n{quote}]*") for quote in QUOTES}


class CallReader(ABC):
    """Reads one block from the scanner's cursor on, and raises `MismatchError` if that is not a block of calls."""

    openers: ClassVar[tuple[str, ...]] = ()
    closers: ClassVar[tuple[str, ...]] = ()  # the block's own first, and then those of its parts
    argument_keys: ClassVar[tuple[str, ...]] = ARGUMENT_KEYS  # of a call in JSON
    literals: ClassVar[type[LiteralReader]] = LiteralReader

    def __init__(self, scanner: Scanner, tools: dict[str, Schema], starts_line: bool) -> None:
        self._scanner, self._tools, self._starts_line = scanner, tools, starts_line
        self.deltas: list[Delta] = []
        self.is_sure = False  # the model means a call, whether or not that will parse
        self._body: int | None = None  # where the text after the opening tag starts, while it is being read
        self._is_tagged = False

    @property
    def is_open(self) -> bool:
        """Whether the model is in the middle of a call."""
        return self.is_sure and self._body is not None

    @property
    def open_text(self) -> str:
        """What it has then written after the opening tag."""
        return self._scanner.text[self._body :]

    @classmethod
    def begins(cls, scanner: Scanner, tools: dict[str, Schema]) -> Scan[bool]:
        """Return whether what comes next is this reader's, where the format is unknown. It may move the cursor."""
        return bool((yield from scanner.sees(*cls.openers)))

    def read(self) -> Scan[None]:
        """Read a block that stands in other text, with its tags."""
        if not (yield from self._opening()):
            raise MismatchError
        yield from self.read_body()
        yield from self._closing()

    def read_body(self) -> Scan[None]:
        """Read what follows the opening tag."""
        self._body = self._scanner.at
        try:
            yield from self._calls()
        finally:
            self._body = None

    def _opening(self) -> Scan[bool]:
        self._is_tagged = bool((yield from self._scanner.takes(*self.openers)))
        return self._is_tagged

    @abstractmethod
    def _calls(self) -> Scan[None]: ...

    def skip_rest(self) -> Scan[None]:
        """Move past what is left of a broken call."""
        scanner = self._scanner
        try:
            yield from scanner.span(BEFORE_TAG)
            while not (yield from scanner.ends_or_sees(self.closers[0], *self.openers)):
                scanner.at += 1
                yield from scanner.span(BEFORE_TAG)
        except CutError:
            scanner.at = len(scanner.text)
        yield from self._closing()

    def _closing(self, until: str = "") -> Scan[None]:
        """Move past closing tags and stray brackets, but leave the blanks after them."""
        scanner = self._scanner
        while True:
            start = scanner.at
            try:
                gap = yield from scanner.blanks()
                word = yield from scanner.takes(*self.closers, *([] if gap else "}]"))
            except CutError:  # the call is whole without them
                word, start = "", len(scanner.text)
            if not word:
                closer = self.closers[0]
                is_half_closed = closer.startswith(scanner.text[scanner.at : scanner.at + len(closer)])
                scanner.at = len(scanner.text) if is_half_closed else start
            if word in ("", until):
                return

    def _begin(self, written: str) -> OpenCall:
        written = written.strip("\"' \t\r")
        name = meant_name(written, self._tools) or meant_name(written.removeprefix("functions."), self._tools)
        if name is None:
            raise MismatchError
        self.is_sure |= self._is_tagged
        return OpenCall(name, self._tools[name], self.deltas)

    def _has_item(self, closer: str, is_first: bool) -> Scan[bool]:
        """The last brackets of a call may be missing."""
        yield from self._scanner.blanks()
        outer = [*self.closers[:1], *self.openers] + ([] if closer == "]" else ["]"])
        if not is_first and (yield from self._scanner.ends_or_sees(*outer)):
            return False
        return (yield from has_item(self._scanner, closer, is_first))

    def _json_call(self) -> Scan[OpenCall]:
        scanner, call, others, is_first, is_written = self._scanner, None, dict[str, Any](), True, False
        yield from scanner.expect("{")
        while (yield from self._has_item("}", is_first)):
            key, is_first = (yield from self._key()), False
            if key == "name" and not call:
                quote = yield from scanner.expect(*QUOTES)
                name = yield from scanner.span(_JSON_NAMES[quote])
                yield from scanner.expect(quote)
                call = self._begin(name)
            elif call and key in self.argument_keys and not is_written and (yield from scanner.takes("{")):
                yield from self._json_arguments(call)
                is_written = True
            else:
                others[key] = yield from read_value(scanner)
        if not call:
            raise MismatchError
        for key, value in () if is_written else _arguments_among(others, self.argument_keys, call).items():
            call.write(json_text(typed(value, call.write_key(key))))
        return call

    def _key(self) -> Scan[str]:
        return self.literals(self._scanner, write=str).key()

    def _object(self, call: OpenCall) -> Scan[None]:
        """Read the object of a call's arguments, which a call without any may lack."""
        yield from self._scanner.blanks()
        if not (yield from self._scanner.ends_or_sees(*self.closers)):
            yield from self._scanner.expect("{")
            yield from self._json_arguments(call)

    def _json_arguments(self, call: OpenCall) -> Scan[None]:
        scanner, is_first = self._scanner, True
        while (yield from has_item(scanner, "}", is_first)):
            kinds, is_first = call.write_key((yield from self._key())), False
            keeps_type = (*BRACKETS, *self.literals.quotes) if "string" in kinds or not kinds else BRACKETS
            if (yield from scanner.sees(*keeps_type)):
                yield from self.literals(scanner, call.write).value()
            else:
                call.write(json_text(typed((yield from read_value(scanner, self.literals)), kinds)))


def _arguments_among(members: dict[str, Any], keys: tuple[str, ...], call: OpenCall) -> dict[str, Any]:
    """Find the arguments of a JSON call that has them before its name, as a string, or beside its name."""
    for key in keys:
        if key in members:
            arguments = (members[key] and value_of(members[key])) if isinstance(members[key], str) else members[key]
            if not isinstance(arguments := arguments or {}, dict):
                raise MismatchError
            return arguments
    if not all(map(call.lists, members)):
        raise MismatchError
    return members
