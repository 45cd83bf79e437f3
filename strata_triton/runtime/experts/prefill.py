"""Prefill with an expert cache: a layer is computed in passes, as its missing experts cross the bus."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch

from ... import device as devices
from ...device import phases
from ...kernels.expert_shape import CopyList, ExpertPass, address_of
from ...kernels.scaled import Results
from ...kernels.slot_table import ABSENT, Integers
from ...models.batch import ForwardBatch, Pending, Routes
from ...models.layers.base import Backend
from ..counters import Counters
from ..planner.needs import PASS_TRANSFERS
from ..planner.placement import Mask
from ..planner.plan import Plan
from .cache import ExpertCache
from .mover import Mover
from .pending import PendingSum
from .ring import Ring
from .store import ExpertStore
from .usage import Usage

if TYPE_CHECKING:
    from .cpu.prefill import CpuPrefill

_PREFETCH_TOKENS = 256  # longer chunks send experts ahead of their routes, since the bus and the disk would be idle
_LIKELY = 0.3  # routes that an expert must be expected to get, to be sent or read ahead
_READ_AHEAD_BYTES = 4096  # for each token; an SSD reads about so many during a layer's other work
_FIRST_PREFETCH, _LEAST_PREFETCH = 2.0, 0.25  # transfers
_IF_IDLE, _IF_BUSY = 1.2, 1 / 1.05  # an idle bus costs more than a few experts that are sent in vain


class CachedPrefill:
    """It evicts nothing from the cache: an expert that was copied in stays only if a slot is empty.

    One that was read from the file stays in RAM, if that has one of the same layer which is worth less.
    """

    def __init__(
        self,
        backend: Backend,
        plan: Plan,
        cache: ExpertCache,
        store: ExpertStore,
        mover: Mover,
        usage: Usage,
        counters: Counters,
    ) -> None:
        self.backend, self.needs, self._plan, self.usage = backend, plan.needs, plan, usage
        self.cache, self.store, self.mover, self.counters = cache, store, mover, counters
        self.stream = devices.SideStream(backend.device)
        self.cpu: CpuPrefill | None = None
        self.fetch_seconds = math.inf  # of an expert, until it is measured
        self.learns = False  # the chunks are real ones, and no trials
        self.ring: Ring | None = None  # from a prompt's first chunk to its end
        self.repacked = torch.empty(0)  # room for the experts that get no slot
        self._uses_cpu = False
        self._prefetched = defaultdict[int, float](lambda: _FIRST_PREFETCH)  # by the bits of a chunk's length
        self._read_ahead: list[Integers] = []  # the next layer's staged transfer, if it has one
        self._visit = -1  # the latest, as its place in `needs.visits`

    def begin_prompt(self, tokens: int, all_logits: bool, chunks: int, end: int, lent: int) -> None:
        """Make the buffers for groups of so many `chunks` of up to so many tokens. The cache has `lent` some bytes."""
        device = self.backend.device
        stuck = max(lent - devices.release_cached(device), 0)  # in a block that torch shares with something else
        devices.reserve(max(self._plan.prompt_bytes(tokens, all_logits, chunks, end) - stuck, 0), device)
        ring = Ring(self.backend, self.needs, self.mover, self.stream, tokens, self.store.kernels_read_ram)
        self.repacked = torch.empty(self.needs.repacked_bytes(tokens, chunks), dtype=torch.uint8, device=device)
        self._uses_cpu, self._read_ahead, self._visit = self.learns and not all_logits, [], -1
        self.ring = ring

    def end_prompt(self) -> None:
        """Free the buffers, if there are any."""
        if self.ring:
            self.mover.read_buffers.abandon()
            self.stream.synchronize()
            self.repacked, self.ring = torch.empty(0), None

    def submit(self, routes: Routes, batch: ForwardBatch) -> Pending:
        rows = self.rows(routes.layer, routes.chunk, routes.x, routes.ids)
        return PendingSum(self.backend.kernels, self.needs.config.experts, routes, batch, rows)

    def rows(
        self, layer: int, chunk: int, x: torch.Tensor, ids: torch.Tensor, read_ids: Callable[[], Integers] | None = None
    ) -> Results:
        """Compute a row for each route. If some are a peer's, `read_ids` must return the others' experts."""
        backend, ring = self.backend, self.ring
        if not self.store.is_loaded:  # this is a dry run, which must only meet the same kernels
            backend.kernels.copy_experts(self.cache.table.copy_list, 0, True)
            tables = self.cache.table.tables[layer, :, : self.needs.config.experts]
            matrices = self.store.matrices(layer, tables, tables.new_zeros(1))
            return backend.kernels.expert_rows(x, [matrices], ids, backend.exact, backend.rules, chunk)

        assert ring
        phases.begin("expert copies")
        chosen = read_ids() if read_ids else ids.cpu().numpy().reshape(-1)
        loads = self.count(layer, chosen)
        following = self.begin_visit(layer)
        final_slots = self.final_slots(loads)
        unsent = (loads > 0) & (self.cache.on_host.slots[layer] == ABSENT)
        for experts in (*(transfer.experts for transfer in ring.started), *self._read_ahead):
            unsent[experts] = False
        in_ram, job, computed = self.store.ram.buffer_of[layer] != ABSENT, None, np.zeros(0, np.int64)
        direct = int((unsent & (in_ram | self.store.on_helpers[layer])).sum())
        reading = (unsent.sum() - direct) * self.needs.shapes[layer].file_bytes / self.store.file.bytes_per_second
        if self.cpu and self._uses_cpu:
            candidates = np.flatnonzero(unsent & (final_slots == ABSENT) & in_ram)
            if len(computed := self.cpu.choose(candidates, loads, direct, reading, len(x))):
                job = self.cpu.submit(layer, computed, loads[computed], x, chosen, ring)
                unsent[computed], loads[computed] = False, 0

        def prefetch() -> None:
            # Where the disk is the limit, a prefetch only delays the next layer's reads.
            is_bound_by_bus = reading <= max(direct, 1) * self.fetch_seconds
            if len(x) > _PREFETCH_TOKENS and following is not None and is_bound_by_bus:
                self._prefetch(ring, following, len(x))

        passes = self._passes(ring, layer, following, loads, unsent, final_slots, len(x), computed)
        results = backend.kernels.expert_rows(x, passes, ids, backend.exact, backend.rules, chunk)
        if self.cpu and job:
            return self.cpu.combine(job, results, ring, prefetch)
        prefetch()
        return results

    def begin_visit(self, layer: int) -> int | None:
        """Note that a chunk or a group has reached a layer's experts. Return the layer that it will reach next."""
        visits = self.needs.visits
        self._visit = (self._visit + 1) % len(visits)
        assert visits[self._visit] == layer
        return visits[self._visit + 1] if self._visit + 1 < len(visits) else None

    def expects(self, layer: int) -> bool:
        """Return whether a prompt is under way, and has this layer next."""
        return bool(self.ring) and self.needs.visits[(self._visit + 1) % len(self.needs.visits)] == layer

    def skip_to(self, layer: int) -> None:
        """Let a prompt that has just begun start at this layer."""
        self._visit = self.needs.visits.index(layer) - 1

    def final_slots(self, loads: Integers) -> Integers:
        """Return the slots that this visit's layer will have, once those of its experts that stay have arrived."""
        return self.cache.with_vacancies_filled(self._visit, loads)

    def count(self, layer: int, ids: Integers) -> Integers:
        """Count some of a layer's routes, and return how many each expert has."""
        loads = np.bincount(ids, minlength=self.needs.config.experts)
        self.counters.expert_misses += int(loads[self.cache.on_host.slots[layer] == ABSENT].sum())
        if self.learns:
            self.usage.note_prompt(layer, loads)
        return loads

    def likely(self, layer: int, tokens: int) -> Integers:
        """List the missing experts that so many tokens will probably use, the likeliest first."""
        expected = self.usage.shares(layer) * tokens * self.needs.config.top_k
        is_likely = (self.cache.on_host.slots[layer] == ABSENT) & (expected >= _LIKELY)
        likely = np.flatnonzero(is_likely & ~self.store.in_peers_prompts[layer])
        return likely[np.argsort(-expected[likely], kind="stable")]

    def _passes(
        self,
        ring: Ring,
        layer: int,
        following: int | None,
        loads: Integers,
        unsent: Mask,
        final_slots: Integers,
        tokens: int,
        on_cpu: Integers,
    ) -> Iterator[ExpertPass]:
        """Yield the cached and prefetched experts, and then the others as they land. Staged ones come last."""
        is_staged, prefetched = self.mover.is_staged(layer), [transfer.experts for transfer in ring.started]
        direct = ring.divide(layer, np.flatnonzero(unsent & ~is_staged))
        staged = ring.divide(layer, np.flatnonzero(unsent & is_staged))
        ring.read(layer, staged)
        transfers, first_staged = prefetched + direct + self._read_ahead + staged, len(prefetched) + len(direct)
        self._correct_prefetch(ring, tokens)
        ring.waiting.clear()
        ring.waiting += [(layer, experts) for experts in transfers[len(prefetched) :]]
        if len(prefetched) < 2:
            ring.start(1)  # so that the bus has work while the host prepares the rest

        # The staged transfers start a pass, so that the others' experts are computed while the disk works.
        direct_starts = range(len(prefetched), first_staged, PASS_TRANSFERS)
        starts = *direct_starts, *range(first_staged, len(transfers), PASS_TRANSFERS)
        passes = list(itertools.starmap(range, itertools.pairwise([0, *starts, len(transfers)])))
        tables = self._tables(ring, layer, loads, transfers, passes, final_slots)
        on_device = ring.upload(tables)
        ring.start()
        replaced = self._replacements(layer, transfers[first_staged:], final_slots, on_cpu)
        self._read_ahead = []
        if following is not None and following != layer:  # this layer's experts are about to change their tiers
            self._read_next_layer(ring, following, tokens)

        for row, turns in enumerate(passes, len(transfers)):
            phases.begin("expert copies")
            for turn in turns:
                raw = ring.land(CopyList(*on_device[turn, :3]), turn >= first_staged)
                self.cache.enter(layer, transfers[turn], final_slots, loads, tokens)
                if len(rows := np.flatnonzero(replaced[transfers[turn]] != ABSENT)):
                    self._keep(layer, transfers[turn][rows], replaced, raw, rows)
                ring.start()
            if (count := int(tables[row, 0, 0])) or not loads.any():  # a layer has at least one pass
                yield self.store.matrices(layer, on_device[row, 2:, : len(loads)], on_device[row, 1, :count])

    def _prefetch(self, ring: Ring, layer: int, tokens: int) -> None:
        """Give the bus some likely experts to carry during a layer's attention."""
        likely = self.likely(layer, tokens)
        count = math.ceil(self._prefetched[tokens.bit_length()] * ring.capacity(layer))
        chosen = likely[~self.mover.is_staged(layer)[likely]][:count]
        ring.waiting += [(layer, experts) for experts in ring.divide(layer, np.sort(chosen))]
        ring.start()

    def _correct_prefetch(self, ring: Ring, tokens: int) -> None:
        """Prefetch more if the bus is idle by the time that a layer's own transfers are known, and else less."""
        if ring.started:
            transfers = self._prefetched[tokens.bit_length()]
            transfers *= _IF_IDLE if ring.started[-1].copied.is_passed() else _IF_BUSY
            self._prefetched[tokens.bit_length()] = min(max(transfers, _LEAST_PREFETCH), PASS_TRANSFERS)

    def _read_next_layer(self, ring: Ring, layer: int, tokens: int) -> None:
        """Give the disk a few likely experts to read during a layer's attention."""
        if tokens > _PREFETCH_TOKENS and (is_staged := self.mover.is_staged(layer)).any():
            likely = self.likely(layer, tokens)
            size = _READ_AHEAD_BYTES * tokens
            chosen = likely[is_staged[likely]][: math.ceil(size / self.needs.shapes[layer].largest_bytes)]
            self._read_ahead = ring.divide(layer, np.sort(chosen))
            ring.read(layer, self._read_ahead)

    def _replacements(self, layer: int, staged: list[Integers], final_slots: Integers, on_cpu: Integers) -> Integers:
        """Return, for each of a layer's experts, the one whose place in RAM it is to take, or ABSENT."""
        ram, replaced = self.store.ram, np.full(len(final_slots), ABSENT)
        if not (staged and self.learns):
            return replaced
        buffers, read = ram.buffer_of[layer], np.concatenate(staged)
        worth = self.usage.worth(layer)
        read = read[(buffers[read] == ABSENT) & (final_slots[read] == ABSENT) & self.store.may_be_in_ram[layer, read]]
        may_leave = ram.is_pinned[buffers] & (self.cache.on_host.slots[layer] == ABSENT)
        may_leave[on_cpu] = False  # it is still reading them
        held = np.flatnonzero(may_leave)
        count = min(len(read), len(held))
        best, worst = read[np.argsort(-worth[read])[:count]], held[np.argsort(worth[held])[:count]]
        gains = worth[best] > worth[worst]
        replaced[best[gains]] = worst[gains]
        return replaced

    def _keep(self, layer: int, experts: Integers, replaced: Integers, raw: torch.Tensor, rows: Integers) -> None:
        """Copy experts from the ring to RAM. The stream's order puts that after the sends of those that give way."""
        ram = self.store.ram
        buffers = ram.buffer_of[layer, replaced[experts]]
        ram.buffer_of[layer, replaced[experts]] = ABSENT
        with self.stream.current():
            ram.receive(buffers, raw, rows)
        ram.buffer_of[layer, experts] = buffers  # nobody reads them before the ring's stream has got this far
        self.store.file.drop_cached(layer * len(replaced) + experts)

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
        shape, width = self.needs.shapes[layer], len(loads) + len(loads) % 2
        tables, addresses = np.zeros((len(transfers) + len(passes), 5, width), np.int64), np.zeros_like(loads)
        addresses[final_slots != ABSENT] = self.cache.addresses(final_slots[final_slots != ABSENT])
        members = (loads > 0) & (self.cache.on_host.slots[layer] != ABSENT)
        for turns, table in zip(passes, tables[len(transfers) :], strict=True):
            for turn, room in zip(turns, itertools.count(address_of(self.repacked), ring.entry_bytes)):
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
