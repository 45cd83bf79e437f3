"""The cache's rows in pages, which can move to the host before another sequence overwrites them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from .. import device as devices
from ..models.memory import Memory

PAGE = 256  # positions
SHELF_BYTES = 256 << 20


@dataclass(eq=False)
class Page:
    """What some sequences have at one range of positions."""

    slot: int | None = None  # on the shelf; None while it is in the cache


def pages_for(positions: int) -> int:
    return -(-positions // PAGE)


class Shelf:
    """Room for some pages on the host."""

    def __init__(self, memory: Memory, device: torch.device) -> None:
        self._rows = memory.rows
        shapes = [(len(tensor), -(-PAGE // ratio), tensor.shape[2] * tensor.itemsize) for tensor, ratio in self._rows]
        self._sizes = [heads * rows * size + -(heads * rows * size) % 16 for heads, rows, size in shapes]
        self.slots = min(max(SHELF_BYTES // max(sum(self._sizes), 1), 2), 4 * pages_for(memory.context))
        self._bytes = devices.host_buffer((self.slots, sum(self._sizes)), torch.uint8, device)

    def _pairs(self, index: int, slot: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for (tensor, ratio), room in zip(self._rows, self._bytes[slot].split(self._sizes), strict=True):
            cached = tensor[:, index * PAGE // ratio : (index + 1) * PAGE // ratio]
            yield cached, room[: cached.nbytes].view(cached.dtype).view(cached.shape)

    def put(self, index: int, slot: int) -> None:
        for cached, shelved in self._pairs(index, slot):
            shelved.copy_(cached, non_blocking=True)

    def take(self, index: int, slot: int) -> None:
        for cached, shelved in self._pairs(index, slot):
            cached.copy_(shelved, non_blocking=True)
