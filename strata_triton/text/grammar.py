"""What a reply must look like, as a grammar in llguidance's dialect of Lark."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from .calls import CLOSE, GRANITE_OPEN, OPEN, Form
from .tokenizer import Tokenizer
from .tools import NAME, Schema, Tool, branches, kinds_of

# Fixed spacing, as the templates print it: given the choice, a model may write blanks for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NOTES = {"description", "title", "default", "examples", "$schema", "$comment", "deprecated"}
_DEFINITIONS = ("$defs", "definitions")
_XML_OBJECT = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *_NOTES}
_XML_STRING = {"type", "enum", "const", "minLength", "maxLength", *_NOTES}
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_NO_TAGS = r"~/(?s:.*)(<\/parameter>|<parameter=|<\/function>)(?s:.*)/"
_VALUE_END = "\n</parameter>\n"


def _text(literal: str) -> str:
    return json.dumps(literal, ensure_ascii=False)


class Grammar:
    def __init__(self, tokenizer: Tokenizer, form: Form) -> None:
        self._tokenizer, self._form = tokenizer, form
        self._rules: list[str] = []

    def lark(self, schema: Schema | None, tools: Sequence[Tool], many: bool, after_thinking: bool) -> str:
        """JSON that follows the schema, or else calls to the tools: one, or `many`."""
        choices = [] if schema is None else [self._json(schema, lenient=False)]
        if tools:
            call = self._rule(" | ".join(self._call(tool["function"]) for tool in tools))
            if self._form == "granite":
                more = f'(", " {call})*' * many
                choices.append(f'{self._tag(GRANITE_OPEN)} "[" {call} {more} "]"')
            else:
                block = self._rule(f'{self._tag(OPEN)} "\\n" {call} "\\n" {self._tag(CLOSE)}')
                choices.append(block + f' ("\\n" {block})*' * many)
        gap = '"\\n\\n"? ' * after_thinking
        return "\n".join([f"start: {gap}({' | '.join(choices)})", *self._rules])

    def _rule(self, body: str, prefix: str = "rule") -> str:
        name = f"{prefix}_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def _tag(self, tag: str) -> str:
        token = self._tokenizer.special.get(tag)
        return _text(tag) if token is None else f"<[{token}]>"

    def _json(self, schema: Schema, lenient: bool) -> str:
        """If `lenient`, keywords that cannot be enforced are passed over."""
        options = _SPACING | {"lenient": lenient, "coerce_one_of": lenient}
        return self._rule("%json " + json.dumps(schema | {"x-guidance": options}, ensure_ascii=False))

    def _call(self, function: Tool) -> str:
        name, lenient = function["name"], not function.get("strict")
        schema = (function.get("parameters") or {"properties": {}}) | {"type": "object"}
        properties, required = schema.get("properties"), schema.get("required", [])
        names = list(properties) if isinstance(properties, dict) and schema.keys() <= _XML_OBJECT else None
        if names is not None and isinstance(required, list) and all(key in names for key in required):
            schema = {"additionalProperties": False} | schema  # no tool wants arguments that it does not list
            if self._form == "xml" and (parameters := self._xml_parameters(schema, lenient)) is not None:
                return " ".join([_text(f"<function={name}>\n"), *parameters, _text("</function>")])
        opening = f'{{"name": {_text(name)}, "arguments": '
        return f'{_text(opening)} {self._json(schema, lenient)} "}}"'

    def _xml_parameters(self, schema: Schema, lenient: bool) -> list[str] | None:
        """None if bare text cannot hold to the schema. The call is then written as JSON, which parses as well."""
        if schema["additionalProperties"] or _OTHER_REFERENCE.search(json.dumps(schema)):
            return None
        rules = []
        for name, property_schema in schema["properties"].items():
            if not (
                NAME.fullmatch(name)
                and isinstance(property_schema, dict)
                and (kinds := kinds_of(property_schema, schema))
            ):
                return None
            if "string" not in kinds:
                shared = {key: schema[key] for key in _DEFINITIONS if key in schema}
                value = f"{self._json(property_schema | shared, lenient)} {_text(_VALUE_END)}"
            elif kinds <= {"string", "null"} and (texts := _bare_texts(property_schema, schema)):
                value = self._rule(f"({texts}) {_text(_VALUE_END)}", "TEXT")  # one lexeme, as the lexer cannot go back
            else:
                return None
            opening = _text(f"<parameter={name}>\n")
            rules.append(f"({opening} {value})" + "?" * (name not in schema.get("required", [])))
        return rules


def _bare_texts(schema: Schema, root: Schema) -> str | None:
    """The pattern of a string, or perhaps null, without its quotes."""
    patterns: list[str] = []
    for node in branches(schema, root):
        if (keys := node.keys() - _NOTES) in ({"anyOf"}, {"$ref"}):
            continue
        values: Any = [node["const"]] if "const" in node else node.get("enum")
        least, most = node.get("minLength", 0), node.get("maxLength", "")
        if not keys <= _XML_STRING or type(least) is not int or not (most == "" or type(most) is int):
            return None
        if isinstance(values, list) and not keys & {"minLength", "maxLength"}:
            patterns += [_text("null" if value is None else value) for value in values]
        elif values is None:
            kinds = kinds_of(node, root)
            patterns += [f"(/(?s:.{{{least},{most}}})/ & {_NO_TAGS})"] * ("string" in kinds)
            patterns += ['"null"'] * ("null" in kinds)
        else:
            return None
    return " | ".join(patterns)
