"""The two ways to guess the next tokens: n-gram look-up in the sequence, and the model's MTP head."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from ..models.inputs import Tokens
from .decode_step import DecodeStep

_LONGEST_MATCH = 8
_SURE_MATCH = 4  # longer matches count as one kind


class Proposal(NamedTuple):
    """A drafter's offer to guess the next tokens."""

    kind: str  # proposals of one kind are about as likely to be accepted
    most: int  # drafts that it can give
    write: Callable[[int], None]  # writes so many of them into the ids, after the position
    is_free: bool = True  # that takes no time worth counting


class Drafter(Protocol):
    def propose(self, last: Tokens) -> Proposal | None:
        """Say what could be drafted after a sequence's `last` token. The costly work waits until `write` is called."""


class NgramDrafter:
    """Repeats what followed the longest earlier match of the last tokens, for no more tokens than matched."""

    def propose(self, last: Tokens) -> Proposal | None:
        ids, position = last.ids, last.start
        ends, matched = np.flatnonzero(ids[:position] == ids[position]), 1
        if not len(ends):
            return None
        while matched < _LONGEST_MATCH:
            goes_on = ids.take(ends - matched, mode="clip") == ids.take(position - matched, mode="clip")
            if not len(longer := ends[(ends >= matched) & goes_on]):
                break
            ends, matched = longer, matched + 1
        source = int(ends[-1])

        def write(count: int) -> None:
            for step in range(1, count + 1):  # one by one, since a short period runs into its own drafts
                ids[position + step] = ids[source + step]

        return Proposal(f"{min(matched, _SURE_MATCH)}-gram", matched, write)


class MtpDrafter:
    """Runs the MTP head once for each draft, on the token that it found best the time before."""

    def __init__(self, step: DecodeStep) -> None:
        self._step = step

    def propose(self, last: Tokens) -> Proposal:
        def write(count: int) -> None:
            for at in range(last.start, last.start + count):
                with self._step.launching([last._replace(start=at, end=at + 1)]):
                    self._step.graph.run()
                last.ids[at + 1] = self._step.wait()[0, 0]

        return Proposal("head", len(last.ids), write, is_free=False)
