"""Copy experts that the CPU has computed into the cache, so that it adapts at any share. No step waits for its own."""

from __future__ import annotations

import concurrent.futures
import functools
from concurrent.futures import Future

import numpy as np
import torch

from .... import device as devices
from ....kernels.expert_shape import CopyList, ExpertShape, address_of
from ....kernels.slot_table import Integers, SlotTable
from ....models.layers.base import Backend
from ....support import copying
from ....support.threads import ThreadPool
from ...counters import Counters
from ..cache import unpack_copy_list
from ..mover import Mover, StagingBuffer
from ..store import ExpertStore


def _fetch(backend: Backend, shape: ExpertShape, copy_list: CopyList, breaks: devices.GraphBreaks) -> None:
    for part in shape.fetched_parts:
        backend.kernels.fetch(copy_list, part, True, background=True)


class BackgroundCopies:
    """They run on a stream of their own: as a graph for experts that a kernel can fetch, and else from a thread."""

    def __init__(self, backend: Backend, table: SlotTable, store: ExpertStore, counters: Counters) -> None:
        needs, self._device, self._experts = store.needs, backend.device, store.needs.config.experts
        mover = Mover(backend, store, counters, needs.largest_expert)
        self._staging = StagingBuffer(backend, needs, mover.send, needs.largest_expert)
        self._stream = devices.SideStream(backend.device)
        self._copier = ThreadPool(1, "background")
        self._noted: tuple[int, Integers] | None = None  # a layer, and its copy list
        self._copies: list[Future[None]] = []
        self._is_busy = False  # the stream has work that the main one has not waited for

        # Launched one by one, the kernels would take longer than the piece of the step that the host is waiting for.
        self._graphs: dict[int, devices.PiecewiseGraph] = {}
        for layer in range(needs.layers if store.kernels_read_ram else 0):
            work = functools.partial(_fetch, backend, needs.shapes[layer], CopyList(*table.later[layer]))
            self._graphs[layer] = devices.PiecewiseGraph(work, backend.device, "the copying of the CPU's experts")
        first = None
        for layer, graph in self._graphs.items():
            if not graph.capture(functools.partial(self._trial, table, store, layer), memory_of=first):
                break
            first = first or graph

    def _trial(self, table: SlotTable, store: ExpertStore, layer: int, run: devices.Work) -> bytes:
        """Copy one expert, if any of its size is pinned, to a scratch slot, and return that."""
        slot = torch.zeros(store.needs.shapes[layer].slot_bytes, dtype=torch.uint8, device=self._device)
        ram = store.ram
        source = ram.addresses[ram.is_pinned & (ram.pools == store.pool_of_layers[layer])][:1]
        table.later[layer, :, :2] = torch.from_numpy(CopyList.packed(source, np.full(len(source), address_of(slot))))
        run()
        table.later[layer].zero_()
        return slot.cpu().numpy().tobytes()

    def note(self, layer: int, copy_list: Integers) -> None:
        """Keep a layer's copy list, for `send` to start when the host has time to spare."""
        if copy_list[0, 1]:
            self._noted = layer, copy_list.copy()

    def send(self) -> None:
        if self._noted is None:
            return
        (layer, copy_list), self._noted, self._is_busy = self._noted, None, True
        if copy_list[0, 0]:
            with self._stream.current():
                self._graphs[layer].run()
        if copy_list[0, 0] < copy_list[0, 1]:
            self._copies.append(self._copier.submit(self._deliver, layer, *unpack_copy_list(copy_list, cold_only=True)))

    def _deliver(self, layer: int, experts: Integers, slots: Integers) -> None:
        with self._stream.current():
            self._staging.deliver(layer, experts % self._experts, slots)

    def catch_up(self) -> None:
        """Make later work on the current stream wait for all the copies."""
        self.send()
        copying.wait_for(self._copies)
        if self._is_busy:
            self._stream.fence().wait()
        self._copies, self._is_busy = [], False

    def abandon(self) -> None:
        """Wait for the copies that have started, whatever becomes of them."""
        concurrent.futures.wait([self._copier.submit(lambda: None)])
        self._stream.synchronize()
        self._noted, self._copies, self._is_busy = None, [], False

    def close(self) -> None:
        self._copier.shutdown()
        self._stream.synchronize()
