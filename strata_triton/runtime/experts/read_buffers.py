"""Pinned buffers on the host, through which experts reach a card from the file or from pageable RAM."""

from __future__ import annotations

import concurrent.futures
import itertools
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
import torch

from ... import device as devices
from ...kernels.matrices import Bytes
from ...kernels.slot_table import Integers
from ...support import copying
from ..planner.needs import RING_ENTRIES, Needs

Finish = Callable[[], None]  # waits for what a send could not queue at once, and queues it
Read = Callable[[int, Integers, Bytes, bool], list[Future[None]]]  # as `FileSource.read`


@dataclass
class _Buffer:
    bytes: torch.Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.uint8))  # made at its first use
    reads: list[Future[None]] = field(default_factory=list)
    copied: devices.Fence | None = None
    is_pinned: bool = False


class ReadBuffers:
    """They are used in turn, so at most RING_ENTRIES sends and reads ahead may be unfinished."""

    def __init__(self, read: Read, needs: Needs, device: torch.device, size: int) -> None:
        self._read, self._needs, self._device, self._size = read, needs, device, size
        self._buffers = [_Buffer() for _ in range(RING_ENTRIES)]
        self._turns = itertools.cycle(self._buffers)
        self._ahead = deque[tuple[int, Integers, _Buffer]]()

    def _rows(self, buffer: _Buffer, layer: int, count: int) -> torch.Tensor:
        return buffer.bytes[: count * self._needs.shapes[layer].raw_bytes].view(count, -1)

    def _start(self, layer: int, experts: Integers, is_awaited: bool) -> _Buffer:
        buffer = next(self._turns)
        concurrent.futures.wait(buffer.reads)  # of a prompt that was interrupted
        if buffer.copied:
            buffer.copied.synchronize()
        if not len(buffer.bytes):
            buffer.bytes = devices.host_buffer((self._size,), torch.uint8, self._device)
            buffer.is_pinned = self._device.type == "cpu" or buffer.bytes.is_pinned()
        held = self._rows(buffer, layer, len(experts))
        whole, buffer.bytes = buffer.bytes, buffer.bytes[:0].clone()  # so that it is dropped if the read is interrupted
        buffer.reads = self._read(layer, experts, held.numpy(), is_awaited)
        buffer.bytes = whole
        return buffer

    def read_ahead(self, layer: int, experts: Integers) -> None:
        """Start reading what a later `send` will ask for. Sends must come in the same order."""
        self._ahead.append((layer, experts, self._start(layer, experts, is_awaited=False)))

    def send(self, layer: int, experts: Integers, out: torch.Tensor, rows: Integers) -> Finish:
        """Start out[rows] = the bytes of `experts`, which ascend. The result queues them on the current stream."""
        if self._ahead:
            read_layer, read_experts, buffer = self._ahead.popleft()
            assert read_layer == layer and np.array_equal(read_experts, experts)
        else:
            buffer = self._start(layer, experts, is_awaited=True)
        held, reads = self._rows(buffer, layer, len(experts)), buffer.reads

        def finish() -> None:
            copying.wait_for(reads)
            for begin, end in copying.runs(rows):
                out[rows[begin] : rows[begin] + end - begin].copy_(held[begin:end], non_blocking=True)
            buffer.copied = devices.Fence(self._device)

        return finish

    def fill(self, layer: int, experts: Integers) -> torch.Tensor | None:
        """Read experts for a kernel to fetch, and return their rows. Return None if no pinned buffer would hold them.

        The caller must wait for that kernel before the buffers have gone round.
        """
        if len(experts) * self._needs.shapes[layer].raw_bytes > self._size or not all(
            buffer.is_pinned for buffer in self._buffers
        ):
            return None
        buffer = self._start(layer, experts, is_awaited=True)
        copying.wait_for(buffer.reads)
        return self._rows(buffer, layer, len(experts))

    def abandon(self) -> None:
        """Forget what was read ahead, and wait for all reads, whatever becomes of them."""
        self._ahead.clear()
        concurrent.futures.wait([read for buffer in self._buffers for read in buffer.reads])
