"""What a reply or a call must look like, as a grammar in llguidance's dialect of Lark."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection, Sequence
from typing import Any

from ..support.errors import ArgumentError
from .calls import ARGUMENT_KEYS, CLOSE, FUNCTION, FUNCTION_END, GRANITE_OPEN, OPEN, PARAMETER, PARAMETER_END, Form
from .enforceable import enforced_whole, json_rule, reduced
from .schemas import Schema, branches, kinds_of, properties_of
from .tokenizer import Tokenizer
from .tools import NAME, Tool, meant_name
from .value_grammar import (
    ANY_TEXT,
    BLANK_TEXT,
    BLANKS,
    Rules,
    Values,
    choice,
    constraints_of,
    listed_members,
    literal,
    other_members,
)

_log = logging.getLogger(__name__)

_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}
_LONGEST_SHORT_TEXT = 32
_SCALARS = {"integer", "number", "boolean", "null"}
# Where the parser may take a value to end. An XML file can still hold such tags, with other text after them.
_ENDS_ANYWHERE = r"<\/parameter>\s*(<parameter=|<\/function>)|<\/function>\s*<\/tool_call>"
_ENDS_ON_A_LINE = r"<parameter=|<\/parameter>"


def reply_grammar(
    tokenizer: Tokenizer, form: Form, schema: Schema | None, tools: Sequence[Tool], many: bool, after_thinking: bool
) -> str:
    """Return the grammar of a whole reply: JSON that follows the schema, or else one call, or `many`."""
    rules, choices = Rules(), []
    if schema is not None:
        enforced, dropped = enforced_whole(schema)
        if dropped:
            raise ArgumentError(f"the schema cannot be enforced because of {dropped[0]}; remove or correct that")
        choices.append(rules.add(json_rule(enforced)))
    if tools:
        opening, closing, granite = (_token(tokenizer, tag) for tag in (OPEN, CLOSE, GRANITE_OPEN))
        call = rules.add(choice([_Call(rules, tool["function"], is_loose=False).exact(form) for tool in tools]))
        if form == "granite":
            further = f'(", " {call})*' if many else ""
            choices.append(f'{granite} "[" {call} {further} "]"')
        else:
            block = rules.add(f'{opening} "\\n" {call} "\\n" {closing}')
            choices.append(f'{block} ("\\n" {block})*' if many else block)
    return rules.lark(('"\\n\\n"? ' if after_thinking else "") + choice(choices))


def call_grammar(form: Form, tools: Sequence[Tool]) -> str:
    """Return the grammar of what follows an opening tag that the model has written of its own accord.

    It holds the names and the schemas, and leaves the model the slips that the parser reads.
    """
    rules, names = Rules(), [tool["function"]["name"] for tool in tools]
    calls = [_Call(rules, tool["function"], is_loose=True) for tool in tools]
    one = rules.add(choice([call.loose_json(names) for call in calls]))
    forms = [
        f"{one} {rules.lexeme(_last('}', CLOSE))}?",
        f'"[" {BLANKS} {one} ("}}" {BLANKS} "," {BLANKS} {one})* ("}}" {BLANKS})? {rules.lexeme(_last("]", CLOSE))}?',
    ]
    if form == "xml":
        forms += [call.loose_xml(names) for call in calls]
    return rules.lark(f"{BLANKS} ({literal(OPEN)} {BLANKS})? {choice(forms)}")


def _token(tokenizer: Tokenizer, tag: str) -> str:
    """Only a control token cannot be matched as text."""
    token = tokenizer.special.get(tag)
    return literal(tag) if token is None or token in tokenizer.tags else f"<[{token}]>"


def _in_any_case(name: str, names: Collection[str]) -> str:
    """Return a lexeme's body for the spellings of a name that the parser knows it by."""
    if not name.isascii() or sum(other.lower() == name.lower() for other in names) > 1:
        return literal(name)
    return "/" + "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else f"\\x{ord(c):02x}" for c in name) + "/"


class _Call:
    """The rules for a call to one tool."""

    def __init__(self, rules: Rules, function: Tool, is_loose: bool) -> None:
        self._rules, self._name, self._is_loose = rules, function["name"], is_loose
        self._is_strict = bool(function.get("strict"))
        parameters = (function.get("parameters") or {"properties": {}}) | {"type": "object"}
        schema, dropped = reduced(parameters, self._is_strict)
        if dropped and self._is_strict:
            message = f"the strict tool {self._name!r} cannot be enforced because of {dropped[0]}"
            if not is_loose:
                raise ArgumentError(f"{message}; remove or correct that, or leave out 'strict'")
            _log.warning("%s, which is passed over", message)
        self._properties = properties_of(schema)
        self._others = other_members(schema, "properties" in schema or bool(self._properties))
        self._members, self._required = listed_members(self._properties, schema.get("required"))
        self._is_plain = constraints_of(schema) <= _PLAIN_OBJECT
        self._schema = schema | {"type": "object"}
        self._values = Values(rules, self._schema, is_loose)

    def exact(self, form: Form) -> str:
        """Where bare text cannot hold to the schema, the call is written as JSON, which parses as well."""
        suits_xml = self._is_plain and self._others is False and all(NAME.fullmatch(key) for key, _ in self._members)
        if form == "xml" and suits_xml and all(self._xml_value(schema, "end") for _, schema in self._members):
            opening = literal(f"{FUNCTION}{self._name}>\n")
            return f"{opening} {self._xml_arguments()}"
        schema = self._schema
        if self._is_plain:
            schema = schema | {"properties": dict(self._members) | self._properties}
            schema |= {"additionalProperties": self._others}
        opening = f'{{"name": {literal(self._name)}, "arguments": '
        return f'{literal(opening)} {self._rules.add(json_rule(schema))} "}}"'

    def _spellings(self, names: Collection[str]) -> str:
        prefix = "" if meant_name(f"functions.{self._name}", names) else '"functions."?'
        return f"{prefix} {_in_any_case(self._name, names)}"

    def loose_xml(self, names: Collection[str]) -> str:
        opening = self._rules.lexeme(f'{literal(FUNCTION)} {self._spellings(names)} ">"')
        return f"{opening} {BLANKS} {self._xml_arguments()}"

    def loose_json(self, names: Collection[str]) -> str:
        """Return the rule for a call without its last brace."""

        def member(keys: Sequence[str], value: str) -> str:
            key = choice([literal(quote + key + quote) for key in keys for quote in "\"'"])
            return self._rules.add(f'{key} {BLANKS} ":" {BLANKS} {value} {BLANKS}')

        spellings = self._spellings(names)
        name = member(["name"], self._rules.lexeme(f'"\\"" {spellings} "\\"" | "\'" {spellings} "\'"'))
        required = [key for key, _ in self._members[: self._required]]
        arguments = member(ARGUMENT_KEYS, self._values.object(self._properties, required, self._others, self._typed))
        further = f'("," {BLANKS} {arguments}){"" if required else "?"}'
        return f'"{{" {BLANKS} ({name} {further} | {arguments} "," {BLANKS} {name})'

    def _typed(self, schema: Any) -> str:
        """An argument may be a number in quotes, or a string without them, since the parser converts those."""
        value, kinds = self._values.value(schema), kinds_of(schema, self._schema)
        if kinds and kinds <= _SCALARS:
            return f'({value} | "\\"" {value} "\\"")'
        if kinds == {"string"} and (texts := self._values.bare_texts(schema, is_exact=True)):
            return choice([value, self._rules.lexeme(f"{texts} & /0|[1-9][0-9]{{0,17}}/")])
        return value

    def _xml_arguments(self) -> str:
        names = [name for name, _ in self._members]

        def member(index: int, follower: str) -> str:
            name, schema = self._members[index]
            key = _in_any_case(name, names) if self._is_loose else literal(name)
            return self._rules.add(f"""{self._rules.lexeme(key + ' ">"')} {self._xml_value(schema, follower)}""")

        def other(follower: str) -> str:
            if self._others is False:
                return ""
            taken = f" & ~{choice([_in_any_case(name, ()) for name in names])}" if names else ""
            key = self._rules.lexeme(rf'(/[^<>\s"\x27]+/{taken}) ">"')
            return self._rules.add(f"{key} {self._xml_value(self._others, follower)}")

        ending = self._rules.lexeme(_last(FUNCTION_END, CLOSE)) if self._is_loose else literal(FUNCTION_END)
        options = [] if self._required else [ending]
        if names or self._others is not False:
            options.append(f"{literal(PARAMETER)} {self._rules.members(len(names), self._required, member, other)}")
        return choice(options)

    def _xml_value(self, schema: Any, follower: str) -> str | None:
        """Return the rule for a value and the tags up to the next key. It is None if that cannot be exact."""
        rules, kinds = self._rules, kinds_of(schema, self._schema)
        if not self._is_loose:
            next_tag = literal("\n" + (FUNCTION_END if follower == "end" else PARAMETER))
        elif follower == "end":
            next_tag = f"{BLANKS} {rules.lexeme(_last(FUNCTION_END, CLOSE))}?"
        else:
            next_tag = f"{BLANKS} {literal(PARAMETER)}"
        closing = literal(f"\n{PARAMETER_END}")
        if kinds and "string" not in kinds:
            value = self._values.value(schema)
            if self._is_loose:
                closed = f"({BLANKS} {literal(PARAMETER_END)})~1..2 {next_tag}"
                return f"{BLANKS} {value} ({closed} | {next_tag.removesuffix('?')})"
            return f'"\\n" {value} {closing} {next_tag}'

        is_exact = self._is_strict and not self._is_loose
        texts = self._values.bare_texts(schema, is_exact) if kinds and kinds <= {"string", "null"} else None
        if texts is None and not self._is_loose:
            return None
        # Text and the tag after it are one lexeme, as the lexer cannot go back.
        if texts not in (None, ANY_TEXT) and not all(map(_is_short, branches(schema, self._schema))):
            return rules.shortest(f'"\\n" {texts} {closing}') + f" {next_tag}"
        if self._is_loose:
            return rules.lexeme(_loose_text(texts or ANY_TEXT, follower))
        return rules.lexeme(f'"\\n" {_value_text(texts or ANY_TEXT)} {closing}') + f" {next_tag}"


def _is_short(node: Schema) -> bool:
    """Return whether llguidance can leave tags out of a node's strings. With long counts it runs out of fuel."""
    has_bounds = node.keys() & {"minLength", "maxLength", "pattern"}
    return not has_bounds or node.get("maxLength", math.inf) <= _LONGEST_SHORT_TEXT


def _value_text(texts: str, after_closing: str = "") -> str:
    """Leave out of a pattern what would end the value."""
    return rf"({texts} & ~/(?s:.*({_ENDS_ANYWHERE}).*|(.*\n)?({_ENDS_ON_A_LINE}{after_closing}).*)/)"


def _last(*closers: str) -> str:
    """Return a lexeme's body for the end of a call. The token that completes it may run on."""
    return f"({choice(list(map(literal, closers)))} {ANY_TEXT})"


def _loose_text(texts: str, follower: str) -> str:
    """While an argument is due, a closing tag on its own line ends the value, so that the model must go on to that."""
    text, closed = _value_text(texts, "" if follower == "due" else r"\s*<"), f"{literal(PARAMETER_END)} {BLANK_TEXT}"
    if follower == "end":
        unclosed = f"{literal(FUNCTION_END)} {BLANK_TEXT} {_last(CLOSE)}?"
        own_line = f"({closed})~1..2 {_last(FUNCTION_END, CLOSE)}? | {unclosed}"
        inline = f"{closed} {_last(FUNCTION_END)} | {literal(FUNCTION_END)} {BLANK_TEXT} {_last(CLOSE)}"
    else:
        own_line, inline = f"({closed})~0..2 {literal(PARAMETER)}", f"{closed} {literal(PARAMETER)}"
    if texts == ANY_TEXT:
        unended = f" | {literal(CLOSE)} {BLANK_TEXT}" if follower == "end" else ""
        return f'{text} ("\\n" ({own_line}{unended}) | {inline})'
    # The parser drops a line break at each end, so only a value without any may lack those.
    one_line = f"({text} & /[^\\n]+/)"
    return f'("\\n" {text} | {one_line}) "\\n" ({own_line}) | "\\n"? {one_line} ({inline})'
