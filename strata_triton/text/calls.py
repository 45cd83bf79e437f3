"""A tool call: its deltas, and its arguments as JSON in the types that the tool asks for."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from .literals import json_text, value_of
from .schemas import KINDS, Schema, kinds_of, properties_of
from .tools import meant_name

ARGUMENT_KEYS = ("arguments", "parameters")


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


class Delta(NamedTuple):
    """A piece of a reply. A call is its `name`, the pieces of its `arguments`, and then its `end` if it is whole."""

    kind: Literal["reasoning", "content", "name", "arguments", "end"]
    text: str = ""
    call: ToolCall | None = None  # at its end


class OpenCall:
    """Writes a call's deltas while it is being read. The whole call is made from these, so the two always agree."""

    def __init__(self, name: str, parameters: Schema, deltas: list[Delta]) -> None:
        self._name, self._parameters, self._deltas = name, parameters, deltas
        self._properties, self._pieces = properties_of(parameters), list[str]()
        deltas.append(Delta("name", name))

    def lists(self, key: str) -> bool:
        return meant_name(key, self._properties) is not None

    def write(self, piece: str) -> None:
        self._pieces.append(piece)
        self._deltas.append(Delta("arguments", piece))

    def write_key(self, key: str) -> set[str]:
        """Begin an argument, and return the types that it may have."""
        key = meant_name(key, self._properties) or key
        self.write(f"{', ' if self._pieces else '{'}{json_text(key)}: ")
        return kinds_of(self._properties.get(key), self._parameters)

    def end(self) -> None:
        self.write("}" if self._pieces else "{}")
        self._deltas.append(Delta("end", call=ToolCall(self._name, json.loads("".join(self._pieces)))))


def typed(value: Any, kinds: set[str], is_text: bool = False) -> Any:
    """Return an argument in one of these types. One that has no such reading is left for the tool to refuse.

    An argument that `is_text` had no type of its own, so there a 3 is a number wherever one is allowed.
    """
    if not is_text and (not kinds or KINDS[type(value)] in kinds):
        return value
    read = value_of(value) if isinstance(value, str) else value
    if isinstance(read, float) and read.is_integer() and "integer" in kinds and "number" not in kinds:
        return int(read)
    if isinstance(read, str):
        return value
    if not kinds or KINDS[type(read)] in kinds:
        return read
    return json_text(value) if "string" in kinds and isinstance(value, int | float) else value
