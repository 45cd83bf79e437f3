"""The three forms in which models write a tool call."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from . import strict_json
from .tools import Schema, typed

Form = Literal["json", "xml", "granite"]

OPEN, CLOSE, GRANITE_OPEN = "<tool_call>", "</tool_call>", "<|tool_call|>"
_FUNCTION = re.compile(r"<function=([^>\n]*)>\s*")
_PARAMETER = re.compile(r"<parameter=([^>\n]*)>")
_PARAMETER_END = re.compile(r"</parameter>\s*(?=<parameter=|</function>)")
_FUNCTION_END = "</function>"


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


class UnfinishedError(ValueError):
    """The text ends inside a value."""


def form_of(template: str) -> Form:
    return "xml" if "<function=" in template else "granite" if GRANITE_OPEN in template else "json"


def parse_calls(text: str, parameters: dict[str, Schema]) -> tuple[list[ToolCall], str]:
    """The calls that follow an opening tag, and the text after them. Raises ValueError if there are none."""
    is_xml = (text := text.lstrip()).startswith("<")
    found, rest = _xml_call(text) if is_xml else _json_calls(text)
    if not found or not all(isinstance(name, str) and name in parameters for name, _ in found):
        raise ValueError("no such tool")
    return [ToolCall(name, typed(arguments, parameters[name], is_xml)) for name, arguments in found], rest


def _json_calls(text: str) -> tuple[list[tuple[Any, dict[str, Any]]], str]:
    try:
        value, rest = strict_json.first_value(text)
    except json.JSONDecodeError as error:
        raise (UnfinishedError if error.msg.startswith("Unterminated string") else ValueError)(error.msg) from None
    found = []
    for call in value if isinstance(value, list) else [value]:
        if not isinstance(call, dict):
            raise ValueError("a call is an object")
        arguments = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
        if not isinstance(arguments := strict_json.loads(arguments) if isinstance(arguments, str) else arguments, dict):
            raise ValueError("arguments are an object")
        found.append((call.get("name"), arguments))
    return found, rest


def _xml_call(text: str) -> tuple[list[tuple[Any, dict[str, Any]]], str]:
    if not (function := _FUNCTION.match(text)):
        raise ValueError("no function")
    arguments, at = {}, function.end()
    while parameter := _PARAMETER.match(text, at):
        if not (end := _PARAMETER_END.search(text, parameter.end())):
            raise (ValueError if text.rstrip().endswith(_FUNCTION_END) else UnfinishedError)("a parameter is open")
        value = text[parameter.end() : end.start()]
        if "\n<parameter=" in value:
            raise ValueError("a parameter runs into the next")
        arguments[parameter[1].strip()], at = value.removeprefix("\n").removesuffix("\n"), end.end()
    if not text.startswith(_FUNCTION_END, at):
        raise ValueError("the function is open")
    return [(function[1].strip(), strict_json.checked(arguments))], text[at + len(_FUNCTION_END) :]
