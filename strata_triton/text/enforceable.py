"""Reduce a JSON schema to what llguidance can enforce, and say what had to go."""

from __future__ import annotations

import json
from typing import Any, Literal, NamedTuple

from .schemas import COMBINATORS, Schema, target_of

Spacing = Literal["fixed", "optional", "free"]

# Given the choice, a model may write blanks for ever. Templates print one after a comma or a colon, or none.
_SPACINGS: dict[Spacing, Schema] = {
    "fixed": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
    "optional": {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"},
    "free": {"whitespace_pattern": r"[ \t\n]{1,64}"},
}
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalItems", "additionalProperties", *COMBINATORS)
_LOWER, _UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
_LARGEST = 10**18  # llguidance overflows on the bounds of an int64


class Reduced(NamedTuple):
    schema: Schema
    dropped: list[str]  # such as "'pattern' at properties.to"


def json_rule(schema: Schema, spacing: Spacing = "fixed", coerces: bool = True) -> str:
    """Return the body of a Lark rule for JSON that follows a schema. One that `coerces` reads oneOf as anyOf."""
    options = _SPACINGS[spacing] | {"coerce_one_of": coerces}
    return "%json " + json.dumps(schema | {"x-guidance": options}, ensure_ascii=False)


def compiles(rule: str) -> bool:
    import llguidance

    return not llguidance.LLMatcher.validate_grammar_with_warnings(f"start: {rule}")[0]


def enforced_whole(schema: Schema) -> Reduced:
    """Return a schema for a whole reply. One that compiles stays as it is, so its `$ref`s may lead to an `$id`."""
    return Reduced(schema, []) if compiles(json_rule(schema, coerces=False)) else reduced(schema, strict=True)


def reduced(schema: Schema, strict: bool) -> Reduced:
    """Return a schema that compiles. Unless it is `strict`, a oneOf whose choices overlap is no loss."""
    return _Reducer(schema, strict).reduce()


class _Reducer:
    def __init__(self, root: Schema, strict: bool) -> None:
        self._root, self._strict, self._dropped = root, strict, list[str]()

    def _compiles(self, schema: Schema) -> bool:
        return compiles(json_rule(schema, coerces=not self._strict))

    def reduce(self) -> Reduced:
        """Keywords that fail only together are rare, and cost the combinations of the whole schema."""
        for step in (self._as_meant, self._without_faults, self._without_combinations):
            self._root = self._mapped(self._root, step, ())
            if self._compiles(self._root):
                return Reduced(self._root, self._dropped)
        return Reduced({}, [*self._dropped, "the schema as a whole"])

    def _mapped(self, node: Any, step: Any, path: tuple[str, ...]) -> Any:
        """Apply a step to each schema within a node, the innermost first."""
        if isinstance(node, list):
            return [self._mapped(item, step, (*path, str(index))) for index, item in enumerate(node)]
        if not isinstance(node, dict):
            return node
        inner = {key: self._mapped(node[key], step, (*path, key)) for key in _NESTED if key in node}
        for key in _BY_NAME:
            if isinstance(named := node.get(key), dict):
                inner[key] = {name: self._mapped(item, step, (*path, key, name)) for name, item in named.items()}
        return step(node | inner, path)

    def _as_meant(self, node: Schema, path: tuple[str, ...]) -> Schema:
        """Make the changes that let no invalid value through."""
        node = {key: value for key, value in node.items() if key not in ("$id", "$schema", "x-guidance")}
        for keys, sign in ((_LOWER, -1), (_UPPER, 1)):
            for key in keys:
                if isinstance(bound := node.get(key), int | float) and sign * bound > _LARGEST:
                    node[key] = sign * _LARGEST
        if node.get("uniqueItems") is False:
            del node["uniqueItems"]
        if "format" in node and not self._compiles({"type": "string", "format": node["format"]}):
            del node["format"]  # to JSON Schema, an unknown format is a note
        return node

    def _without_faults(self, node: Schema, path: tuple[str, ...]) -> Schema:
        """Keep each keyword that compiles beside those before it."""
        if "$ref" in node and not isinstance(target_of(node["$ref"], self._root), dict | bool):
            node = self._without(node, ["$ref"], path)
        if self._compiles(_unlinked(node)):
            return node
        kept: Schema = {}
        for key in sorted(node, key=lambda key: key != "type"):
            if self._compiles(_unlinked(kept | {key: node[key]})):
                kept[key] = node[key]
        return self._without(node, [key for key in node if key not in kept], path)

    def _without_combinations(self, node: Schema, path: tuple[str, ...]) -> Schema:
        return self._without(node, [key for key in (*COMBINATORS, "$ref") if key in node], path)

    def _without(self, node: Schema, keys: list[str], path: tuple[str, ...]) -> Schema:
        self._dropped += [f"{key!r} at {'.'.join(path)}" if path else repr(key) for key in keys]
        return {key: value for key, value in node.items() if key not in keys}


def _unlinked(node: Any) -> Any:
    """Return a schema that can be compiled apart from its root."""
    if isinstance(node, dict):
        return {key: _unlinked(value) for key, value in node.items() if not (key == "$ref" and isinstance(value, str))}
    return list(map(_unlinked, node)) if isinstance(node, list) else node
