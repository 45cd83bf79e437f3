"""The bodies of /v1/chat/completions and /v1/completions."""

from __future__ import annotations

import dataclasses
import re
from typing import Any, Literal

from pydantic import AliasChoices, AliasPath, Field

from ..options import MOST_LOGPROBS
from .bodies import Body, Fields, Items, effort_variables, limit_of, stops_of
from .exchange import Ask, ReplyStart
from .messages import Messages, can_be_continued, is_agents, one_system_message, reply_start_of, text_of
from .refusals import RefusalError

_COMPLETION_TOKENS = 16  # the protocol's default
_MOST_N, _MOST_CHOICES = 128, 2048  # for a prompt, and for a request
_TOKEN_ID = re.compile(r"[0-9]{1,9}")


class _Function(Fields):
    name: str = ""
    arguments: Any = None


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

    def plain(self, earlier: Messages) -> dict[str, Any]:
        calls = [
            {"id": call.id, "type": "function", "function": call.function.model_dump()} for call in self.tool_calls
        ]
        extras = {"name": self.name, "tool_call_id": self.tool_call_id, "tool_calls": calls}
        extras["reasoning_content"] = self.reasoning_content or self.reasoning
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": text_of(self.content, f"messages.{len(earlier)}.content", is_agents(self.role, earlier)),
        } | {name: value for name, value in extras.items() if value}


class _NamedSchema(Fields):
    definition: dict[str, Any] = Field(alias="schema")


class _Format(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    bare_schema: dict[str, Any] | None = Field(default=None, alias="schema")  # llama-server's place for it

    def definition(self) -> dict[str, Any] | None:
        if self.type != "text" and self.bare_schema is not None and not self.json_schema:
            return self.bare_schema
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if not self.json_schema:
            raise RefusalError(400, "response_format.json_schema: Field required", "response_format.json_schema")
        return self.json_schema.definition


class _StreamOptions(Fields):
    include_usage: bool = False


class _OpenAIBody(Body):
    stop: str | Items[str] | None = None
    logit_bias: dict[str, float | bool] | Items[list[Any]] = {}
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _Format = _Format(type="text")
    json_schema: dict[str, Any] | None = None
    max_completion_tokens: int | None = Field(None, ge=-1)
    n: int = Field(1, ge=1, le=_MOST_N, validation_alias=AliasChoices("n", "n_cmpl"))
    n_probs: int = Field(0, ge=0, le=MOST_LOGPROBS)
    prompt_logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    ignore_eos: bool = False

    def keywords(self, variables: dict[str, Any] | None = None) -> dict[str, Any]:
        schema = self.response_format.definition()
        return super().keywords(variables) | {
            "max_tokens": limit_of(
                self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
            ),
            "stop": stops_of(self.stop, "stop"),
            "logit_bias": self._biases(),
            "json_schema": self.json_schema if schema is None else schema,
            "prompt_logprobs": self.prompt_logprobs,
        }

    def _ask(self, prompts: list[Any], keywords: dict[str, Any], start: ReplyStart | None = None) -> Ask:
        return Ask(prompts, keywords, self.stream, start, self.n, self.ignore_eos, self.prompt_logprobs is not None)

    def _biases(self) -> dict[int, Any]:
        """llama-server also takes a list of pairs, and false for a token that may not be drawn."""
        pairs = list(self.logit_bias.items()) if isinstance(self.logit_bias, dict) else self.logit_bias
        if not all(len(pair) == 2 and _TOKEN_ID.fullmatch(str(pair[0])) for pair in pairs):
            raise RefusalError(400, "the keys of logit_bias must be token ids", "logit_bias")
        return {int(token): -100 if bias is False else bias for token, bias in pairs}


class ChatBody(_OpenAIBody):
    messages: Items[_Message] = Field(min_length=1)
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = Field(
        None, validation_alias=AliasChoices("reasoning_effort", AliasPath("reasoning", "effort"))
    )
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    return_progress: bool = False  # llama-server's
    functions: Any = None
    audio: Any = None

    def ask(self) -> Ask:
        if self.functions or self.audio:
            param, remedy = ("functions", "use tools") if self.functions else ("audio", "ask for text")
            raise RefusalError(400, f"{param} is not supported; {remedy}", param)
        if self.top_logprobs and not self.logprobs:
            raise RefusalError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        messages: Messages = []
        for message in self.messages:
            messages.append(message.plain(messages))
        variables = effort_variables(self.reasoning_effort)
        if not (self.add_generation_prompt or self.continue_final_message):
            variables["add_generation_prompt"] = False
        keywords = self.keywords(variables) | {
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "logprobs": (self.top_logprobs or self.n_probs) if self.logprobs or self.n_probs else None,
        }
        if self.continue_final_message and not can_be_continued(messages):
            problem = "continue_final_message needs an assistant's message without calls, after at least one other"
            raise RefusalError(400, problem, "continue_final_message")
        start = reply_start_of(messages.pop()) if self.continue_final_message else None
        ask = self._ask([one_system_message(messages)], keywords, start)
        return dataclasses.replace(ask, reports_progress=self.return_progress and self.stream)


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
        keywords = self.keywords() | {"logprobs": (self.n_probs or None) if self.logprobs is None else self.logprobs}
        if self.echo and keywords["logprobs"] is not None:
            keywords["prompt_logprobs"] = keywords["logprobs"]
        if keywords["max_tokens"] is None and most_tokens is None:
            keywords["max_tokens"] = _COMPLETION_TOKENS
        return self._ask(self.prompts(), keywords)
