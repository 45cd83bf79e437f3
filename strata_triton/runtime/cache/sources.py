"""Where experts' raw bytes come from: the file, or pinned memory in front of it."""

from __future__ import annotations

import concurrent.futures
import copy
import itertools
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch

from ... import device as devices
from ...kernels.expert_shape import CopyList, addresses_in
from ...kernels.matrices import Bytes
from ...kernels.slot_table import ABSENT, Integers
from ...modelfile.reading import OpenFile
from ...models.layers import Target
from ...models.tensors import ModelTensors
from ...support import copying
from ...support.errors import reason_for
from ...support.progress import progress
from ...support.sizes import MIB, size_text
from ..cards.seating import Mask
from ..needs import RING_ENTRIES, Needs

_log = logging.getLogger(__name__)

_READ_BYTES = 4 * MIB  # neighbours are merged up to this size; more would leave threads idle
_PIECE_BYTES = 256 * MIB  # pinned at a time: an A750 has refused 8 GB

Finish = Callable[[], None]


class ExpertSource(Protocol):
    def send(self, layer: int, experts: Integers, target: torch.Tensor, rows: Integers) -> Finish | None:
        """Start target[rows] = the raw bytes of `experts`, which ascend. Copies go on the current stream.

        If some cannot be queued yet, the result waits for them and queues them.
        """


def runs(*series: Integers) -> Iterator[tuple[int, int]]:
    """The ranges of indices over which all of them count up by one."""
    breaks = np.flatnonzero(np.any([np.diff(numbers) != 1 for numbers in series], axis=0)) + 1
    return itertools.pairwise([0, *breaks.tolist(), len(series[0])] if len(series[0]) else [])


def _read_all(reads: Sequence[tuple[OpenFile, int, list[memoryview]]]) -> None:
    for file, offset, buffers in reads:
        file.read_into(offset, buffers)


@dataclass
class _Staging:
    bytes: torch.Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.uint8))
    reads: list[Future[None]] = field(default_factory=list)
    copied: devices.Fence | None = None


class FileSource:
    """At most RING_ENTRIES sends may be unfinished."""

    def __init__(self, needs: Needs, tensors: ModelTensors, device: torch.device, batch_bytes: int) -> None:
        self._needs, self._layers, self._device = needs, [layer.experts for layer in tensors.blocks], device
        self._stagings, self._turn = [_Staging() for _ in range(RING_ENTRIES)], 0
        self._batch_bytes, self.bytes_read = batch_bytes, 0

    def read(self, layer: int, experts: Integers, out: Bytes) -> list[Future[None]]:
        """Start filling the rows of `out`, in the file's order and with neighbours in one read."""
        reads = []
        for part, tensor in zip(self._needs.shapes[layer].parts, self._layers[layer], strict=True):
            size, stride, offset = tensor.data[0].size, tensor.data.strides[0], tensor.offset
            own = out[:, part.raw_offset : part.raw_offset + size]
            if offset is None:
                own[:] = tensor.data[experts].reshape(len(experts), size)
                continue
            most = max(_READ_BYTES // size, 1) if stride == size else 1
            for begin, end in runs(experts):
                for first in range(begin, end, most):
                    buffers = [row.data for row in own[first : min(first + most, end)]]
                    reads.append((tensor.mapped.file, offset + int(experts[first]) * stride, buffers))
        reads.sort(key=lambda read: (read[0].path, read[1]))
        return [copying.start(_read_all, reads[share]) for share in copying.split_evenly(len(reads), out.size // MIB)]

    def send(self, layer: int, experts: Integers, target: torch.Tensor, rows: Integers) -> Finish:
        shape, staging = self._needs.shapes[layer], self._stagings[self._turn]
        self._turn = (self._turn + 1) % RING_ENTRIES
        concurrent.futures.wait(staging.reads)  # of a prompt that was cancelled
        if staging.copied:
            staging.copied.synchronize()
        if not len(staging.bytes):
            staging.bytes = devices.host_buffer((self._batch_bytes,), torch.uint8, self._device)
        held = staging.bytes[: len(experts) * shape.raw_bytes].view(len(experts), -1)
        held_bytes, staging.bytes = staging.bytes, staging.bytes[:0].clone()  # dropped, if `read` is interrupted
        staging.reads = reads = self.read(layer, experts, held.numpy())
        staging.bytes = held_bytes
        self.bytes_read += len(experts) * shape.file_bytes

        def finish() -> None:
            for read in reads:
                read.result()
            for begin, end in runs(rows):
                target[rows[begin] : rows[begin] + end - begin].copy_(held[begin:end], non_blocking=True)
            staging.copied = devices.Fence(self._device)

        return finish


class PinnedSource:
    """Holds some experts, and asks the source behind it for the rest."""

    def __init__(self, needs: Needs, file: FileSource, behind: ExpertSource, target: Target) -> None:
        self._needs, self._file, self._backend, self._device = needs, file, target.backend, target.device
        self._behind = behind
        self.copies_by_kernel = False
        self._pages: list[devices.HostPages] = []
        self._blocks: list[torch.Tensor] = []  # [experts, raw bytes], each of one layer
        self._block_of, self._row_of = np.full((2, needs.config.blocks, needs.config.experts), ABSENT)
        self.host_pointers = np.zeros_like(self._row_of)  # addresses, or 0
        self.stop = threading.Event()

    def before(self, behind: ExpertSource) -> PinnedSource:
        """The same pinned memory, for another thread."""
        other = copy.copy(self)
        other._behind, other.copies_by_kernel = behind, False
        return other

    def _pieces(self, wanted: Mask) -> Iterator[list[tuple[int, Integers]]]:
        """Each as layers with some of their experts."""
        piece, room = list[tuple[int, Integers]](), _PIECE_BYTES
        for layer, shape in enumerate(self._needs.shapes):
            left = np.flatnonzero(wanted[layer])
            while len(left):
                if piece and room < shape.raw_bytes:
                    yield piece
                    piece, room = [], _PIECE_BYTES
                taken, left = np.split(left, [max(room // shape.raw_bytes, 1)])
                piece.append((layer, taken))
                room -= len(taken) * shape.raw_bytes
        if piece:
            yield piece

    def pin(self, wanted: Mask) -> None:
        """Until `stop` is set, or the system refuses a piece."""
        for piece in self._pieces(wanted):
            if self.stop.is_set():
                return
            try:
                self._pin_piece(piece)
            except (RuntimeError, MemoryError, OSError) as error:
                held = size_text(sum(len(pages.bytes) for pages in self._pages))
                _log.warning(
                    "pinning failed after %s (%s), so the other experts are read from the file, which is slower; "
                    "a lower ram avoids the attempt",
                    *(held, reason_for(error)),
                )
                return

    def _pin_piece(self, piece: Sequence[tuple[int, Integers]]) -> None:
        sizes = [len(experts) * self._needs.shapes[layer].raw_bytes for layer, experts in piece]
        pages = devices.HostPages(sum(sizes), self._device)
        blocks = [own.view(len(experts), -1) for own, (_, experts) in zip(pages.bytes.split(sizes), piece, strict=True)]
        reads = [self._file.read(*held, block.numpy()) for held, block in zip(piece, blocks, strict=True)]
        for read in itertools.chain(*reads):
            read.result()
        pages.lock()
        self._pages.append(pages)
        for (layer, experts), block in zip(piece, blocks, strict=True):
            self._block_of[layer, experts], self._row_of[layer, experts] = len(self._blocks), np.arange(len(experts))
            self.host_pointers[layer, experts] = addresses_in(block)
            self._blocks.append(block)

    def wait(self, pinning: Future[None], count: int, show: bool) -> None:
        with progress("Pinning experts", count, show) as advance:
            done = 0
            while concurrent.futures.wait([pinning], 0.2).not_done:
                before, done = done, int(np.count_nonzero(self.host_pointers))
                advance(done - before)
        pinning.result()

    def send(self, layer: int, experts: Integers, target: torch.Tensor, rows: Integers) -> Finish | None:
        held = self._block_of[layer, experts] != ABSENT
        finish = None if held.all() else self._behind.send(layer, experts[~held], target, rows[~held])
        experts, rows = experts[held], rows[held]
        if self.copies_by_kernel and len(experts):
            packed = CopyList.packed(self.host_pointers[layer, experts], addresses_in(target)[rows])
            self._backend.copy_experts(CopyList(*devices.send(packed, self._device)), target.shape[1], True)
            return finish
        blocks, places = self._block_of[layer, experts].tolist(), self._row_of[layer, experts]
        spans = [
            (int(rows[begin]), int(places[begin]), end - begin, blocks[begin])
            for begin, end in runs(experts, places, rows)
        ]
        if spans:  # in one call, which takes the host under half the time
            targets = [target[row : row + count] for row, _, count, _ in spans]
            sources = [self._blocks[block][place : place + count] for _, place, count, block in spans]
            torch._foreach_copy_(targets, sources, non_blocking=True)
        return finish

    def close(self) -> None:
        """The device must be done with the bytes."""
        self._blocks.clear()
        self._pages.clear()
