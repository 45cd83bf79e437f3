"""Replies in OpenAI's two forms."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Iterator
from typing import Any

from ..api import Chunk, Completion, Stats
from ..text.calls import ToolCall
from ..text.tokenizer import Tokenizer
from .exchange import event, new_id
from .refusals import RefusalError


def _usage(stats: Stats) -> dict[str, Any]:
    return {
        "prompt_tokens": stats.prompt_tokens,
        "completion_tokens": stats.completion_tokens,
        "total_tokens": stats.prompt_tokens + stats.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": stats.cached_tokens},
    }


class _Writer:
    keep_alive = ": keep-alive\n\n"

    def __init__(self, prefix: str, kind: str, model: str, tokenizer: Tokenizer, with_usage: bool) -> None:
        self._head = {"id": new_id(prefix), "object": kind, "created": int(time.time()), "model": model}
        self._tokenizer, self._with_usage = tokenizer, with_usage

    def _whole(self, choice: dict[str, Any], stats: Stats) -> dict[str, Any]:
        return self._head | {"choices": [{"index": 0, **choice}], "usage": _usage(stats)}

    def _event(self, choice: dict[str, Any]) -> str:
        choices = [{"index": 0, "logprobs": None, "finish_reason": None, **choice}]
        return event(self._head | {"choices": choices} | ({"usage": None} if self._with_usage else {}))

    def _closing(self, stats: Stats) -> Iterator[str]:
        if self._with_usage:
            yield event(self._head | {"choices": [], "usage": _usage(stats)})
        yield "data: [DONE]\n\n"

    def failure(self, refusal: RefusalError) -> str:
        return event(refusal.body(for_anthropic=False))


class ChatWriter(_Writer):
    def __init__(self, model: str, tokenizer: Tokenizer, streams: bool, with_usage: bool) -> None:
        super().__init__("chatcmpl-", "chat.completion" + ".chunk" * streams, model, tokenizer, with_usage)
        self._calls = 0

    def whole(self, completion: Completion) -> dict[str, Any]:
        calls = list(map(self._call, completion.tool_calls))
        message: dict[str, Any] = {"role": "assistant", "content": completion.content or (None if calls else "")}
        message |= {"reasoning_content": completion.reasoning} if completion.reasoning else {}
        message |= {"tool_calls": calls} if calls else {}
        choice = {"message": message, "logprobs": self._logprobs(completion), "finish_reason": self._reason(completion)}
        return self._whole(choice, completion.stats)

    def opening(self, prompt_tokens: int) -> Iterable[str]:
        return [self._event({"delta": {"role": "assistant", "content": ""}})]

    def events(self, chunk: Chunk) -> Iterator[str]:
        calls = [{"index": self._calls, **self._call(call)} for call in chunk.tool_calls]
        parts = {"reasoning_content": chunk.reasoning, "content": chunk.content, "tool_calls": calls}
        if (delta := {name: part for name, part in parts.items() if part}) or chunk.logprobs:
            yield self._event({"delta": delta, "logprobs": self._logprobs(chunk)})
        if chunk.stats:
            yield self._event({"delta": {}, "finish_reason": self._reason(chunk)})
            yield from self._closing(chunk.stats)

    def _call(self, call: ToolCall) -> dict[str, Any]:
        self._calls += 1
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        return {"id": new_id("call_"), "type": "function", "function": function}

    def _reason(self, last: Chunk | Completion) -> str | None:
        return "tool_calls" if self._calls and last.finish_reason == "stop" else last.finish_reason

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
    def __init__(self, model: str, tokenizer: Tokenizer, with_usage: bool, prompt: str | list[int], echo: bool) -> None:
        super().__init__("cmpl-", "text_completion", model, tokenizer, with_usage)
        self._prompt, self._echoes, self._offset = prompt, echo, 0

    def _echo(self) -> str:
        if not self._echoes:
            return ""
        return self._prompt if isinstance(self._prompt, str) else self._tokenizer.decode(self._prompt)

    def whole(self, completion: Completion) -> dict[str, Any]:
        choice = self._choice(completion)
        return self._whole(choice | {"text": self._echo() + completion.text}, completion.stats)

    def opening(self, prompt_tokens: int) -> Iterable[str]:
        return [self._event({"text": self._echo()})] * self._echoes

    def events(self, chunk: Chunk) -> Iterator[str]:
        if chunk.text or chunk.logprobs or chunk.stats:
            yield self._event(self._choice(chunk))
        if chunk.stats:
            yield from self._closing(chunk.stats)

    def _choice(self, part: Chunk | Completion) -> dict[str, Any]:
        offsets = []
        for scored in part.logprobs:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.bytes_of(scored.token))  # characters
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
