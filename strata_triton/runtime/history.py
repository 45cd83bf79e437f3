"""Prefix reuse: which tokens the model's memory holds, and how to get back to a start of an earlier sequence."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from .. import device as devices
from ..models.lookup import Ids
from ..models.memory import Memory
from . import pages
from .checkpoints import CHECKPOINTS, Checkpoint, Checkpoints, shared_length
from .pages import Page, Shelf, pages_for

_INTERVALS = 8  # in a full context
_LEAST_GAP = 16  # tokens that a checkpoint must save, unless it is at a turn


class Start(NamedTuple):
    """Where a prompt can go on from."""

    position: int
    hidden: torch.Tensor | None  # the last token's final state, if that leaves nothing to read
    stops: list[int]  # later positions inside the prompt that should get a checkpoint


class History:
    """Each change leaves it valid at every line, so an interrupt costs no more than the sequence in hand."""

    def __init__(self, memory: Memory, device: torch.device) -> None:
        self._state, self._shelf = memory.recurrent, Shelf(memory, device)
        states = [devices.host_buffer(self._state.shape, torch.float32, device) for _ in range(CHECKPOINTS)]
        self._checkpoints, self._pages = Checkpoints(states), [Page() for _ in range(pages_for(memory.context))]
        self._interval, self._recurrent = max(memory.context // _INTERVALS, _LEAST_GAP), self._state.numel() > 0
        self.ids: Ids = np.zeros(memory.context, np.int32)
        self.length = 0  # of those, the ones that the memory holds
        self._reusable, self._turn = False, 0
        self._tip: Checkpoint | None = None  # the latest that was of all the sequence

    def restart(self, ids: Ids) -> None:
        """Begin a sequence from nothing, and keep nothing of it."""
        self._leave(None)
        self._begin(ids, 0, reusable=False)

    def rewind(self, ids: Ids, turn: int) -> Start:
        """Bring back the longest start of `ids` that is kept. The next request may depart from them at `turn`."""
        checkpoints = self._checkpoints
        current = self._leave(spare=self._best(ids)[1])
        position, origin, branch = self._best(ids, current)
        checkpoints.begin_request(origin)
        if origin:
            self._restore(origin, position, with_state=origin is not current)
        self._turn = turn
        self._begin(ids, position, reusable=True, spare=origin)
        if position == len(ids):
            assert origin
            origin.request, self._tip = checkpoints.request, origin
            return Start(position, origin.hidden, [])
        # Where this prompt left another one, such as after a system message, a third is likely to leave it too.
        stops = {turn, branch * (branch >= position + _LEAST_GAP), *range(0, len(ids), self._interval)}
        return Start(position, None, sorted(stop for stop in stops if position < stop < len(ids) and self._recurrent))

    def _best(self, ids: Ids, favoured: Checkpoint | None = None) -> tuple[int, Checkpoint | None, int]:
        """The position to go on from, its checkpoint, and the longest start that `ids` share with any."""
        best, origin, branch = 0, None, 0
        for checkpoint in sorted(self._checkpoints.kept, key=lambda kept: kept is not favoured):
            shared = shared_length(checkpoint.ids, ids)
            whole, branch = shared == len(checkpoint.ids), max(branch, shared)
            if whole:
                checkpoint.used = self._checkpoints.request + 1
            if whole and (shared < len(ids) or checkpoint.hidden is not None):
                position = shared
            else:  # keys and values alone can be cut anywhere
                position = 0 if self._recurrent else min(shared, len(ids) - 1)
            if position > best:
                best, origin = position, checkpoint
        return best, origin, branch

    def _leave(self, spare: Checkpoint | None) -> Checkpoint | None:
        """Keep the end of the last reply. Returns the checkpoint that the memory now equals."""
        current = None
        if self._reusable and self.length:
            if not (self._tip in self._checkpoints.kept and self._tip and len(self._tip.ids) == self.length):
                self.keep(None, spare=spare)
            current = self._tip
        self.length, self._tip = 0, None
        return current

    def _begin(self, ids: Ids, position: int, reusable: bool, spare: Checkpoint | None = None) -> None:
        self.ids[: len(ids)], self._reusable = ids, reusable
        self.make_way(position, len(ids), spare)
        self.length = position

    def _restore(self, origin: Checkpoint, position: int, with_state: bool) -> None:
        origin.used = self._checkpoints.request
        for index, page in enumerate(origin.pages[: pages_for(position)]):
            if page is not self._pages[index]:
                assert page.slot is not None
                self._vacate(index, 0, origin)
                self._shelf.take(index, page.slot)
                self._pages[index], page.slot = page, None
        if with_state:
            self._state.copy_(origin.state, non_blocking=True)

    def _readers(self, index: int, position: int) -> list[Checkpoint]:
        """Those that need a page of the cache, from `position` on."""
        page = self._pages[index]
        return [
            kept
            for kept in self._checkpoints.kept
            if len(kept.ids) > position and page in kept.pages[index : index + 1]
        ]

    def make_way(self, first: int, end: int, spare: Checkpoint | None = None) -> None:
        """Before positions are written, shelve what checkpoints need of them. One that needs too much is given up."""
        if first == end:
            return
        indices, checkpoints = range(first // pages.PAGE, pages_for(end)), self._checkpoints
        if len(indices) > self._shelf.slots:
            hopeless = self._readers(indices[self._shelf.slots], first)
            checkpoints.kept = [kept for kept in checkpoints.kept if kept not in hopeless]
        for index in indices:
            if self._readers(index, first):
                self._vacate(index, first, spare)

    def _vacate(self, index: int, position: int, spare: Checkpoint | None) -> None:
        """Put a new page in the cache. The old one goes to the shelf, where the longest unused make room."""
        checkpoints, page = self._checkpoints, self._pages[index]
        while readers := self._readers(index, 0):
            taken = {shelved.slot for kept in checkpoints.kept for shelved in kept.pages}
            if (slot := next((slot for slot in range(self._shelf.slots) if slot not in taken), None)) is not None:
                self._shelf.put(index, slot)
                page.slot = slot
                break
            if not (blocking := self._readers(index, position)):
                return  # those that are left end before it, and can go on sharing the page
            holders = [kept for kept in checkpoints.kept if any(shelved.slot is not None for shelved in kept.pages)]
            victims = [kept for kept in holders + blocking if kept is not spare] or readers
            checkpoints.kept.remove(min(victims, key=lambda kept: (kept.used, -len(kept.ids))))
        self._pages[index] = Page()

    def reserve(self, count: int) -> list[torch.Tensor]:
        """Room for the states at stops inside a chunk. Hand each to `add` once it is filled."""
        return self._checkpoints.reserve(count)

    def add(self, position: int, state: torch.Tensor, hidden: torch.Tensor | None, at_turn: bool = False) -> Checkpoint:
        request, own = self._checkpoints.request, self._pages[: pages_for(position)]
        new = Checkpoint(
            self.ids[:position].copy(), own, state, hidden, request, request, at_turn or position == self._turn
        )
        self._checkpoints.add(new)
        return new

    def keep(self, hidden: torch.Tensor | None, at_turn: bool = True, spare: Checkpoint | None = None) -> None:
        """Make a checkpoint of all the sequence."""
        (state,) = self._checkpoints.reserve(1, spare)
        self._tip = self.add(self.length, state.copy_(self._state, non_blocking=True), hidden, at_turn)

    def stepped(self, tokens: int) -> None:
        """The memory holds so many more."""
        self.length += tokens
        if self._reusable and self._recurrent and self.length % self._interval < tokens:
            self.keep(None, at_turn=False)

    def abandon(self, poisoned: bool) -> None:
        """After a failure. If it `poisoned` the memory with NaN, this request's checkpoints go too."""
        self.length, checkpoints = 0, self._checkpoints
        if poisoned:
            checkpoints.kept = [kept for kept in checkpoints.kept if kept.request != checkpoints.request]
