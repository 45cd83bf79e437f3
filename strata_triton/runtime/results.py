"""What a request returns, and the listener that its chunks are handed to."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from ..support.sizes import size_text
from ..text.calls import Delta, ToolCall
from ..text.replies import merged

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class Stats:
    """Figures of one request. Its speeds count only the time of the batches that it was in."""

    prompt_tokens: int
    completion_tokens: int
    prompt_tok_s: float  # of the tokens that were not cached
    decode_tok_s: float  # 0 if the reply took no step after the prompt
    cached_tokens: int = 0  # of the prompt, which an earlier request had read
    expert_hits: int = 0  # routes, or uses of an expert by a token, that found it on the device
    expert_misses: int = 0
    file_bytes: int = 0  # of experts
    drafted: int = 0  # tokens that were verified; their routes count above, accepted or not
    accepted: int = 0
    helper_bytes: int = 0  # of experts that helpers lent
    peer_rows: int = 0  # routes that peers computed; they count as hits
    reasoning_tokens: int = 0  # of the reply's, those of its thinking

    def summary(self) -> str:
        cached = f" ({self.cached_tokens} cached)" if self.cached_tokens else ""
        parts = [
            f"prompt: {self.prompt_tokens} tokens{cached}, {self.prompt_tok_s:.1f}/s",
            f"reply: {self.completion_tokens} tokens, {self.decode_tok_s:.1f}/s",
        ]
        if self.expert_misses:
            parts.append(f"expert hits: {self.expert_hits / (self.expert_hits + self.expert_misses):.0%}")
        if self.drafted:
            parts.append(f"drafts accepted: {self.accepted} of {self.drafted}")
        if self.helper_bytes:
            parts.append(f"from helpers: {size_text(self.helper_bytes)}")
        if self.peer_rows:
            parts.append(f"peer rows: {self.peer_rows}")
        return "; ".join(parts)


@dataclass(frozen=True)
class Logprobs:
    token: int
    logprob: float
    best: dict[int, float]  # by token, the likeliest first


@dataclass(frozen=True, kw_only=True)
class _Details:
    """The fields that a chunk and a whole reply share. The first three are their `text`, taken apart."""

    reasoning: str = field(default="", repr=False, compare=False)
    content: str = field(default="", repr=False, compare=False)
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list, repr=False)  # in the first chunk
    stop_string: str | None = field(default=None, compare=False)

    # These serve the server: the parts in their order, with calls in pieces, the score of the turn's end token,
    # and the token that `prompt_logprobs` start after.
    deltas: list[Delta] = field(default_factory=list, repr=False, compare=False)
    end_logprobs: Logprobs | None = field(default=None, repr=False, compare=False)
    first_token: int | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Chunk(_Details):
    """A step of a reply. Its text may be empty. Only the last chunk has a finish reason and figures."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason | None = None
    stats: Stats | None = None


@dataclass(frozen=True)
class Completion(_Details):
    """A whole reply. The token that ended the turn is in neither `text` nor `tokens`."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    stats: Stats


class Listener:
    """Collects a reply's chunks. Its methods are called on whichever thread steps the engine, and must not block."""

    def __init__(self, most_unread: float = math.inf) -> None:
        """The reply pauses while so many of its chunks have not been taken."""
        self.chunks, self.errors, self._most_unread = deque[Chunk](), list[Exception](), most_unread

    @property
    def is_behind(self) -> bool:
        return len(self.chunks) >= self._most_unread

    def has_news(self) -> bool:
        return bool(self.chunks or self.errors)

    def has_ended(self) -> bool:
        """Return whether the reply has failed, or its last chunk is waiting to be taken."""
        return bool(self.errors or (self.chunks and self.chunks[-1].finish_reason))

    def on_start(self) -> None:
        """The engine has begun this reply, or goes on with it after a swap."""

    def on_prompt_progress(self, read: int, cached: int) -> None:
        """So many tokens of the prompt have been read, those from the prefix cache included."""

    def on_device_busy(self) -> None:
        """A decode step has been launched, so work on the host delays nothing for the moment."""

    def on_chunk(self, chunk: Chunk) -> None:
        self.chunks.append(chunk)

    def on_error(self, error: Exception) -> None:
        """The reply has failed, and no more chunks will come."""
        self.errors.append(error)

    def next_chunk(self) -> Chunk:
        """Remove and return the oldest chunk, or raise the reply's error if there is none."""
        if not self.chunks:
            raise self.errors.pop()
        return self.chunks.popleft()

    def take(self) -> list[Chunk]:
        """Remove and return the chunks so far, or raise the reply's error. Any thread may call this."""
        if self.errors:
            raise self.errors.pop()
        return [self.chunks.popleft() for _ in range(len(self.chunks))]


class LoopListener(Listener):
    """Wakes a task of the running event loop when its reply has news, or only at its end."""

    def __init__(self, streams: bool) -> None:
        import asyncio  # late, since only its users need it

        super().__init__()
        self._loop, self._news, self._is_awaited = asyncio.get_running_loop(), asyncio.Event(), False
        self._is_ready = self.has_news if streams else self.has_ended

    def on_chunk(self, chunk: Chunk) -> None:
        super().on_chunk(chunk)
        self._wake()

    def on_error(self, error: Exception) -> None:
        super().on_error(error)
        self._wake()

    def _wake(self) -> None:
        if self._is_awaited and self._is_ready():
            self._is_awaited = False
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._news.set)

    async def wait(self) -> None:
        while True:
            self._news.clear()
            self._is_awaited = True
            if self._is_ready():
                return
            await self._news.wait()


def joined(chunks: list[Chunk]) -> Completion:
    last = chunks[-1]
    assert last.finish_reason and last.stats
    return Completion(
        "".join(chunk.text for chunk in chunks),
        [token for chunk in chunks for token in chunk.tokens],
        last.finish_reason,
        last.stats,
        reasoning="".join(chunk.reasoning for chunk in chunks),
        content="".join(chunk.content for chunk in chunks),
        tool_calls=[call for chunk in chunks for call in chunk.tool_calls],
        logprobs=[logprobs for chunk in chunks for logprobs in chunk.logprobs],
        prompt_logprobs=chunks[0].prompt_logprobs,
        stop_string=last.stop_string,
        deltas=merged(delta for chunk in chunks for delta in chunk.deltas),
        end_logprobs=last.end_logprobs,
        first_token=chunks[0].first_token,
    )
