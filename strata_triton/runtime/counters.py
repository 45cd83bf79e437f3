"""The counts behind a request's statistics."""

from __future__ import annotations

import itertools
import operator
from dataclasses import dataclass


@dataclass
class Counters:
    """An engine has one, which its parts add to. A request gets its part of what each of its batches added."""

    routes: int = 0  # each is one token's use of one expert
    expert_misses: int = 0  # routes whose expert was on no card
    file_bytes: int = 0
    drafted: int = 0
    accepted: int = 0
    helper_bytes: int = 0
    peer_rows: int = 0

    @property
    def expert_hits(self) -> int:
        return self.routes - self.expert_misses

    def __add__(self, other: Counters) -> Counters:
        return Counters(*map(operator.add, vars(self).values(), vars(other).values()))

    def __sub__(self, other: Counters) -> Counters:
        return Counters(*map(operator.sub, vars(self).values(), vars(other).values()))

    def divided(self, weights: list[int]) -> list[Counters]:
        """Divide the counts in these proportions, into whole numbers that add up to them."""
        if len(weights) == 1:
            return [self]
        edges, counts = list(itertools.accumulate(weights, initial=0)), vars(self).values()
        parts = itertools.pairwise(edges)
        return [Counters(*(n * end // edges[-1] - n * first // edges[-1] for n in counts)) for first, end in parts]

    def clear(self) -> None:
        vars(self).update(vars(Counters()))


@dataclass
class Throughput:
    """The tokens that an engine has read and written, and the time that those batches took."""

    prompt_tokens: int = 0
    prompt_seconds: float = 0.0
    decode_tokens: int = 0
    decode_seconds: float = 0.0
