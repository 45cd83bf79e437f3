"""Get each prefill chunk's inputs to the device. Threads read the next chunk's rows while this one runs."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Any

import torch

from .. import device as devices
from ..models.batch import Inputs
from ..models.inputs import InputReader, Tokens
from ..support.copying import wait_for
from .prefill_graphs import PrefillGraphs
from .scheduler import PrefillBatch


class ChunkInputs:
    """For each chunk of a prompt, in order, the runner calls `start` and then `upload`."""

    def __init__(self, reader: InputReader, graphs: PrefillGraphs, device: torch.device) -> None:
        self._reader, self._graphs, self._device = reader, graphs, device
        self._next: tuple[torch.Tensor, list[Future[Any]]] | None = None  # a host buffer, and the reads that fill it

    def _start_reading(self, tokens: Tokens) -> tuple[torch.Tensor, list[Future[Any]]]:
        _, start, end, _ = tokens
        padded = self._graphs.padded_length(end - start)
        buffer = devices.host_buffer((self._reader.buffer_bytes(padded or end - start),), torch.uint8, self._device)
        if padded:
            buffer.numpy().fill(0)
        return buffer, self._reader.read_rows(self._reader.host_view(buffer, padded or end - start), [tokens])

    def start(self, batch: PrefillBatch) -> None:
        """Start reading a chunk's rows, unless the chunk before it has done so."""
        if batch.is_first:
            self._next = self._start_reading(batch.tokens)

    def upload(self, batch: PrefillBatch) -> Inputs:
        """Return a chunk's inputs. Those of a chunk that has a graph are padded, and lie in that graph's buffer."""
        assert self._next
        (buffer, reads), self._next = self._next, None
        wait_for(reads)
        tokens = batch.tokens.end - batch.tokens.start
        self._reader.place(self._reader.host_view(buffer, 1), [batch.tokens])  # only now, since pages may move
        if padded := self._graphs.padded_length(tokens):
            on_device = self._graphs.buffer[: len(buffer)].copy_(buffer, non_blocking=True)
        else:
            on_device = buffer.to(self._device, non_blocking=True)
        if batch.next_end is not None:
            self._next = self._start_reading(batch.tokens._replace(start=batch.tokens.end, end=batch.next_end))
        return self._reader.view(on_device, padded or tokens)
