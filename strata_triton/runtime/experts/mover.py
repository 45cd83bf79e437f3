"""Move experts to the main card, from whichever tier holds them. Every copy that the host starts goes through here."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np
import torch

from ... import device as devices
from ...kernels.expert_shape import CopyList, address_of, addresses_in
from ...kernels.matrices import Bytes
from ...kernels.slot_table import ABSENT, Integers
from ...models.layers.base import Backend
from ..counters import Counters
from ..planner.needs import RING_ENTRIES, Needs
from ..planner.placement import Mask
from .read_buffers import Finish, ReadBuffers
from .store import ExpertStore

Send = Callable[[int, Integers, torch.Tensor, Integers], Finish | None]  # as `Mover.send`


class Mover:
    """Each thread needs its own. At most RING_ENTRIES sends may be unfinished, each of up to `transfer_bytes`."""

    def __init__(self, backend: Backend, store: ExpertStore, counters: Counters, transfer_bytes: int) -> None:
        self._backend, self._store, self._counters = backend, store, counters
        self.read_buffers = ReadBuffers(self._read, store.needs, backend.device, transfer_bytes)
        staged = next((helper.link for helper in store.helpers if not helper.link.is_direct), None)
        buffers = [staged.staging(transfer_bytes) if staged else torch.empty(0) for _ in range(RING_ENTRIES)]
        self._helper_buffers = itertools.cycle(buffers)  # for copies from a helper that go through the host
        self.uses_helpers = True  # otherwise their experts are read from the file

    def is_staged(self, layer: int) -> Mask:
        """Return which of a layer's experts go through the read buffers: those in the file or in pageable RAM."""
        ram = self._store.ram
        return ~(ram.is_pinned[ram.buffer_of[layer]] | (self._store.on_helpers[layer] & self.uses_helpers))

    def _read(self, layer: int, experts: Integers, out: Bytes, is_awaited: bool) -> list[Future[None]]:
        in_file = np.count_nonzero(self._store.ram.buffer_of[layer, experts] == ABSENT)
        self._counters.file_bytes += int(in_file) * self._store.needs.shapes[layer].file_bytes
        return self._store.read(layer, experts, out, is_awaited)

    def send(
        self, layer: int, experts: Integers, out: torch.Tensor, rows: Integers, by_kernel: bool = False
    ) -> Finish | None:
        """Start out[rows] = the file's bytes of `experts`, which ascend. Copies go on the current stream.

        If some cannot be queued yet, call the result, which waits for them. `by_kernel` has a kernel copy pinned ones.
        """
        store, shape, device = self._store, self._store.needs.shapes[layer], self._backend.device
        buffers, buffer, arrivals = store.ram.buffer_of[layer, experts], next(self._helper_buffers), []
        pinned, staged = store.ram.is_pinned[buffers], self.is_staged(layer)[experts]
        finish_reads = self.read_buffers.send(layer, experts[staged], out, rows[staged]) if staged.any() else None
        for helper in store.helpers if self.uses_helpers else ():
            if count := int(np.count_nonzero(held := helper.held[layer, experts])):
                copies, link = helper.copies(layer, experts[held], out, rows[held]), helper.link
                with link.blamed():
                    arrivals.append((link, link.inbound.move(copies, buffer, devices.Fence(device))))
                buffer = buffer[count * shape.raw_bytes :]
                self._counters.helper_bytes += count * shape.file_bytes
        if pinned.any() and by_kernel:
            packed = CopyList.packed(store.ram.addresses[buffers[pinned]], addresses_in(out)[rows[pinned]])
            self._backend.kernels.copy_experts(CopyList(*devices.send(packed, device)), out.shape[1], True)
        elif pinned.any():
            store.ram.send(buffers[pinned], out, rows[pinned])

        def finish() -> None:
            if finish_reads:
                finish_reads()
            for link, arrival in arrivals:
                link.wait_for(arrival)

        return finish if arrivals else finish_reads


class StagingBuffer:
    """Device memory in which experts land in the file's layout, before a kernel repacks them into their slots."""

    def __init__(self, backend: Backend, needs: Needs, send: Send, size: int) -> None:
        self._backend, self._shapes, self._send = backend, needs.shapes, send
        self._bytes = torch.empty(size, dtype=torch.uint8, device=backend.device)

    def deliver(self, layer: int, experts: Integers, slots: Integers) -> None:
        """Queue the copies of some of a layer's experts to the slots at these addresses, on the current stream."""
        shape = self._shapes[layer]
        most = len(self._bytes) // shape.largest_bytes
        for first in range(0, len(experts), most):
            rows = np.arange(min(most, len(experts) - first))
            out = self._bytes[: len(rows) * shape.raw_bytes].view(len(rows), -1)
            if finish := self._send(layer, experts[first + rows], out, rows):
                finish()
            packed = CopyList.packed(address_of(out) + rows * shape.raw_bytes, slots[first + rows])
            copy_list = CopyList(*devices.send(packed, self._backend.device))
            for part in shape.fetched_parts:
                self._backend.kernels.fetch(copy_list, part, False)
