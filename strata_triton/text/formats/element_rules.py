"""The grammar of a call in which each key and each bare value stands between tags."""

from __future__ import annotations

from typing import Any

from ..call_grammar import CallRules
from ..value_grammar import ANY_TEXT, BLANK_TEXT, BLANKS, choice, literal
from .elements import ElementReader, Elements

_LINE_BREAK = '"\\n"?'  # some templates give each tag a line, and some do not


def element_call(call: CallRules, reader: type[ElementReader]) -> str:
    """Return the rule for a call from its name to its end. It is JSON where bare text cannot be exact."""
    rules, tags = call.rules, reader.tags
    gap = BLANKS if call.is_loose else _LINE_BREAK
    if not (call.is_loose or call.suits_tags):
        return f"{call.exact_json()} {gap} {rules.text(tags.call_end)}"

    def member(key: str, schema: Any, follower: str) -> str:
        opening = f"{gap} {rules.text(tags.value)}" if tags.value else ""
        value = _value(call, reader, schema, follower)
        return f"{rules.lexeme(key)} {rules.text(tags.quote + tags.key_end)} {opening} {value}"

    name = f"{rules.text(tags.name + tags.quote)} {rules.lexeme(call.spellings)}"
    arguments = call.tagged_arguments(rules.text(_next_tag(tags, "further")), rules.text(tags.call_end), member)
    return f"{name} {rules.text(tags.quote + tags.name_end)} {gap} {arguments}"


def _next_tag(tags: Elements, follower: str) -> str:
    return tags.call_end if follower == "end" else tags.key + tags.quote


def _value(call: CallRules, reader: type[ElementReader], schema: Any, follower: str) -> str:
    """Return the rule for a value and the tags up to the next key."""
    rules, tags = call.rules, reader.tags
    closing, next_tag = tags.value_end, _next_tag(tags, follower)
    rest = f"{BLANKS if call.is_loose else _LINE_BREAK} {rules.text(next_tag)}"
    if call.is_json(schema):
        blanks = BLANKS if call.is_loose else ""
        return f"{blanks} {call.values.value(schema)} {blanks} {rules.text(closing)} {rest}"
    texts = call.bare_texts(schema) or ANY_TEXT
    # While an argument is due, the closing tag ends the value, so that the model must go on to that argument.
    if follower == "due" or call.has_long_counts(schema) or rules.is_control(closing) or rules.is_control(next_tag):
        if not (call.has_long_counts(schema) or rules.is_control(closing)):
            texts = _without(texts, literal(closing))
        return f"{rules.until(texts, closing)} {rest}"
    # Otherwise a value may hold that tag, as an XML file does, unless another of the call's tags follows it.
    ends = rf"{literal(closing)} /\s*/ {choice([literal(tag) for tag in (tags.key, *reader.closers)])}"
    gap = BLANK_TEXT if call.is_loose else _LINE_BREAK
    return rules.lexeme(f"{_without(texts, ends)} {literal(closing)} {gap} {literal(next_tag)}")


def _without(texts: str, part: str) -> str:
    return f"({texts} & ~({ANY_TEXT} {part} {ANY_TEXT}))"
