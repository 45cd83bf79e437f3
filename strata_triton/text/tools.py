"""The tools that a request offers, and the types of their arguments."""

from __future__ import annotations

import json
import re
import reprlib
from collections.abc import Mapping
from typing import Any

from ..support.errors import ArgumentError
from . import strict_json

Tool = Mapping[str, Any]
Schema = dict[str, Any]

NAME = re.compile(r'[^\s<>"\\]{1,256}')  # what every form of call can spell
_EXAMPLE = "{'type': 'function', 'function': {'name': ..., 'parameters': {...}}}"
_KINDS = {
    type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"
}  # fmt: skip
_PYTHONS = {"True": "true", "False": "false", "None": "null"}  # which some templates print, so models do too


def checked_tools(tools: Any) -> tuple[Tool, ...]:
    """Return the tools in OpenAI's form. A tool may also be given as its function alone."""
    if not isinstance(tools, list | tuple):
        raise ArgumentError(f"tools must be a list of {_EXAMPLE}, not {reprlib.repr(tools)}")
    found: dict[str, Tool] = {}
    for index, tool in enumerate(tools):
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or tool.get("type", "function") != "function":
            raise ArgumentError(f"tool {index} must be a function, given as {_EXAMPLE}")
        if not isinstance(name := function.get("name"), str) or not NAME.fullmatch(name):
            raise ArgumentError(f"tool {index} needs a name of up to 256 characters, without spaces, quotes, < or >")
        if name in found:
            raise ArgumentError(f"two tools are named {name!r}; rename one")
        if function.get("parameters") is not None:
            checked_schema(f"the parameters of tool {name!r}", function["parameters"])
        found[name] = {"type": "function", "function": function}
    return tuple(found.values())


def checked_schema(label: str, schema: Any) -> Schema:
    try:
        if not isinstance(schema, dict):
            raise ValueError(f"it is {reprlib.repr(schema)}")
        return dict(strict_json.checked(schema))
    except ValueError as error:
        raise ArgumentError(f"{label} must be a JSON schema, given as an object, but {error}") from None


def forced_tools(tools: tuple[Tool, ...], choice: Any) -> tuple[Tool, ...]:
    """Return the tools of which the reply must call one. There are none if it is free."""
    if choice in ("auto", "none"):
        return ()
    function = choice.get("function") if isinstance(choice, Mapping) else None
    if choice != "required" and not (isinstance(function, Mapping) and "name" in function):
        raise ArgumentError(
            "tool_choice must be 'auto', 'none', 'required' or {'type': 'function', 'function': {'name': ...}}, "
            f"not {reprlib.repr(choice)}"
        )
    if not (forced := tuple(tool for tool in tools if not function or tool["function"]["name"] == function["name"])):
        wanted = f"the tool {reprlib.repr(function['name'])}" if function else "a tool"
        raise ArgumentError(f"tool_choice asks for {wanted}, which is not offered; add it to tools")
    return forced


def parameters_of(tools: tuple[Tool, ...]) -> dict[str, Schema]:
    return {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}


def branches(schema: Any, root: Schema) -> list[Schema]:
    """A schema and all those that it refers to or is combined from."""
    found, waiting = {}, [schema]
    while waiting:
        if isinstance(node := waiting.pop(), dict) and id(node) not in found:
            found[id(node)] = node
            waiting += [part for key in ("anyOf", "oneOf", "allOf") for part in _listed(node.get(key))]
            waiting.append(_target(node.get("$ref"), root))
    return list(found.values())


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _target(reference: Any, root: Schema) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#/")):
        return None
    node: Any = root
    for key in reference.split("/")[1:]:
        node = node.get(key) if isinstance(node, dict) else None
    return node


def kinds_of(schema: Any, root: Schema) -> set[str]:
    """The JSON types that a schema allows. Empty if it names none."""
    kinds: set[str] = set()
    for node in branches(schema, root):
        values = [node["const"]] if "const" in node else _listed(node.get("enum"))
        kinds |= {kind for kind in _listed(node.get("type")) if isinstance(kind, str)}
        kinds |= {_KINDS.get(type(value), "array") for value in values}
    return kinds | ({"integer"} if "number" in kinds else set())


def typed(arguments: dict[str, Any], parameters: Schema, are_text: bool) -> dict[str, Any]:
    """Each argument in the type that its schema asks for. One that has no such reading is left for the tool to refuse.

    Arguments that `are_text` had no types of their own, so there a 3 is a number wherever one is allowed.
    """
    listed = [
        node["properties"] for node in branches(parameters, parameters) if isinstance(node.get("properties"), dict)
    ]

    def convert(name: str, value: Any) -> Any:
        kinds = kinds_of({"anyOf": [properties.get(name) for properties in listed]}, parameters)
        if not are_text and (not kinds or _KINDS[type(value)] in kinds):
            return value
        read = _read(value) if isinstance(value, str) else value
        if isinstance(read, float) and read.is_integer() and "integer" in kinds and "number" not in kinds:
            return int(read)
        if not isinstance(read, str) and (not kinds or _KINDS[type(read)] in kinds):
            return read
        return json.dumps(value) if "string" in kinds and isinstance(value, int | float) else value

    return {name: convert(name, value) for name, value in arguments.items()}


def _read(text: str) -> Any:
    try:
        value, rest = strict_json.first_value(_PYTHONS.get(bare := text.strip(), bare))
    except ValueError:
        return text
    return text if rest else value
