"""Gemma 4's thought channel, and its calls: `<|tool_call>call:NAME{KEY:VALUE}<tool_call|>`."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..blocks import Blocks, State
from ..call_grammar import CallRules
from ..call_reader import CallReader
from ..framing import Framing
from ..history import Messages, paired
from ..scanner import Scan
from ..tools import Tool
from ..value_grammar import Rules, choice
from .base import ReplyFormat
from .gemma_values import QUOTE, GemmaLiterals, gemma_arguments

_CHANNEL, _CHANNEL_END, _OPEN, _CLOSE = "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"
_NAME_TEXT = re.compile(r"[^<\s{]*")
_TURN_END, _MODELS_TURN = "<turn|>\n", "<|turn>model\n"
_UNOPENED_TURN = re.compile(rf"(?<={re.escape(_TURN_END)})(?!<\|turn>|\Z)")

_TAGS = {_CHANNEL: "name", _CHANNEL_END: "answer", _OPEN: "call", _CLOSE: "answer"}
_TAGS |= {"<|tool_response>": "answer", "<turn|>": "answer"}
_STATES = {
    "open": State("answer", _TAGS),
    "name": State("markup", {"thought": "thinking", "": "thinking"}),
    "thinking": State("thinking", _TAGS),  # a call may begin before the channel is closed
    "answer": State("answer", _TAGS),
    "call": State("call", {_OPEN: "call", _CLOSE: "answer"}),
}
_BLOCKS = Blocks(_STATES, turn="", thinking=f"{_CHANNEL}thought\n", answer="", closing=f"\n{_CHANNEL_END}")


class GemmaReader(CallReader):
    openers, closers, literals = (_OPEN,), (_CLOSE,), GemmaLiterals

    def _calls(self) -> Scan[None]:
        scanner = self._scanner
        self.is_sure = True
        yield from scanner.blanks()
        yield from scanner.takes("call:")
        call = self._begin((yield from scanner.span(_NAME_TEXT)))
        yield from self._object(call)
        call.end()


class Gemma(ReplyFormat):
    marker, reader = _OPEN, GemmaReader
    control, first_tags = (_CHANNEL, _CHANNEL_END, _OPEN, _CLOSE, QUOTE), (_CHANNEL, _OPEN)

    @property
    def framing(self) -> Framing:
        return _BLOCKS

    def forced_calls(self, rules: Rules, calls: Sequence[CallRules], many: bool) -> str:
        return f"({rules.text(_OPEN)} {self.held_call(rules, calls)} {rules.text(_CLOSE)}){'+' if many else ''}"

    def held_call(self, rules: Rules, calls: Sequence[CallRules]) -> str:
        return '"call:" ' + choice([f"{rules.lexeme(call.spellings)} {gemma_arguments(call)}" for call in calls])

    def history(self, messages: Messages, tools: Sequence[Tool]) -> Messages:
        """The first templates know no tool's message, and look for the results in that of the calls."""
        if "tool_responses" not in self._template or "tool_call_id" in self._template:
            return paired(messages)
        history: Messages = []
        for message in paired(messages):
            if message["role"] == "tool":
                result = {"name": message["name"], "response": message["content"]}
                history[-1]["tool_responses"] = [*history[-1].get("tool_responses", ()), result]
            else:
                history.append(message)
        return history

    def mended(self, prompt: str, opens_reply: bool) -> str:
        """After a message with both calls and content, the template ends the model's turn and opens no new one."""
        prompt = _UNOPENED_TURN.sub(_MODELS_TURN, prompt)
        return prompt + _MODELS_TURN if opens_reply and prompt.endswith(_TURN_END) else prompt
