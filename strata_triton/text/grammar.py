"""What a reply or a call must look like, as a grammar in llguidance's dialect of Lark."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..support.errors import ArgumentError
from .call_grammar import CallRules
from .enforceable import enforced_whole, json_rule
from .formats.base import ReplyFormat
from .framing import Start
from .schemas import Schema
from .tools import Tool
from .value_grammar import Rules


def reply_grammar(
    control: Mapping[str, int],
    reply_format: ReplyFormat,
    start: Start,
    schema: Schema | None,
    tools: Sequence[Tool],
    many: bool,
) -> str:
    """Return the grammar of a whole reply to messages: JSON that follows the schema, or else one call, or `many`."""
    rules = Rules(control)
    answer = None if schema is None else _answer(rules, schema)
    calls = reply_format.forced_calls(rules, _calls(rules, tools, is_loose=False), many) if tools else None
    return rules.lark(reply_format.framing.reply_rule(rules, start, answer, calls))


def text_grammar(schema: Schema) -> str:
    """Return the grammar of a reply to text, which is the JSON alone."""
    rules = Rules({})
    return rules.lark(_answer(rules, schema))


def call_grammar(control: Mapping[str, int], reply_format: ReplyFormat, tools: Sequence[Tool]) -> str:
    """Return the grammar of what follows an opening tag that the model has written of its own accord.

    It holds the names and the schemas, and leaves the model the slips that the parser reads.
    """
    rules = Rules(control)
    return rules.lark(reply_format.held_call(rules, _calls(rules, tools, is_loose=True)))


def _answer(rules: Rules, schema: Schema) -> str:
    enforced, dropped = enforced_whole(schema)
    if dropped:
        raise ArgumentError(f"the schema cannot be enforced because of {dropped[0]}; remove or correct that")
    return rules.add(json_rule(enforced))


def _calls(rules: Rules, tools: Sequence[Tool], is_loose: bool) -> list[CallRules]:
    names = [tool["function"]["name"] for tool in tools]
    return [CallRules(rules, tool["function"], names, is_loose) for tool in tools]
