"""Get each prefill chunk's inputs to the device. Threads read the next chunk's rows while this one runs."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Any

import torch

from .. import device as devices
from ..models.batch import Inputs
from ..models.inputs import InputReader
from ..models.layers.base import Ids
from ..support.copying import wait_for
from .prefill_graphs import PrefillGraphs
from .scheduler import Batch


class ChunkInputs:
    """For each chunk of a prompt, in order, the runner calls `start` and then `upload`."""

    def __init__(self, reader: InputReader, graphs: PrefillGraphs, device: torch.device) -> None:
        self._reader, self._graphs, self._device = reader, graphs, device
        self._next: tuple[torch.Tensor, list[Future[Any]]] | None = None  # a host buffer, and the reads that fill it

    def _start_reading(self, ids: Ids, start: int, end: int) -> tuple[torch.Tensor, list[Future[Any]]]:
        padded = self._graphs.padded_length(end - start)
        buffer = devices.host_buffer((self._reader.buffer_bytes(padded or end - start),), torch.uint8, self._device)
        if padded:
            buffer.numpy().fill(0)
        return buffer, self._reader.fill(self._reader.view(buffer, padded or end - start), ids[:end], start)

    def start(self, batch: Batch) -> None:
        """Start reading a chunk's rows, unless the chunk before it has done so."""
        if batch.is_first:
            self._next = self._start_reading(batch.ids, batch.start, batch.end)

    def upload(self, batch: Batch) -> Inputs:
        """Return a chunk's inputs. Those of a chunk that has a graph are padded, and lie in that graph's buffer."""
        assert self._next
        (buffer, reads), self._next = self._next, None
        wait_for(reads)
        if padded := self._graphs.padded_length(batch.end - batch.start):
            on_device = self._graphs.buffer[: len(buffer)].copy_(buffer, non_blocking=True)
        else:
            on_device = buffer.to(self._device, non_blocking=True)
        if batch.next_end is not None:
            self._next = self._start_reading(batch.ids, batch.end, batch.next_end)
        return self._reader.view(on_device, padded or batch.end - batch.start)
