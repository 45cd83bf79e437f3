"""Replies in Anthropic's form."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any

from ..api import Chunk, Completion
from .exchange import event, new_id
from .refusals import RefusalError


def _event(kind: str, **fields: Any) -> str:
    return event({"type": kind, **fields}, kind)


def _usage(prompt: int, cached: int, completion: int) -> dict[str, int]:
    """Here the input tokens leave out the cached ones."""
    return {
        "input_tokens": prompt - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": completion,
    }


def _blocks(part: Chunk | Completion) -> Iterator[dict[str, Any]]:
    if part.reasoning:
        yield {"type": "thinking", "thinking": part.reasoning, "signature": ""}
    if part.content:
        yield {"type": "text", "text": part.content}
    for call in part.tool_calls:
        yield {"type": "tool_use", "id": new_id("toolu_"), "name": call.name, "input": call.arguments}


def _ending(last: Chunk | Completion, has_calls: bool) -> dict[str, Any]:
    if last.stop_string is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
    reason = "max_tokens" if last.finish_reason == "length" else "tool_use" if has_calls else "end_turn"
    return {"stop_reason": reason, "stop_sequence": None}


class MessageWriter:
    keep_alive = _event("ping")

    def __init__(self, model: str) -> None:
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._index, self._open, self._has_calls = -1, "", False  # of the latest block

    def whole(self, completions: list[Completion]) -> dict[str, Any]:
        (completion,) = completions
        stats, content = completion.stats, list(_blocks(completion)) or [{"type": "text", "text": ""}]
        usage = _usage(stats.prompt_tokens, stats.cached_tokens, stats.completion_tokens)
        return self._head | {"content": content, **_ending(completion, bool(completion.tool_calls)), "usage": usage}

    def opening(self, prompt_tokens: int) -> Iterable[str]:
        empty: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None}
        return [_event("message_start", message=self._head | empty | {"usage": _usage(prompt_tokens, 0, 0)})]

    def events(self, index: int, chunk: Chunk) -> Iterator[str]:
        for block in _blocks(chunk):
            if (kind := block["type"]) == "tool_use":
                self._has_calls = True
                yield from self._start(block | {"input": {}})
                delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"], ensure_ascii=False)}
            else:
                if kind != self._open:
                    yield from self._start(block | {kind: ""})
                delta = {"type": f"{kind}_delta", kind: block[kind]}
            yield _event("content_block_delta", index=self._index, delta=delta)
        if stats := chunk.stats:
            if not self._open:
                yield from self._start({"type": "text", "text": ""})
            yield _event("content_block_stop", index=self._index)
            usage = _usage(stats.prompt_tokens, stats.cached_tokens, stats.completion_tokens)
            yield _event("message_delta", delta=_ending(chunk, self._has_calls), usage=usage)
            yield _event("message_stop")

    def _start(self, block: dict[str, Any]) -> Iterator[str]:
        if self._open:
            yield _event("content_block_stop", index=self._index)
        self._index, self._open = self._index + 1, block["type"]
        yield _event("content_block_start", index=self._index, content_block=block)

    def failure(self, refusal: RefusalError) -> str:
        return event(refusal.body(for_anthropic=True), "error")
