"""Host memory for pages that leave the device, and for checkpoints' states. It is allocated as it is needed."""

from __future__ import annotations

import concurrent.futures
import mmap
from collections import defaultdict
from concurrent.futures import Future

import torch

from .. import device as devices
from ..support.threads import ThreadPool

_THREADS = 4


def _allocate(size: int, device: torch.device) -> devices.HostPages:
    try:
        block = devices.HostPages(size, device)
        block.bytes.numpy()[:: mmap.PAGESIZE] = 0  # pinning would fault them in while it holds the driver's lock
        block.lock()
    except RuntimeError:
        devices.warn_of_pageable_buffers()
        return devices.HostPages(size, torch.device("cpu"))
    return block


class HostSwap:
    """Blocks of a few sizes, of at most `limit` bytes together. Pinning is slow, so threads do it ahead of time."""

    def __init__(self, limit: int, device: torch.device, pins: bool) -> None:
        self.limit, self._device, self._pinned_for = limit, device, device if pins else torch.device("cpu")
        self.size = 0  # of all the blocks that are allocated
        self.taken: set[devices.HostPages] = set()
        self._free = defaultdict[int, list[Future[devices.HostPages]]](list)  # by their size
        self._threads = ThreadPool(_THREADS, "swap")

    def cost(self, size: int) -> int:
        """Return what a block of this size takes of the limit."""
        return devices.pinned_size(size, self._pinned_for)

    def prepare(self, size: int, count: int) -> None:
        """Start allocating, until so many blocks of this size are free or the limit is reached."""
        while size and len(self._free[size]) < count and self.size + self.cost(size) <= self.limit:
            self._free[size].append(self._threads.submit(_allocate, size, self._pinned_for))
            self.size += self.cost(size)

    def has_free(self, size: int) -> bool:
        return bool(self._free[size])

    def take(self, size: int) -> devices.HostPages | None:
        """Return a block, or None if those that are taken leave no room for it."""
        self.prepare(size, 1)
        if not self._free[size]:
            self._release(self.size + self.cost(size) - self.limit)
            self.prepare(size, 1)
        if not self._free[size]:
            return None
        coming = self._free[size].pop(0)
        if coming.exception():  # the system has no more memory, so this is the limit
            self.size = self.limit = self.size - self.cost(size)
            return None
        self.taken.add(block := coming.result())
        return block

    def _release(self, wanted: int) -> None:
        """Give the system so many bytes of the free blocks, if there are as many."""
        if sum(self.cost(size) * len(blocks) for size, blocks in self._free.items()) < wanted:
            return
        devices.synchronize(self._device)  # a copy may still be reading one
        for size, blocks in self._free.items():
            while blocks and wanted > 0:
                concurrent.futures.wait([blocks.pop()])
                self.size, wanted = self.size - self.cost(size), wanted - self.cost(size)
        devices.release_pinned(self._device)

    def keep_only(self, blocks: set[devices.HostPages]) -> None:
        """Take back all the blocks but these."""
        for block in self.taken - blocks:
            free = Future[devices.HostPages]()
            free.set_result(block)
            self.taken.remove(block)
            self._free[len(block.bytes)].insert(0, free)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
