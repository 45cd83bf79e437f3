"""A prompt chunk's experts, in passes: those that are resident, and each batch of the others as it arrives."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

import numpy as np
import torch

from ... import phases
from ...kernels.directory import ABSENT, Integers
from ...kernels.expert_shape import Pass, address_of
from ..needs import RING_ENTRIES, Needs
from .ring import Ring, upload_together
from .slots import Slots

_GUESSING_TOKENS, _GUESSING_LOAD = 1024, 16  # a longer chunk, with more routes an expert, touches nearly all
_WARMEST_NEWCOMER = 1 << 16  # far colder than any expert that decode or a profile has asked for


class Streaming:
    """It evicts nothing: a streamed expert stays only if a slot is empty."""

    def __init__(self, needs: Needs, slots: Slots, ring: Ring, loads: Integers, device: torch.device) -> None:
        """`loads` is kept up to date with each expert's routes in the last long chunk."""
        self._needs, self._slots, self.ring, self._loads, self._device = needs, slots, ring, loads, device
        self._passing = torch.empty(ring.batch_experts * needs.largest_expert, dtype=torch.uint8, device=device)

    def _pass(self, layer: int, experts: Integers, addresses: Integers) -> Pass:
        *tables, only = upload_together(self._device, *self._slots.table(layer, experts, addresses), experts)
        gate, up, down = self._needs.shapes[layer].matrices(tables)
        return Pass(gate, up, down, only)

    def _guesses(self, layer: int) -> list[Integers]:
        """Batches to send before the layer's routes are known, so that the bus works during its attention."""
        (slots, heats), loads = self._slots.books, self._loads[layer]
        likely = np.flatnonzero((slots[layer] == ABSENT) & ((loads > 0) | ~loads.any()))
        best = likely[np.lexsort((-heats[layer, likely], -loads[likely]))][: RING_ENTRIES * self.ring.batch_experts]
        return self.ring.batches(np.sort(best))

    def passes(self, layer: int, routes: Integers, tokens: int) -> Iterator[Pass]:
        """`routes` counts each expert's."""
        ring, (slots, heats) = self.ring, (numbers[layer] for numbers in self._slots.books)
        resident, missing = (np.flatnonzero((routes > 0) & side) for side in (slots != ABSENT, slots == ABSENT))
        early = [batch.experts for batch in ring.queue]
        late = np.setdiff1d(missing, np.concatenate(early)) if early else missing
        waiting = deque((layer, batch) for batch in ring.batches(late))
        turns = [True] * (len(early) + len(waiting))
        if len(resident):  # a batch that is here already goes first, to free its entry for the bus
            turns.insert(bool(early), False)
        if tokens > _GUESSING_TOKENS and routes.mean() >= _GUESSING_LOAD:
            self._loads[layer] = routes
            if layer + 1 < len(self._loads):
                waiting += [(layer + 1, batch) for batch in self._guesses(layer + 1)]

        def fill_ring() -> None:
            while waiting and ring.has_room:
                ring.start(*waiting.popleft())

        fill_ring()
        vacancies, given = self._slots.vacancies(layer)[: len(missing)], np.full(len(routes), ABSENT)
        given[missing[np.argsort(-routes[missing], kind="stable")[: len(vacancies)]]] = vacancies
        for is_streamed in turns:
            if not is_streamed:
                yield self._pass(layer, resident, self._slots.addresses(slots[resident]))
                continue
            phases.begin("expert copies")
            rows = np.flatnonzero(routes[ring.queue[0].experts])
            experts = ring.queue[0].experts[rows]
            staying = experts[stays := given[experts] != ABSENT]
            addresses = address_of(self._passing) + rows * self._needs.shapes[layer].slot_bytes
            addresses[stays] = self._slots.addresses(given[staying])
            ring.land(rows, addresses)
            slots[staying] = given[staying]
            heats[staying] = np.maximum(heats[staying], _WARMEST_NEWCOMER * routes[staying] // tokens)
            fill_ring()
            if len(experts):
                yield self._pass(layer, experts, addresses)
