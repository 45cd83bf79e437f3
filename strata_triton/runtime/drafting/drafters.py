"""The two ways to guess. Each writes its drafts into the sequence, after the token at `position`."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from ...models.lookup import Ids

_LONGEST_MATCH = 8
_SURE_MATCH = 4  # longer ones are of one kind


class Offer(NamedTuple):
    kind: str  # offers of one kind are about as likely to be right
    most: int
    write: Callable[[int], None]  # so many drafts


class Drafter(Protocol):
    is_free: bool  # it costs nothing worth counting

    def offer(self, ids: Ids, position: int) -> Offer | None: ...


class NgramDrafter:
    """Repeats what followed the longest earlier match of the last tokens, and no more tokens than matched."""

    is_free = True

    def offer(self, ids: Ids, position: int) -> Offer | None:
        ends, matched = np.flatnonzero(ids[:position] == ids[position]), 1
        if not len(ends):
            return None
        while matched < _LONGEST_MATCH:
            longer = ends[
                (ends >= matched) & (ids.take(ends - matched, mode="clip") == ids.take(position - matched, mode="clip"))
            ]
            if not len(longer):
                break
            ends, matched = longer, matched + 1
        source = int(ends[-1])

        def write(count: int) -> None:
            for step in range(1, count + 1):  # one by one, since a short period runs into its own drafts
                ids[position + step] = ids[source + step]

        return Offer(f"{min(matched, _SURE_MATCH)}-gram", matched, write)


class HeadDrafter:
    """Chains the MTP head's best tokens."""

    is_free = False

    def __init__(self, guess: Callable[[Ids, int], int]) -> None:
        self._guess = guess

    def offer(self, ids: Ids, position: int) -> Offer:
        def write(count: int) -> None:
            for at in range(position, position + count):
                ids[at + 1] = self._guess(ids, at)

        return Offer("head", len(ids), write)
