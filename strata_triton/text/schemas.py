"""What a JSON schema says about a value's type and an object's properties."""

from __future__ import annotations

from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

KINDS = {
    type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"
}  # fmt: skip
COMBINATORS = ("anyOf", "oneOf", "allOf")


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def target_of(reference: Any, root: Schema) -> Any:
    """Return what a `$ref` points to, or None if that is not within the root."""
    if not (isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))):
        return None
    node: Any = root
    for key in unquote(reference).split("/")[1:]:
        node = {str(index): item for index, item in enumerate(node)} if isinstance(node, list) else node
        node = node.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Return a schema and all those that it refers to or is combined from."""
    found, waiting = {}, [schema]
    while waiting:
        if isinstance(node := waiting.pop(), dict) and id(node) not in found:
            found[id(node)] = node
            waiting += [part for key in COMBINATORS for part in listed(node.get(key))]
            waiting.append(target_of(node.get("$ref"), root))
    return list(found.values())


def values_of(node: Schema) -> list[Any]:
    """Return the values that a node lists, if it does."""
    return [node["const"]] if "const" in node else listed(node.get("enum"))


def kinds_of(schema: Any, root: Schema) -> set[str]:
    """Return the JSON types that a schema allows. There are none if it names none."""
    kinds: set[str] = set()
    for node in branches(schema, root):
        kinds |= {kind for kind in listed(node.get("type")) if kind in KINDS.values()}
        kinds |= {KINDS.get(type(value), "array") for value in values_of(node)}
    return kinds | ({"integer"} if "number" in kinds else set())


def properties_of(root: Schema) -> dict[str, Any]:
    """Return the schema of each property that an object lists, in any of its branches."""
    found: dict[str, list[Any]] = {}
    for node in branches(root, root):
        for name, schema in node["properties"].items() if isinstance(node.get("properties"), dict) else ():
            found.setdefault(name, []).append(schema)
    return {name: schemas[0] if len(schemas) == 1 else {"anyOf": schemas} for name, schemas in found.items()}
