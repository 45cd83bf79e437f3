"""A chunk in two pieces, so that the main card has one to work on while the peer has the other."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

from ...kernels.hybrids import DELTA_CHUNK
from ...kernels.matrices import DECODE_ROWS
from ...models.lookup import Packet
from ...models.memory import Span
from ..needs import LONGEST_GRAPH

SHORTEST = LONGEST_GRAPH + 1  # tokens; graphs gain more than a cut would
_SPARE = 0.5  # of one piece's launching, which the host must have left over

Activity = Literal["launching", "waiting", "streaming"]


def cut_for(span: Span) -> int | None:
    """The place nearest the middle at which the delta rule, which starts anew at each mark, gives the same bits."""
    tokens = span.end - span.first
    edges = [0, *(mark.tokens for mark in span.marks), tokens]
    places = [
        at
        for first, end in itertools.pairwise(edges)
        for at in range(first + DELTA_CHUNK, end - DECODE_ROWS, DELTA_CHUNK)
    ]
    return min(places, key=lambda at: abs(2 * at - tokens), default=None)


def pieces_of(packet: Packet, span: Span) -> list[tuple[Packet, Span]]:
    if (at := cut_for(span)) is None:
        return []
    heads, start = len(packet.ngrams) // len(packet.embeddings), packet.start + at
    early = [mark for mark in span.marks if mark.tokens < at]
    late = [mark._replace(tokens=mark.tokens - at) for mark in span.marks if mark.tokens > at]
    first = packet._replace(embeddings=packet.embeddings[:at], ngrams=packet.ngrams[: at * heads])
    # Copies, which are as aligned as the compiled kernels expect.
    second = Packet(start, packet.embeddings[at:].clone(), packet.ngrams[at * heads :].clone(), packet.head_embeddings)
    return [
        (first, Span(packet.start, span.first, span.first + at, early)),
        (second, Span(start, span.first + at, span.end, late)),
    ]


class Cutter:
    """Two pieces take twice the launches, so it only cuts chunks in which the host would otherwise wait as long."""

    def __init__(self, is_on: bool) -> None:
        self._is_on, self.shortest, self.seconds = is_on, SHORTEST, defaultdict[Activity, float](float)
        self._activity: Activity = "launching"
        self._since = 0.0

    def _turn_to(self, activity: Activity) -> Activity:
        previous, since, self._activity, self._since = self._activity, self._since, activity, time.perf_counter()
        self.seconds[previous] += self._since - since
        return previous

    @contextlib.contextmanager
    def counted_as(self, activity: Activity) -> Iterator[None]:
        previous = self._turn_to(activity)
        yield
        self._turn_to(previous)

    @contextlib.contextmanager
    def reading(self, packet: Packet, span: Span) -> Iterator[list[tuple[Packet, Span]]]:
        """Around a chunk. It gives the pieces, or none if the chunk is best left whole."""
        tokens = span.end - span.first
        pieces = pieces_of(packet, span) if self._is_on and tokens >= self.shortest else []
        self._turn_to("launching")
        self.seconds.clear()
        yield pieces
        self._turn_to("launching")
        if tokens >= SHORTEST:
            self._learn(tokens, bool(pieces))

    def _learn(self, tokens: int, was_cut: bool) -> None:
        each = self.seconds["launching"] / (1 + was_cut)
        if self.seconds["waiting"] - each * (not was_cut) > _SPARE * each:
            self.shortest = min(self.shortest, tokens)
        elif was_cut:
            self.shortest = 2 * tokens
