"""Chat messages as text, through the model's own template."""

from __future__ import annotations

import functools
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..modelfile.metadata import Metadata
from ..support.errors import ArgumentError, ModelFileError
from .calls import GRANITE_OPEN, form_of
from .history import Message, plain_message
from .renderer import Renderer
from .thinking import THINK
from .tokenizer import Tokenizer
from .tools import Tool

_log = logging.getLogger(__name__)

_GO_ON = {"role": "user", "content": "Continue."}


class ChatTemplate:
    """The file's template, or one that replaces it."""

    def __init__(self, metadata: Metadata, tokenizer: Tokenizer, replacement: str | None = None) -> None:
        self.source = source = metadata.text("tokenizer.chat_template", "") if replacement is None else replacement
        self._tokenizer, self._render = tokenizer, Renderer(source)
        named = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
        self.tokens = {name: "" if token is None else tokenizer.decode([token]) for name, token in named.items()}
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
            raise ModelFileError("the model has no chat template; pass the prompt as text, or load with chat_template")
        if arguments and "messages" in arguments:
            raise ArgumentError("chat_template_kwargs cannot hold 'messages'; pass those as the prompt")
        flattened = [plain_message(message, index) for index, message in enumerate(messages)]
        given = {**(arguments or {}), **({"tools": list(tools)} if tools and self._takes_tools else {})}
        if not parse_special:
            flattened, given = list(map(self._marked_message, flattened)), self._marked(given)
        if self.form == "granite" and "tool_calls" not in self.source:
            flattened = list(map(_with_granite_calls, flattened))
        variables = {"add_generation_prompt": True, **self.tokens, **given}
        refusals = []
        for attempt in _repairs(flattened):
            try:
                return self._render(variables | {"messages": attempt})
            except ArgumentError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def close(self) -> None:
        self._render.close()

    @functools.cached_property
    def _takes_tools(self) -> bool:
        if not (takes := "tools" in self.source):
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


def _repairs(messages: list[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    """Yield the messages, and then the changes to try if the template refuses them, as Qwen's newer ones may."""
    yield messages
    # Agents put reminders in later system messages.
    later = [entry | {"role": "user"} if entry["role"] == "system" else entry for entry in messages[1:]]
    if later != messages[1:]:
        yield (messages := messages[:1] + later)
    # An agent that has shortened its history may be left without a user's turn.
    if all(entry["role"] != "user" or entry["content"].lstrip().startswith("<tool_response>") for entry in messages):
        first = int(messages[0]["role"] == "system")
        yield [*messages[:first], _GO_ON, *messages[first:]]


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
