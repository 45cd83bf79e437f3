"""Replies in Anthropic's form."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from ..api import Chunk, Completion
from ..text.calls import Delta
from .exchange import arguments_so_far, event, new_id
from .refusals import RefusalError

_TEXT_BLOCKS = {"reasoning": "thinking", "content": "text"}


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


def _block(delta: Delta) -> dict[str, Any]:
    """Return the empty block that a delta begins."""
    if delta.kind == "name":
        return {"type": "tool_use", "id": new_id("toolu_"), "name": delta.text, "input": {}}
    return (
        {"type": "thinking", "thinking": "", "signature": ""}
        if delta.kind == "reasoning"
        else {"type": "text", "text": ""}
    )


def _blocks(completion: Completion) -> list[dict[str, Any]]:
    blocks: list[dict[str, Any]] = []
    for delta in completion.deltas:
        if delta.kind == "arguments":
            blocks[-1]["input"] = arguments_so_far(delta.text)
        elif delta.kind == "name":
            blocks.append(_block(delta))
        elif kind := _TEXT_BLOCKS.get(delta.kind):
            blocks.append(_block(delta) | {kind: delta.text})
    return blocks or [{"type": "text", "text": ""}]


def _ending(last: Chunk | Completion, has_calls: bool) -> dict[str, Any]:
    if last.stop_string is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
    reason = "max_tokens" if last.finish_reason == "length" else "tool_use" if has_calls else "end_turn"
    return {"stop_reason": reason, "stop_sequence": None}


class MessageWriter:
    def __init__(self, model: str) -> None:
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._index, self._open, self._has_calls = -1, "", False  # of the latest block

    def whole(self, completions: list[Completion]) -> dict[str, Any]:
        (completion,) = completions
        stats, content = completion.stats, _blocks(completion)
        usage = _usage(stats.prompt_tokens, stats.cached_tokens, stats.completion_tokens)
        has_calls = any(block["type"] == "tool_use" for block in content)
        return self._head | {"content": content, **_ending(completion, has_calls), "usage": usage}

    def opening(self, prompt_tokens: int) -> Iterable[str]:
        empty: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None}
        return [_event("message_start", message=self._head | empty | {"usage": _usage(prompt_tokens, 0, 0)})]

    def events(self, index: int, chunk: Chunk) -> Iterator[str]:
        for delta in chunk.deltas:
            kind = _TEXT_BLOCKS.get(delta.kind)
            if delta.kind == "name" or kind not in (None, self._open):
                self._has_calls |= delta.kind == "name"
                yield from self._start(_block(delta))
            if kind:
                yield self._delta(type=f"{kind}_delta", **{kind: delta.text})
            elif delta.kind == "arguments":
                yield self._delta(type="input_json_delta", partial_json=delta.text)
        if stats := chunk.stats:
            if not self._open:
                yield from self._start({"type": "text", "text": ""})
            yield _event("content_block_stop", index=self._index)
            usage = _usage(stats.prompt_tokens, stats.cached_tokens, stats.completion_tokens)
            yield _event("message_delta", delta=_ending(chunk, self._has_calls), usage=usage)
            yield _event("message_stop")

    def keep_alive(self) -> str:
        return _event("ping")

    def _delta(self, **fields: str) -> str:
        return _event("content_block_delta", index=self._index, delta=fields)

    def _start(self, block: dict[str, Any]) -> Iterator[str]:
        if self._open:
            yield _event("content_block_stop", index=self._index)
        self._index, self._open = self._index + 1, block["type"]
        yield _event("content_block_start", index=self._index, content_block=block)

    def failure(self, refusal: RefusalError) -> str:
        return event(refusal.body(for_anthropic=True), "error")
