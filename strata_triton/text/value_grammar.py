"""Rules for a tool's arguments and their values, in llguidance's dialect of Lark."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .enforceable import compiles, json_rule
from .literals import json_text
from .schemas import KINDS, Schema, branches, listed, target_of, values_of

BLANKS, BLANK_TEXT = "blanks", r"/[ \t\n]{1,64}/?"  # a rule and its text: bounded, or a model could go on for ever
ANY_TEXT = "/(?s:.*)/"
MOST_KEYS = 64  # that a rule's parameter has bits for

_STRING_KEYS = {"minLength", "maxLength", "pattern", "format"}
_OBJECT_KEYS = {"properties", "required", "additionalProperties"}
_ARRAY_KEYS = {"items", "minItems", "maxItems"}
_OTHER_KEYS = {"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "prefixItems", "patternProperties"}
_CONSTRAINTS = _STRING_KEYS | _OBJECT_KEYS | _ARRAY_KEYS | _OTHER_KEYS | {"minProperties", "maxProperties"}
_CONSTRAINTS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_ANY_STRING = r"""/"([^"\\]|\\(?s:.))*"/ | /'([^'\\]|\\(?s:.))*'/"""
_TAG = re.compile("(<[^<>]*>)")

literal = json_text  # Lark spells a string as JSON does


def constraints_of(node: Schema) -> set[str]:
    return node.keys() & _CONSTRAINTS


def choice(options: Sequence[str]) -> str:
    return f"({' | '.join(options)})"


class Rules:
    """The rules of one grammar. Equal ones share a name."""

    def __init__(self, control: Mapping[str, int]) -> None:
        """`control` has the tokens that cannot be matched as text."""
        self._control, self._bodies = control, {BLANKS: BLANK_TEXT}
        self._names: dict[str, str] = {}

    def new_name(self, prefix: str = "rule") -> str:
        name = f"{prefix}_{len(self._bodies)}"
        self._bodies[name] = ""
        return name

    def define(self, name: str, body: str) -> str:
        self._bodies[name] = body
        return name

    def add(self, body: str, prefix: str = "rule") -> str:
        if prefix + body not in self._names:
            self._names[prefix + body] = self.define(self.new_name(prefix), body)
        return self._names[prefix + body]

    def lexeme(self, body: str) -> str:
        return self.add(body, "TEXT")

    def shortest(self, body: str) -> str:
        """Return a rule for a lexeme that ends as soon as it can."""
        if f"lazy{body}" not in self._names:
            self._names[f"lazy{body}"] = name = self.new_name()
            self._bodies[f"{name}[lazy]"] = body
        return self._names[f"lazy{body}"]

    def is_control(self, tag: str) -> bool:
        return tag in self._control

    def text(self, text: str) -> str:
        """Return a rule's body for a format's own text, whose tags may be control tokens. It is empty for no text."""
        parts = []
        for is_control, group in itertools.groupby(filter(None, _TAG.split(text)), self.is_control):
            run = list(group)
            parts += [f"<[{self._control[tag]}]>" for tag in run] if is_control else [literal("".join(run))]
        return " ".join(parts)

    def until(self, texts: str, tag: str) -> str:
        """Return a rule's body for text of a pattern, and the tag that ends it."""
        if self.is_control(tag):
            return f"{self.lexeme(texts)} {self.text(tag)}"
        return self.shortest(f"{texts} {literal(tag)}")  # one lexeme, as the lexer cannot go back

    def members(self, count: int, required: int, member: Callable[[int, str], str], other: Callable[[str], str]) -> str:
        """Return a rule for one member or more, in any order and each once. The first are `required`.

        `member` writes one with what comes after it: a member that is "due", a "further" one, or the "end".
        `other` does so for members that are not listed, if there may be any.
        """
        name = self.new_name()
        if count > MOST_KEYS:
            options = [f"{member(index, 'further')} {name} | {member(index, 'end')}" for index in range(count)]
            return self.define(name, " | ".join(options))
        has_required, options = f"is_ones([0:{required}])" if required else "true", []
        last_other = other("end")
        has_more = "true" if last_other else f"bit_count_lt([0:{count}], {count - 1})"
        for index in range(count):
            is_new, going_on = f"bit_clear({index})", f"{name}::set_bit({index})"
            may_end = f"bit_count_eq([0:{required}], {required - 1})" if index < required else has_required
            options.append(f"{member(index, 'end')} %if and({is_new}, {may_end})")
            options.append(f"{member(index, 'further')} {going_on} %if and(and({is_new}, {may_end}), {has_more})")
            if required > (index < required):
                options.append(f"{member(index, 'due')} {going_on} %if and({is_new}, not({may_end}))")
        if last_other:
            options += [f"{last_other} %if {has_required}", f"{other('further')} {name}::_"]
        self._bodies[f"{name}::_"] = " | ".join(options)
        return f"{name}::0x0"

    def lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for name, body in self._bodies.items() if body)])


def string_pattern(node: Schema) -> str | None:
    """Return the pattern of a string's text, without its format. It is None if llguidance cannot read it so."""
    from llguidance import regex_to_lark

    patterns = []
    if "minLength" in node or "maxLength" in node:
        patterns.append(f"/(?s:.{{{int(node.get('minLength', 0))},{node.get('maxLength', '')}}})/")
    if (pattern := node.get("pattern")) is not None:
        has_start, has_end = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith(r"\$")
        inner = regex_to_lark(pattern[has_start : len(pattern) - has_end], "dw")
        patterns.append(f"/{'' if has_start else '(?s:.*)'}(?:{inner}){'' if has_end else '(?s:.*)'}/")
    whole = f"({' & '.join(patterns)})" if patterns else ANY_TEXT
    return whole if whole == ANY_TEXT or compiles(f"TEXT\nTEXT: {whole}") else None


def listed_members(properties: dict[str, Any], required: Any) -> tuple[list[tuple[str, Any]], int]:
    """Return an object's properties with the required ones first, and the number of those."""
    first = {name: properties.get(name, {}) for name in listed(required)}
    return [(name, schema) for name, schema in (first | properties).items() if schema is not False], len(first)


def other_members(node: Schema, has_properties: bool) -> Any:
    """Return the schema of the properties that an object does not list. If it lists some, it wants no others."""
    return {} if "patternProperties" in node else node.get("additionalProperties", not has_properties)


class Values:
    """Rules for the values in one tool's schema, which must be enforceable."""

    def __init__(self, rules: Rules, root: Schema, is_loose: bool) -> None:
        """Loose rules allow what the parser reads: any order of keys, any spacing, and Python's literals."""
        self._rules, self._root, self._is_loose = rules, root, is_loose
        self._made: dict[str, str] = {}

    def value(self, node: Any) -> str:
        node = node if isinstance(node, dict) else {}
        if not self._is_loose:
            return self._json(node)
        key = json.dumps({key: node[key] for key in sorted(constraints_of(node))})
        if key not in self._made:
            self._made[key] = name = self._rules.new_name()  # first, since a schema may refer to itself
            self._rules.define(name, self._loose(node))
        return self._made[key]

    def _json(self, node: Schema) -> str:
        if '"$ref"' in json.dumps(node) and node is not self._root:
            node = _moved(node, "#/$defs/root") | {"$defs": {"root": _moved(self._root, "#/$defs/root")}}
        if not compiles(json_rule(node)):  # no value fits it, as with an empty enum, which its object alone may hide
            node = {}
        return self._rules.add(json_rule(node, "free" if self._is_loose else "fixed"))

    def _loose(self, node: Schema) -> str:
        keys = constraints_of(node)
        if keys == {"$ref"}:
            return self.value(target_of(node["$ref"], self._root))
        if keys in ({"anyOf"}, {"oneOf"}) or (keys == {"allOf"} and len(node["allOf"]) == 1):
            return choice([self.value(part) for part in node[keys.pop()] if part is not False])
        if not isinstance(kind := node.get("type"), str) and not keys & (_OTHER_KEYS - {"type"}):
            return choice([self.value(node | {"type": one}) for one in kind or KINDS.values()])
        if kind == "object" and keys <= _OBJECT_KEYS | {"type"}:
            properties = node.get("properties", {})
            return self.object(properties, node.get("required"), other_members(node, bool(properties)), self.value)
        if kind == "array" and keys <= _ARRAY_KEYS | {"type"} and isinstance(node.get("items", {}), dict):
            return self._array(node)
        return self._scalar(node)

    def _scalar(self, node: Schema) -> str:
        """Return a loose rule for a value that is not taken apart any further."""
        keys, kind = constraints_of(node), node.get("type")
        if kind == "string" and keys == {"type"}:
            return self._rules.lexeme(_ANY_STRING)
        options = [self._json(node)]
        words = [True, False] if kind == "boolean" else [None] if kind == "null" else []
        options += [literal(repr(value)) for value in values_of(node) or words if isinstance(value, str | bool | None)]
        if kind == "string" and keys <= _STRING_KEYS - {"format"} | {"type"} and (pattern := string_pattern(node)):
            options.append(self._rules.lexeme(rf""" "'" ({pattern} & /[^'\\]*/) "'" """))
        return choice(options)

    def _array(self, node: Schema) -> str:
        least, most = int(node.get("minItems", 0)), node.get("maxItems")
        if most == 0:
            return f'"[" {BLANKS} "]"'
        item = f"{self.value(node.get('items'))} {BLANKS}"
        further = self._rules.add(f'"," {BLANKS} {item}')
        times = f"{{{max(least - 1, 0)},{'' if most is None else int(most) - 1}}}"
        items = item if most == 1 else f"{item} {further}{times}"
        return f'"[" {BLANKS} ({items} ("," {BLANKS})?){"" if least else "?"} "]"'

    def object(self, properties: dict[str, Any], required: Any, others: Any, value: Callable[[Any], str]) -> str:
        """Return a loose rule for an object. `value` makes the rule for a property's schema."""
        members, required_count = listed_members(properties, required)
        comma = f'"," {BLANKS}'

        def written(key: str, schema: Any, follower: str) -> str:
            ending = f'({comma})? "}}"' if follower == "end" else comma
            return self._rules.add(f'{key} {BLANKS} ":" {BLANKS} {value(schema)} {BLANKS} {ending}')

        def member(index: int, follower: str) -> str:
            name, schema = members[index]
            return written(self._key(name), schema, follower)

        def other(follower: str) -> str:
            return "" if others is False else written(self._other_key([name for name, _ in members]), others, follower)

        options = [] if required_count else ['"}"']
        if members or others is not False:
            options.append(self._rules.members(len(members), required_count, member, other))
        return f'"{{" {BLANKS} {choice(options)}'

    def _key(self, name: str) -> str:
        return choice([literal(literal(name)), literal(repr(name))])

    def _other_key(self, taken: Sequence[str]) -> str:
        spellings = [literal(spelled) for name in taken for spelled in (literal(name), repr(name))]
        return self._rules.lexeme(f"({_ANY_STRING}) & ~{choice(spellings)}" if taken else _ANY_STRING)

    def bare_texts(self, schema: Any, is_exact: bool) -> str | None:
        """Return the pattern of a string, or perhaps null, without its quotes. It is None if there is no such pattern.

        Unless it `is_exact`, it passes over a format.
        """
        patterns: list[str] = []
        for node in branches(schema, self._root):
            keys, kinds = constraints_of(node), listed(node.get("type"))
            if keys in ({"anyOf"}, {"oneOf"}, {"$ref"}) or (keys == {"allOf"} and len(node["allOf"]) == 1):
                continue
            if keys & (_OTHER_KEYS - {"type", "enum", "const"}) or (is_exact and "format" in keys):
                return None
            if (pattern := string_pattern(node)) is None:
                return None
            values = values_of(node) or [None] * ("null" in kinds)
            if texts := [literal(value) for value in values if isinstance(value, str)]:
                patterns.append(f"({choice(texts)} & {pattern})")
            elif "string" in kinds and not values_of(node):
                patterns.append(pattern)
            if None in values:
                patterns += ['"null"', '"None"'] if self._is_loose else ['"null"']
        return ANY_TEXT if ANY_TEXT in patterns else choice(patterns) if patterns else None


def _moved(node: Any, root: str) -> Any:
    """Return a schema whose references lead to a root that has moved."""
    if isinstance(node, dict):
        return {
            key: root + value[1:] if key == "$ref" and isinstance(value, str) else _moved(value, root)
            for key, value in node.items()
        }
    return [_moved(item, root) for item in node] if isinstance(node, list) else node
