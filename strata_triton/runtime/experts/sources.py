"""The three places that hold experts in the file's layout: the file itself, pinned RAM, and a helper card."""

from __future__ import annotations

import concurrent.futures
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
import torch

from ... import device as devices
from ...kernels.expert_shape import addresses_in
from ...kernels.matrices import Bytes
from ...kernels.slot_table import Integers
from ...modelfile.reading import OpenFile
from ...models.layers.moe import MoE
from ...support import copying
from ...support.progress import progress
from ...support.sizes import MIB
from ..planner.needs import RING_ENTRIES, Needs
from ..planner.placement import Mask
from .transport import Copy, Link

_READ_BYTES = 4 * MIB  # neighbours are merged up to this size; more would leave threads idle

Finish = Callable[[], None]  # waits for what a send could not queue at once, and queues it


def runs(*series: Integers) -> Iterator[tuple[int, int]]:
    """Yield the ranges of indices over which all the series count up by one."""
    breaks = np.flatnonzero(np.any([np.diff(numbers) != 1 for numbers in series], axis=0)) + 1
    return itertools.pairwise([0, *breaks.tolist(), len(series[0])] if len(series[0]) else [])


def _read_all(reads: Sequence[tuple[OpenFile, int, list[memoryview]]]) -> None:
    for file, offset, buffers in reads:
        file.read_into(offset, buffers)


@dataclass
class _ReadBuffer:
    bytes: torch.Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.uint8))  # made at its first use
    reads: list[Future[None]] = field(default_factory=list)
    copied: devices.Fence | None = None


class FileSource:
    """Reads experts from the model's file. At most RING_ENTRIES of its sends may be unfinished."""

    def __init__(self, needs: Needs, layers: Sequence[MoE], device: torch.device, transfer_bytes: int) -> None:
        self._needs, self._layers, self._device, self._transfer_bytes = needs, layers, device, transfer_bytes
        self._buffers = itertools.cycle([_ReadBuffer() for _ in range(RING_ENTRIES)])

    def read(self, layer: int, experts: Integers, out: Bytes) -> list[Future[None]]:
        """Start filling the rows of `out` on the host, in the file's order and with neighbours in one read."""
        reads = []
        for part, tensor in zip(self._needs.shapes[layer].parts, self._layers[layer].experts, strict=True):
            size, stride, offset = tensor.data[0].size, tensor.data.strides[0], tensor.offset
            matrices = out[:, part.raw_offset : part.raw_offset + size]
            if offset is None:
                matrices[:] = tensor.data[experts].reshape(len(experts), size)
                continue
            most = max(_READ_BYTES // size, 1) if stride == size else 1
            for begin, end in runs(experts):
                for first in range(begin, end, most):
                    buffers = [row.data for row in matrices[first : min(first + most, end)]]
                    reads.append((tensor.mapped.file, offset + int(experts[first]) * stride, buffers))
        reads.sort(key=lambda read: (read[0].path, read[1]))
        return [copying.start(_read_all, reads[part]) for part in copying.split_evenly(len(reads), out.size // MIB)]

    def send(self, layer: int, experts: Integers, out: torch.Tensor, rows: Integers) -> Finish:
        """Start out[rows] = the bytes of `experts`, which ascend. The result queues them on the current stream."""
        buffer = next(self._buffers)
        concurrent.futures.wait(buffer.reads)  # of a prompt that was interrupted
        if buffer.copied:
            buffer.copied.synchronize()
        if not len(buffer.bytes):
            buffer.bytes = devices.host_buffer((self._transfer_bytes,), torch.uint8, self._device)
        held = buffer.bytes[: len(experts) * self._needs.shapes[layer].raw_bytes].view(len(experts), -1)
        whole, buffer.bytes = buffer.bytes, buffer.bytes[:0].clone()  # so that it is dropped if `read` is interrupted
        buffer.reads = reads = self.read(layer, experts, held.numpy())
        buffer.bytes = whole

        def finish() -> None:
            copying.wait_for(reads)
            for begin, end in runs(rows):
                out[rows[begin] : rows[begin] + end - begin].copy_(held[begin:end], non_blocking=True)
            buffer.copied = devices.Fence(self._device)

        return finish


class PinnedSource:
    """Experts in host memory that the device can read."""

    def __init__(self, needs: Needs, device: torch.device) -> None:
        self._needs, self._device = needs, device
        self._pages: list[devices.HostPages] = []
        self._blocks: list[torch.Tensor] = []  # [experts, bytes], each of one layer
        self._block_of, self._row_of = np.zeros((2, needs.layers, needs.config.experts), np.int64)
        self.pointers = np.zeros_like(self._row_of)  # each expert's address, or 0

    def add(self, wanted: Sequence[tuple[int, Integers]], file: FileSource) -> None:
        """Read some layers' experts into one new piece of pinned memory. Raises if the system refuses that."""
        sizes = [len(experts) * self._needs.shapes[layer].raw_bytes for layer, experts in wanted]
        pages, reads, blocks = devices.HostPages(sum(sizes), self._device), [], []
        for (layer, experts), room in zip(wanted, pages.bytes.split(sizes), strict=True):
            blocks.append(room.view(len(experts), -1))
            reads += file.read(layer, experts, blocks[-1].numpy())
        copying.wait_for(reads)
        pages.lock()
        self._pages.append(pages)
        for (layer, experts), block in zip(wanted, blocks, strict=True):
            self._block_of[layer, experts], self._row_of[layer, experts] = len(self._blocks), np.arange(len(experts))
            self.pointers[layer, experts] = addresses_in(block)
            self._blocks.append(block)

    def send(self, layer: int, experts: Integers, out: torch.Tensor, rows: Integers) -> None:
        """Queue out[rows] = the bytes of `experts` on the current stream."""
        blocks, places, targets, sources = self._block_of[layer, experts], self._row_of[layer, experts], [], []
        for begin, end in runs(experts, places, rows):
            row, place = int(rows[begin]), int(places[begin])
            targets.append(out[row : row + end - begin])
            sources.append(self._blocks[blocks[begin]][place : place + end - begin])
        torch._foreach_copy_(targets, sources, non_blocking=True)  # one call takes the host under half the time

    def close(self) -> None:
        """Free the memory. The device must be done with it."""
        self._blocks.clear()
        self._pages.clear()


class HelperSource:
    """Experts in the memory of a helper card, which runs no kernel."""

    def __init__(self, link: Link, needs: Needs, held: Mask) -> None:
        self.link, self.held, self._needs, self._row_of = link, held, needs, held.cumsum(1) - 1
        self._blocks: list[torch.Tensor] = []  # [experts, bytes], for each layer

    def load(self, layers: Sequence[MoE], show: bool) -> None:
        needs, link = self._needs, self.link
        file = FileSource(needs, layers, link.device, needs.read_buffer_bytes)
        with progress(f"Loading {link.name}", len(layers), show) as advance, link.current():
            for layer, shape in enumerate(needs.shapes):
                experts, most = np.flatnonzero(self.held[layer]), needs.read_buffer_bytes // shape.raw_bytes
                self._blocks.append(torch.empty(len(experts), shape.raw_bytes, dtype=torch.uint8, device=link.device))
                for first in range(0, len(experts), most):
                    rows = np.arange(first, min(first + most, len(experts)))
                    file.send(layer, experts[rows], self._blocks[layer], rows)()
                advance(1)
        link.wait_for(link.fence())

    def copies(self, layer: int, experts: Integers, out: torch.Tensor, rows: Integers) -> list[Copy]:
        """List the copies that make out[rows] the bytes of `experts`."""
        places, block = self._row_of[layer, experts], self._blocks[layer]
        spans = ((int(rows[begin]), int(places[begin]), end - begin) for begin, end in runs(places, rows))
        return [(out[row : row + count].view(-1), block[at : at + count].view(-1)) for row, at, count in spans]
