"""What a request returns, and the listener that its chunks are handed to."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from ..support.sizes import size_text
from ..text.calls import ToolCall

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class Stats:
    """Figures of one request. Time that the caller spends between chunks is left out."""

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
    peer_rows: int = 0  # routes that the peer computed; they count as hits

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
    stop_string: str | None = field(default=None, compare=False)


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

    def __init__(self) -> None:
        self.chunks, self.errors = deque[Chunk](), list[Exception]()

    def on_start(self) -> None:
        """The engine has turned to this reply."""

    def on_device_busy(self) -> None:
        """A decode step has been launched, so work on the host delays nothing for the moment."""

    def on_chunk(self, chunk: Chunk) -> None:
        self.chunks.append(chunk)

    def on_error(self, error: Exception) -> None:
        """The reply has failed, and no more chunks will come."""
        self.errors.append(error)

    def take(self) -> list[Chunk]:
        """Remove and return the chunks so far, or raise the reply's error. Any thread may call this."""
        if self.errors:
            raise self.errors.pop()
        return [self.chunks.popleft() for _ in range(len(self.chunks))]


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
        stop_string=last.stop_string,
    )
