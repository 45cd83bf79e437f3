"""What a request returns."""

from __future__ import annotations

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
    expert_hits: int = 0  # of the routes, a token's in a layer, those whose expert was on the device
    expert_misses: int = 0
    file_bytes: int = 0  # of experts
    drafted: int = 0  # tokens that were verified; their routes count above, accepted or not
    accepted: int = 0
    helper_bytes: int = 0  # of experts that helpers lent
    peer_rows: int = 0  # routes that the peer computed; they count as hits

    def summary(self) -> str:
        cached = f" ({self.cached_tokens} cached)" * bool(self.cached_tokens)
        hit_share = self.expert_hits / (self.expert_hits + self.expert_misses or 1)
        return (
            f"prompt: {self.prompt_tokens} tokens{cached}, {self.prompt_tok_s:.1f}/s; "
            f"reply: {self.completion_tokens} tokens, {self.decode_tok_s:.1f}/s"
            + f"; expert hits: {hit_share:.0%}" * bool(self.expert_misses)
            + f"; drafts accepted: {self.accepted} of {self.drafted}" * bool(self.drafted)
            + f"; from helpers: {size_text(self.helper_bytes)}" * bool(self.helper_bytes)
            + f"; peer rows: {self.peer_rows}" * bool(self.peer_rows)
        )


@dataclass(frozen=True)
class Logprobs:
    token: int
    logprob: float
    best: dict[int, float]  # by token, the likeliest first


@dataclass(frozen=True, kw_only=True)
class _Details:
    """The first three are `text`, taken apart."""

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
        logprobs=[own for chunk in chunks for own in chunk.logprobs],
        stop_string=last.stop_string,
    )
