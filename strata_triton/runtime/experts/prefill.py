"""Prefill with an expert cache: a layer is computed in passes, as its missing experts cross the bus."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch

from ... import device as devices
from ...device import phases
from ...kernels.expert_shape import CopyList, ExpertPass, addresses_in
from ...kernels.scaled import Results
from ...kernels.slot_table import ABSENT, Integers
from ...models.batch import ForwardBatch, Pending, Routes
from ...models.layers.base import Backend
from ..counters import Counters
from ..planner.needs import transfers_at_once
from ..planner.plan import Plan
from .cache import ExpertCache
from .mover import Mover
from .pending import PendingSum
from .ring import Ring
from .store import PEER, RAM, ExpertStore

# Longer chunks prefetch experts: pinned ones, for which the bus is idle anyway, and then those in other tiers too.
_PREFETCH_PINNED, _PREFETCH_ALL = 256, 1024
_WARMEST_NEWCOMER = 1 << 16  # far colder than any expert that decode or a profile has asked for


class CachedPrefill:
    """It evicts nothing: an expert that was copied in stays only if a slot is empty."""

    def __init__(
        self,
        backend: Backend,
        plan: Plan,
        cache: ExpertCache,
        store: ExpertStore,
        mover: Mover,
        counters: Counters,
    ) -> None:
        self._backend, self._plan, self._needs = backend, plan, plan.needs
        self._cache, self._store, self._mover, self._counters = cache, store, mover, counters
        self.stream = devices.SideStream(backend.device)
        self._recent_loads = np.zeros((plan.needs.model_layers, plan.needs.config.experts), np.int64)
        self._ring: Ring | None = None  # from a prompt's first chunk to its end

    def begin_prompt(self, tokens: int, all_logits: bool) -> None:
        """Borrow slots for the buffers of chunks of up to so many tokens, unless a prompt is under way."""
        if self._ring:
            return
        plan, device = self._plan, self._backend.device
        lent = self._cache.lend(plan.loan_for(tokens, all_logits))
        stuck = max(lent - devices.release_cached(device), 0)  # in a block that torch shares with something else
        devices.reserve(max(plan.prompt_bytes(tokens, all_logits) - stuck, 0), device)
        ring = Ring(self._backend, self._needs, self._mover, self.stream, tokens, self._store.kernels_read_ram)
        # Experts that get no slot are repacked here, in a row for each transfer of a pass.
        self._repacked = torch.empty(transfers_at_once(tokens), ring.entry_bytes, dtype=torch.uint8, device=device)
        self._ring = ring

    def end_prompt(self) -> None:
        """Free the buffers, if there are any, and give the cache back to the device."""
        if self._ring:
            self.stream.synchronize()
            self._repacked, self._ring = torch.empty(0), None
        self._cache.hand_to_device()

    def submit(self, routes: Routes, batch: ForwardBatch) -> Pending:
        rows = self.rows(routes.layer, routes.chunk, routes.x, routes.ids)
        return PendingSum(self._backend.kernels, self._needs.config.experts, routes, batch, rows)

    def rows(
        self, layer: int, chunk: int, x: torch.Tensor, ids: torch.Tensor, read_ids: Callable[[], Integers] | None = None
    ) -> Results:
        """Compute a row for each route. If some are a peer's, `read_ids` must return the others' experts."""
        kernels, experts = self._backend.kernels, self._needs.config.experts
        if not self._store.is_loaded:  # this is a dry run, which must only meet the same kernels
            kernels.copy_experts(self._cache.table.copy_list, 0, True)
            tables = self._cache.table.tables[layer, :, :experts]
            passes = iter([self._needs.shapes[layer].matrices(tables, tables.new_zeros(1))])
        else:
            phases.begin("expert copies")
            loads = np.bincount(read_ids() if read_ids else ids.cpu().numpy().reshape(-1), minlength=experts)
            self._counters.expert_misses += int(loads[self._cache.on_host.slots[layer] == ABSENT].sum())
            passes = self._passes(layer, loads, len(x))
        return kernels.expert_rows(x, passes, ids, self._backend.exact, self._backend.rules, chunk)

    def _passes(self, layer: int, loads: Integers, tokens: int) -> Iterator[ExpertPass]:
        """Yield the cached and prefetched experts, and then the others as they land. `loads` counts their routes."""
        ring = self._ring
        assert ring
        slots, heats = (numbers[layer] for numbers in self._cache.on_host)
        prefetched, unsent = [transfer.experts for transfer in ring.started], (loads > 0) & (slots == ABSENT)
        missing = np.flatnonzero(unsent)
        for experts in prefetched:
            unsent[experts] = False
        transfers = prefetched + ring.divide(layer, np.flatnonzero(unsent))
        ring.waiting.clear()
        ring.waiting += [(layer, experts) for experts in transfers[len(prefetched) :]]
        if len(prefetched) < 2:
            ring.start(1)  # so that the bus has work while the host prepares the rest

        vacancies, final_slots = self._cache.vacancies(layer)[: len(missing)], slots.copy()
        final_slots[missing[np.argsort(-loads[missing], kind="stable")[: len(vacancies)]]] = vacancies
        edges = [0, *range(len(prefetched), len(transfers), len(self._repacked)), len(transfers)]
        passes = list(itertools.starmap(range, itertools.pairwise(edges)))  # each is a range of the transfers
        tables = self._tables(ring, layer, loads, transfers, passes, final_slots)
        on_device = ring.upload(tables)
        ring.start()
        if tokens > _PREFETCH_PINNED:
            self._recent_loads[layer] = self._recent_loads[layer] // 2 + loads
            if layer + 1 < len(self._recent_loads):
                ring.waiting += [(layer + 1, experts) for experts in self._likely(ring, layer + 1, tokens)]
                ring.start()

        for row, turns in enumerate(passes, len(transfers)):
            phases.begin("expert copies")
            for turn in turns:
                ring.land(CopyList(*on_device[turn, :3]))
                staying = transfers[turn][final_slots[transfers[turn]] != ABSENT]
                slots[staying] = final_slots[staying]
                heats[staying] = np.maximum(heats[staying], _WARMEST_NEWCOMER * loads[staying] // tokens)
                ring.start()
            if (count := int(tables[row, 0, 0])) or not loads.any():  # a layer has at least one pass
                yield self._needs.shapes[layer].matrices(on_device[row, 2:, : len(loads)], on_device[row, 1, :count])

    def _likely(self, ring: Ring, layer: int, tokens: int) -> list[Integers]:
        """Choose transfers to start before a layer's routes are known, so that the bus works during its attention."""
        (slots, heats), loads, tiers = self._cache.on_host, self._recent_loads[layer], self._store.tiers[layer]
        allowed = np.full(len(tiers), True) if tokens > _PREFETCH_ALL else tiers == RAM
        if self._plan.peer_prefills:
            allowed &= tiers != PEER
        likely = np.flatnonzero((slots[layer] == ABSENT) & allowed & ((loads > 0) | ~loads.any()))
        hottest_first = likely[np.lexsort((-heats[layer, likely], -loads[likely]))]
        chosen = ring.divide(layer, hottest_first)[: transfers_at_once(tokens)]
        return ring.divide(layer, np.sort(np.concatenate(chosen))) if chosen else []

    def _tables(
        self,
        ring: Ring,
        layer: int,
        loads: Integers,
        transfers: list[Integers],
        passes: list[range],
        final_slots: Integers,
    ) -> Integers:
        """Build all that the device needs for a layer, to upload at once.

        Each transfer gets a copy list. Then each pass gets its number of experts, their ids, and three address tables.
        """
        shape, width = self._needs.shapes[layer], len(loads) + len(loads) % 2
        tables, addresses = np.zeros((len(transfers) + len(passes), 5, width), np.int64), np.zeros_like(loads)
        addresses[final_slots != ABSENT] = self._cache.addresses(final_slots[final_slots != ABSENT])
        members = (loads > 0) & (self._cache.on_host.slots[layer] != ABSENT)
        for turns, table in zip(passes, tables[len(transfers) :], strict=True):
            for turn, room in zip(turns, addresses_in(self._repacked), strict=False):
                rows = np.flatnonzero(loads[transfers[turn]])
                wanted, (count, sources, targets) = transfers[turn][rows], tables[turn, :3]
                has_slot = final_slots[wanted] != ABSENT
                addresses[wanted] = np.where(has_slot, addresses[wanted], room + rows * shape.slot_bytes)
                count[0], members[wanted] = len(rows), True
                sources[: len(rows)] = ring.entry_address(turn) + rows * shape.raw_bytes
                targets[: len(rows)] = addresses[wanted]
            experts, members = np.flatnonzero(members), np.zeros_like(members)
            table[0, 0], table[1, : len(experts)] = len(experts), experts
            table[2:, experts] = shape.tables_for(addresses[experts])
        return tables
