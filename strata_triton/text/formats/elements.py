"""Calls in which each key and each bare value stands between tags, as GLM and MiniMax write them."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import ClassVar, NamedTuple

from ..bare_values import BareValueReader
from ..calls import OpenCall
from ..scanner import BEFORE_TAG, MismatchError, Scan

NAME_TEXT = re.compile(r"[^<>\s{\[]*")
_KEY_TEXT = re.compile(r"[^<>\n]*")


class Elements(NamedTuple):
    """The tags of such a form. Any before and after the name may be empty, and so may that before a value."""

    name: str
    name_end: str
    key: str
    key_end: str
    value: str
    value_end: str
    call_end: str
    quote: str = ""  # around the name and each key


class ElementReader(BareValueReader):
    """It also reads a call in JSON, which a forced one is if bare text cannot be held to its schema."""

    tags: ClassVar[Elements]

    @property
    def _followers(self) -> tuple[str, ...]:
        """What may come after an argument."""
        return (self.tags.key, *self.closers)

    def _call(self) -> Scan[None]:
        scanner = self._scanner
        if (yield from scanner.sees("{")):
            call = yield from self._json_call()
        else:
            call = yield from self._named_call()
            while (yield from scanner.takes(self.tags.key)):
                yield from self._argument(call)
        yield from scanner.blanks()
        if not (yield from scanner.ends_or_sees(*self.closers, *self.openers)):
            raise MismatchError
        yield from scanner.takes(self.tags.call_end)
        call.end()

    def _named_call(self) -> Scan[OpenCall]:
        """A name that neither an argument nor the call's end follows is prose."""
        scanner = self._scanner
        yield from scanner.takes(self.tags.name)
        name = yield from scanner.span(NAME_TEXT)
        yield from scanner.takes(self.tags.name_end)
        yield from scanner.blanks()
        if (yield from scanner.peek()):
            self.is_sure = bool((yield from scanner.sees(*self._followers, *self.openers)))
        if not self.is_sure:
            raise MismatchError
        return self._begin(name)

    def _argument(self, call: OpenCall) -> Scan[None]:
        scanner, tags = self._scanner, self.tags
        key = (yield from scanner.span(_KEY_TEXT)).strip("\"' \t\r")
        yield from scanner.takes(tags.key_end)
        if tags.value:
            yield from scanner.blanks()
            yield from scanner.expect(tags.value)
        yield from self._bare_argument(call, key, (tags.value_end, *self._followers))
        yield from scanner.takes(tags.value_end)
        yield from scanner.blanks()

    def _bare_text(self, call: OpenCall, emit: Callable[[str], None], may_hold_tags: bool) -> Scan[None]:
        scanner = self._scanner
        while True:
            yield from scanner.span(BEFORE_TAG, emit)
            if not (yield from scanner.peek()):
                raise MismatchError
            at = scanner.at
            if (yield from scanner.takes(self.tags.value_end)):
                yield from scanner.blanks()
                has_ended = not may_hold_tags or (yield from scanner.ends_or_sees(*self._followers))
            else:
                has_ended = not may_hold_tags and bool((yield from scanner.sees(*self._followers)))
            scanner.at = at
            if has_ended:
                return
            scanner.at += 1
            emit("<")
