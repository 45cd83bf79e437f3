"""Decode with an expert cache. A kernel looks the experts up and gives each miss a slot, so the host need not wait.

A miss is then served in one of three ways. A kernel fetches it from pinned RAM, inside the graph. If it is in another
tier, the host copies it in a graph break. Or it is left to the CPU, which computes it.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import torch

from ... import device as devices
from ...kernels.expert_shape import Arriving, Part, addresses_in
from ...kernels.scaled import Results
from ...kernels.slot_table import Integers, Serving
from ...models.batch import ForwardBatch, Pending, Ready, Routes
from ...models.layers.base import Backend
from ..planner.plan import Plan
from .cache import ExpertCache, unpack_copy_list
from .mover import Mover, StagingBuffer
from .peer.decode import PeerDecode
from .pending import PendingSum
from .store import ExpertStore

if TYPE_CHECKING:
    from .cpu.executor import CpuExecutor

HITS_FIRST_ROWS = 2  # from so many on, a step's hits are worth launches of their own


class CachedDecode:
    """The executor of decode steps and short prefills."""

    def __init__(
        self,
        backend: Backend,
        plan: Plan,
        cache: ExpertCache,
        store: ExpertStore,
        mover: Mover,
        staging: StagingBuffer,
        peer: PeerDecode | None,
    ) -> None:
        self._backend, self._plan, self._experts = backend, plan, plan.needs.config.experts
        self._cache, self._store, self._staging, self._peer = cache, store, staging, peer
        self._read_buffers = mover.read_buffers
        self.stream = devices.SideStream(backend.device)
        self.cpu: CpuExecutor | None = None
        self.cold_seconds = 0.0  # that the host has spent on cold misses
        self._copy_list = devices.host_buffer(cache.last_copy_list.shape, torch.int64, backend.device)
        self._listed_numbers, self._listed = self._copy_list.numpy(), devices.Fence(backend.device)
        self._loop_starts = {later for earlier, later in itertools.pairwise(plan.needs.visits) if later <= earlier}
        if store.on_peer.any():  # the kernels pass over an id of -1
            ids = np.where(store.on_peer, -1, np.arange(self._experts)).astype(np.int32)
            self._without_peers = torch.from_numpy(ids).to(backend.device)

    @property
    def may_be_cold(self) -> bool:
        """Whether a decode step can meet a miss that no kernel can fetch."""
        return not all(self._store.fetched_by_kernel)

    def submit(self, routes: Routes, batch: ForwardBatch) -> Pending:
        kernels, table, (layer, x, ids, weights, chunk) = self._backend.kernels, self._cache.table, routes
        may_be_cold, serving = not self._store.fetched_by_kernel[layer], batch.serving
        cpu = self.cpu if serving is Serving.SHARED else None
        if cpu and layer in self._loop_starts:  # the last pass's background copies count as hits, so they must land
            batch.breaks.on_host(cpu.catch_up)()
        peer = self._peer.submit(routes, batch) if self._peer else None
        if self._store.is_loaded and self._store.on_peer[layer].any():
            if self._peer and not peer:
                may_be_cold = True  # the peers sit out, and their experts are not in RAM
            else:
                ids = self._without_peers[layer].index_select(0, ids.flatten()).view_as(ids)

        kernels.admit(ids, table, self._cache.layer_slots[layer], serving)
        if cpu:
            cpu.submit(routes._replace(ids=ids), batch)  # it also has the cold misses delivered
        elif may_be_cold and serving is Serving.HOST:
            self._copy_list.copy_(self._cache.last_copy_list, non_blocking=True)
            batch.breaks.hand_off(self._serve_cold_misses)(layer)
        if self._plan.may_use_cpu and not self._store.is_loaded:  # this is a dry run, before the CPU has a share
            kernels.publish(x, ids, weights, table, layer, table.host_pointers)
            kernels.collect(x, table.host_pointers)

        pending = PendingSum(kernels, self._experts, routes, batch, self._rows(layer, x, ids, chunk), peer, cpu)
        if not may_be_cold or serving is Serving.KERNELS:
            return pending
        # The piece since the last break may run twice, so it must end here.
        if not (peer or cpu) or batch.micro_batch is not None:
            batch.breaks.on_host(lambda: None)()
        return Ready(pending.wait()) if batch.micro_batch is None else pending

    def _rows(self, layer: int, x: torch.Tensor, ids: torch.Tensor, chunk: int) -> Results:
        """Fetch the experts in the copy list, and compute the card's routes. Doing so again does no harm."""
        backend, matrices = self._backend, [self._cache.matrices[layer]]
        arriving = self._fetch_misses(layer, len(x) >= HITS_FIRST_ROWS) if self._store.kernels_read_ram else None
        return backend.kernels.expert_rows(x, matrices, ids, backend.exact, backend.rules, chunk, arriving)

    def _fetch_misses(self, layer: int, hits_first: bool) -> Arriving:
        """Start the fetch. Down crosses the bus while gate and up are computed, and those may while the hits are."""
        kernels, device, table = self._backend.kernels, self._backend.device, self._cache.table
        gate_and_up, (down,) = self._plan.needs.shapes[layer].halves
        # An XPU graph owns only what its capture stream allocates, and would replay into a side stream's freed block.
        scratch = {part: kernels.fetch_scratch(part, device, True) for part in (*gate_and_up, down)}

        def fetch(parts: Iterable[Part]) -> None:
            for part in parts:
                kernels.fetch(table.copy_list, part, True, scratch=scratch[part])

        def wait_for_down() -> None:
            fetched.wait()
            scratch.clear()  # only now may the main stream reuse it

        if not hits_first:
            fetch(gate_and_up)
        with self.stream.current(after=devices.Fence(device)):
            if hits_first:
                fetch(gate_and_up)
                halfway = self.stream.fence()
            fetch([down])
        fetched = self.stream.fence()
        if not hits_first:
            return Arriving(wait_for_down)
        return Arriving(wait_for_down, halfway.wait, table.missed, layer * self._experts)

    def _serve_cold_misses(self, launch_card: devices.Work | None, layer: int) -> None:
        self._listed.renew()
        if launch_card:
            launch_card()
        self._listed.synchronize()
        self.deliver(layer, self._listed_numbers, launch_card)

    def deliver(self, layer: int, copy_list: Integers, launch_card: devices.Work | None) -> None:
        """Serve the cold misses in a layer's copy list.

        Most layers have none, so a graph's piece that fetches and computes the experts is launched before the list is
        read. If there are some, `launch_card` runs it again. In an eager run, that work must be queued next.
        """
        first, end = copy_list[0, :2].tolist()
        if first == end:
            return
        began, (experts, slots) = time.perf_counter(), unpack_copy_list(copy_list, cold_only=True)
        experts %= self._experts
        by_kernel, listed = self._store.kernels_read_ram and not self._store.helpers, self._listed_numbers
        listed[:] = copy_list
        if (rows := self._read_buffers.fill(layer, experts) if by_kernel else None) is None:
            self._staging.deliver(layer, experts, slots)
            end = first
        else:  # they join the list that the graph fetches, which spares the host two launches
            listed[1, first:end] = addresses_in(rows)
        if end:
            fetched = first if launch_card else 0
            listed[0, 0], listed[1:, : end - fetched] = end - fetched, listed[1:, fetched:end].copy()
            self._cache.last_copy_list.copy_(self._copy_list, non_blocking=True)
        if launch_card:
            launch_card()
        self.cold_seconds += time.perf_counter() - began
