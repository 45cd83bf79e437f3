"""Read a block of tool calls in any of the three forms, with the slips that models make."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from .calls import (
    ARGUMENT_KEYS,
    CLOSE,
    FUNCTION,
    FUNCTION_END,
    GRANITE_OPEN,
    OPEN,
    PARAMETER,
    PARAMETER_END,
    Delta,
    OpenCall,
    typed,
)
from .literals import BRACKETS, QUOTES, LiteralReader, escaped, has_item, json_text, read_key, read_value, value_of
from .scanner import BEFORE_TAG, CutError, MismatchError, Scan, Scanner
from .schemas import Schema
from .tools import meant_name

_OPENERS = (OPEN, GRANITE_OPEN)
_XML_TAGS = (PARAMETER_END, PARAMETER, FUNCTION_END, CLOSE)
_ELEMENT = re.compile(r"<parameter[\s>]")
_XML_NAME = re.compile(r"[^<>\n]*")
_JSON_NAMES = {quote: re.compile(rf"[^<\n{quote}]*") for quote in QUOTES}
_WITHIN_LINE = re.compile(r"[^<\n]*")
_LONGEST_SCALAR = 64  # characters, beyond which bare text is no number or word of JSON


class CallReader:
    """Reads one block from the scanner's cursor on, and raises `MismatchError` if that is not a block of calls."""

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

    def read(self) -> Scan[None]:
        scanner = self._scanner
        tag = yield from scanner.takes(*_OPENERS)
        self._body, self._is_tagged = scanner.at, bool(tag)
        call: OpenCall | None
        try:
            if tag:
                yield from self._opening(tag)
            if (yield from scanner.sees(FUNCTION)):
                call = yield from self._xml_call()
            elif tag:
                call = yield from self._json_calls()
            else:
                call = yield from self._untagged_json_call()
        finally:
            self._body = None
        if call:
            yield from self._closing(until=CLOSE)
            call.end()
        yield from self._closing()

    def skip_rest(self) -> Scan[None]:
        """Move past what is left of a broken call."""
        scanner = self._scanner
        try:
            yield from scanner.span(BEFORE_TAG)
            while not (yield from scanner.ends_or_sees(CLOSE, *_OPENERS)):
                scanner.at += 1
                yield from scanner.span(BEFORE_TAG)
        except CutError:
            scanner.at = len(scanner.text)
        yield from self._closing()

    def _opening(self, tag: str) -> Scan[None]:
        """Move to the call. A tag that words follow is only mentioned."""
        scanner = self._scanner
        self.is_sure = tag == GRANITE_OPEN or (self._starts_line and (yield from scanner.ends_or_sees("\n")))
        gap = yield from scanner.blanks()
        while (yield from scanner.takes(*_OPENERS)):
            gap = yield from scanner.blanks()
        if (yield from scanner.sees(FUNCTION, "{", "[")):
            self.is_sure |= self._starts_line or "\n" in gap
        else:
            self.is_sure &= yield from scanner.ends_or_sees(CLOSE)
            raise MismatchError

    def _closing(self, until: str = "") -> Scan[None]:
        """Move past closing tags and stray brackets, but leave the blanks after them."""
        scanner = self._scanner
        while True:
            start = scanner.at
            try:
                gap = yield from scanner.blanks()
                word = yield from scanner.takes(CLOSE, FUNCTION_END, PARAMETER_END, *([] if gap else "}]"))
            except CutError:  # the call is whole without them
                word, start = "", len(scanner.text)
            if not word:
                is_half_closed = CLOSE.startswith(scanner.text[scanner.at : scanner.at + len(CLOSE)])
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

    def _untagged_json_call(self) -> Scan[OpenCall]:
        """Only the closing tag tells such a call from other JSON."""
        scanner = self._scanner
        if not (self._starts_line and (yield from scanner.sees('{"name"'))):
            raise MismatchError
        call = yield from self._json_call()
        yield from scanner.blanks()
        if not (yield from scanner.sees(CLOSE)):
            raise MismatchError
        self.is_sure = True
        return call

    def _json_calls(self) -> Scan[OpenCall | None]:
        """Read a call and return it, or read a list of calls and end each."""
        scanner, is_first = self._scanner, True
        if not (yield from scanner.takes("[")):
            return (yield from self._json_call())
        while (yield from self._has_item("]", is_first)):
            (yield from self._json_call()).end()
            is_first = False
        if is_first:
            raise MismatchError
        return None

    def _has_item(self, closer: str, is_first: bool) -> Scan[bool]:
        """The last brackets of a call may be missing."""
        yield from self._scanner.blanks()
        outer = (CLOSE, *_OPENERS) if closer == "]" else (CLOSE, *_OPENERS, "]")
        if not is_first and (yield from self._scanner.ends_or_sees(*outer)):
            return False
        return (yield from has_item(self._scanner, closer, is_first))

    def _json_call(self) -> Scan[OpenCall]:
        scanner, call, others, is_first, is_written = self._scanner, None, dict[str, Any](), True, False
        yield from scanner.expect("{")
        while (yield from self._has_item("}", is_first)):
            key, is_first = (yield from read_key(scanner)), False
            if key == "name" and not call:
                quote = yield from scanner.expect(*QUOTES)
                name = yield from scanner.span(_JSON_NAMES[quote])
                yield from scanner.expect(quote)
                call = self._begin(name)
            elif call and key in ARGUMENT_KEYS and not is_written and (yield from scanner.takes("{")):
                yield from self._json_arguments(call)
                is_written = True
            else:
                others[key] = yield from read_value(scanner)
        if not call:
            raise MismatchError
        for key, value in () if is_written else _arguments_among(others, call).items():
            call.write(json_text(typed(value, call.write_key(key))))
        return call

    def _json_arguments(self, call: OpenCall) -> Scan[None]:
        scanner, is_first = self._scanner, True
        while (yield from has_item(scanner, "}", is_first)):
            kinds, is_first = call.write_key((yield from read_key(scanner))), False
            keeps_type = (*BRACKETS, *QUOTES) if "string" in kinds or not kinds else BRACKETS
            if (yield from scanner.sees(*keeps_type)):
                yield from LiteralReader(scanner, call.write).value()
            else:
                call.write(json_text(typed((yield from read_value(scanner)), kinds)))

    def _xml_call(self) -> Scan[OpenCall]:
        scanner = self._scanner
        name = yield from self._xml_tag(FUNCTION)
        if not self.is_sure:
            gap = yield from scanner.blanks()
            stands_apart = self._is_tagged or self._starts_line or "\n" in gap
            if not (stands_apart and (yield from scanner.sees(PARAMETER, FUNCTION_END, CLOSE))):
                raise MismatchError
            self.is_sure = not self._is_tagged  # otherwise its name decides
        call = self._begin(name)
        while True:
            yield from scanner.blanks()
            if (yield from scanner.sees(PARAMETER)):
                yield from self._xml_argument(call)
            elif not (yield from scanner.takes(PARAMETER_END, f"{FUNCTION}{name}>")):
                break
        if not (yield from scanner.ends_or_sees(FUNCTION_END, CLOSE, FUNCTION, *_OPENERS)):
            raise MismatchError
        return call

    def _xml_tag(self, opening: str) -> Scan[str]:
        yield from self._scanner.expect(opening)
        name = yield from self._scanner.span(_XML_NAME)
        yield from self._scanner.takes(">")
        return name

    def _xml_argument(self, call: OpenCall) -> Scan[None]:
        scanner = self._scanner
        key = (yield from self._xml_tag(PARAMETER)).strip("\"' \t\r")
        kinds = call.write_key(key)
        yield from scanner.takes("\n")
        start, openers = scanner.at, [*"[(" * ("array" in kinds), *"{" * ("object" in kinds)]
        if openers and "string" not in kinds:
            yield from scanner.blanks()
            if (yield from scanner.sees(*openers)):
                if (yield from self._container(call)):
                    return
                call.write_key(key)  # part of the value has been sent, and of two equal keys the later one counts
            scanner.at = start
        text = _BareText(call, kinds)
        yield from self._bare_text(call, text.add, may_hold_tags="string" in kinds or not kinds)
        text.end()

    def _container(self, call: OpenCall) -> Scan[bool]:
        """Read an array or an object, and return whether that was all of the argument."""
        reader = LiteralReader(self._scanner, call.write)
        try:
            yield from reader.value()
        except MismatchError:
            reader.abandon()
            return False
        yield from self._scanner.blanks()
        return (yield from self._scanner.ends_or_sees(*_XML_TAGS))

    def _bare_text(self, call: OpenCall, emit: Callable[[str], None], may_hold_tags: bool) -> Scan[None]:
        scanner, start = self._scanner, self._scanner.at
        while True:
            yield from scanner.span(_WITHIN_LINE, emit)
            if not (yield from scanner.peek()):
                raise MismatchError
            at = scanner.at
            starts_line = bool((yield from scanner.takes("\n"))) or at == start
            tag = scanner.at
            if (yield from self._ends_value(call, start, starts_line) if may_hold_tags else scanner.sees(*_XML_TAGS)):
                scanner.at = tag
                return
            scanner.at = at + 1
            emit(scanner.text[at])

    def _ends_value(self, call: OpenCall, start: int, starts_line: bool) -> Scan[bool]:
        """A value may hold tags, as an XML file does. What follows one tells whether it is the call's own."""
        scanner = self._scanner
        if starts_line and (yield from scanner.sees(PARAMETER)):
            return call.lists((yield from self._xml_tag(PARAMETER)))
        if not (tag := (yield from scanner.takes(PARAMETER_END, FUNCTION_END, *[CLOSE] * starts_line))):
            return False
        yield from scanner.blanks()
        is_doubled = starts_line and (yield from scanner.sees(PARAMETER_END))
        if (
            tag == PARAMETER_END
            and (is_doubled or not starts_line)
            and _ELEMENT.search(scanner.text, start, scanner.at)
        ):
            return False  # it closes an element of the value's own
        followers = {
            PARAMETER_END: _XML_TAGS if starts_line else [PARAMETER, FUNCTION_END],
            FUNCTION_END: [CLOSE],
            CLOSE: [],
        }
        return (yield from scanner.ends_or_sees(*followers[tag]))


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


def _arguments_among(members: dict[str, Any], call: OpenCall) -> dict[str, Any]:
    """Find the arguments of a JSON call that has them before its name, as a string, or beside its name."""
    for key in ARGUMENT_KEYS:
        if key in members:
            arguments = (members[key] and value_of(members[key])) if isinstance(members[key], str) else members[key]
            if not isinstance(arguments := arguments or {}, dict):
                raise MismatchError
            return arguments
    if not all(map(call.lists, members)):
        raise MismatchError
    return members
