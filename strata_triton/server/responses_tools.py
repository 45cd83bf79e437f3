"""The tools of /v1/responses, as the plain functions that a model is offered."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

from .bodies import Fields, Items, checked

INPUT = "input"  # the one argument of a custom tool


class _Format(Fields):
    syntax: str = ""
    definition: str = ""


class _Tool(Fields):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: _Format = _Format()
    tools: Items[dict[str, Any]] = []  # of a namespace


class Origin(NamedTuple):
    """How the client knows a tool."""

    name: str
    namespace: str | None
    is_custom: bool


class Toolset:
    """A tool in a namespace goes by its own name if no other has that. Tools that a server would run are left out."""

    def __init__(self, given: list[dict[str, Any]]) -> None:
        found = _flattened(given, "tools", None)
        uses = Counter(origin.name for origin, _ in found)
        self.origins: dict[str, Origin] = {}  # by the name that the model sees
        self.functions: list[dict[str, Any]] = []
        for origin, tool in found:
            name = f"{origin.namespace}.{origin.name}" if origin.namespace and uses[origin.name] > 1 else origin.name
            self.origins[name] = origin
            self.functions.append({"type": "function", "function": {"name": name, **_function(tool, origin)}})

    def name_of(self, name: Any, namespace: Any) -> Any:
        """Return the name that the model knows a tool by."""
        return f"{namespace}.{name}" if namespace and f"{namespace}.{name}" in self.origins else name

    def choice(self, given: Any) -> Any:
        """Return a `tool_choice` in the library's form. A tool that was left out cannot be forced."""
        if not isinstance(given, dict):
            return "auto" if given == "required" and not self.functions else given
        if given.get("type") != "allowed_tools":
            return next(iter(self._named([given])), "auto")
        named = self._named(given["tools"]) if isinstance(given.get("tools"), list) else []
        return {"allowed_tools": {"mode": given.get("mode", "auto") if named else "auto", "tools": named}}

    def _named(self, entries: list[Any]) -> list[dict[str, Any]]:
        names = []
        for entry in entries:
            kind = entry.get("type") if isinstance(entry, dict) else None
            if kind in ("function", "custom"):
                names.append(self.name_of(entry.get("name"), entry.get("namespace")))
            elif kind == "namespace":
                names += [name for name, origin in self.origins.items() if origin.namespace == entry.get("name")]
        return [{"function": {"name": name}} for name in names]


def _flattened(given: list[dict[str, Any]], where: str, namespace: str | None) -> list[tuple[Origin, _Tool]]:
    found = []
    for index, entry in enumerate(given):
        kind = entry.get("type", "function")
        if kind in ("function", "custom"):
            tool = checked(_Tool, entry, f"{where}.{index}")
            found.append((Origin(tool.name, namespace, kind == "custom"), tool))
        elif kind == "namespace":
            group = checked(_Tool, entry, f"{where}.{index}")
            found += _flattened(group.tools, f"{where}.{index}.tools", group.name)
    return found


def _function(tool: _Tool, origin: Origin) -> dict[str, Any]:
    parameters = tool.parameters
    if origin.is_custom:
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        if tool.format.definition:
            text["description"] += f" It must follow this {tool.format.syntax} grammar:\n{tool.format.definition}"
        parameters = {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
    fields = {"description": tool.description, "parameters": parameters, "strict": tool.strict}
    return {name: value for name, value in fields.items() if value}
