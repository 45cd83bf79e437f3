"""Qwen's calls in JSON and in XML, and Granite's lists. One reader knows all three."""

from __future__ import annotations

from collections.abc import Sequence

from ..call_grammar import CallRules
from ..framing import Framing
from ..history import Messages, functions_of
from ..literals import json_text
from ..thinking import think_tags
from ..tools import Tool
from ..value_grammar import BLANKS, Rules, choice, literal
from .base import ReplyFormat
from .qwen_reader import CLOSE, FUNCTION, GRANITE_OPEN, OPEN, QwenReader
from .qwen_rules import last_tag, xml_call


class QwenJson(ReplyFormat):
    """It is also the format of a template that shows no calls."""

    marker, reader = "", QwenReader

    @property
    def framing(self) -> Framing:
        return think_tags(self._template, is_padded=True)

    def forced_calls(self, rules: Rules, calls: Sequence[CallRules], many: bool) -> str:
        call = rules.add(choice(list(map(self._exact, calls))))
        block = rules.add(f'{rules.text(OPEN)} "\\n" {call} "\\n" {rules.text(CLOSE)}')
        return f'{block} ("\\n" {block})*' if many else block

    def _exact(self, call: CallRules) -> str:
        return call.exact_json()

    def held_call(self, rules: Rules, calls: Sequence[CallRules]) -> str:
        return f"{BLANKS} ({literal(OPEN)} {BLANKS})? {choice(self._loose(rules, calls))}"

    def _loose(self, rules: Rules, calls: Sequence[CallRules]) -> list[str]:
        one = rules.add(choice([call.loose_json() for call in calls]))
        items = f'{one} ("}}" {BLANKS} "," {BLANKS} {one})* ("}}" {BLANKS})?'
        return [
            f"{one} {rules.lexeme(last_tag('}', CLOSE))}?",
            f'"[" {BLANKS} {items} {rules.lexeme(last_tag("]", CLOSE))}?',
        ]


class QwenXml(QwenJson):
    marker = FUNCTION

    def _exact(self, call: CallRules) -> str:
        """Where bare text cannot hold to the schema, the call is written as JSON, which parses as well."""
        return xml_call(call) if call.suits_tags else call.exact_json()

    def _loose(self, rules: Rules, calls: Sequence[CallRules]) -> list[str]:
        return super()._loose(rules, calls) + list(map(xml_call, calls))


class Granite(QwenJson):
    marker = GRANITE_OPEN

    def forced_calls(self, rules: Rules, calls: Sequence[CallRules], many: bool) -> str:
        call = rules.add(choice([call.exact_json() for call in calls]))
        further = f'(", " {call})*' if many else ""
        return f'{rules.text(GRANITE_OPEN)} "[" {call} {further} "]"'

    def history(self, messages: Messages, tools: Sequence[Tool]) -> Messages:
        """Granite's template prints a message's content alone, so its calls go back in as the model wrote them."""
        if "tool_calls" in self._template:
            return messages
        return [
            message | {"content": message["content"] + GRANITE_OPEN + json_text(functions_of(message))}
            if message.get("tool_calls") and GRANITE_OPEN not in message["content"]
            else message
            for message in messages
        ]
