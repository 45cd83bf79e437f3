"""Prefill of a group of chunks, which go through each block in turn, so that a layer's experts are moved once for all.

The experts that the group will probably need land in a buffer while the chunks' attention runs. Once the last chunk
has been routed, the others follow, and then each chunk computes its experts as it would if all were resident.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ...device import phases
from ...kernels.expert_shape import CopyList, ExpertPass, address_of
from ...kernels.slot_table import ABSENT, Integers
from ...models.batch import ForwardBatch, Pending, Routes, concatenated
from .pending import PendingSum
from .prefill import CachedPrefill


class _Deferred(NamedTuple):
    wait: Callable[[], torch.Tensor]


class GroupedPrefill:
    """The executor of one group. All its chunks must submit a layer, and wait for it, before any submits the next."""

    def __init__(self, single: CachedPrefill, tokens: int, chunks: int) -> None:
        """It uses the buffers of the `single` chunks' executor. `tokens` are the whole group's."""
        assert single.ring
        self._single, self._ring, self._tokens, self._chunks = single, single.ring, tokens, chunks
        self._submitted: list[torch.Tensor] = []  # each chunk's ids, until the layer's first wait
        self._matrices: ExpertPass = ()
        self._begin(single.needs.visits[0])
        self._ring.start()

    def _begin(self, layer: int) -> None:
        """Queue a layer's likely experts."""
        slots = self._single.cache.on_host.slots[layer]
        size = self._single.needs.shapes[layer].slot_bytes
        self._addresses = address_of(self._single.repacked) + np.arange(len(slots)) * size
        self._addresses[slots != ABSENT] = self._single.cache.addresses(slots[slots != ABSENT])
        self._is_unsent = slots == ABSENT
        self._queue(layer, np.sort(self._single.likely(layer, self._tokens)))
        self._per_chunk = -(-len(self._landings) // self._chunks)

    def _queue(self, layer: int, experts: Integers) -> None:
        """Queue transfers, and upload their copy lists. The ring must have no others."""
        ring, size = self._ring, self._single.needs.shapes[layer].raw_bytes
        is_staged, self._is_unsent[experts] = self._single.mover.is_staged(layer)[experts], False
        direct, staged = ring.divide(layer, experts[~is_staged]), ring.divide(layer, experts[is_staged])
        ring.read(layer, staged)
        lists = np.zeros((len(direct + staged), 3, len(self._addresses) + len(self._addresses) % 2), np.int64)
        for turn, (transfer, (count, sources, targets)) in enumerate(zip(direct + staged, lists, strict=True)):
            count[0], targets[: len(transfer)] = len(transfer), self._addresses[transfer]
            sources[: len(transfer)] = ring.entry_address(turn) + np.arange(len(transfer)) * size
        on_device = ring.upload(lists) if len(lists) else ()
        self._landings = [(CopyList(*rows), turn >= len(direct)) for turn, rows in enumerate(on_device)]
        ring.waiting += [(layer, transfer) for transfer in direct + staged]

    def _land(self, count: int) -> None:
        phases.begin("expert copies")
        for copy_list, is_staged in self._landings[:count]:
            self._ring.land(copy_list, is_staged)
            self._ring.start()
        del self._landings[:count]

    def submit(self, routes: Routes, batch: ForwardBatch) -> Pending:
        self._submitted.append(routes.ids)
        if len(self._submitted) < self._chunks:
            self._land(self._per_chunk)
        return _Deferred(functools.partial(self._compute, routes, batch))

    def _complete(self, layer: int) -> None:
        """Land all that a layer's routes need, give the busiest any empty slots, and queue the next layer's."""
        single, shape = self._single, self._single.needs.shapes[layer]
        phases.begin("expert copies")
        loads = single.count(layer, concatenated(self._submitted).cpu().numpy().reshape(-1))
        self._submitted, following = [], single.begin_visit(layer)
        self._land(len(self._landings))
        self._queue(layer, np.flatnonzero(self._is_unsent & (loads > 0)))
        self._ring.start()
        self._land(len(self._landings))

        final_slots = single.final_slots(loads)
        if len(staying := np.flatnonzero(final_slots != single.cache.on_host.slots[layer])):
            packed = CopyList.packed(self._addresses[staying], single.cache.addresses(final_slots[staying]))
            single.backend.kernels.copy_experts(CopyList(*self._ring.upload(packed)), shape.slot_bytes, False)
            single.cache.enter(layer, staying, final_slots, loads, self._tokens)
        used, tables = np.flatnonzero(loads), np.zeros((4, len(loads) + len(loads) % 2), np.int64)
        tables[0, : len(used)], tables[1:, used] = used, shape.tables_for(self._addresses[used])
        on_device = self._ring.upload(tables)
        self._matrices = single.store.matrices(layer, on_device[1:, : len(loads)], on_device[0, : len(used)])
        if following is not None:
            self._begin(following)

    def _compute(self, routes: Routes, batch: ForwardBatch) -> torch.Tensor:
        if self._submitted:
            self._complete(routes.layer)
        backend, experts = self._single.backend, self._single.needs.config.experts
        rows = backend.kernels.expert_rows(
            routes.x, [self._matrices], routes.ids, backend.exact, backend.rules, routes.chunk
        )
        total = PendingSum(backend.kernels, experts, routes, batch, rows).wait()
        self._ring.start()  # this takes the host long, so it comes once the card has work
        return total
