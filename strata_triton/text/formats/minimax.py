"""MiniMax's calls: `<invoke name="NAME"><parameter name="KEY">VALUE</parameter></invoke>`, within one pair of tags."""

from __future__ import annotations

from collections.abc import Sequence

from ..call_grammar import CallRules
from ..framing import Framing
from ..history import Messages, paired, with_one_system
from ..scanner import MismatchError, Scan
from ..thinking import think_tags
from ..tools import Tool
from ..value_grammar import BLANKS, Rules, choice
from .base import ReplyFormat
from .element_rules import element_call
from .elements import ElementReader, Elements

_OPEN, _CLOSE = "<minimax:tool_call>", "</minimax:tool_call>"
_INVOKE, _INVOKE_END = "<invoke name=", "</invoke>"


class MiniMaxReader(ElementReader):
    openers, closers = (_OPEN, _INVOKE), (_CLOSE, _INVOKE_END)
    tags = Elements(_INVOKE, ">", "<parameter name=", ">", "", "</parameter>", _INVOKE_END, quote='"')

    def _opening(self) -> Scan[bool]:
        """A call that starts a line may lack the opening tag."""
        if (yield from self._scanner.takes(_OPEN)):
            return True
        return self._starts_line and bool((yield from self._scanner.sees(_INVOKE)))

    def _calls(self) -> Scan[None]:
        scanner = self._scanner
        self.is_sure = self._starts_line
        yield from scanner.blanks()
        while (yield from scanner.takes(_OPEN)):
            yield from scanner.blanks()
        self.is_sure = bool((yield from scanner.sees(_INVOKE, "{")))
        if not self.is_sure:
            raise MismatchError
        yield from self._call()
        while (yield from self._another_follows()):
            yield from self._call()

    def _another_follows(self) -> Scan[bool]:
        scanner, start = self._scanner, self._scanner.at
        yield from scanner.blanks()
        if (yield from scanner.sees(_INVOKE, '{"name"')):
            return True
        scanner.at = start
        return False


class MiniMax(ReplyFormat):
    marker, reader = _OPEN, MiniMaxReader

    @property
    def framing(self) -> Framing:
        return think_tags(self._template, is_padded=True)

    def forced_calls(self, rules: Rules, calls: Sequence[CallRules], many: bool) -> str:
        call = rules.add(choice([element_call(call, MiniMaxReader) for call in calls]))
        return f'{rules.text(_OPEN)} "\\n" ({call} "\\n"){"+" if many else ""} {rules.text(_CLOSE)}'

    def held_call(self, rules: Rules, calls: Sequence[CallRules]) -> str:
        call = rules.add(choice([element_call(call, MiniMaxReader) for call in calls]))
        return f"{BLANKS} ({call} {BLANKS})+ {rules.text(_CLOSE)}?"

    def history(self, messages: Messages, tools: Sequence[Tool]) -> Messages:
        return paired(with_one_system(messages))
