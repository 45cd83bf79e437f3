"""A prompt chunk's experts, in passes: those that are resident, and then the others as they arrive."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator

import numpy as np
import torch

from ...device import phases
from ...kernels.expert_shape import CopyList, ExpertPass, addresses_in
from ...kernels.slot_table import ABSENT, Integers
from ..cards.seating import Mask
from ..needs import Needs, batches_at_once
from .ring import Ring
from .slots import Slots

# Longer chunks send experts ahead: pinned ones, for which the bus is idle anyway, and then those in the file too.
_GUESS_PINNED, _GUESS_ALL = 256, 1024
_WARMEST_NEWCOMER = 1 << 16  # far colder than any expert that decode or a profile has asked for


class Streaming:
    """It evicts nothing: a streamed expert stays only if a slot is empty."""

    def __init__(
        self, needs: Needs, slots: Slots, ring: Ring, loads: Integers, host_pointers: Integers, passing: torch.Tensor,
        away: Mask,
    ) -> None:  # fmt: skip
        """`loads` is kept up to date with each expert's routes in recent chunks. `host_pointers` is 0 for those not pinned.

        `passing` has a row for each batch of a pass, to repack it into. Those that are `away` are the peer's.
        """
        self._needs, self._slots, self._ring, self._loads, self._homes = needs, slots, ring, loads, host_pointers
        self._passing, self._away = passing, away

    def _guesses(self, layer: int, tokens: int) -> list[Integers]:
        """Batches to send before the layer's routes are known, so that the bus works during its attention."""
        (slots, heats), loads = self._slots.books, self._loads[layer]
        allowed = ((self._homes[layer] != 0) | (tokens > _GUESS_ALL)) & ~self._away[layer]
        likely = np.flatnonzero((slots[layer] == ABSENT) & allowed & ((loads > 0) | ~loads.any()))
        best = self._ring.batches(layer, likely[np.lexsort((-heats[layer, likely], -loads[likely]))])
        best = best[: batches_at_once(tokens)]
        return self._ring.batches(layer, np.sort(np.concatenate(best))) if best else []

    def _describe(
        self, layer: int, routes: Integers, batches: list[Integers], groups: list[range], given: Integers
    ) -> Integers:
        """Rows for the device: each batch's orders, and then each pass's count, experts and three tables.

        `given` has the slot that each expert is in, or is to stay in.
        """
        shape, width = self._needs.shapes[layer], len(routes) + len(routes) % 2
        described, addresses = np.zeros((len(batches) + len(groups), 5, width), np.int64), np.zeros_like(routes)
        addresses[given != ABSENT] = self._slots.addresses(given[given != ABSENT])
        members = (routes > 0) & (self._slots.books.slots[layer] != ABSENT)
        for group, own in zip(groups, described[len(batches) :], strict=True):
            for turn, passing in zip(group, addresses_in(self._passing), strict=False):
                rows = np.flatnonzero(routes[batches[turn]])
                wanted, (number, sources, targets) = batches[turn][rows], described[turn, :3]
                addresses[wanted] = np.where(
                    given[wanted] == ABSENT, passing + rows * shape.slot_bytes, addresses[wanted]
                )
                number[0], members[wanted] = len(rows), True
                sources[: len(rows)] = self._ring.entry_address(turn) + rows * shape.raw_bytes
                targets[: len(rows)] = addresses[wanted]
            experts, members = np.flatnonzero(members), np.zeros_like(members)
            own[0, 0], own[1, : len(experts)] = len(experts), experts
            own[2:, experts] = shape.tables_for(addresses[experts])
        return described

    def passes(self, layer: int, routes: Integers, tokens: int) -> Iterator[ExpertPass]:
        """`routes` counts each expert's. The first pass has the resident experts, and those that were sent ahead."""
        ring, (slots, heats) = self._ring, (numbers[layer] for numbers in self._slots.books)
        early, unsent = [batch.experts for batch in ring.queue], (routes > 0) & (slots == ABSENT)
        missing = np.flatnonzero(unsent)
        for batch in early:
            unsent[batch] = False
        batches = early + ring.batches(layer, np.flatnonzero(unsent))
        waiting = deque((layer, batch) for batch in batches[len(early) :])
        if waiting and len(early) < 2:  # the bus has work while the host prepares the rest
            ring.start(*waiting.popleft())

        vacancies, given = self._slots.vacancies(layer)[: len(missing)], slots.copy()
        given[missing[np.argsort(-routes[missing], kind="stable")[: len(vacancies)]]] = vacancies
        edges = [0, *range(len(early), len(batches), len(self._passing)), len(batches)]
        groups = list(itertools.starmap(range, itertools.pairwise(edges)))
        described = self._describe(layer, routes, batches, groups, given)
        sent = ring.upload(described)

        def fill_ring() -> None:
            while waiting and ring.has_room:
                ring.start(*waiting.popleft())

        fill_ring()
        if tokens > _GUESS_PINNED:
            self._loads[layer] = self._loads[layer] // 2 + routes
            if layer + 1 < len(self._loads):
                waiting += [(layer + 1, batch) for batch in self._guesses(layer + 1, tokens)]
                fill_ring()
        for index, group in enumerate(groups, len(batches)):
            phases.begin("expert copies")
            for turn in group:
                ring.land(CopyList(*sent[turn, :3]))
                staying = batches[turn][given[batches[turn]] != ABSENT]
                slots[staying] = given[staying]
                heats[staying] = np.maximum(heats[staying], _WARMEST_NEWCOMER * routes[staying] // tokens)
                fill_ring()
            if (count := int(described[index, 0, 0])) or not routes.any():  # a layer has at least one pass
                yield self._needs.shapes[layer].matrices(sent[index, 2:, : len(routes)], sent[index, 1, :count])
