"""The prefix cache: which tokens the KV cache holds, and how to bring back a prefix of an earlier sequence."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from .. import device as devices
from ..models.layers.base import Ids
from . import kv_cache
from .checkpoints import CHECKPOINTS, Checkpoint, Checkpoints, shared_length
from .kv_cache import HostSwap, KVCache, Page, pages_for

_INTERVALS = 8  # in a full context
_LEAST_GAP = 16  # tokens that a checkpoint must save, unless it is at a turn


class Start(NamedTuple):
    """The point from which a prompt's prefill goes on."""

    position: int
    hidden: torch.Tensor | None  # the last token's final hidden state, if no token is left
    checkpoints: list[int]  # later positions inside the prompt that should get a checkpoint


class PrefixCache:
    """Every change leaves it valid at each line, so an interrupt costs no more than the running sequence."""

    def __init__(self, cache: KVCache) -> None:
        self._state, self._swap = cache.state, HostSwap(cache)
        states = [devices.host_buffer(cache.state.shape, torch.float32, cache.state.device) for _ in range(CHECKPOINTS)]
        self._checkpoints, self._pages = Checkpoints(states), [Page() for _ in range(pages_for(cache.context))]
        self._interval, self._recurrent = max(cache.context // _INTERVALS, _LEAST_GAP), self._state.numel() > 0
        self.ids: Ids = np.zeros(cache.context, np.int32)  # the running sequence's tokens
        self.length = 0  # how many of them the KV cache holds
        self._reusable, self._turn = False, 0
        self._tip: Checkpoint | None = None  # the latest checkpoint that covered the whole sequence

    def begin(self, ids: Ids, turn: int | None) -> Start:
        """Make `ids` the running sequence, and bring back their longest cached prefix.

        The next request may depart from them at `turn`. If that is None, nothing is reused, and nothing is kept.
        """
        if turn is None:
            self._leave(None)
            self._set_sequence(ids, 0, reusable=False)
            return Start(0, None, [])
        checkpoints = self._checkpoints
        current = self._leave(spare=self._best(ids)[1])
        position, origin, branch = self._best(ids, current)
        checkpoints.begin_request(origin)
        if origin:
            self._restore(origin, position, with_state=origin is not current)
        self._turn = turn
        self._set_sequence(ids, position, reusable=True, spare=origin)
        if position == len(ids):
            assert origin
            origin.request, self._tip = checkpoints.request, origin
            return Start(position, origin.hidden, [])
        wanted = {turn, *range(0, len(ids), self._interval)}
        if branch >= position + _LEAST_GAP:  # where this prompt left another, a third is likely to leave it too
            wanted.add(branch)
        return Start(position, None, sorted(at for at in wanted if position < at < len(ids) and self._recurrent))

    def _best(self, ids: Ids, favoured: Checkpoint | None = None) -> tuple[int, Checkpoint | None, int]:
        """Find the position to resume from, its checkpoint, and the longest prefix that `ids` share with any."""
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
        """Checkpoint the end of the running sequence, and return the checkpoint that the KV cache now equals."""
        current = None
        if self._reusable and self.length:
            if not (self._tip in self._checkpoints.kept and self._tip and len(self._tip.ids) == self.length):
                self.checkpoint_all(None, spare=spare)
            current = self._tip
        self.length, self._tip = 0, None
        return current

    def _set_sequence(self, ids: Ids, position: int, reusable: bool, spare: Checkpoint | None = None) -> None:
        self.ids[: len(ids)], self._reusable = ids, reusable
        self.make_way(position, len(ids), spare)
        self.length = position

    def _restore(self, origin: Checkpoint, position: int, with_state: bool) -> None:
        """Bring a checkpoint's pages before `position` back from the host swap."""
        origin.used = self._checkpoints.request
        for index, page in enumerate(origin.pages[: pages_for(position)]):
            if page is not self._pages[index]:
                assert page.slot is not None
                self._vacate(index, 0, origin)
                self._swap.swap_in(index, page.slot)
                self._pages[index], page.slot = page, None
        if with_state:
            self._state.copy_(origin.state, non_blocking=True)

    def _readers(self, index: int, position: int) -> list[Checkpoint]:
        """List the checkpoints that need the KV cache's page `index`, at `position` or later."""
        page = self._pages[index]
        return [
            kept
            for kept in self._checkpoints.kept
            if len(kept.ids) > position and page in kept.pages[index : index + 1]
        ]

    def make_way(self, first: int, end: int, spare: Checkpoint | None = None) -> None:
        """Swap out the pages that checkpoints need at positions about to be written. One that needs too many goes."""
        if first == end:
            return
        indices, checkpoints = range(first // kv_cache.PAGE, pages_for(end)), self._checkpoints
        if len(indices) > self._swap.slots:
            hopeless = self._readers(indices[self._swap.slots], first)
            checkpoints.kept = [kept for kept in checkpoints.kept if kept not in hopeless]
        for index in indices:
            if self._readers(index, first):
                self._vacate(index, first, spare)

    def _vacate(self, index: int, position: int, spare: Checkpoint | None) -> None:
        """Put a new page in the KV cache, and swap the old one out. The least recently used checkpoints make room."""
        checkpoints, page = self._checkpoints, self._pages[index]
        while readers := self._readers(index, 0):
            taken = {swapped.slot for kept in checkpoints.kept for swapped in kept.pages}
            if (slot := next((slot for slot in range(self._swap.slots) if slot not in taken), None)) is not None:
                self._swap.swap_out(index, slot)
                page.slot = slot
                break
            if not (blocking := self._readers(index, position)):
                return  # those that are left end before it, and can go on sharing the page
            holders = [kept for kept in checkpoints.kept if any(swapped.slot is not None for swapped in kept.pages)]
            victims = [kept for kept in holders + blocking if kept is not spare] or readers
            checkpoints.kept.remove(min(victims, key=lambda kept: (kept.used, -len(kept.ids))))
        self._pages[index] = Page()

    def reserve_states(self, count: int) -> list[torch.Tensor]:
        """Return host buffers for snapshots inside a chunk. Hand each to `add_checkpoint` once it is filled."""
        return self._checkpoints.reserve(count)

    def add_checkpoint(
        self, position: int, state: torch.Tensor, hidden: torch.Tensor | None, at_turn: bool = False
    ) -> Checkpoint:
        request, pages = self._checkpoints.request, self._pages[: pages_for(position)]
        at_turn = at_turn or position == self._turn
        new = Checkpoint(self.ids[:position].copy(), pages, state, hidden, request, request, at_turn)
        self._checkpoints.add(new)
        return new

    def checkpoint_all(
        self, hidden: torch.Tensor | None, at_turn: bool = True, spare: Checkpoint | None = None
    ) -> None:
        """Make a checkpoint of the whole running sequence."""
        (state,) = self._checkpoints.reserve(1, spare)
        self._tip = self.add_checkpoint(self.length, state.copy_(self._state, non_blocking=True), hidden, at_turn)

    def extend(self, tokens: int) -> None:
        """Note that a decode step has added so many tokens to the KV cache."""
        self.length += tokens
        if self._reusable and self._recurrent and self.length % self._interval < tokens:
            self.checkpoint_all(None, at_turn=False)

    def abandon(self, poisoned: bool) -> None:
        """Drop the running sequence. If a failure has `poisoned` it with NaN, its request's checkpoints go too."""
        self.length, checkpoints = 0, self._checkpoints
        if poisoned:
            checkpoints.kept = [kept for kept in checkpoints.kept if kept.request != checkpoints.request]
