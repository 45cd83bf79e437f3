"""The prefill ring: buffers through which transfers of experts reach the device, on a stream of their own."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from ... import device as devices
from ...kernels.expert_shape import CopyList, address_of
from ...kernels.slot_table import Integers
from ...models.layers.base import Backend
from ..planner.needs import RING_ENTRIES, Needs
from .mover import Mover
from .read_buffers import Finish

# A kernel copies a tenth faster than the copy engine, but it slows the matmuls beside it, and long chunks have more.
_KERNEL_COPY_TOKENS = 1024


class Transfer(NamedTuple):
    """Some of one layer's experts, on their way into an entry of the ring."""

    layer: int
    experts: Integers
    entry: torch.Tensor
    rows: torch.Tensor  # of the entry, one for each expert
    finish: Finish | None
    copied: devices.Fence  # it counts only if there is nothing to `finish`


class Ring:
    """Transfers start and land in the order in which they were queued. A ring lasts for one prompt.

    A transfer is *staged* if its experts go through the host's read buffers. Those are read as early as a buffer is
    free, so the disk works while other transfers cross the bus.
    """

    def __init__(
        self,
        backend: Backend,
        needs: Needs,
        mover: Mover,
        stream: devices.SideStream,
        tokens: int,
        kernels_read_ram: bool,
    ) -> None:
        """`tokens` is the length of the prompt's longest chunk."""
        self._backend, self._shapes, self._mover, self.stream = backend, needs.shapes, mover, stream
        self.entry_bytes = needs.transfer_bytes(tokens)
        self._by_kernel = kernels_read_ram and tokens <= _KERNEL_COPY_TOKENS
        entries = [torch.empty(self.entry_bytes, dtype=torch.uint8, device=backend.device) for _ in range(RING_ENTRIES)]
        self._free = deque((entry, devices.Fence(backend.device)) for entry in entries)  # each with its last use
        self.waiting = deque[tuple[int, Integers]]()  # the layer and experts of transfers that have no entry yet
        self.started = deque[Transfer]()
        self._unread = deque[tuple[int, Integers]]()  # staged transfers that have no read buffer yet
        self._buffers_in_use = 0

    def capacity(self, layer: int) -> int:
        """Return how many of a layer's experts fit into one transfer."""
        return self.entry_bytes // self._shapes[layer].largest_bytes

    def divide(self, layer: int, experts: Integers) -> list[Integers]:
        """Divide some of a layer's experts into transfers."""
        size = self.capacity(layer)
        return [experts[first : first + size] for first in range(0, len(experts), size)]

    def read(self, layer: int, transfers: Iterable[Integers]) -> None:
        """Announce staged transfers, in the order in which they will be queued, and start reading them."""
        self._unread += [(layer, experts) for experts in transfers]
        while self._unread and self._buffers_in_use < RING_ENTRIES:
            self._mover.read_buffers.read_ahead(*self._unread.popleft())
            self._buffers_in_use += 1

    def entry_address(self, turn: int) -> int:
        """Return the address of the transfer that will land after so many others."""
        entries = [*(transfer.entry for transfer in self.started), *(entry for entry, _ in self._free)]
        return address_of(entries[turn % len(entries)])

    def upload(self, numbers: Integers) -> torch.Tensor:
        """Copy a table in line with the transfers. On the main stream it would wait behind them all."""
        device = self._backend.device
        sent = torch.empty(numbers.shape, dtype=torch.int64, device=device)
        with self.stream.current(after=devices.Fence(device)):
            devices.send(numbers, device, sent)
        self.stream.fence().wait()
        return sent

    def start(self, most: int = RING_ENTRIES) -> None:
        """Start waiting transfers, as far as there are free entries."""
        for _ in range(min(most, len(self.waiting), len(self._free))):
            (layer, experts), (entry, emptied) = self.waiting.popleft(), self._free.popleft()
            out = entry[: len(experts) * self._shapes[layer].raw_bytes].view(len(experts), -1)
            with self.stream.current(after=emptied):
                finish = self._mover.send(layer, experts, out, np.arange(len(experts)), self._by_kernel)
            self.started.append(Transfer(layer, experts, entry, out, finish, self.stream.fence()))

    def land(self, copy_list: CopyList, is_staged: bool) -> torch.Tensor:
        """Repack experts from the oldest transfer, on the main stream, and free its entry.

        Returns their rows there, which work on the ring's stream may read until the next `start`.
        """
        layer, _, entry, rows, finish, copied = self.started.popleft()
        if finish:
            with self.stream.current():
                finish()
            copied = self.stream.fence()
        copied.wait()
        for part in self._shapes[layer].fetched_parts:
            self._backend.kernels.fetch(copy_list, part, False)
        self._free.append((entry, devices.Fence(self._backend.device)))
        if is_staged:
            self._buffers_in_use -= 1
            self.read(layer, ())
        return rows
