"""The expert store: a table of the tier that holds each expert outside the cache, and the memory of those tiers."""

from __future__ import annotations

import concurrent.futures
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from ...kernels import startup
from ...kernels.slot_table import LENT, Integers
from ...models.layers.moe import MoE
from ...support.errors import reason_for
from ...support.progress import progress
from ...support.sizes import MIB, size_text
from ..planner.needs import Needs
from ..planner.placement import Mask, Placement
from .sources import FileSource, HelperSource, PinnedSource

_log = logging.getLogger(__name__)

# The tiers. The file has every expert, so it also serves a peer's while that sits out. Helper i is HELPER + i.
FILE, RAM, PEER, HELPER = range(4)
_PIECE_BYTES = 256 * MIB  # pinned at a time: an A750 has refused 8 GB


class ExpertStore:
    """Every expert starts in the FILE tier. Whoever moves or reads one asks `tiers`, and not the plan."""

    def __init__(
        self, needs: Needs, layers: Sequence[MoE], helpers: Sequence[HelperSource], device: torch.device
    ) -> None:
        self.needs, self.layers, self.helpers, self.device = needs, layers, helpers, device
        self.tiers = np.full((needs.layers, needs.config.experts), FILE, np.int16)
        self.pinned = PinnedSource(needs, device)
        self.is_loaded, self.kernels_read_ram = False, True
        self.fetched_by_kernel = [True] * needs.layers  # the layers whose misses need no help from the host

    def load(self, placement: Placement, meanwhile: Callable[[], None], show: bool) -> None:
        """Fill the tiers. RAM is pinned on another thread, while this one calls `meanwhile` and loads the helpers."""
        self.tiers[placement.peer], stop = PEER, threading.Event()
        with ThreadPoolExecutor(1, "strata_triton-pin") as pinner:
            try:
                pinning = pinner.submit(self._pin, placement.pinned, stop)
                meanwhile()
                for index, helper in enumerate(self.helpers):
                    helper.load(self.layers, show)
                    self.tiers[helper.held] = HELPER + index
                with progress("Pinning experts", int(placement.pinned.sum()), show) as advance:
                    done = 0
                    while concurrent.futures.wait([pinning], 0.2).not_done:
                        before, done = done, int(np.count_nonzero(self.tiers == RAM))
                        advance(done - before)
                pinning.result()
            finally:
                stop.set()
        in_ram = np.isin(self.tiers, (RAM, PEER)).all(1) & (self.tiers == RAM).any(1)
        part = self.needs.shapes[0].parts[0]
        self.kernels_read_ram = bool(in_ram.any()) and startup.reads_host_memory(self.device, part)
        self.fetched_by_kernel = (in_ram & self.kernels_read_ram).tolist()
        self.is_loaded = True

    def _pieces(self, wanted: Mask) -> Iterator[list[tuple[int, Integers]]]:
        """Divide the experts into pieces to pin. Each is a list of layers with some of their experts."""
        piece, room = list[tuple[int, Integers]](), _PIECE_BYTES
        for layer, shape in enumerate(self.needs.shapes):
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

    def _pin(self, wanted: Mask, stop: threading.Event) -> None:
        """Move experts to the RAM tier, until `stop` is set or the system refuses a piece."""
        file = FileSource(self.needs, self.layers, self.device, 0)
        for piece in self._pieces(wanted):
            if stop.is_set():
                return
            try:
                self.pinned.add(piece, file)
            except (RuntimeError, MemoryError, OSError) as error:
                _log.warning(
                    "pinning failed after %s (%s), so the other experts are read from the file, which is slower; "
                    "a lower ram avoids the attempt",
                    *(size_text(self.needs.raw_bytes((self.tiers == RAM).sum(1).tolist())), reason_for(error)),
                )
                return
            for layer, experts in piece:
                self.tiers[layer, experts] = RAM

    def pointers_for_device(self) -> Integers:
        """Return each expert's host pointer for the slot table. A helper's is LENT, and one in the file has 0."""
        return np.where(self.tiers >= HELPER, LENT, self.pinned.pointers)

    def pointers_for_cpu(self) -> Integers:
        """Return [layers, 3, experts + 1] addresses of gate, up and down: in RAM, or else in the mapped file."""
        layers, experts = self.tiers.shape
        tables = np.zeros((layers, 3, experts + 1), np.int64)
        for layer, (shape, moe) in enumerate(zip(self.needs.shapes, self.layers, strict=True)):
            for table, part, tensor in zip(tables[layer], shape.parts, moe.experts, strict=True):
                mapped = tensor.data.ctypes.data + np.arange(experts) * tensor.data.strides[0]
                table[:-1] = np.where(self.tiers[layer] == RAM, self.pinned.pointers[layer] + part.raw_offset, mapped)
        return tables
