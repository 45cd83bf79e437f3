"""Gemma's values: JSON with bare keys, and with strings that stand unescaped between two of a token."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from ..call_grammar import CallRules
from ..enforceable import compiles, json_rule
from ..literals import QUOTES, LiteralReader
from ..scanner import BEFORE_TAG, Scan
from ..schemas import Schema, values_of
from ..value_grammar import MOST_KEYS, Rules, Values, choice, constraints_of, literal, string_pattern

QUOTE = '<|"|>'

_BARE_KEY = r"""[^\s:,{}\[\]<>"']"""
_STRUCTURE = {"$ref", "anyOf", "oneOf", "allOf"}


class GemmaLiterals(LiteralReader):
    """It reads JSON's strings too, in which a value is written if Gemma's own cannot be held to its schema."""

    quotes = (QUOTE, *QUOTES)
    bare_key = re.compile(r"[^:,{}<\n]*")

    def _string(self, quote: str, emit: Callable[[str], object]) -> Scan[None]:
        if quote != QUOTE:
            yield from super()._string(quote, emit)
            return
        while True:
            yield from self._scanner.span(BEFORE_TAG, emit)
            if (yield from self._scanner.takes(QUOTE)):
                return
            emit((yield from self._scanner.expect("<")))


def gemma_arguments(call: CallRules) -> str:
    values = _GemmaValues(call.rules, call.schema, call.keeps_formats)
    if call.is_loose or (call.is_plain and len(call.schema.get("properties", ())) <= MOST_KEYS):
        return call.object(values, values.value)
    return call.json_arguments()


class _GemmaValues(Values):
    def __init__(self, rules: Rules, root: Schema, keeps_formats: bool) -> None:
        super().__init__(rules, root, is_loose=True)
        self._keeps_formats = keeps_formats

    def _quoted(self, texts: str) -> str:
        return f"{self._rules.text(QUOTE)} {self._rules.until(texts, QUOTE)}"

    def _key(self, name: str) -> str:
        return literal(name) if re.fullmatch(f"{_BARE_KEY}+( {_BARE_KEY}+)*", name) else self._quoted(literal(name))

    def _other_key(self, taken: Sequence[str]) -> str:
        others = f" & ~{choice(list(map(literal, taken)))}" if taken else ""
        return self._rules.lexeme(f"/{_BARE_KEY}+( {_BARE_KEY}+)*/{others}")

    def _scalar(self, node: Schema) -> str:
        keys = constraints_of(node)
        if keys & _STRUCTURE or (self._keeps_formats and "format" in keys):
            return self._json(node)
        if not (values := values_of(node)):
            pattern = string_pattern(node) if node.get("type") == "string" else None
            return self._quoted(pattern) if pattern else self._json(node)
        options, others = [], []
        for value in values:
            if not self._allows(node, value):
                continue
            if isinstance(value, str):
                options.append(self._quoted(literal(value)))
            else:
                others.append(value)
        if others or not options:
            options.append(self._json({"enum": others}))
        return choice(options)

    def _allows(self, node: Schema, value: object) -> bool:
        """Return whether one of a node's listed values also meets its other keywords."""
        rest = {key: node[key] for key in constraints_of(node) - {"enum", "const", "format"}}
        if not rest or (rest == {"type": "string"} and isinstance(value, str)):
            return True
        return compiles(json_rule(rest | {"const": value}))
