"""Batches of experts on their way to the device, on a stream of their own."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np
import torch

from ... import device as devices
from ...kernels.directory import Integers
from ...kernels.expert_shape import Orders, addresses_in
from ...models.layers import Target
from ..needs import Needs
from .sources import ExpertSource, Finish


class Batch(NamedTuple):
    layer: int
    experts: Integers
    entry: torch.Tensor
    raw: torch.Tensor  # its rows that hold them
    finish: Finish | None
    copied: devices.Fence  # unless there is a `finish`


def upload_together(device: torch.device, *arrays: Integers) -> list[torch.Tensor]:
    """In one copy, each aligned as the compiled kernels expect."""
    starts = np.cumsum([0, *(len(array) + len(array) % 2 for array in arrays)]).tolist()
    joined = np.zeros(starts[-1], np.int64)
    for start, array in zip(starts, arrays, strict=False):
        joined[start : start + len(array)] = array
    sent = torch.from_numpy(joined).to(device, non_blocking=True)
    return [sent[start : start + len(array)] for start, array in zip(starts, arrays, strict=False)]


class Ring:
    """First in, first out. After a failure it must be replaced, once its stream has drained."""

    def __init__(
        self, target: Target, needs: Needs, source: ExpertSource, stream: devices.SideStream, entries: int, experts: int
    ) -> None:
        self._target, self._shapes, self._source, self._stream = target, needs.shapes, source, stream
        self.batch_experts, self.queue = experts, deque[Batch]()
        room = [
            torch.empty(experts * needs.largest_expert, dtype=torch.uint8, device=target.device) for _ in range(entries)
        ]
        self._free = deque((entry, devices.Fence(target.device)) for entry in room)

    @property
    def has_room(self) -> bool:
        return bool(self._free)

    def batches(self, experts: Integers) -> list[Integers]:
        return [experts[first : first + self.batch_experts] for first in range(0, len(experts), self.batch_experts)]

    def start(self, layer: int, experts: Integers) -> None:
        (entry, emptied), finish = self._free[0], list[Finish | None]()
        raw = entry[: len(experts) * self._shapes[layer].raw_bytes].view(len(experts), -1)
        copied = self._stream.run(
            lambda: finish.append(self._source.send(layer, experts, raw, np.arange(len(experts)))), after=emptied
        )
        self.queue.append(Batch(layer, experts, entry, raw, finish[0], copied))
        self._free.popleft()

    def land(self, rows: Integers, targets: Integers) -> None:
        """Repack these rows of the oldest batch to these addresses, on the main stream."""
        batch, device = self.queue.popleft(), self._target.device
        (self._stream.run(batch.finish) if batch.finish else batch.copied).wait()
        orders = Orders(*upload_together(device, np.array([len(rows)]), addresses_in(batch.raw)[rows], targets))
        for half in self._shapes[batch.layer].halves:
            for part in half:
                self._target.backend.fetch(orders, part, False)
        self._free.append((batch.entry, devices.Fence(device)))

    def deliver(self, layer: int, experts: Integers, targets: Integers) -> None:
        for batch, own in zip(self.batches(experts), self.batches(targets), strict=True):
            self.start(layer, batch)
            self.land(np.arange(len(batch)), own)
