"""Rules for a call to one tool, from which each format builds its own."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ..support.errors import ArgumentError
from .calls import ARGUMENT_KEYS
from .enforceable import Spacing, json_rule, reduced
from .schemas import Schema, branches, kinds_of, properties_of
from .tools import NAME, Tool, meant_name
from .value_grammar import (
    ANY_TEXT,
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


def in_any_case(name: str, names: Collection[str]) -> str:
    """Return a lexeme's body for the spellings of a name that the parser knows it by."""
    if not name.isascii() or sum(other.lower() == name.lower() for other in names) > 1:
        return literal(name)
    return "/" + "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else f"\\x{ord(c):02x}" for c in name) + "/"


class CallRules:
    """Exact rules allow what a template would print. Loose ones leave the model the slips that the parser reads."""

    def __init__(self, rules: Rules, function: Tool, names: Collection[str], is_loose: bool) -> None:
        """`names` are those of all the tools."""
        self.rules, self.name, self.names, self.is_loose = rules, function["name"], names, is_loose
        is_strict = bool(function.get("strict"))
        parameters = (function.get("parameters") or {"properties": {}}) | {"type": "object"}
        schema, dropped = reduced(parameters, is_strict)
        if dropped and is_strict:
            message = f"the strict tool {self.name!r} cannot be enforced because of {dropped[0]}"
            if not is_loose:
                raise ArgumentError(f"{message}; remove or correct that, or leave out 'strict'")
            _log.warning("%s, which is passed over", message)
        self.keeps_formats = is_strict and not is_loose  # even where that takes JSON's strings
        self._properties = properties_of(schema)
        self._others = other_members(schema, "properties" in schema or bool(self._properties))
        self._members, self._required = listed_members(self._properties, schema.get("required"))
        self.is_plain = constraints_of(schema) <= _PLAIN_OBJECT  # it only lists properties
        self.schema = schema | {"type": "object"}
        self.values = Values(rules, self.schema, is_loose)

    @property
    def spellings(self) -> str:
        """A lexeme's body for the tool's name."""
        if not self.is_loose:
            return literal(self.name)
        prefix = "" if meant_name(f"functions.{self.name}", self.names) else '"functions."?'
        return f"{prefix} {in_any_case(self.name, self.names)}"

    def json_arguments(self, spacing: Spacing = "optional", sorts_keys: bool = False) -> str:
        """Return the rule for the arguments as a JSON object. The `spacing` and the order are for exact rules."""
        if self.is_loose:
            return self.object(self.values, self._typed)
        schema = self.schema
        if self.is_plain:
            properties = dict(self._members) | self._properties
            properties = dict(sorted(properties.items())) if sorts_keys else properties
            schema = schema | {"properties": properties, "additionalProperties": self._others}
        return self.rules.add(json_rule(schema, spacing))

    def object(self, values: Values, value: Callable[[Any], str]) -> str:
        """Return the rule for the arguments in any order, as these `values` spell an object."""
        required = [key for key, _ in self._members[: self._required]]
        return values.object(self._properties, required, self._others, value)

    def _typed(self, schema: Any) -> str:
        """An argument may be a number in quotes, or a string without them, since the parser converts those."""
        value, kinds = self.values.value(schema), kinds_of(schema, self.schema)
        if kinds and kinds <= _SCALARS:
            return f'({value} | "\\"" {value} "\\"")'
        if kinds == {"string"} and (texts := self.values.bare_texts(schema, is_exact=True)):
            return choice([value, self.rules.lexeme(f"{texts} & /0|[1-9][0-9]{{0,17}}/")])
        return value

    def exact_json(self) -> str:
        """Return the rule for an object with the name and the arguments."""
        opening = f'{{"name": {literal(self.name)}, "arguments": '
        return f'{literal(opening)} {self.json_arguments("fixed")} "}}"'

    def loose_json(self, argument_keys: Sequence[str] = ARGUMENT_KEYS) -> str:
        """Return the rule for such an object without its last brace."""

        def member(keys: Sequence[str], value: str) -> str:
            key = choice([literal(quote + key + quote) for key in keys for quote in "\"'"])
            return self.rules.add(f'{key} {BLANKS} ":" {BLANKS} {value} {BLANKS}')

        spellings = self.spellings
        name = member(["name"], self.rules.lexeme(f'"\\"" {spellings} "\\"" | "\'" {spellings} "\'"'))
        arguments = member(argument_keys, self.json_arguments())
        further = f'("," {BLANKS} {arguments}){"" if self._required else "?"}'
        return f'"{{" {BLANKS} ({name} {further} | {arguments} "," {BLANKS} {name})'

    @property
    def suits_tags(self) -> bool:
        """Whether arguments that stand bare between tags can be held exactly to the schema."""
        if not self.is_plain or self._others is not False:
            return False
        return all(NAME.fullmatch(key) and (self.is_json(node) or self.bare_texts(node)) for key, node in self._members)

    def is_json(self, schema: Any) -> bool:
        """Return whether a value between tags can only be JSON, and never bare text."""
        kinds = kinds_of(schema, self.schema)
        return bool(kinds) and "string" not in kinds

    def bare_texts(self, schema: Any) -> str | None:
        """Return the pattern of a string between tags. It is None if no pattern says all that the schema does."""
        kinds = kinds_of(schema, self.schema)
        return self.values.bare_texts(schema, self.keeps_formats) if kinds and kinds <= {"string", "null"} else None

    def has_long_counts(self, schema: Any) -> bool:
        """Return whether llguidance would run out of fuel if it had to leave tags out of a value's strings."""
        if self.bare_texts(schema) in (None, ANY_TEXT):
            return False
        return not all(map(_is_short, branches(schema, self.schema)))

    def tagged_arguments(self, opening: str, ending: str, member: Callable[[str, Any, str], str]) -> str:
        """Return the rule for arguments in any order after the first one's `opening`, or for the `ending` alone.

        `member` writes one from its key's lexeme and its schema, with the tag of what follows it: an argument that
        is "due", a "further" one, or the "end".
        """
        names = [name for name, _ in self._members]

        def listed(index: int, follower: str) -> str:
            name, schema = self._members[index]
            key = in_any_case(name, names) if self.is_loose else literal(name)
            return self.rules.add(member(key, schema, follower))

        def other(follower: str) -> str:
            if self._others is False:
                return ""
            taken = f" & ~{choice([in_any_case(name, ()) for name in names])}" if names else ""
            return self.rules.add(member(rf'(/[^<>\s"\x27]+/{taken})', self._others, follower))

        options = [] if self._required else [ending]
        if names or self._others is not False:
            options.append(f"{opening} {self.rules.members(len(names), self._required, listed, other)}")
        return choice(options)


def _is_short(node: Schema) -> bool:
    has_bounds = node.keys() & {"minLength", "maxLength", "pattern"}
    return not has_bounds or node.get("maxLength", math.inf) <= _LONGEST_SHORT_TEXT
