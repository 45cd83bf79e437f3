"""Compute a lost peer's routes on the main card, with its experts read from the file."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from .... import device as devices
from ....kernels.expert_shape import ExpertPass, address_of
from ....kernels.matrices import DECODE_ROWS
from ....kernels.scaled import Results
from ....kernels.slot_table import Integers
from ....models.layers.base import Backend
from ....models.layers.moe import MoE
from ...counters import Counters
from ...planner.needs import Needs
from ..file import FileSource
from ..mover import StagingBuffer
from ..read_buffers import ReadBuffers


class StandIn:
    """It runs where the peer's reply was due, so no graph and no plan changes, and no request fails."""

    def __init__(self, backend: Backend, needs: Needs, layers: Sequence[MoE], counters: Counters) -> None:
        self._backend, self._needs, self._layers, self._counters = backend, needs, layers, counters

    @functools.cached_property
    def _buffers(self) -> tuple[StagingBuffer, torch.Tensor]:
        """The way from the file, and slots for a few experts. The plan has room for them, but most runs need none."""
        needs, device = self._needs, self._backend.device
        reads = ReadBuffers(FileSource(needs, self._layers).read, needs, device, needs.staging_bytes)
        slots = torch.empty(needs.staging_bytes, dtype=torch.uint8, device=device)
        return StagingBuffer(self._backend, needs, reads.send, needs.staging_bytes), slots

    def _passes(self, layer: int, experts: Integers) -> Iterator[ExpertPass]:
        (staging, slots), shape, count = self._buffers, self._needs.shapes[layer], self._needs.config.experts
        epilogue, most = self._layers[layer].load_epilogue(self._backend.device), len(slots) // shape.slot_bytes
        for first in range(0, len(experts), most):
            group, tables = experts[first : first + most], np.zeros((4, count + count % 2), np.int64)
            addresses = address_of(slots) + np.arange(len(group)) * shape.slot_bytes
            staging.deliver(layer, group, addresses)
            tables[0, : len(group)], tables[1:, group] = group, shape.tables_for(addresses)
            on_device = devices.send(tables, self._backend.device)
            yield epilogue.attach(shape.matrices(on_device[1:, :count], on_device[0, : len(group)]))

    def rows(self, layer: int, chunk: int, x: torch.Tensor, ids: torch.Tensor, chosen: Integers) -> Results:
        """Compute a row for each of the peer's routes, whose experts are `chosen`. There must be some."""
        backend, experts = self._backend, np.unique(chosen)
        self._counters.expert_misses += len(chosen)
        self._counters.file_bytes += len(experts) * self._needs.shapes[layer].file_bytes
        compute = functools.partial(backend.kernels.expert_rows, x, ids=ids, exact=backend.exact, rules=backend.rules)
        if chunk > DECODE_ROWS:
            return compute(passes=self._passes(layer, experts), chunk=chunk)
        # The decode kernels write zeros for the routes of every other pass.
        each = (compute(passes=[matrices], chunk=chunk).values for matrices in self._passes(layer, experts))
        return Results(functools.reduce(torch.Tensor.add_, each))
