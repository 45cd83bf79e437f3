"""Keep in RAM the most useful experts that the cache lacks, and copies of those that it will evict next.

The device never evicts an expert whose slot holds its only copy. So between decode steps the host writes the coldest
back to RAM, into the buffers of those that have been fetched meanwhile. No step waits for the moves that it starts.
"""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ... import device as devices
from ...kernels.expert_shape import CopyList, ExpertShape, address_of
from ...kernels.slot_table import ABSENT, Integers
from ...models.layers.base import Backend
from ...support import copying, host
from ..counters import Counters
from ..planner.plan import Plan
from .cache import ExpertCache, HostTable
from .store import ExpertStore
from .usage import Usage

_MOST_READS = 16  # experts at a time, one after the other, so that a step's own reads find the disk nearly idle
_MARGIN, _ARRIVING = 3.0, 4.0  # priorities, above any that `Usage.worth` gives


class _Move(NamedTuple):
    """Experts on their way into RAM."""

    experts: Integers  # as layer * experts + expert
    buffers: Integers
    work: Future[None]


def _ranks(groups: Integers, values: NDArray[np.float64]) -> tuple[Integers, Integers]:
    """Sort by group, and then by values from 0 to 1. Return that order, and each item's place in its group."""
    order = np.argsort(2 * groups + values)
    counts = np.bincount(groups)
    return order, np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)


class Rebalancer:
    """The device must be idle during each call, and must then be given the store's new host pointers."""

    def __init__(
        self, backend: Backend, plan: Plan, cache: ExpertCache, store: ExpertStore, usage: Usage, counters: Counters
    ) -> None:
        self._backend, self._needs, self._cache, self._store = backend, plan.needs, cache, store
        self._usage, self._counters, self._experts = usage, counters, plan.needs.config.experts
        self._pool_of = np.repeat(plan.pool_of_layers, self._experts)
        self._margins, self._slots = np.array(plan.margins), np.array([pool.slots for pool in plan.pools])
        shapes = plan.needs.shapes
        self._shapes = {shape: np.array([other == shape for other in shapes]) for shape in shapes}  # with their layers
        self._stream = devices.SideStream(backend.device)
        self._staging = torch.empty(plan.needs.staging_bytes, dtype=torch.uint8, device=backend.device)
        self._threads = {
            kind: ThreadPoolExecutor(1, f"strata_triton-{kind}", host.confine, (set(),))
            for kind in ("writer", "reader")
        }
        self._moves: dict[str, _Move] = {}  # by thread

    @property
    def margin(self) -> int:
        """The number of slots that the device may evict before it needs another call."""
        return int(self._margins.sum())

    def dry_run(self) -> None:
        """Make the kernel calls of a write-back."""
        for part in dict.fromkeys(part for shape in self._needs.shapes for part in shape.fetched_parts):
            self._backend.kernels.write_back(self._cache.table.copy_list, part, True)

    def rebalance(self, table: HostTable, leaving: Integers | None = None) -> None:
        """Start the next moves. If some experts are `leaving` the cache, only write those back, and wait for it."""
        self.land(reads_too=leaving is not None)
        ram, slots = self._store.ram, table.slots.reshape(-1)
        stays = slots != ABSENT
        if leaving is not None:
            stays[leaving] = False
        incoming, outgoing = self._choose(table, stays)
        in_cache = slots[incoming] != ABSENT
        reads = incoming[~in_cache][: 0 if self._moves or leaving is not None else _MOST_READS]
        experts = np.concatenate([incoming[in_cache], reads])

        is_free = ram.pools != ABSENT
        for taken in (ram.buffer_of, *(move.buffers for move in self._moves.values())):
            is_free[taken] = False
        free, buffers, dropped = np.flatnonzero(is_free), np.zeros_like(experts), [experts[:0]]
        for pool in np.unique(self._pool_of[experts]):
            takers, empty = self._pool_of[experts] == pool, free[ram.pools[free] == pool]
            dropped.append(outgoing[self._pool_of[outgoing] == pool][: max(takers.sum() - len(empty), 0)])
            buffers[takers] = np.concatenate([empty, ram.buffer_of.flat[dropped[-1]]])[: takers.sum()]
        ram.buffer_of.flat[np.concatenate(dropped)] = ABSENT

        written = len(experts) - len(reads)
        addresses = self._cache.addresses(slots[experts[:written]])
        self._start("writer", self._write_back, experts[:written], buffers[:written], addresses)
        self._start("reader", self._read, reads, buffers[written:])
        self._counters.file_bytes += sum(self._needs.shapes[layer].file_bytes for layer in reads // self._experts)
        if leaving is not None or self._backend.device.type == "cpu":
            self.land()

    def _choose(self, table: HostTable, stays: NDArray[np.bool_]) -> tuple[Integers, Integers]:
        """Return the experts that RAM should take, the best first, and those that it may drop, the worst first."""
        ram, pool_of, pools = self._store.ram, self._pool_of, len(self._slots)
        held = ram.held.reshape(-1)
        at_hand = held | (table.slots.reshape(-1) != ABSENT)
        priority = self._usage.worth(at_hand.reshape(table.slots.shape)).reshape(-1)

        cached = np.flatnonzero(stays)
        heats = table.heats.flat[cached]
        order, coldness = _ranks(pool_of[cached], heats / (heats.max(initial=0) + 1))
        margins = self._margins - (self._slots - np.bincount(pool_of[cached], minlength=pools))  # empty slots go first
        cached = cached[order]
        priority[cached] = np.where(coldness < margins[pool_of[cached]], _MARGIN, -(coldness + 1) / (len(cached) + 1))
        for move in self._moves.values():
            held[move.experts], priority[move.experts] = True, _ARRIVING

        experts = np.flatnonzero(self._store.may_be_in_ram.reshape(-1) & (held | (priority > 0)))
        # Of equals, one that is there comes first.
        order, place = _ranks(
            pool_of[experts], (_ARRIVING - priority[experts] + 1e-9 * ~held[experts]) / (_ARRIVING + 2)
        )
        experts = experts[order]
        is_wanted = place < np.bincount(ram.pools[ram.pools != ABSENT], minlength=pools)[pool_of[experts]]
        incoming = experts[is_wanted & ~held[experts]]
        return incoming[np.argsort(-priority[incoming], kind="stable")], experts[~is_wanted & held[experts]][::-1]

    def _start(
        self, thread: str, work: Callable[..., None], experts: Integers, buffers: Integers, *more: Integers
    ) -> None:
        if len(experts):
            self._moves[thread] = _Move(experts, buffers, self._threads[thread].submit(work, experts, buffers, *more))

    def land(self, reads_too: bool = True) -> None:
        """Wait for the moves, and enter their experts in RAM. Unless `reads_too`, unfinished reads may go on."""
        for thread, move in list(self._moves.items()):
            if reads_too or thread == "writer" or move.work.done():
                move.work.result()
                self._store.ram.buffer_of.flat[move.experts] = move.buffers
                del self._moves[thread]

    def _write_back(self, experts: Integers, buffers: Integers, slots: Integers) -> None:
        ram, layers = self._store.ram, experts // self._experts
        by_kernel = ram.is_pinned[buffers] & self._store.kernels_read_ram
        with self._stream.current():
            for shape, has_shape in self._shapes.items():
                is_of_shape = has_shape[layers]
                if (direct := is_of_shape & by_kernel).any():
                    self._unpack(shape, slots[direct], ram.addresses[buffers[direct]], to_host=True)
                staged, most = np.flatnonzero(is_of_shape & ~by_kernel), len(self._staging) // shape.raw_bytes
                for first in range(0, len(staged), most):
                    rows = np.arange(len(part := staged[first : first + most]))
                    self._unpack(shape, slots[part], address_of(self._staging) + rows * shape.raw_bytes, to_host=False)
                    ram.receive(buffers[part], self._staging[: len(rows) * shape.raw_bytes].view(len(rows), -1), rows)
        self._store.file.drop_cached(experts)
        self._stream.synchronize()

    def _unpack(self, shape: ExpertShape, slots: Integers, targets: Integers, to_host: bool) -> None:
        copy_list = CopyList(*devices.send(CopyList.packed(slots, targets), self._backend.device))
        for part in shape.fetched_parts:
            self._backend.kernels.write_back(copy_list, part, to_host)

    def _read(self, experts: Integers, buffers: Integers) -> None:
        for expert, buffer in zip(experts.tolist(), buffers.tolist(), strict=True):
            layer, wanted = expert // self._experts, np.array([expert % self._experts])
            reads = self._store.file.read(layer, wanted, self._store.ram.view(buffer).numpy())
            concurrent.futures.wait(reads)  # all of them, or one could write to the buffer after another has failed
            copying.wait_for(reads)
        self._store.file.drop_cached(experts)

    def abandon(self) -> None:
        """Wait for the moves of work that has failed, whatever becomes of them, and forget them."""
        concurrent.futures.wait([thread.submit(lambda: None) for thread in self._threads.values()])
        self._stream.synchronize()
        self._moves.clear()

    def close(self) -> None:
        for thread in self._threads.values():
            thread.shutdown()
        self._stream.synchronize()
