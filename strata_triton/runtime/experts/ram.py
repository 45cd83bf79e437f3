"""The RAM tier: buffers on the host that each hold one expert, in the file's layout."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future

import numpy as np
import torch

from ... import device as devices
from ...kernels.expert_shape import addresses_in
from ...kernels.matrices import Bytes
from ...kernels.slot_table import ABSENT, Integers
from ...support import copying
from ...support.errors import reason_for
from ...support.sizes import MIB, size_text
from ..planner.placement import Mask
from ..planner.plan import Plan
from .file import FileSource

_log = logging.getLogger(__name__)

_PIECE_BYTES = 256 * MIB  # pinned at a time: an A750 has refused 8 GB
_REFUSALS = RuntimeError, MemoryError, OSError
_CPU = torch.device("cpu")

_Piece = list[tuple[int, Integers]]  # layers, each with some of its experts


class RamTier:
    """A buffer may take any expert of its pool's layers.

    `buffer_of` alone says who has which. An expert is entered once it is written, and removed before its buffer is
    written again, so a failure at any line loses no more than a copy.
    """

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._plan, self._needs, self._device = plan, plan.needs, device
        self._pages: list[devices.HostPages] = []
        self._rows: list[torch.Tensor] = []  # for each buffer, its bytes and those of all after it in its block
        self.buffer_of = np.full((plan.needs.layers, plan.needs.config.experts), ABSENT)
        # By buffer. Each array ends with an entry for ABSENT.
        self.addresses, self.pools, self._places = np.zeros((3, sum(plan.in_ram) + 1), np.int64)
        self.is_pinned = np.zeros(len(self.addresses), bool)
        self.pools[:] = ABSENT

    @property
    def held(self) -> Mask:
        return np.asarray(self.buffer_of != ABSENT)

    def load(self, wanted: Mask, pinned: Mask, file: FileSource, stop: threading.Event) -> None:
        """Read experts in, until `stop` is set. Those that the system refuses to pin stay in pageable memory."""
        file.choose_reads(wanted)
        try:
            self._pin(pinned, file, stop)
        except _REFUSALS as error:
            _log.warning(
                "pinning failed after %s (%s), so the other experts stay in pageable memory, which is slower",
                *(size_text(self._needs.raw_bytes(self.held.sum(1).tolist())), reason_for(error)),
            )
        with devices.using(_CPU):  # it reports a lack of memory as our error
            for piece in self._pieces(wanted & ~self.held, stop):
                self._add(piece, file, pinned=False)

    def _pin(self, wanted: Mask, file: FileSource, stop: threading.Event) -> None:
        # Buffers that are made later must find room under any cap, so as much stays pinned until the experts are.
        size = sum(self._plan.host_buffers.values()) if self._device.type != "cpu" and wanted.any() else 0
        placeholders = [devices.HostPages(_PIECE_BYTES, self._device) for _ in range(0, size, _PIECE_BYTES)]
        try:
            for pages in placeholders:
                pages.lock()
            for piece in self._pieces(wanted, stop):
                self._add(piece, file, pinned=True)
        finally:
            placeholders.clear()

    def _pieces(self, wanted: Mask, stop: threading.Event) -> Iterator[_Piece]:
        piece, room = _Piece(), _PIECE_BYTES
        for layer, shape in enumerate(self._needs.shapes):
            left = np.flatnonzero(wanted[layer])
            while len(left) and not stop.is_set():
                if piece and room < shape.raw_bytes:
                    yield piece
                    piece, room = [], _PIECE_BYTES
                taken, left = np.split(left, [max(room // shape.raw_bytes, 1)])
                piece.append((layer, taken))
                room -= len(taken) * shape.raw_bytes
        if piece:
            yield piece

    def _add(self, piece: _Piece, file: FileSource, pinned: bool) -> None:
        """Read some experts into one new allocation. Raises if the system refuses that."""
        sizes = [len(experts) * self._needs.shapes[layer].raw_bytes for layer, experts in piece]
        pages, reads, blocks = devices.HostPages(sum(sizes), self._device if pinned else _CPU), [], []
        for (layer, experts), room in zip(piece, pages.bytes.split(sizes), strict=True):
            blocks.append(room.view(len(experts), -1))
            reads += file.read(layer, experts, blocks[-1].numpy())
        copying.wait_for(reads)
        if pinned:
            pages.lock()
        self._pages.append(pages)
        for (layer, experts), block in zip(piece, blocks, strict=True):
            buffers = len(self._rows) + np.arange(len(experts))
            self._rows += [block[place:] for place in range(len(experts))]
            self.addresses[buffers], self._places[buffers] = addresses_in(block), np.arange(len(experts))
            self.is_pinned[buffers], self.pools[buffers] = pinned, self._plan.pool_of_layers[layer]
            self.buffer_of[layer, experts] = buffers
            file.drop_cached(layer * self._needs.config.experts + experts)

    def view(self, buffer: int, count: int = 1) -> torch.Tensor:
        """Return a buffer's bytes as a row, with those of the next ones in its block."""
        return self._rows[buffer][:count]

    def _pairs(self, buffers: Integers, others: torch.Tensor, rows: Integers) -> Sequence[list[torch.Tensor]]:
        """List some buffers, and the rows of `others` that go with them. Neighbours are merged."""
        ours, theirs, first_buffers, first_rows = [], [], buffers.tolist(), rows.tolist()
        for begin, end in copying.runs(buffers, self._places[buffers], rows):
            ours.append(self.view(first_buffers[begin], end - begin))
            theirs.append(others[first_rows[begin] : first_rows[begin] + end - begin])
        return ours, theirs

    def send(self, buffers: Integers, out: torch.Tensor, rows: Integers) -> None:
        """Queue out[rows] = the buffers' bytes, on the current stream."""
        ours, theirs = self._pairs(buffers, out, rows)
        torch._foreach_copy_(theirs, ours, non_blocking=True)  # one call takes the host under half the time

    def receive(self, buffers: Integers, source: torch.Tensor, rows: Integers) -> None:
        """Queue the opposite copy."""
        ours, theirs = self._pairs(buffers, source, rows)
        torch._foreach_copy_(ours, theirs, non_blocking=True)

    def copy_out(self, buffers: Integers, out: Sequence[Bytes]) -> list[Future[None]]:
        """Start copying buffers to arrays on the host."""

        def copy(part: slice) -> None:
            for buffer, row in zip(buffers[part].tolist(), out[part], strict=True):
                np.copyto(row, self.view(buffer).numpy()[0])

        return [copying.start(copy, part) for part in copying.split_evenly(len(out), len(out))]

    def close(self) -> None:
        """Free the memory. The device must be done with it."""
        self._rows.clear()
        self._pages.clear()
