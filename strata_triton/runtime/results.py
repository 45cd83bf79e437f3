"""What a request returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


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


@dataclass(frozen=True)
class Chunk:
    """A step of a reply. Its text may be empty. Only the last chunk has a finish reason and figures."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason | None = None
    stats: Stats | None = None


@dataclass(frozen=True)
class Completion:
    """A whole reply. The token that ended the turn is in neither `text` nor `tokens`."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    stats: Stats
