"""A chunk in two pieces, so that the main card has one to work on while the peer has the other."""

from __future__ import annotations

import itertools

from ...kernels.hybrids import DELTA_CHUNK
from ...kernels.matrices import WINDOW
from ...models.lookup import Packet
from ...models.memory import Span
from ..needs import LONGEST_GRAPH

SHORTEST = LONGEST_GRAPH + 1  # tokens; graphs gain more than a cut would


def cut_for(span: Span) -> int | None:
    """The place nearest the middle at which the delta rule, which starts anew at each mark, gives the same bits."""
    tokens = span.end - span.first
    edges = [0, *(mark.tokens for mark in span.marks), tokens]
    places = [
        at for first, end in itertools.pairwise(edges) for at in range(first + DELTA_CHUNK, end - WINDOW, DELTA_CHUNK)
    ]
    return min(places, key=lambda at: abs(2 * at - tokens), default=None) if tokens >= SHORTEST else None


def pieces_of(packet: Packet, span: Span) -> list[tuple[Packet, Span]]:
    """None if the chunk is best left whole."""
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
