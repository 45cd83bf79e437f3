"""Drafters that need only the host. The MTP head is in `draft_chain.py`."""

from __future__ import annotations

import abc
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..models.inputs import Tokens
from ..models.layers.base import Ids

_LONGEST_MATCH = 8
_SURE_MATCH = 4  # longer matches count as one kind
_KINDS = [f"{min(matched, _SURE_MATCH)}-gram" for matched in range(_LONGEST_MATCH + 1)]
_MOST_MATCHES = 256  # of each length, the latest, that are kept ready


class Proposal(NamedTuple):
    """A drafter's guess at the next tokens."""

    kind: str  # proposals of one kind are about as likely to be accepted
    drafts: list[int]
    grades: Sequence[str] = ()  # a finer kind for each draft, if the drafter knows how sure it is


class Drafter(abc.ABC):
    @abc.abstractmethod
    def propose(self, last: Tokens) -> Proposal | None:
        """Guess what follows a sequence's `last` token. The device is idle meanwhile."""

    def prepare(self, run: Tokens) -> None:  # noqa: B027 - it is optional
        """Do what can be done for the next proposal while the device verifies this run."""


Matches = dict[int, tuple[int, int]]  # by a token that may come next: the match's length with it, and where that ends


def _matches_after(ids: Ids, position: int) -> Matches:
    """Find the longest earlier match, of two tokens or more, for whichever token may follow a position."""
    matches: Matches = {}
    ends = np.flatnonzero(ids[:position] == ids[position])
    for matched in range(1, _LONGEST_MATCH):
        if not len(ends):
            break
        sources = ends[-_MOST_MATCHES:] + 1
        for token, source in zip(ids[sources].tolist(), sources.tolist(), strict=True):
            matches[token] = matched + 1, source
        ends = ends[ends >= matched]
        ends = ends[ids[ends - matched] == ids[max(position - matched, 0)]]
    return matches


@dataclass
class _Index:
    """What is known of one sequence's tokens."""

    latest: dict[int, int] = field(default_factory=dict)  # each token's last position before `length`
    length: int = 0
    prepared: dict[int, Matches] = field(default_factory=dict)  # by the positions of the run that is being verified

    def extend(self, ids: Ids, end: int) -> None:
        if end > self.length:
            self.latest.update(zip(ids[self.length : end].tolist(), range(self.length, end), strict=True))
            self.length = end


class NgramDrafter(Drafter):
    """Repeats what followed the longest earlier match of the last tokens, for no more tokens than matched.

    The search through the context is made before the last token is known, so that `propose` only looks it up.
    """

    def __init__(self) -> None:
        self._indexes: dict[int, _Index] = {}  # by the identity of a sequence's array of ids

    def _index_of(self, ids: Ids) -> _Index:
        if (index := self._indexes.get(id(ids))) is None:
            index = self._indexes[id(ids)] = _Index()
            weakref.finalize(ids, self._indexes.pop, id(ids))
        return index

    def prepare(self, run: Tokens) -> None:
        index = self._index_of(run.ids)
        index.extend(run.ids, run.start + 1)
        index.prepared = {position: _matches_after(run.ids, position) for position in range(run.start, run.end)}

    def propose(self, last: Tokens) -> Proposal | None:
        ids, position, index = last.ids, last.start, self._index_of(last.ids)
        index.extend(ids, position)
        token = ids.item(position)
        if token not in index.latest:
            return None
        if (matches := index.prepared.get(position - 1)) is None:
            matches = _matches_after(ids, position - 1)
        matched, source = matches.get(token) or (1, index.latest[token])
        period = ids[source + 1 : min(source + matched, position) + 1].tolist()
        return Proposal(_KINDS[matched], (period * matched)[:matched])  # a short period runs into its own drafts
