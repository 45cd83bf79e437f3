"""Replies in the form of /v1/responses. A whole one is made by the same steps as a stream."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any

from ..api import Chunk, Completion, Stats
from ..text.calls import Delta
from .exchange import KEEP_ALIVE_COMMENT, arguments_so_far, event, new_id
from .refusals import RefusalError
from .responses_store import Item, item_id, sealed
from .responses_tools import INPUT, Toolset

_Event = tuple[str, dict[str, Any]]  # its type after "response.", and its fields

_PARTS = {"reasoning": "reasoning_text", "message": "output_text"}
_CALL_FIELDS = {"function_call": "arguments", "custom_tool_call": INPUT}
_COMMENTS_PER_EVENT = 30  # Codex gives up after five minutes without an event, and a comment is none


class ResponseWriter:
    def __init__(
        self, model: str, echoed: dict[str, Any], toolset: Toolset, seals: bool, keep: Callable[[Item], None] | None
    ) -> None:
        """If it `seals`, thinking also comes as `encrypted_content`. `keep` gets the finished response."""
        self._head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": model}
        self._head |= echoed | {"status": "in_progress", "error": None, "incomplete_details": None, "usage": None}
        self._toolset, self._seals, self._keep = toolset, seals, keep
        self._output: list[Item] = []
        self._open: Item | None = None
        self._text = self._arguments = ""  # of the open item: what the client has had, and a call's JSON
        self._sequence = self._comments = 0

    def whole(self, completions: list[Completion]) -> dict[str, Any]:
        (completion,) = completions
        *_, (_, last) = self._steps(completion)
        return dict(last["response"])

    def opening(self, prompt_tokens: int) -> list[str]:
        return [self._event(kind, {"response": self._response()}) for kind in ("created", "in_progress")]

    def events(self, index: int, chunk: Chunk) -> list[str]:
        return [self._event(*step) for step in self._steps(chunk)]

    def keep_alive(self) -> str:
        self._comments += 1
        if self._comments % _COMMENTS_PER_EVENT:
            return KEEP_ALIVE_COMMENT
        return self._event("in_progress", {"response": self._response()})

    def failure(self, refusal: RefusalError) -> str:
        self._head |= {"status": "failed", "error": {"code": "server_error", "message": refusal.message}}
        return self._event("failed", {"response": self._response()})

    def _event(self, kind: str, fields: dict[str, Any]) -> str:
        self._sequence += 1
        return event({"type": f"response.{kind}", "sequence_number": self._sequence - 1, **fields}, f"response.{kind}")

    def _response(self) -> dict[str, Any]:
        return self._head | {"output": self._output}

    def _steps(self, part: Chunk | Completion) -> Iterator[_Event]:
        for delta in part.deltas:
            yield from self._take(delta)
        if not part.stats:
            return
        is_cut = part.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        if not (self._output or self._open):
            yield from self._start("message")
        # A call that is still open is broken. It is handed over all the same, for the tool to report to the model.
        yield from self._finish(status)
        self._head |= {"status": status, "usage": _usage(part.stats)}
        self._head |= {"incomplete_details": {"reason": "max_output_tokens"} if is_cut else None}
        if self._keep:
            self._keep(self._response())
        yield status, {"response": self._response()}

    def _take(self, delta: Delta) -> Iterator[_Event]:
        if delta.kind == "end":
            yield from self._finish()
        elif delta.kind == "name":
            name, namespace, is_custom = self._toolset.origins[delta.text]
            fields = {"call_id": new_id("call_"), "name": name} | ({"namespace": namespace} if namespace else {})
            yield from self._start("custom_tool_call" if is_custom else "function_call", fields)
        elif delta.kind == "arguments":
            yield from self._add(self._shown_of(delta.text))
        else:
            kind = "reasoning" if delta.kind == "reasoning" else "message"
            if not self._open or self._open["type"] != kind:
                yield from self._start(kind)
            yield from self._add(delta.text)

    def _shown_of(self, arguments: str) -> str:
        """A custom tool gets the text of its one argument."""
        assert self._open
        if self._open["type"] == "function_call":
            return arguments
        self._arguments += arguments
        text = arguments_so_far(self._arguments, with_open_string=True).get(INPUT)
        return text[len(self._text) :] if isinstance(text, str) else ""

    def _start(self, kind: str, fields: dict[str, Any] | None = None) -> Iterator[_Event]:
        yield from self._finish()
        prefix = {"reasoning": "rs", "message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}[kind]
        name = item_id(prefix, str(self._head["id"]), len(self._output))
        item: Item = {"id": name, "type": kind, "status": "in_progress"}
        if fields:
            self._open = item | fields | {_CALL_FIELDS[kind]: ""}
        else:
            extra: Item = {"role": "assistant"} if kind == "message" else {"summary": []}
            self._open = item | extra | {"content": []}
        self._text = self._arguments = ""
        yield "output_item.added", {"output_index": len(self._output), "item": self._open}
        if kind in _PARTS:
            yield "content_part.added", self._place() | {"part": self._part()}

    def _add(self, text: str) -> Iterator[_Event]:
        if text:
            self._text += text
            yield self._text_event("delta", {"delta": text})

    def _finish(self, status: str = "completed") -> Iterator[_Event]:
        if not (item := self._open):
            return
        item = item | {"status": status}
        if field := _CALL_FIELDS.get(item["type"]):
            item[field] = self._text
            yield self._text_event("done", {field: self._text, "name": item["name"]})
        else:
            item["content"] = [self._part()]
            if self._seals and item["type"] == "reasoning":
                item["encrypted_content"] = sealed(self._text)
            yield self._text_event("done", {"text": self._text})
            yield "content_part.done", self._place() | {"part": self._part()}
        yield "output_item.done", {"output_index": len(self._output), "item": item}
        self._output, self._open = [*self._output, item], None

    def _place(self) -> dict[str, Any]:
        assert self._open
        place = {"item_id": self._open["id"], "output_index": len(self._output)}
        return place | {"content_index": 0} if self._open["type"] in _PARTS else place

    def _part(self) -> dict[str, Any]:
        assert self._open
        part = {"type": _PARTS[self._open["type"]], "text": self._text}
        return part | {"annotations": [], "logprobs": []} if self._open["type"] == "message" else part

    def _text_event(self, stage: str, fields: dict[str, Any]) -> _Event:
        assert self._open
        kind = self._open["type"]
        name = _PARTS.get(kind) or f"{kind}_{_CALL_FIELDS[kind]}"
        return f"{name}.{stage}", self._place() | fields | ({"logprobs": []} if kind == "message" else {})


def _usage(stats: Stats) -> dict[str, Any]:
    return {
        "input_tokens": stats.prompt_tokens,
        "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": stats.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": stats.reasoning_tokens},
        "total_tokens": stats.prompt_tokens + stats.completion_tokens,
    }
