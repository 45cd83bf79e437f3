"""The tools that a request offers, and the choice among them."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from ..support.errors import ArgumentError
from . import strict_json
from .schemas import Schema

Tool = Mapping[str, Any]

NAME = re.compile(r'[^\s<>"\\]{1,256}')  # what every form of call can spell
_EXAMPLE = "{'type': 'function', 'function': {'name': ..., 'parameters': {...}}}"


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


def chosen_tools(tools: tuple[Tool, ...], choice: Any) -> tuple[tuple[Tool, ...], bool]:
    """Return the tools that the reply may call, and whether it must call one."""
    mode, wanted = choice, None
    if isinstance(choice, Mapping) and isinstance(allowed := choice.get("allowed_tools"), Mapping):
        mode, wanted = allowed.get("mode", "auto"), allowed.get("tools")
    elif isinstance(choice, Mapping):
        mode, wanted = "required", [choice]
    names = [_name_in(entry) for entry in wanted] if isinstance(wanted, list) else []
    if mode not in ("auto", "none", "required") or None in names:
        raise ArgumentError(
            "tool_choice must be 'auto', 'none', 'required', {'type': 'function', 'function': {'name': ...}} or "
            f"{{'type': 'allowed_tools', 'allowed_tools': {{'mode': ..., 'tools': [...]}}}}, not {reprlib.repr(choice)}"
        )
    offered = parameters_of(tools)
    if missing := [name for name in names if name not in offered]:
        name = reprlib.repr(missing[0])
        raise ArgumentError(f"tool_choice asks for the tool {name}, which is not offered; add it to tools")
    chosen = tuple(tool for tool in tools if mode != "none" and (wanted is None or tool["function"]["name"] in names))
    if mode == "required" and not chosen:
        raise ArgumentError("tool_choice asks for a tool, which is not offered; add it to tools")
    return chosen, mode == "required"


def _name_in(entry: Any) -> str | None:
    function = entry.get("function") if isinstance(entry, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    return name if isinstance(name, str) else None


def parameters_of(tools: tuple[Tool, ...]) -> dict[str, Schema]:
    return {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}


def meant_name(written: str, names: Collection[str]) -> str | None:
    """Return the name that a model means: the same, or the only one that differs in letter case alone."""
    if written in names:
        return written
    alike = [name for name in names if name.lower() == written.lower()]
    return alike[0] if len(alike) == 1 else None
