"""Chat messages as text, through the model's own template."""

from __future__ import annotations

import functools
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from ..modelfile.metadata import Metadata
from ..support.errors import ArgumentError, ModelFileError
from .calls import GRANITE_OPEN, form_of
from .renderer import Renderer
from .replies import THINK
from .tokenizer import Tokenizer
from .tools import Tool

_log = logging.getLogger(__name__)

Message = Mapping[str, Any]


class ChatTemplate:
    def __init__(self, metadata: Metadata, tokenizer: Tokenizer) -> None:
        self._source = source = metadata.text("tokenizer.chat_template", "")
        self._tokenizer, self._render = tokenizer, Renderer(source)
        named = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
        self._tokens = {name: "" if token is None else tokenizer.decode([token]) for name, token in named.items()}
        self.present, self.form = bool(source), form_of(source)
        self.may_think = "enable_thinking" in source and THINK in source

    def render(
        self,
        messages: Sequence[Message],
        arguments: Mapping[str, Any] | None = None,
        tools: Sequence[Tool] = (),
        parse_special: bool = True,
    ) -> str:
        """The conversation, ready for the assistant's next turn. `arguments` are further variables of the template.

        Without `parse_special`, the special tokens in all of these come out marked as text.
        """
        if not self.present:
            raise ModelFileError("the model has no chat template; pass the prompt as text")
        if arguments and "messages" in arguments:
            raise ArgumentError("chat_template_kwargs cannot hold 'messages'; pass those as the prompt")
        flattened = [_flatten(message, index) for index, message in enumerate(messages)]
        given = {**(arguments or {}), **({"tools": list(tools)} if tools and self._takes_tools else {})}
        if not parse_special:
            flattened, given = list(map(self._marked_message, flattened)), self._marked(given)
        if self.form == "granite" and "tool_calls" not in self._source:
            flattened = list(map(_with_granite_calls, flattened))
        variables = {"add_generation_prompt": True, **self._tokens, **given}
        try:
            return self._render(variables | {"messages": flattened})
        except ArgumentError:
            # Agents put reminders in later system messages, which Qwen's newer templates refuse.
            later = [entry | {"role": "user"} if entry["role"] == "system" else entry for entry in flattened[1:]]
            if later == flattened[1:]:
                raise
            return self._render(variables | {"messages": flattened[:1] + later})

    def close(self) -> None:
        self._render.close()

    @functools.cached_property
    def _takes_tools(self) -> bool:
        if not (takes := "tools" in self._source):
            _log.warning("the model's chat template has no place for tools; describe them in a system message")
        return takes

    def _marked_message(self, message: dict[str, Any]) -> dict[str, Any]:
        """Instructions and earlier replies keep tags such as <think>, which templates look for."""
        keeps_tags = message["role"] in ("system", "assistant")
        return self._marked(message) | {"content": self._tokenizer.as_text(message["content"], keeps_tags)}

    def _marked(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._marked(key): self._marked(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self._marked, value))
        return self._tokenizer.as_text(value) if isinstance(value, str) else value


def _flatten(message: Message, index: int) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ArgumentError(f"message {index} must be a dict with a 'role' and a 'content'")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    elif isinstance(content, list | tuple):
        content = "".join(_text_of(part, index) for part in content)
    elif not isinstance(content, str):
        raise ArgumentError(f"the content of message {index} must be a string or a list of text parts")
    return {**message, "content": content}


def _text_of(part: Any, index: int) -> str:
    if isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str):
        return str(part["text"])
    found = repr(part.get("type")) if isinstance(part, Mapping) else type(part).__name__
    raise ArgumentError(f"message {index} has a part of type {found}; give only {{'type': 'text', 'text': ...}} parts")


def _with_granite_calls(message: dict[str, Any]) -> dict[str, Any]:
    """Granite's template prints a message's content alone, so its calls go back in as the model wrote them."""
    if not message.get("tool_calls") or GRANITE_OPEN in message["content"]:
        return message
    try:
        functions = [call.get("function", call) for call in message["tool_calls"]]
        calls = [{"name": function["name"], "arguments": function.get("arguments", {})} for function in functions]
        return message | {"content": message["content"] + GRANITE_OPEN + json.dumps(calls, ensure_ascii=False)}
    except (AttributeError, KeyError, TypeError):
        raise ArgumentError("tool_calls must be a list of {'function': {'name': ..., 'arguments': {...}}}") from None
