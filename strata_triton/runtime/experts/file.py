"""Read experts from the model's file: whole, on several threads, and past the page cache where that is faster."""

from __future__ import annotations

import logging
import math
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np

from ...kernels.matrices import Bytes
from ...kernels.slot_table import Integers
from ...modelfile.reading import LONGEST_READ, OpenFile
from ...models.layers.moe import MoE
from ...support import copying
from ...support.sizes import MIB
from ..planner.needs import Needs
from ..planner.placement import Mask

_log = logging.getLogger(__name__)

_TASK_BYTES = MIB // 4  # less is not worth waking a thread
_TRIALS, _TRIAL_EXPERTS = 7, 4  # of each kind of read
_FEW = 2  # experts, whose reads may take less time than waking threads for them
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
        self._reads_few_itself = True  # a caller that waits anyway reads a few experts on its own thread
        self.bytes_per_second = math.inf  # until it is measured
        self._files = {tensor.mapped.file for layer in layers for tensor in layer.experts}
        self._may_be_cached = np.ones((needs.layers, needs.config.experts), bool)
        for file in self._files:
            file.expect_scattered_reads()

    def read(self, layer: int, experts: Integers, out: Bytes, is_awaited: bool = False) -> list[Future[None]]:
        """Start filling the rows of `out` on the host. A read that `is_awaited` at once may be done on return."""
        if is_awaited and self._reads_few_itself and len(experts) <= _FEW:
            self.read_on_this_thread(layer, experts, out)
            return []
        reads = self._reads(layer, experts, out)
        parts = copying.split_evenly(len(reads), out.size // _TASK_BYTES)
        return [copying.start(_read_all, reads[part], self.is_direct) for part in parts]

    def read_on_this_thread(self, layer: int, experts: Integers, out: Bytes) -> None:
        _read_all(self._reads(layer, experts, out), self.is_direct)

    def _reads(self, layer: int, experts: Integers, out: Bytes) -> list[_Read]:
        """List the reads in the file's order, with neighbours in one."""
        spans, reads = list(copying.runs(experts)), []
        self._may_be_cached[layer, experts] |= not self.is_direct
        for part, tensor in zip(self._needs.shapes[layer].parts, self._layers[layer].experts, strict=True):
            size, stride, offset = tensor.data[0].size, tensor.data.strides[0], tensor.offset
            matrices = out[:, part.raw_offset : part.raw_offset + size]
            if offset is None:
                matrices[:] = tensor.data[experts].reshape(len(experts), size)
                continue
            most = max(LONGEST_READ // size, 1) if stride == size else 1
            for begin, end in spans:
                for first in range(begin, end, most):
                    buffers = [row.data for row in matrices[first : min(first + most, end)]]
                    reads.append((tensor.mapped.file, offset + int(experts[first]) * stride, buffers))
        return sorted(reads, key=lambda read: (read[0].descriptor, read[1]))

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
        """Time each kind of read on some `wanted` experts, drawn at random, and keep the faster kinds."""
        layers = np.flatnonzero(wanted.sum(1) >= _TRIAL_EXPERTS)
        if not len(layers) or self._needs.raw_bytes(wanted.sum(1).tolist()) < 2 * _TRIALS * LONGEST_READ:
            return
        rng, room = np.random.default_rng(0), np.ones((_TRIAL_EXPERTS, self._needs.largest_expert), np.uint8)

        def rate(count: int) -> float:
            rates = []
            for layer in rng.choice(layers, _TRIALS).tolist():
                experts, began = (
                    np.sort(rng.choice(np.flatnonzero(wanted[layer]), count, replace=False)),
                    time.perf_counter(),
                )
                copying.wait_for(self.read(layer, experts, room[:count], is_awaited=True))
                rates.append(count * self._needs.shapes[layer].file_bytes / (time.perf_counter() - began) / 1e9)
            return statistics.median(rates)

        self.is_direct = False
        cached, self.is_direct = rate(_TRIAL_EXPERTS), all(file.has_direct_reads for file in self._files)
        direct = rate(_TRIAL_EXPERTS) if self.is_direct else 0
        self.is_direct, self._reads_few_itself = _DIRECT_ALLOWANCE * direct > cached, False
        self.bytes_per_second = 1e9 * (direct if self.is_direct else cached)
        on_threads, self._reads_few_itself = rate(1), True
        self._reads_few_itself = (alone := rate(1)) > on_threads
        if self.is_direct:
            self.drop_cached(np.flatnonzero(wanted))  # no read would use them
        _log.debug(
            "GB/s from the file: %.1f cached and %.1f direct; for one expert, %.1f on threads and %.1f without",
            *(cached, direct, on_threads, alone),
        )
