"""Read experts from the model's file: whole, on several threads, and past the page cache where that is faster."""

from __future__ import annotations

import logging
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future

import numpy as np

from ...kernels.matrices import Bytes
from ...kernels.slot_table import Integers
from ...modelfile.reading import OpenFile
from ...models.layers.moe import MoE
from ...support import copying
from ...support.sizes import MIB
from ..planner.needs import Needs
from ..planner.placement import Mask

_log = logging.getLogger(__name__)

_READ_BYTES = 4 * MIB  # neighbours are merged up to this size; more would leave threads idle
_TASK_BYTES = MIB // 4  # less is not worth waking a thread
_TRIALS, _TRIAL_EXPERTS = 7, 4  # of each kind of read
_DIRECT_ALLOWANCE = 1.2  # a direct read may take so much longer, since it pushes nothing out of the page cache

_Read = tuple[OpenFile, int, list[memoryview]]


def _read_all(reads: Sequence[_Read], direct: bool) -> None:
    for file, offset, buffers in reads:
        file.read_into(offset, buffers, direct)
    for file in {file for file, _, _ in reads}:
        file.check()  # or bytes of a changed file could stay in a tier


class FileSource:
    """Threads may share it. Its reads are cached until `choose_reads` finds direct ones faster."""

    def __init__(self, needs: Needs, layers: Sequence[MoE]) -> None:
        self._needs, self._layers, self.is_direct = needs, layers, False
        self._files = {tensor.mapped.file for layer in layers for tensor in layer.experts}
        self._may_be_cached = np.ones((needs.layers, needs.config.experts), bool)
        for file in self._files:
            file.expect_scattered_reads()

    def read(self, layer: int, experts: Integers, out: Bytes) -> list[Future[None]]:
        """Start filling the rows of `out` on the host, in the file's order and with neighbours in one read."""
        reads = sorted(self._reads(layer, experts, out), key=lambda read: (read[0].path, read[1]))
        self._may_be_cached[layer, experts] |= not self.is_direct
        parts = copying.split_evenly(len(reads), out.size // _TASK_BYTES)
        return [copying.start(_read_all, reads[part], self.is_direct) for part in parts]

    def _reads(self, layer: int, experts: Integers, out: Bytes) -> Iterator[_Read]:
        spans = list(copying.runs(experts))
        for part, tensor in zip(self._needs.shapes[layer].parts, self._layers[layer].experts, strict=True):
            size, stride, offset = tensor.data[0].size, tensor.data.strides[0], tensor.offset
            matrices = out[:, part.raw_offset : part.raw_offset + size]
            if offset is None:
                matrices[:] = tensor.data[experts].reshape(len(experts), size)
                continue
            most = max(_READ_BYTES // size, 1) if stride == size else 1
            for begin, end in spans:
                for first in range(begin, end, most):
                    buffers = [row.data for row in matrices[first : min(first + most, end)]]
                    yield tensor.mapped.file, offset + int(experts[first]) * stride, buffers

    def drop_cached(self, experts: Integers) -> None:
        """Take experts that RAM now holds out of the page cache. Each is given as layer * experts + expert."""
        experts = np.sort(experts[self._may_be_cached.flat[experts]])
        layers, within = np.divmod(experts, self._needs.config.experts)
        for begin, end in copying.runs(experts, within):
            for tensor in self._layers[layers[begin]].experts:
                if (offset := tensor.offset) is not None:
                    stride = tensor.data.strides[0]
                    tensor.mapped.file.drop_cached(offset + int(within[begin]) * stride, (end - begin) * stride)
        self._may_be_cached.flat[experts] = False

    def choose_reads(self, wanted: Mask) -> None:
        """Time cached and direct reads of some `wanted` experts, each for the first time, and keep the faster kind."""
        layers = np.flatnonzero(wanted.sum(1) >= _TRIAL_EXPERTS)
        is_small = self._needs.raw_bytes(wanted.sum(1).tolist()) < 2 * _TRIALS * _READ_BYTES
        if is_small or not (len(layers) and all(file.has_direct_reads for file in self._files)):
            return
        rng, rates = np.random.default_rng(0), {False: list[float](), True: list[float]()}
        room = np.ones((_TRIAL_EXPERTS, self._needs.largest_expert), np.uint8)
        for layer in rng.choice(layers, _TRIALS).tolist():
            for kind, found in rates.items():
                self.is_direct = kind
                experts = np.sort(rng.choice(np.flatnonzero(wanted[layer]), _TRIAL_EXPERTS, replace=False))
                began = time.perf_counter()
                copying.wait_for(self.read(layer, experts, room))
                size = _TRIAL_EXPERTS * self._needs.shapes[layer].file_bytes
                found.append(size / (time.perf_counter() - began))
        cached, direct = (statistics.median(rates[kind]) for kind in (False, True))
        self.is_direct = _DIRECT_ALLOWANCE * direct > cached
        if self.is_direct:
            self.drop_cached(np.flatnonzero(wanted))  # no read would use them
        _log.debug("the file gives %.1f GB/s in cached reads and %.1f in direct ones", cached / 1e9, direct / 1e9)
