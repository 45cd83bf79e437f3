"""A prompt chunk's experts, in passes: those that are resident, and each batch of the others as it arrives."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

import numpy as np
import torch

from ... import phases
from ...kernels.directory import ABSENT, Integers
from ...kernels.expert_shape import Orders, Pass, address_of
from ..needs import RING_ENTRIES, Needs
from .ring import Ring
from .slots import Slots

# Longer chunks send experts ahead: pinned ones, for which the bus is idle anyway, and then those in the file too.
_GUESS_PINNED, _GUESS_ALL = 256, 1024
_TOKENS_PER_GUESS = 1024  # on an H100, a layer's other work on so many takes as long as a batch's copy
_WARMEST_NEWCOMER = 1 << 16  # far colder than any expert that decode or a profile has asked for


class Streaming:
    """It evicts nothing: a streamed expert stays only if a slot is empty."""

    def __init__(
        self, needs: Needs, slots: Slots, ring: Ring, loads: Integers, homes: Integers, device: torch.device
    ) -> None:
        """`loads` is kept up to date with each expert's routes in recent chunks. `homes` is 0 for those not pinned."""
        self._needs, self._slots, self._ring, self._loads, self._homes = needs, slots, ring, loads, homes
        self._passing = torch.empty(ring.entry_bytes, dtype=torch.uint8, device=device)

    def _guesses(self, layer: int, tokens: int) -> list[Integers]:
        """Batches to send before the layer's routes are known, so that the bus works during its attention."""
        (slots, heats), loads = self._slots.books, self._loads[layer]
        allowed = (self._homes[layer] != 0) | (tokens > _GUESS_ALL)
        likely = np.flatnonzero((slots[layer] == ABSENT) & allowed & ((loads > 0) | ~loads.any()))
        best = self._ring.batches(layer, likely[np.lexsort((-heats[layer, likely], -loads[likely]))])
        best = best[: min(-(-tokens // _TOKENS_PER_GUESS), RING_ENTRIES - 1)]
        return self._ring.batches(layer, np.sort(np.concatenate(best))) if best else []

    def _describe(self, layer: int, routes: Integers, batches: list[Integers], homes: Integers) -> Integers:
        """For each batch, and last for the resident experts: the orders' three rows, the experts, and three tables.

        `homes` has the slot that each expert is in or is to stay in.
        """
        shape, experts = self._needs.shapes[layer], len(routes)
        described, addresses = np.zeros((len(batches) + 1, 7, experts + experts % 2), np.int64), np.zeros_like(routes)
        addresses[homes != ABSENT] = self._slots.addresses(homes[homes != ABSENT])
        offsets = np.array([[part.slot_offset] for part in shape.parts])
        for turn, batch in enumerate([*batches, np.flatnonzero(self._slots.books.slots[layer] != ABSENT)]):
            rows, (number, sources, targets, listed) = np.flatnonzero(routes[batch]), described[turn, :4]
            wanted, count = batch[rows], len(rows)
            passing = address_of(self._passing) + rows * shape.slot_bytes
            number[0], listed[:count] = count, wanted
            sources[:count] = self._ring.entry_address(turn) + rows * shape.raw_bytes
            targets[:count] = np.where(homes[wanted] == ABSENT, passing, addresses[wanted])
            described[turn, 4:][:, wanted] = targets[:count] + offsets
        return described

    def passes(self, layer: int, routes: Integers, tokens: int) -> Iterator[Pass]:
        """`routes` counts each expert's."""
        ring, (slots, heats) = self._ring, (numbers[layer] for numbers in self._slots.books)
        early, unsent = [batch.experts for batch in ring.queue], (routes > 0) & (slots == ABSENT)
        missing = np.flatnonzero(unsent)
        for batch in early:
            unsent[batch] = False
        batches = early + ring.batches(layer, np.flatnonzero(unsent))
        waiting = deque((layer, batch) for batch in batches[len(early) :])
        if waiting and len(early) < 2:  # the bus has work while the host prepares the rest
            ring.start(*waiting.popleft())

        vacancies, homes = self._slots.vacancies(layer)[: len(missing)], slots.copy()
        homes[missing[np.argsort(-routes[missing], kind="stable")[: len(vacancies)]]] = vacancies
        described = self._describe(layer, routes, batches, homes)
        sent, turns = ring.upload(described), list(range(len(batches)))
        turns.insert(len(early), len(batches))  # those that are here already go first, to free their entries
        if tokens > _GUESS_PINNED:
            self._loads[layer] = self._loads[layer] // 2 + routes
            if layer + 1 < len(self._loads):
                waiting += [(layer + 1, batch) for batch in self._guesses(layer + 1, tokens)]

        def fill_ring() -> None:
            while waiting and ring.has_room:
                ring.start(*waiting.popleft())

        fill_ring()
        for turn in turns:
            (number, sources, targets, listed, *tables), count = sent[turn], int(described[turn, 0, 0])
            if turn < len(batches):
                phases.begin("expert copies")
                ring.land(Orders(number, sources, targets))
                staying = batches[turn][homes[batches[turn]] != ABSENT]
                slots[staying] = homes[staying]
                heats[staying] = np.maximum(heats[staying], _WARMEST_NEWCOMER * routes[staying] // tokens)
                fill_ring()
            if count:
                gate, up, down = self._needs.shapes[layer].matrices([table[: len(routes)] for table in tables])
                yield Pass(gate, up, down, listed[:count])
