"""Decode with an expert cache. A kernel looks the experts up and gives each miss a slot, so the host need not wait.

A miss is then served in one of three ways. A kernel fetches it from pinned RAM, inside the graph. If its layer has
experts in another tier, the host copies it in a graph break. Or it is left to the CPU, which computes it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch

from ... import device as devices
from ...kernels.slot_table import Split
from ...models.batch import ForwardBatch, Mode, Pending, Routes
from ...models.layers.base import Backend
from ..planner.plan import Plan
from .cache import ExpertCache
from .mover import StagingBuffer
from .peer.decode import PeerDecode
from .pending import PendingSum
from .store import PEER, ExpertStore

if TYPE_CHECKING:
    from .cpu.executor import CpuExecutor

Splits = dict[tuple[bool, int], Split]  # the CPU's share, by whether a kernel fetches the layer, and by tokens


class CachedDecode:
    """The executor of decode steps and short prefills."""

    def __init__(
        self,
        backend: Backend,
        plan: Plan,
        cache: ExpertCache,
        store: ExpertStore,
        staging: StagingBuffer,
        peer: PeerDecode | None,
    ) -> None:
        self._backend, self._plan, self._experts = backend, plan, plan.needs.config.experts
        self._cache, self._store, self._staging, self._peer = cache, store, staging, peer
        self.stream = devices.SideStream(backend.device)
        self.cpu: CpuExecutor | None = None
        self.splits = Splits()
        if peer:  # the kernels pass over an id of -1
            ids = np.where(peer.held, -1, np.arange(self._experts)).astype(np.int32)
            self._without_peers = torch.from_numpy(ids).to(backend.device)

    def submit(self, routes: Routes, batch: ForwardBatch) -> Pending:
        kernels, table, (layer, x, ids, weights, _) = self._backend.kernels, self._cache.table, routes
        by_kernel = self._store.fetched_by_kernel[layer]
        if peer := self._peer and self._peer.submit(routes, batch):
            ids = self._without_peers[layer].index_select(0, ids.flatten()).view_as(ids)
        elif self._peer and PEER in self._store.tiers[layer]:
            by_kernel = False  # the peer sits out, and its experts are not pinned

        split = self.splits.get((by_kernel, len(x))) if batch.mode is Mode.DECODE else None
        kernels.admit(ids, table, self._cache.layer_slots[layer], split or Split())
        if cpu := self.cpu if split else None:
            cpu.submit(routes._replace(ids=ids), batch)  # it also copies those of the card's misses that need the host
        elif not by_kernel:
            batch.breaks.on_host(self._copy_misses)(layer)
        if self._plan.may_use_cpu and not self._store.is_loaded:  # this is a dry run, before the CPU has a share
            kernels.publish(x, ids, weights, table, layer, table.host_pointers)
            kernels.collect(x, table.host_pointers)

        before_down = self._fetch_misses(layer) if by_kernel else lambda: None
        matrices = [self._cache.matrices[layer]]
        rows = kernels.expert_rows(x, matrices, ids, self._backend.exact, self._backend.rules, len(x), before_down)
        return PendingSum(kernels, self._experts, routes, batch, rows, peer, cpu)

    def _fetch_misses(self, layer: int) -> devices.Work:
        """Fetch gate and up. Down crosses the bus while those are computed, and the result waits for it."""
        kernels, device, copy_list = self._backend.kernels, self._backend.device, self._cache.table.copy_list
        gate_and_up, (down,) = self._plan.needs.shapes[layer].halves
        for part in gate_and_up:
            kernels.fetch(copy_list, part, True)
        # An XPU graph owns only what its capture stream allocates, and would replay into a side stream's freed block.
        scratch = [kernels.fetch_scratch(down, device, True)]
        with self.stream.current(after=devices.Fence(device)):
            kernels.fetch(copy_list, down, True, scratch=scratch[0])
        fetched = self.stream.fence()

        def wait() -> None:
            fetched.wait()
            scratch.clear()  # only now may the main stream reuse it

        return wait

    def _copy_misses(self, layer: int) -> None:
        experts, slots = self._cache.last_misses()
        self._staging.deliver(layer, experts % self._experts, slots)
