"""Replies in OpenAI's two forms."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Iterator
from typing import Any

from ..api import Chunk, Completion, Stats
from ..text.calls import ToolCall
from ..text.tokenizer import Tokenizer
from .exchange import Ask, event, new_id
from .refusals import RefusalError


class _Writer:
    keep_alive = ": keep-alive\n\n"

    def __init__(self, prefix: str, kind: str, model: str, tokenizer: Tokenizer, ask: Ask, with_usage: bool) -> None:
        self._head = {"id": new_id(prefix), "object": kind, "created": int(time.time()), "model": model}
        self._tokenizer, self._ask, self._with_usage = tokenizer, ask, with_usage
        self._choices, self._stats = range(len(ask.prompts) * ask.n), dict[int, Stats]()  # of those that have ended

    def _usage(self) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        firsts = [self._stats[index] for index in self._choices[:: self._ask.n]]
        prompt, completion = (
            sum(s.prompt_tokens for s in firsts),
            sum(s.completion_tokens for s in self._stats.values()),
        )
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(stats.cached_tokens for stats in firsts)},
        }

    def _whole(self, choices: list[dict[str, Any]], completions: list[Completion]) -> dict[str, Any]:
        self._stats = {index: completion.stats for index, completion in enumerate(completions)}
        numbered = [{"index": index, **choice} for index, choice in enumerate(choices)]
        return self._head | {"choices": numbered, "usage": self._usage()}

    def _event(self, index: int, choice: dict[str, Any]) -> str:
        choices = [{"index": index, "logprobs": None, "finish_reason": None, **choice}]
        return event(self._head | {"choices": choices} | ({"usage": None} if self._with_usage else {}))

    def _closing(self, index: int, stats: Stats) -> Iterator[str]:
        """End a choice, and the stream if that was the last."""
        self._stats[index] = stats
        if len(self._stats) < len(self._choices):
            return
        if self._with_usage:
            yield event(self._head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def failure(self, refusal: RefusalError) -> str:
        return event(refusal.body(for_anthropic=False))


class ChatWriter(_Writer):
    def __init__(self, model: str, tokenizer: Tokenizer, ask: Ask, with_usage: bool) -> None:
        super().__init__("chatcmpl-", "chat.completion" + ".chunk" * ask.streams, model, tokenizer, ask, with_usage)
        self._calls = [0 for _ in self._choices]

    def whole(self, completions: list[Completion]) -> dict[str, Any]:
        return self._whole(list(map(self._choice, self._choices, completions)), completions)

    def _choice(self, index: int, completion: Completion) -> dict[str, Any]:
        calls = [self._call(index, call) for call in completion.tool_calls]
        message: dict[str, Any] = {"role": "assistant", "content": completion.content or (None if calls else "")}
        message |= {"reasoning_content": completion.reasoning} if completion.reasoning else {}
        message |= {"tool_calls": calls} if calls else {}
        return {
            "message": message,
            "logprobs": self._logprobs(completion),
            "finish_reason": self._reason(index, completion),
        }

    def opening(self, prompt_tokens: int) -> Iterable[str]:
        return [self._event(index, {"delta": {"role": "assistant", "content": ""}}) for index in self._choices]

    def events(self, index: int, chunk: Chunk) -> Iterator[str]:
        calls = [{"index": self._calls[index], **self._call(index, call)} for call in chunk.tool_calls]
        parts = {"reasoning_content": chunk.reasoning, "content": chunk.content, "tool_calls": calls}
        if (delta := {name: part for name, part in parts.items() if part}) or chunk.logprobs:
            yield self._event(index, {"delta": delta, "logprobs": self._logprobs(chunk)})
        if chunk.stats:
            yield self._event(index, {"delta": {}, "finish_reason": self._reason(index, chunk)})
            yield from self._closing(index, chunk.stats)

    def _call(self, index: int, call: ToolCall) -> dict[str, Any]:
        self._calls[index] += 1
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        return {"id": new_id("call_"), "type": "function", "function": function}

    def _reason(self, index: int, last: Chunk | Completion) -> str | None:
        return "tool_calls" if self._calls[index] and last.finish_reason == "stop" else last.finish_reason

    def _logprobs(self, part: Chunk | Completion) -> dict[str, Any] | None:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            data = self._tokenizer.bytes_of(token)
            return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

        content = [
            entry(scored.token, scored.logprob) | {"top_logprobs": [entry(*pair) for pair in scored.best.items()]}
            for scored in part.logprobs
        ]
        return {"content": content} if content else None


class TextWriter(_Writer):
    def __init__(self, model: str, tokenizer: Tokenizer, ask: Ask, with_usage: bool, echo: bool) -> None:
        super().__init__("cmpl-", "text_completion", model, tokenizer, ask, with_usage)
        self._echoes, self._offsets = echo, [0 for _ in self._choices]

    def _echo(self, index: int) -> str:
        if not self._echoes:
            return ""
        prompt: Any = self._ask.prompts[index // self._ask.n]
        return prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)

    def whole(self, completions: list[Completion]) -> dict[str, Any]:
        choices = [self._choice(i, whole) | {"text": self._echo(i) + whole.text} for i, whole in enumerate(completions)]
        return self._whole(choices, completions)

    def opening(self, prompt_tokens: int) -> Iterable[str]:
        return [self._event(index, {"text": self._echo(index)}) for index in self._choices if self._echoes]

    def events(self, index: int, chunk: Chunk) -> Iterator[str]:
        if chunk.text or chunk.logprobs or chunk.stats:
            yield self._event(index, self._choice(index, chunk))
        if chunk.stats:
            yield from self._closing(index, chunk.stats)

    def _choice(self, index: int, part: Chunk | Completion) -> dict[str, Any]:
        offsets = []
        for scored in part.logprobs:
            offsets.append(self._offsets[index])
            self._offsets[index] += sum(
                byte & 0xC0 != 0x80 for byte in self._tokenizer.bytes_of(scored.token)
            )  # characters
        logprobs = {
            "tokens": [self._spelling(scored.token) for scored in part.logprobs],
            "token_logprobs": [scored.logprob for scored in part.logprobs],
            "top_logprobs": [
                {self._spelling(t): value for t, value in scored.best.items()} for scored in part.logprobs
            ],
            "text_offset": offsets,
        }
        return {"text": part.text, "logprobs": logprobs if offsets else None, "finish_reason": part.finish_reason}

    def _spelling(self, token: int) -> str:
        """Parts of characters must differ too, since they are keys."""
        data = self._tokenizer.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
