"""The bodies of /v1/chat/completions and /v1/completions."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from ..options import MOST_LOGPROBS
from ..text import strict_json
from .bodies import Body, Fields, Items, effort_variables, one_system_message, stops_of, text_of
from .exchange import Ask
from .refusals import RefusalError

_COMPLETION_TOKENS = 16  # the protocol's default
_MOST_N, _MOST_CHOICES = 128, 2048  # for a prompt, and for a request


class _Function(Fields):
    name: str
    arguments: str | dict[str, Any] = {}

    def plain(self) -> dict[str, Any]:
        """Templates want the arguments as an object."""
        try:
            arguments = self.arguments
            arguments = strict_json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
        except ValueError:
            arguments = None
        if not isinstance(arguments, dict):
            raise RefusalError(
                400, f"the arguments of the call to {self.name[:50]!r} must be a JSON object", "messages"
            )
        return {"name": self.name, "arguments": arguments}


class _Call(Fields):
    id: str = ""
    function: _Function


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[_Call] = []
    tool_call_id: str | None = None

    def plain(self, index: int) -> dict[str, Any]:
        content = "" if self.content is None and self.role == "assistant" else self.content
        calls = [{"id": call.id, "type": "function", "function": call.function.plain()} for call in self.tool_calls]
        extras = {"name": self.name, "tool_call_id": self.tool_call_id, "tool_calls": calls}
        extras["reasoning_content"] = self.reasoning_content or self.reasoning
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": text_of(content, f"messages.{index}.content"),
        } | {name: value for name, value in extras.items() if value}


class _NamedSchema(Fields):
    definition: dict[str, Any] = Field(alias="schema")


class _Format(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    def definition(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if not self.json_schema:
            raise RefusalError(400, "response_format.json_schema: Field required", "response_format.json_schema")
        return self.json_schema.definition


class _StreamOptions(Fields):
    include_usage: bool = False


class _OpenAIBody(Body):
    stop: str | Items[str] | None = None
    logit_bias: dict[str, float] = {}
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _Format = _Format(type="text")
    max_completion_tokens: int | None = Field(None, ge=0)
    n: int = Field(1, ge=1, le=_MOST_N)

    def keywords(self) -> dict[str, Any]:
        if not all(token.isascii() and token.isdecimal() and len(token) < 10 for token in self.logit_bias):
            raise RefusalError(400, "the keys of logit_bias must be token ids", "logit_bias")
        return super().keywords() | {
            "max_tokens": self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            "stop": stops_of(self.stop, "stop"),
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "json_schema": self.response_format.definition(),
        }


class ChatBody(_OpenAIBody):
    messages: Items[_Message] = Field(min_length=1)
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    functions: Any = None
    audio: Any = None

    def ask(self) -> Ask:
        if self.functions or self.audio:
            param, remedy = ("functions", "use tools") if self.functions else ("audio", "ask for text")
            raise RefusalError(400, f"{param} is not supported; {remedy}", param)
        if self.top_logprobs and not self.logprobs:
            raise RefusalError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        messages = one_system_message([message.plain(index) for index, message in enumerate(self.messages)])
        keywords = self.keywords() | {
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "chat_template_kwargs": effort_variables(self.reasoning_effort) | self.chat_template_kwargs,
        }
        return Ask([messages], keywords, self.stream, n=self.n)


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})


class TextBody(_OpenAIBody):
    prompt: Any
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    echo: bool = False
    suffix: str = ""
    best_of: int | None = None

    def prompts(self) -> list[str | list[int]]:
        prompts = [self.prompt] if _is_prompt(self.prompt) else self.prompt
        if not (isinstance(prompts, list) and all(map(_is_prompt, prompts))):
            raise RefusalError(400, "prompt must be a text, a list of token ids, or a list of either", "prompt")
        if (choices := len(prompts) * self.n) > _MOST_CHOICES:
            message = f"this asks for {choices} choices, but the most are {_MOST_CHOICES}; send several requests"
            raise RefusalError(400, message, "prompt")
        return prompts

    def ask(self, most_tokens: int | None) -> Ask:
        if self.best_of not in (None, self.n):
            raise RefusalError(400, "best_of must equal n; leave it out", "best_of")
        if self.suffix:
            raise RefusalError(400, "suffix is not supported; put the model's fill-in tokens in the prompt", "suffix")
        if self.echo and self.logprobs is not None:
            raise RefusalError(400, "logprobs of the prompt are not supported; leave out echo or logprobs", "echo")
        keywords = self.keywords() | {"logprobs": self.logprobs}
        if keywords["max_tokens"] is None and most_tokens is None:
            keywords["max_tokens"] = _COMPLETION_TOKENS
        return Ask(self.prompts(), keywords, self.stream, n=self.n)
