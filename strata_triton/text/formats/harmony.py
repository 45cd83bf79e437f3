"""gpt-oss's harmony: messages whose channel tells thinking from the answer, and whose recipient makes one a call."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ..blocks import Blocks, State
from ..call_grammar import CallRules, in_any_case
from ..call_reader import CallReader
from ..framing import Framing
from ..history import Messages, paired, with_one_system
from ..literals import json_text
from ..scanner import BEFORE_TAG, Scan
from ..tools import Tool
from ..value_grammar import BLANKS, Rules, choice, literal
from .base import ReplyFormat

_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
_TURN, _RECIPIENT, _NAMESPACE = f"{_START}assistant", " to=", "functions."
_NAME_TEXT = re.compile(r"[^<\s]*")

_ENDS = {_END: "open", "<|call|>": "open", "<|return|>": "open", _START: "channel"}
_HEADERS = _ENDS | {f"{_CHANNEL}analysis": "analysis", _CHANNEL: "channel"}
_STATES = {
    # A model that leaves out the header has its text taken as the answer.
    "header": State("markup", _HEADERS | {_RECIPIENT: "recipient", _MESSAGE: "answer", "": "answer"}),
    "channel": State("markup", _HEADERS | {_RECIPIENT: "recipient", _MESSAGE: "answer"}),
    "analysis": State("markup", _HEADERS | {_RECIPIENT: "recipient", _MESSAGE: "thinking"}),
    "recipient": State("call", {"assistant": "channel", "": "call"}),  # it sometimes addresses itself
    "call": State("call", _ENDS),
    "thinking": State("thinking", _HEADERS),
    "answer": State("answer", _HEADERS),
    "open": State("answer", _HEADERS | {_RECIPIENT: "recipient", "": "answer"}),
}
_BLOCKS = Blocks(_STATES, _TURN, f"{_CHANNEL}analysis{_MESSAGE}", f"{_CHANNEL}final{_MESSAGE}", _END)


class HarmonyReader(CallReader):
    """It reads from the recipient's name on. The channel and the content's type may follow that in any form."""

    def _calls(self) -> Scan[None]:
        scanner = self._scanner
        call = self._begin((yield from scanner.span(_NAME_TEXT)).removeprefix(_NAMESPACE))
        yield from scanner.span(BEFORE_TAG)
        while (yield from scanner.expect(_CHANNEL, _CONSTRAIN, _MESSAGE)) != _MESSAGE:
            yield from scanner.span(BEFORE_TAG)
        yield from self._object(call)
        call.end()


class Harmony(ReplyFormat):
    marker, reader = f"{_CHANNEL}final", HarmonyReader
    control = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END)
    first_tags = (_START, _CHANNEL, _RECIPIENT + _NAMESPACE)
    efforts, user_opening = ("low", "medium", "high"), f"{_START}user"

    @property
    def framing(self) -> Framing:
        return _BLOCKS

    def forced_calls(self, rules: Rules, calls: Sequence[CallRules], many: bool) -> str:
        """A call ends the turn. The model names its recipient after the channel, and the template before."""
        channel, recipient = rules.text(f"{_CHANNEL}commentary"), literal(_RECIPIENT + _NAMESPACE)
        kind = f'(" json" | " "? {rules.text(_CONSTRAIN + "json")})? {rules.text(_MESSAGE)}'
        options = []
        for call in calls:
            name = f"{recipient} {literal(call.name)}"
            options.append(f"({channel} {name} | {name} {channel}) {kind} {call.json_arguments()}")
        return choice(options)

    def held_call(self, rules: Rules, calls: Sequence[CallRules]) -> str:
        tag = choice([rules.text(_CHANNEL), rules.text(_CONSTRAIN)])
        header = rules.add(f"(/ [a-z]{{0,16}}/ | {tag} /[a-z]{{1,16}}/)~0..4 {rules.text(_MESSAGE)} {BLANKS}")
        options = [
            f"{rules.lexeme(in_any_case(call.name, call.names))} {header} {call.json_arguments()}" for call in calls
        ]
        return f'"assistant" | {literal(_NAMESPACE)} {choice(options)}'

    def history(self, messages: Messages, tools: Sequence[Tool]) -> Messages:
        """The template prints only a message's first call, and names each result after the latest call."""
        messages = paired(with_one_system(messages))
        history: Messages = []
        for index, message in enumerate(messages):
            if "tool_calls" in message:
                results = itertools.takewhile(lambda later: later["role"] == "tool", messages[index + 1 :])
                history += _one_call_each(message, list(results))
            elif message["role"] != "tool":
                history.append(message)
        return history

    def shown(self, tool: Tool) -> Tool:
        """The template joins a description, and the default of a choice, to strings."""
        function = {**tool["function"], "description": tool["function"].get("description") or ""}
        if isinstance(properties := (function.get("parameters") or {}).get("properties"), dict):
            properties = {name: _with_default_as_text(schema) for name, schema in properties.items()}
            function["parameters"] = function["parameters"] | {"properties": properties}
        return {**tool, "function": function}


def _one_call_each(message: dict[str, Any], results: Messages) -> Iterator[dict[str, Any]]:
    """The template has one place for what came before the calls, and refuses both thinking and content."""
    said = [message.get("thinking") or message.get("reasoning_content"), message["content"]]
    thinking = "\n\n".join(text for text in said if text and isinstance(text, str))
    for call in message["tool_calls"]:
        yield {"role": "assistant", "content": "", "thinking": thinking, "tool_calls": [call]}
        yield from (result for result in results if result["tool_call_id"] == call["id"])
        thinking = ""


def _with_default_as_text(schema: Any) -> Any:
    is_choice = isinstance(schema, dict) and schema.keys() & {"enum", "oneOf"}
    if is_choice and not isinstance(schema.get("default", ""), str):
        return schema | {"default": json_text(schema["default"])}
    return schema
