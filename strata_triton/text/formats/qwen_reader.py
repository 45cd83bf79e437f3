"""Read a block of calls in Qwen's JSON or XML, or Granite's list. A model may slip from one form into another."""

from __future__ import annotations

import re
from collections.abc import Callable

from ..bare_values import BareValueReader
from ..calls import OpenCall
from ..scanner import MismatchError, Scan

OPEN, CLOSE, GRANITE_OPEN = "<tool_call>", "</tool_call>", "<|tool_call|>"
FUNCTION, FUNCTION_END = "<function=", "</function>"
PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"

_OPENERS = (OPEN, GRANITE_OPEN)
_XML_TAGS = (PARAMETER_END, PARAMETER, FUNCTION_END, CLOSE)
_ELEMENT = re.compile(r"<parameter[\s>]")
_XML_NAME = re.compile(r"[^<>\n]*")
_WITHIN_LINE = re.compile(r"[^<\n]*")


class QwenReader(BareValueReader):
    openers, closers = _OPENERS, (CLOSE, FUNCTION_END, PARAMETER_END)

    _tag = ""
    _last_call: OpenCall | None = None  # it ends with the block's closing tag

    def _opening(self) -> Scan[bool]:
        """The opening tag may be missing."""
        self._tag = yield from self._scanner.takes(*_OPENERS)
        self._is_tagged = bool(self._tag)
        return True

    def _calls(self) -> Scan[None]:
        if self._tag:
            yield from self._move_to_call()
        if (yield from self._scanner.sees(FUNCTION)):
            self._last_call = yield from self._xml_call()
        elif self._tag:
            self._last_call = yield from self._json_calls()
        else:
            self._last_call = yield from self._untagged_json_call()

    def read_body(self) -> Scan[None]:
        yield from super().read_body()
        if self._last_call:
            yield from self._closing(until=CLOSE)
            self._last_call.end()

    def _move_to_call(self) -> Scan[None]:
        """A tag that words follow is only mentioned."""
        scanner = self._scanner
        self.is_sure = self._tag == GRANITE_OPEN or (self._starts_line and (yield from scanner.ends_or_sees("\n")))
        gap = yield from scanner.blanks()
        while (yield from scanner.takes(*_OPENERS)):
            gap = yield from scanner.blanks()
        if (yield from scanner.sees(FUNCTION, "{", "[")):
            self.is_sure |= self._starts_line or "\n" in gap
        else:
            self.is_sure &= yield from scanner.ends_or_sees(CLOSE)
            raise MismatchError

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
        key = (yield from self._xml_tag(PARAMETER)).strip("\"' \t\r")
        yield from self._bare_argument(call, key, _XML_TAGS, padding="\n")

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
