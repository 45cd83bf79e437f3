"""Messages as templates expect them. Whatever an agent's own loop has put into them is kept or replaced by a note."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any

from ..support.errors import ArgumentError
from . import strict_json
from .literals import json_text, value_of

Message = Mapping[str, Any]
Messages = list[dict[str, Any]]  # as `plain_message` makes them

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_PICTURE_TYPES = ("image", "image_url", "input_image")
_DEEPEST = 4  # blocks within blocks


def text_of_part(part: Any, depth: int = 0) -> str | None:
    """Return the text of a part of a message, in any protocol's form. It is None if the part is not text."""
    if not isinstance(part, Mapping) or depth > _DEEPEST:
        return None
    kind, source = part.get("type"), part.get("source")
    text = part.get("text") if kind in _TEXT_TYPES else part.get("refusal") if kind == "refusal" else None
    if kind == "tool_reference" and isinstance(name := part.get("tool_name"), str):
        text = f"[The tool {name} is available.]"
    elif kind == "document" and isinstance(source, Mapping) and source.get("type") in ("text", "content"):
        text = _titled(part.get("title"), source.get("data", source.get("content")), depth)
    elif kind == "search_result":
        text = _titled(f"{part.get('title')} ({source})", part.get("content"), depth)
    return text if isinstance(text, str) else None


def _titled(title: Any, content: Any, depth: int) -> str:
    return (f"{title}\n" if title else "") + text_of_result(content, depth + 1)


def text_of_result(content: Any, depth: int = 0) -> str:
    """Return what a tool has given as text, with a note in place of each part that has none."""
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in content if isinstance(content, list | tuple) else [content]:
        if (text := part if isinstance(part, str) else text_of_part(part, depth)) is not None:
            texts.append(text)
        elif isinstance(part, Mapping) and isinstance(kind := part.get("type"), str):
            what = "An image" if kind in _PICTURE_TYPES else f"A block of type {reprlib.repr(kind)}"
            texts.append(f"[{what} was left out here, since the model reads text only.]")
        else:
            texts.append(_data_as_text(part))
    return "\n".join(texts)


def _data_as_text(value: Any) -> str:
    try:
        return json_text(value)
    except (TypeError, ValueError):
        return str(value)


def arguments_of(given: Any) -> Any:
    """Return an earlier call's arguments as an object. The model is shown those that are none under one key."""
    if isinstance(given, Mapping):
        return given
    text = given if isinstance(given, str) else "" if given is None else _data_as_text(given)
    try:
        arguments = strict_json.loads(text.strip() or "{}")
    except ValueError:
        arguments = value_of(text)
    return arguments if isinstance(arguments, dict) else {"invalid_json": text}


def plain_message(message: Message, index: int) -> dict[str, Any]:
    """Return a message whose content is a string, and whose calls have objects as their arguments."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ArgumentError(f"message {index} must be a dict with a 'role' and a 'content'")
    content, calls = message.get("content"), message.get("tool_calls")
    if message["role"] == "tool":
        content = strict_json.without_halves(text_of_result(content))
    elif content is None and calls:
        content = ""
    elif isinstance(content, list | tuple):
        content = "\n".join(_text_of(part, index) for part in content)
    elif not isinstance(content, str):
        raise ArgumentError(f"the content of message {index} must be a string or a list of text parts")
    plain = {**message, "content": content}
    if isinstance(calls, list | tuple):
        plain["tool_calls"] = list(map(_plain_call, calls))
    return plain


def _plain_call(call: Any) -> Any:
    if isinstance(call, Mapping) and isinstance(function := call.get("function"), Mapping):
        return {**call, "function": {**function, "arguments": arguments_of(function.get("arguments"))}}
    return call


def _text_of(part: Any, index: int) -> str:
    if (text := text_of_part(part)) is not None:
        return text
    found = repr(part.get("type")) if isinstance(part, Mapping) else type(part).__name__
    raise ArgumentError(f"message {index} has a part of type {found}; give only {{'type': 'text', 'text': ...}} parts")


def functions_of(message: Message) -> list[dict[str, Any]]:
    """Return the name and the arguments of each of a message's calls."""
    try:
        functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
        if not all(isinstance(each["name"], str) for each in functions):
            raise TypeError
        return [{"name": each["name"], "arguments": arguments_of(each.get("arguments"))} for each in functions]
    except (AttributeError, KeyError, TypeError):
        raise ArgumentError("tool_calls must be a list of {'function': {'name': ..., 'arguments': {...}}}") from None


def with_one_system(messages: Messages) -> Messages:
    """Make each system message after the first a user's. Agents put reminders in those."""
    return messages[:1] + [entry | {"role": "user"} if entry["role"] == "system" else entry for entry in messages[1:]]


def paired(messages: Messages) -> Messages:
    """Give each call an id of its own, and each result the id and the name of its call.

    A result that follows no call becomes a user's message, since templates refuse or drop it.
    """
    history: Messages = []
    calls: list[tuple[Any, dict[str, Any]]] = []  # of the latest turn, with the ids that they came with
    answered: set[str] = set()
    for index, message in enumerate(messages):
        if message["role"] != "tool":
            calls = []
            for number, function in enumerate(functions_of(message)):
                call: dict[str, Any] = {"id": f"call_{index}_{number}", "type": "function", "function": function}
                calls.append((message["tool_calls"][number].get("id"), call))
            others = {key: value for key, value in message.items() if key != "tool_calls"}
            history.append(others | ({"tool_calls": [call for _, call in calls]} if calls else {}))
        elif calls:
            named = [call for given, call in calls if given == message.get("tool_call_id")]
            fitting = named or [call for _, call in calls]
            call = next((call for call in fitting if call["id"] not in answered), fitting[-1])
            answered.add(call["id"])
            history.append(message | {"tool_call_id": call["id"], "name": call["function"]["name"]})
        else:
            history.append({"role": "user", "content": message["content"]})
    return history
