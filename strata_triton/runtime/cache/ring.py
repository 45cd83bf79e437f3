"""Batches of experts on their way to the device, on a stream of their own."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np
import torch

from ... import device as devices
from ...kernels.expert_shape import CopyList, address_of
from ...kernels.slot_table import Integers
from ...models.layers import Target
from ..needs import Needs
from .sources import ExpertSource, Finish


class Batch(NamedTuple):
    layer: int
    experts: Integers
    entry: torch.Tensor
    finish: Finish | None
    copied: devices.Fence  # unless there is a `finish`


class Ring:
    """First in, first out. After a failure it must be renewed."""

    def __init__(
        self, target: Target, needs: Needs, source: ExpertSource, stream: devices.SideStream, entries: int, size: int
    ) -> None:
        self._target, self._shapes, self._source, self._stream = target, needs.shapes, source, stream
        self._needs, self._entries, self.entry_bytes, self.queue = needs, entries, size, deque[Batch]()
        room = [torch.empty(size, dtype=torch.uint8, device=target.device) for _ in range(entries)]
        self._free = deque((entry, devices.Fence(target.device)) for entry in room)

    def renewed(self) -> Ring:
        """An empty one of its kind."""
        self._stream.synchronize()
        return Ring(self._target, self._needs, self._source, self._stream, self._entries, self.entry_bytes)

    @property
    def has_room(self) -> bool:
        return bool(self._free)

    def batches(self, layer: int, experts: Integers) -> list[Integers]:
        size = self.entry_bytes // self._shapes[layer].largest_bytes
        return [experts[first : first + size] for first in range(0, len(experts), size)]

    def entry_address(self, turn: int) -> int:
        """Of the batch that will land after so many others."""
        entries = [*(batch.entry for batch in self.queue), *(entry for entry, _ in self._free)]
        return address_of(entries[turn % len(entries)])

    def upload(self, numbers: Integers) -> torch.Tensor:
        """In line with the batches. On the main stream it would wait behind all that are queued, later ones too."""
        device = self._target.device
        sent = torch.empty(numbers.shape, dtype=torch.int64, device=device)
        self._stream.run(lambda: devices.send(numbers, device, sent), after=devices.Fence(device)).wait()
        return sent

    def start(self, layer: int, experts: Integers) -> None:
        (entry, emptied), finish = self._free[0], list[Finish | None]()
        raw = entry[: len(experts) * self._shapes[layer].raw_bytes].view(len(experts), -1)
        copied = self._stream.run(
            lambda: finish.append(self._source.send(layer, experts, raw, np.arange(len(experts)))), after=emptied
        )
        self.queue.append(Batch(layer, experts, entry, finish[0], copied))
        self._free.popleft()

    def land(self, copy_list: CopyList) -> None:
        """Repack from the oldest batch, on the main stream, and free its entry."""
        batch = self.queue.popleft()
        (self._stream.run(batch.finish) if batch.finish else batch.copied).wait()
        for part in self._shapes[batch.layer].fetched_parts:
            self._target.backend.fetch(copy_list, part, False)
        self._free.append((batch.entry, devices.Fence(self._target.device)))

    def deliver(self, layer: int, experts: Integers, targets: Integers) -> None:
        """Through an empty ring, to these addresses."""
        for batch, own in zip(self.batches(layer, experts), self.batches(layer, targets), strict=True):
            self.start(layer, batch)
            sources = self.entry_address(0) + np.arange(len(batch)) * self._shapes[layer].raw_bytes
            self.land(CopyList(*devices.send(CopyList.packed(sources, own), self._target.device)))
