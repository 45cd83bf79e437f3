"""Chat messages as text, through the model's own template in Jinja's sandbox."""

from __future__ import annotations

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2.ext import loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

from ..errors import ArgumentError, StrataError
from ..modelfile.metadata import Metadata
from .tokenizer import Tokenizer

Message = Mapping[str, Any]


def _refuse(reason: str) -> NoReturn:
    raise ArgumentError(f"the model's chat template refuses these messages: {reason}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _Sandbox(ImmutableSandboxedEnvironment):
    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"it reaches for the forbidden attribute {attribute!r}")


class ChatTemplate:
    def __init__(self, metadata: Metadata, tokenizer: Tokenizer) -> None:
        self._error = metadata.error
        self._source = metadata.text("tokenizer.chat_template", "")
        named = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
        self._tokens = {name: "" if token is None else tokenizer.decode([token]) for name, token in named.items()}

    @property
    def present(self) -> bool:
        return bool(self._source)

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])
        sandbox.filters["tojson"] = _to_json
        sandbox.globals["raise_exception"] = _refuse
        sandbox.globals["strftime_now"] = lambda layout: datetime.datetime.now().strftime(layout)
        return sandbox.from_string(self._source)

    def render(self, messages: Sequence[Message], arguments: Mapping[str, Any] | None = None) -> str:
        """The conversation, ready for the assistant's next turn. `arguments` are further variables of the template."""
        if not self.present:
            raise self._error("it has no chat template; pass the prompt as text")
        if arguments and "messages" in arguments:
            raise ArgumentError("chat_template_kwargs cannot hold 'messages'; pass those as the prompt")
        flattened = [_flatten(message, index) for index, message in enumerate(messages)]
        try:
            return self._template.render(
                {"messages": flattened, "add_generation_prompt": True, **self._tokens, **(arguments or {})}
            )
        except StrataError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise self._error(f"its chat template failed ({error}); check the messages, or pass text") from error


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
