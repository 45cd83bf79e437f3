"""GLM's calls: `<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`."""

from __future__ import annotations

from collections.abc import Sequence

from ..call_grammar import CallRules
from ..framing import Framing
from ..scanner import Scan, Scanner
from ..schemas import Schema
from ..thinking import think_tags
from ..tools import meant_name
from ..value_grammar import BLANKS, Rules, choice
from .base import ReplyFormat
from .element_rules import element_call
from .elements import NAME_TEXT, ElementReader, Elements

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


class GlmReader(ElementReader):
    openers, closers = (_OPEN,), (_CLOSE,)
    tags = Elements("", "", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", _CLOSE)

    @classmethod
    def begins(cls, scanner: Scanner, tools: dict[str, Schema]) -> Scan[bool]:
        """Qwen has the same opening tag, but no bare name after it."""
        if not (yield from scanner.takes(_OPEN)):
            return False
        yield from scanner.blanks()
        return meant_name((yield from scanner.span(NAME_TEXT)).removeprefix("functions."), tools) is not None

    def _calls(self) -> Scan[None]:
        """A call may follow prose on its line. There, a tag that no name follows at once is only mentioned."""
        scanner = self._scanner
        self.is_sure = self._starts_line
        first = yield from scanner.peek()
        self.is_sure |= first.isalnum()
        yield from scanner.blanks()
        while (yield from scanner.takes(_OPEN)):
            yield from scanner.blanks()
        yield from self._call()


class Glm(ReplyFormat):
    marker, reader = "<arg_key>", GlmReader

    @property
    def framing(self) -> Framing:
        return think_tags(self._template, is_padded=False)

    def forced_calls(self, rules: Rules, calls: Sequence[CallRules], many: bool) -> str:
        block = rules.add(f"{rules.text(_OPEN)} {choice([element_call(call, GlmReader) for call in calls])}")
        return f'{block} ("\\n"? {block})*' if many else block

    def held_call(self, rules: Rules, calls: Sequence[CallRules]) -> str:
        return f"{BLANKS} {choice([element_call(call, GlmReader) for call in calls])}"
