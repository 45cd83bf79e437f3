"""Keep in RAM the most useful experts that the cache lacks, and copies of those that it will evict next.

The device never evicts an expert whose slot holds its only copy. So between decode steps the host writes the coldest
back to RAM, into the buffers of those that have been fetched meanwhile. No step waits for the moves that it starts.
"""

from __future__ import annotations

import concurrent.futures
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from ...kernels.slot_table import ABSENT, Integers
from ...models.layers.base import Backend
from ...support.threads import ThreadPool
from ..counters import Counters
from ..planner.plan import Plan
from .cache import ExpertCache, HostTable
from .store import ExpertStore
from .usage import Usage
from .write_back import WriteBack

_READS_OF_A_POOL = 2  # at a time, one after the other, so that a step's own reads find the disk nearly idle
_NOBODY = np.zeros(0, np.int64)


class _Moves(NamedTuple):
    """Experts on their way into RAM, each as layer * experts + expert."""

    experts: Integers = _NOBODY
    buffers: Integers = _NOBODY


class Rebalancer:
    """The device must be idle during each call, and must then be given the store's new host pointers."""

    def __init__(
        self, backend: Backend, plan: Plan, cache: ExpertCache, store: ExpertStore, usage: Usage, counters: Counters
    ) -> None:
        self._needs, self._margins = plan.needs, plan.margins
        self._overlaps = plan.machine.on_gpu  # the CPU has no idle time to move experts in
        self._cache, self._store, self._usage, self._counters = cache, store, usage, counters
        self.margin = sum(self._margins)  # the slots that the device may evict before it needs another call
        self.write_back = WriteBack(backend, store)
        self._reader = ThreadPool(1, "reader")
        self._writes = self._reads = _Moves()
        self._reading: Future[None] | None = None
        numbers = np.arange(plan.all_experts).reshape(plan.needs.layers, -1)
        self._members = [numbers[list(pool.layers)].reshape(-1) for pool in plan.pools]
        self._free = [_NOBODY] * len(plan.pools)  # buffers that a failure has left without an expert
        self.rank()

    def rank(self) -> None:
        """Sort each pool's experts by their worth, the least first. That changes slowly, so not every call needs it."""
        self._worth = self._usage.worth().reshape(-1)
        self._members = [experts[np.argsort(self._worth[experts])] for experts in self._members]

    def rebalance(self, table: HostTable, leaving: Integers | None = None) -> None:
        """Start the next moves. If some experts are `leaving` the cache, only write those back, and wait for it."""
        self.land(reads_too=leaving is not None)
        buffer_of, (slots, heats) = self._store.ram.buffer_of.reshape(-1), (numbers.reshape(-1) for numbers in table)
        stays, held = slots != ABSENT, buffer_of != ABSENT
        may_come = ~held & self._store.may_be_in_ram.reshape(-1)
        may_come[self._reads.experts] = False
        if leaving is not None:
            stays[leaving] = False
        if leaving is not None or self._reading:
            may_come &= slots != ABSENT

        moves = []
        for pool, members in enumerate(self._members):
            cached, others = members[stays[members]], members[~stays[members]]
            cached = cached[np.argsort(heats[cached])]
            empty = self._cache.usable_slots(pool) - len(cached)  # these go first
            in_margin = max(self._margins[pool] - empty, 0)
            margin, hot = cached[:in_margin], cached[in_margin:][::-1]
            copies, wanted = hot[held[hot]], others[may_come[others]][::-1]
            if leaving is None:
                wanted = wanted[:_READS_OF_A_POOL]
            moves.append(self._exchange(pool, margin[may_come[margin]], wanted, copies, others[held[others]], slots))

        experts, buffers = map(np.concatenate, zip(*moves, strict=True))
        layers, in_cache = experts // self._needs.config.experts, slots[experts] != ABSENT
        self._writes = _Moves(experts[in_cache], buffers[in_cache])
        self.write_back.start(
            layers[in_cache], self._cache.addresses(slots[self._writes.experts]), self._writes.buffers
        )
        if not in_cache.all():
            self._reads = _Moves(experts[~in_cache], buffers[~in_cache])
            self._reading = self._reader.submit(self._read, self._reads)
            self._counters.file_bytes += sum(self._needs.shapes[layer].file_bytes for layer in layers[~in_cache])
        if leaving is not None or not self._overlaps:
            self.land()

    def _exchange(
        self, pool: int, needed: Integers, wanted: Integers, copies: Integers, holders: Integers, slots: Integers
    ) -> _Moves:
        """Find buffers for the `needed` experts, and for those of the `wanted` that are worth more than a holder.

        Free buffers go first, then the `copies` of cached experts, and then those of the `holders`, in their order.
        """
        free, buffer_of = self._free[pool], self._store.ram.buffer_of.reshape(-1)
        takers, spare = np.concatenate([needed, wanted]), len(free) + len(copies)
        count = min(len(takers), spare + len(holders))
        if (first := max(len(needed), spare)) < count:
            worth, is_in_file = self._worth[takers[first:count]], slots[takers[first:count]] == ABSENT
            worth -= is_in_file * (worth % 1) / 2  # or nearly equal experts would change places again and again
            count = first + int(
                np.logical_and.accumulate(worth > self._worth[holders[first - spare : count - spare]]).sum()
            )
        dropped = np.concatenate([copies, holders[:count]])[: max(count - len(free), 0)]
        buffers, self._free[pool] = np.concatenate([free[:count], buffer_of[dropped]]), free[count:]
        buffer_of[dropped] = ABSENT
        return _Moves(takers[:count], buffers)

    def land(self, reads_too: bool = True) -> None:
        """Wait for the moves, and enter their experts in RAM. Unless `reads_too`, unfinished reads may go on."""
        self.write_back.wait()
        self._enter(self._writes)
        self._writes = _Moves()
        if self._reading and (reads_too or self._reading.done()):
            self._reading.result()
            self._enter(self._reads)
            self._reads, self._reading = _Moves(), None

    def _enter(self, moves: _Moves) -> None:
        self._store.ram.buffer_of.flat[moves.experts] = moves.buffers
        self._store.file.drop_cached(moves.experts)

    def _read(self, moves: _Moves) -> None:
        for expert, buffer in zip(moves.experts.tolist(), moves.buffers.tolist(), strict=True):
            layer, within = divmod(expert, self._needs.config.experts)
            self._store.file.read_on_this_thread(layer, np.array([within]), self._store.ram.view(buffer).numpy())

    def abandon(self) -> None:
        """Wait for the moves of work that has failed, whatever becomes of them, and take back their buffers."""
        concurrent.futures.wait([self._reader.submit(lambda: None)])
        self.write_back.abandon()
        self._writes, self._reads, self._reading, ram = _Moves(), _Moves(), None, self._store.ram
        self._free = [np.setdiff1d(np.flatnonzero(ram.pools == pool), ram.buffer_of) for pool in range(len(self._free))]

    def close(self) -> None:
        self._reader.shutdown()
        self.write_back.close()
