"""Inkling's blocks of thinking, text and calls. A call is `{"name": ..., "args": {...}}`."""

from __future__ import annotations

from collections.abc import Sequence

from ..blocks import Blocks, State
from ..call_grammar import CallRules
from ..call_reader import CallReader
from ..framing import Framing
from ..history import Messages, paired
from ..scanner import Scan
from ..tools import Tool
from ..value_grammar import BLANKS, Rules, choice, literal
from .base import ReplyFormat

_TURN, _END = "<|message_model|>", "<|end_message|>"
_THINKING, _TEXT, _CALL = "<|content_thinking|>", "<|content_text|>", "<|content_invoke_tool_json|>"

_TAGS = {_TURN: "header", _THINKING: "thinking", _TEXT: "answer", _CALL: "call", _END: "open"}
_TAGS |= {"<|content_model_end_sampling|>": "open"}
_STATES = {
    "open": State("answer", _TAGS),
    "header": State("markup", _TAGS),  # it may have a call's name, which the call repeats
    "thinking": State("thinking", _TAGS),
    "answer": State("answer", _TAGS),
    "call": State("call", _TAGS),
}
_BLOCKS = Blocks(_STATES, _TURN, _THINKING, _TEXT, _END, answer_end=_END)


class InklingReader(CallReader):
    argument_keys = ("args", *CallReader.argument_keys)

    def _calls(self) -> Scan[None]:
        yield from self._scanner.blanks()
        (yield from self._json_call()).end()


class Inkling(ReplyFormat):
    marker, reader = _CALL, InklingReader
    control, first_tags = (_TURN, _THINKING, _TEXT, _CALL, _END), (_TURN, _THINKING, _TEXT, _CALL)
    user_opening = "<|message_user|>"

    @property
    def framing(self) -> Framing:
        return _BLOCKS

    def forced_calls(self, rules: Rules, calls: Sequence[CallRules], many: bool) -> str:
        options = []
        for call in calls:
            opening, arguments = literal(f'{{"name":{literal(call.name)},"args":'), call.json_arguments(sorts_keys=True)
            options.append(f'{literal(call.name)}? {rules.text(_CALL)} {opening} {arguments} "}}"')
        block = rules.add(f"{choice(options)} {rules.text(_END)}")
        return f"{block} ({rules.text(_TURN)} {block})*" if many else block

    def held_call(self, rules: Rules, calls: Sequence[CallRules]) -> str:
        options = [call.loose_json(InklingReader.argument_keys) for call in calls]
        return f'{BLANKS} {choice(options)} "}}"'

    def history(self, messages: Messages, tools: Sequence[Tool]) -> Messages:
        """The template refuses calls from an assistant that has a name."""
        return [message | {"name": None} if "tool_calls" in message else message for message in paired(messages)]
