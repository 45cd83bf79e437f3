"""DeepSeek's calls: a name and a JSON object, between tokens of their own."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from ..call_grammar import CallRules
from ..call_reader import CallReader
from ..framing import Framing
from ..history import Messages, paired
from ..literals import json_text
from ..scanner import Scan
from ..thinking import think_tags
from ..tools import Tool
from ..value_grammar import BLANKS, Rules, choice
from .base import ReplyFormat


def _tag(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_OPEN, _CLOSE, _SEPARATOR = _tag("tool calls begin"), _tag("tool calls end"), _tag("tool sep")
_CALL, _CALL_END = _tag("tool call begin"), _tag("tool call end")
_FENCE, _FENCE_END = "```json", "```"  # V3 and R1 write the word "function", then the name, then the arguments in these
_NAME_TEXT = re.compile(r"[^<\s{]*")


class DeepSeekReader(CallReader):
    """It reads one call. The next has its own opening tag."""

    openers, closers = (_OPEN, _CALL), (_CALL_END, _CLOSE)

    def _calls(self) -> Scan[None]:
        scanner = self._scanner
        self.is_sure = True
        yield from scanner.blanks()
        yield from scanner.takes(_CALL)
        name = yield from scanner.span(_NAME_TEXT)
        yield from scanner.expect(_SEPARATOR)
        if name == "function":
            name = (yield from scanner.span(_NAME_TEXT)) or name
        call = self._begin(name)
        yield from scanner.blanks()
        is_fenced = yield from scanner.takes(_FENCE)
        yield from self._object(call)
        if is_fenced:
            yield from scanner.blanks()
            yield from scanner.takes(_FENCE_END)
        call.end()


class DeepSeek(ReplyFormat):
    marker, reader = _SEPARATOR, DeepSeekReader
    control = (_OPEN, _CLOSE, _SEPARATOR, _CALL, _CALL_END)
    user_opening, describes_tools = _tag("User"), True

    @property
    def framing(self) -> Framing:
        return think_tags(self._template, is_padded=False)

    @property
    def _parts(self) -> tuple[str, str, str]:
        """What a call has before its name, before its arguments, and after them."""
        if _FENCE in self._template:
            return f"function{_SEPARATOR}", f"\n{_FENCE}\n", f"\n{_FENCE_END}{_CALL_END}"
        return "", _SEPARATOR, _CALL_END

    def _call(self, rules: Rules, calls: Sequence[CallRules]) -> str:
        before, between, after = map(rules.text, self._parts)
        options = [f"{rules.lexeme(call.spellings)} {between} {call.json_arguments()}" for call in calls]
        return rules.add(f"{before} {choice(options)} {after}")

    def forced_calls(self, rules: Rules, calls: Sequence[CallRules], many: bool) -> str:
        call = f"{rules.text(_CALL)} {self._call(rules, calls)}"
        further = f'("\\n"? {call})*' if many else ""
        return f"{rules.text(_OPEN)} {call} {further} {rules.text(_CLOSE)}"

    def held_call(self, rules: Rules, calls: Sequence[CallRules]) -> str:
        return f"({BLANKS} {rules.text(_CALL)})? {self._call(rules, calls)}"

    def history(self, messages: Messages, tools: Sequence[Tool]) -> Messages:
        messages = paired(messages)
        if "tojson" not in self._template:  # it joins the arguments to a string
            for call in (call for message in messages for call in message.get("tool_calls", ())):
                call["function"]["arguments"] = json_text(call["function"]["arguments"])
        if "['content'] is not none" in self._template:  # the first ones print either content or calls
            messages = [part for message in messages for part in _calls_apart(message)]
        if not tools:
            return messages
        if messages[0]["role"] != "system":
            return [{"role": "system", "content": self._description(tools)}, *messages]
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{self._description(tools)}"}, *messages[1:]]

    def _description(self, tools: Sequence[Tool]) -> str:
        """DeepSeek's templates leave it to the system message to list the tools."""
        entries = [
            f"### {function['name']}\nDescription: {function.get('description') or ''}\n\n"
            f"Parameters: {json_text(function.get('parameters') or {})}\n\n"
            for function in (tool["function"] for tool in tools)
        ]
        before, between, after = self._parts
        return (
            f"## Tools\nYou have access to the following tools:\n\n{''.join(entries)}"
            f"To use tools, always write exactly this, with one or more calls between the outer tags:\n"
            f"{_OPEN}{_CALL}{before}NAME{between}ARGUMENTS{after}{_CLOSE}\n"
            "NAME is the name of a tool above, and ARGUMENTS is a JSON object that follows its parameters."
        )


def _calls_apart(message: dict[str, Any]) -> Messages:
    if "tool_calls" not in message:
        return [message]
    said = [{"role": message["role"], "content": message["content"]}] if message["content"] else []
    return [*said, message | {"content": None}]
