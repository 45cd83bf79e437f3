"""Chat messages as text, through the model's own template."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..modelfile.metadata import Metadata
from ..support.errors import ArgumentError, ModelFileError
from .efforts import fitted
from .formats import format_of
from .history import Message, Messages, plain_message, with_one_system
from .renderer import Renderer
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
        self.present, self.format = bool(source), format_of(source)
        self._defaults: dict[str, Any] = {"add_generation_prompt": True, **self.tokens}
        self._taken_efforts: dict[str, bool] = {}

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
        given, shown = fitted(arguments or {}, self.source, self._takes_effort), list(map(self.format.shown, tools))
        if not parse_special:
            flattened = list(map(self._marked_message, flattened))
            given, shown = self._marked(given), self._marked(shown)
        if shown and self._takes_tools:
            given["tools"], shown = shown, []
        flattened = self.format.history(flattened, shown)
        variables = self._defaults | given
        refusals = []
        for attempt in _repairs(flattened):
            try:
                prompt = self._render(variables | {"messages": attempt})
                return self.format.mended(prompt, bool(variables["add_generation_prompt"]))
            except ArgumentError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def reply_start(self, thought: str, answer: str) -> str:
        """Return the start of a reply as the model would have written it. Special tokens in it are marked as text."""
        as_text = functools.partial(self._tokenizer.as_text, keep_tags=True)
        return self.format.framing.begun(as_text(thought), as_text(answer))

    def close(self) -> None:
        self._render.close()

    @functools.cached_property
    def _takes_tools(self) -> bool:
        if not (takes := "tools" in self.source) and not self.format.describes_tools:
            _log.warning("the model's chat template has no place for tools; describe them in a system message")
        return takes

    def _takes_effort(self, effort: str) -> bool:
        """Templates list their efforts in too many ways to read, so each is tried once."""
        if effort not in self._taken_efforts:
            try:
                self._render(self._defaults | {"messages": [_GO_ON], "reasoning_effort": effort})
                self._taken_efforts[effort] = effort in self.format.efforts
            except ArgumentError:
                self._taken_efforts[effort] = False
        return self._taken_efforts[effort]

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


def _repairs(messages: Messages) -> Iterator[Messages]:
    """Yield the messages, and then the changes to try if the template refuses them, as Qwen's newer ones may."""
    yield messages
    if (changed := with_one_system(messages)) != messages:
        yield (messages := changed)
    # An agent that has shortened its history may be left without a user's turn.
    if all(entry["role"] != "user" or entry["content"].lstrip().startswith("<tool_response>") for entry in messages):
        first = int(messages[0]["role"] == "system")
        yield [*messages[:first], _GO_ON, *messages[first:]]
