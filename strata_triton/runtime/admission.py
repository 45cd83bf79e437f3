"""Which sequences have memory on the device. The others wait for it, or have been swapped out."""

from __future__ import annotations

import math
from collections import deque

import numpy as np

from ..models.layers.base import Ids
from ..support.errors import NumericalError
from .checkpoints import Role, shared_length
from .prefix_cache import PrefixCache
from .sequence import Prefill, Sequence

QUANTUM = 64  # decode steps, after which a sequence may have to make way for a new one
_LEAST_TURN = 16  # decode steps that a sequence keeps its memory for, once it has it
_WORTH_WAITING = 64  # tokens that another sequence is about to prefill


class Admission:
    """Sequences start in the order of their arrival. One that has had far more service makes way for one that waits."""

    def __init__(self, parallel: int, prefix_cache: PrefixCache) -> None:
        self._parallel, self._cache = parallel, prefix_cache
        self.arrivals = deque[Sequence]()  # other threads append to it
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self._too_large: set[Sequence] = set()  # for the memory that is free, until another leaves

    def sequences(self) -> list[Sequence]:
        """List all the sequences, and let those that have arrived wait."""
        while self.arrivals:
            self.waiting.append(self.arrivals.popleft())
        return self.running + self.waiting

    def admit(self) -> None:
        """Start the waiting sequences that there is room for. One that fails to start is told so."""
        refused = math.inf  # the service of the last one that found no room; only those with less may pass it
        for sequence in self.waiting.copy():
            if sequence.is_paused or sequence.service >= refused:
                continue
            if len(self.running) == self._parallel and not self._victim_for(sequence):
                refused = sequence.service
                continue
            try:
                if not self._start_or_follow(sequence):
                    refused = sequence.service
            except Exception as error:
                self.fail(sequence, error)

    def _start_or_follow(self, sequence: Sequence) -> bool:
        """Start a sequence, unless it should wait for another's prefill. Return False if there is no room for it."""
        if sequence in self._too_large and not self._victim_for(sequence):
            return False
        ids = np.array(sequence.ids, np.int32)
        if self._follows_another(sequence, ids):
            return True
        while len(self.running) == self._parallel or not self._start(sequence, ids):
            if not (victim := self._victim_for(sequence)):
                self._too_large.add(sequence)
                return False
            self.swap_out(victim)
        return True

    def _follows_another(self, sequence: Sequence, ids: Ids) -> bool:
        """Return whether a running sequence is about to prefill the start of these tokens, and have it keep that."""
        for other in self.running if sequence.marks and not sequence.swapped else ():
            if (prefill := other.prefilling) and other.marks and not other.is_paused:
                shared = shared_length(other.memory.ids[: prefill.end], ids)
                is_same = shared == len(ids) == prefill.end
                if sequence.on_prompt_logits and not other.on_prompt_logits:  # that one leaves no scores to share
                    continue
                if (shared == len(ids) or sequence.on_prompt_logits) and not is_same:
                    shared -= 1  # that token must run, to give logits
                if shared > other.memory.length and (is_same or shared - prefill.start >= _WORTH_WAITING):
                    prefill.checkpoints[shared] = Role.SHARED
                    return True
        return False

    def _start(self, sequence: Sequence, ids: Ids) -> bool:
        if not (start := self._cache.start(ids, sequence.marks, sequence.swapped, sequence.reusable_tokens())):
            return False
        table, end = start.table, len(ids)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(table.length, end - 1)  # the last token's logits are always computed anew
        was_decoding = end > sequence.prompt_tokens and table.length == end - 1
        sequence.prefilling = None if was_decoding else Prefill(table.length, end, start.checkpoints, start.hidden)
        sequence.table, sequence.service_at_start = table, sequence.service
        self.running.append(sequence)
        self.waiting.remove(sequence)
        self._forget_swap(sequence)
        sequence.on_start()
        return True

    def _victim_for(self, sequence: Sequence) -> Sequence | None:
        """Choose a running sequence to make way. The margin doubles, so that none is swapped out often."""
        if paused := [other for other in self.running if other.is_paused]:
            return paused[0]
        least = 2 * sequence.service + QUANTUM
        ahead = [other for other in self.running if other.service >= max(least, other.service_at_start + _LEAST_TURN)]
        if not (victim := max(ahead, key=lambda other: other.service, default=None)):
            return None
        # One that the host has no room for must be prefilled again, which only a few may have to.
        are_few = sum(other.service > 0 for other in self.waiting if not other.is_paused) <= self._parallel
        return victim if are_few or self._cache.pager.can_swap(victim.memory) else None

    def make_room(self, sequence: Sequence, end: int) -> None:
        """Give a running sequence its pages up to `end`. If there are too few, it or others are swapped out."""
        try:
            while sequence.table and not self._cache.make_room(sequence.table, end):
                self.swap_out(max(self.running, key=lambda other: (other.is_paused, other.service)))
        except Exception as error:
            self.fail(sequence, error)

    def swap_out(self, sequence: Sequence) -> None:
        """Take a sequence's memory. It goes on from a checkpoint, or from an earlier one if that has been evicted."""
        sequence.swapped = self._cache.checkpoint(sequence.memory, Role.SWAPPED)
        self.restart(sequence)

    def restart(self, sequence: Sequence) -> None:
        """Take a sequence's memory, whatever state that is in, and let it wait."""
        self._stop(sequence, keep=False)
        if sequence not in self.waiting:
            self.waiting.append(sequence)

    def fail(self, sequence: Sequence, error: Exception) -> None:
        """End a sequence with an error, and keep nothing that it has run since its last checkpoint."""
        self.remove(sequence, keep=False, poisoned=isinstance(error, NumericalError))
        sequence.fail(error)

    def remove(self, sequence: Sequence, keep: bool = True, poisoned: bool = False) -> None:
        """Forget a sequence. If its memory is sound, the prefix cache may `keep` it."""
        self.waiting = [other for other in self.waiting if other is not sequence]
        sequence.has_left = True
        self._forget_swap(sequence)
        self._stop(sequence, keep, poisoned)

    def _stop(self, sequence: Sequence, keep: bool, poisoned: bool = False) -> None:
        table, sequence.table, sequence.prefilling = sequence.table, None, None
        self.running = [other for other in self.running if other is not sequence]
        self._too_large.clear()
        if table and keep:
            self._cache.finish(table)
        elif table:
            self._cache.release(table, poisoned)

    def _forget_swap(self, sequence: Sequence) -> None:
        if sequence.swapped:
            self._cache.give_up(sequence.swapped)
            sequence.swapped = None
