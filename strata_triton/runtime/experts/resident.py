"""Experts that stay on one card from the load on. On the CPU, a whole model's are used in the mapped file."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch

from ... import device as devices
from ...kernels.expert_shape import CopyList, ExpertPass, addresses_in
from ...kernels.scaled import CastRows, Results
from ...kernels.slot_table import Integers
from ...models.batch import ForwardBatch, Mode, Pending, Routes
from ...models.layers.base import Backend
from ...models.layers.moe import MoE
from ...support.progress import progress
from ..planner.needs import Needs
from ..planner.placement import Mask
from .file import FileSource
from .mover import StagingBuffer
from .pending import Offload, PendingSum
from .read_buffers import ReadBuffers


class ResidentExperts:
    """The executor for all batches of a card that needs no cache."""

    def __init__(self, backend: Backend, needs: Needs, matrices: list[ExpertPass]) -> None:
        self.backend, self._needs, self.matrices = backend, needs, matrices
        self.submit_to_peer: Callable[[Routes, ForwardBatch], Offload | None] | None = None

    def submit(self, routes: Routes, batch: ForwardBatch) -> Pending:
        kernels, (layer, x, ids, _, chunk) = self.backend.kernels, routes
        peer = self.submit_to_peer(routes, batch) if self.submit_to_peer and batch.mode is not Mode.PREFILL else None
        rows = kernels.expert_rows(x, [self.matrices[layer]], ids, self.backend.exact, self.backend.rules, chunk)
        return PendingSum(kernels, self._needs.config.experts, routes, batch, rows, peer)

    def rows(
        self,
        layer: int,
        chunk: int,
        x: torch.Tensor | CastRows,
        ids: torch.Tensor,
        read_ids: Callable[[], Integers] | None = None,
    ) -> Results:
        """Compute a row for each route whose expert is here. That needs no ids on the host, so `read_ids` is unused."""
        backend = self.backend
        return backend.kernels.expert_rows(x, [self.matrices[layer]], ids, backend.exact, backend.rules, chunk)


def load_all_experts(backend: Backend, needs: Needs, layers: Sequence[MoE], show: bool) -> ResidentExperts:
    matrices: list[ExpertPass] = []
    with progress("Loading", len(layers), show) as advance:
        for layer in layers:
            parts = [backend.load_matrices(part)[0] for part in layer.experts]
            matrices.append(layer.load_epilogue(backend.device).attach(parts))
            advance(1)
    return ResidentExperts(backend, needs, matrices)


class HeldExperts(ResidentExperts):
    """Some of each layer's experts: a peer's, or the main card's if the two hold all. `load` fills their slots."""

    def __init__(self, backend: Backend, needs: Needs, held: Mask, layers: Sequence[MoE]) -> None:
        super().__init__(backend, needs, [])
        self.held, self._slots, count = held, list[torch.Tensor](), needs.config.experts
        for mask, shape, layer in zip(held, needs.shapes, layers, strict=True):
            tables, experts = np.zeros((3, count + count % 2), np.int64), np.flatnonzero(mask)
            self._slots.append(torch.empty(len(experts), shape.slot_bytes, dtype=torch.uint8, device=backend.device))
            tables[:, experts] = shape.tables_for(addresses_in(self._slots[-1]))
            on_device, present = (torch.from_numpy(numbers).to(backend.device) for numbers in (tables, experts))
            parts = shape.matrices(on_device[:, :count], present)
            self.matrices.append(layer.load_epilogue(backend.device).attach(parts))

    def dry_run_load(self) -> None:
        """Make the kernel calls of `load`."""
        copy_list = CopyList(*self.matrices[0][0].table.new_zeros(3, 2))
        for part in dict.fromkeys(part for shape in self._needs.shapes for part in shape.fetched_parts):
            self.backend.kernels.fetch(copy_list, part, False)

    def load(self, layers: Sequence[MoE], label: str, show: bool) -> None:
        needs = self._needs
        buffers = ReadBuffers(FileSource(needs, layers).read, needs, self.backend.device, needs.staging_bytes)
        staging = StagingBuffer(self.backend, needs, buffers.send, needs.staging_bytes)
        with progress(label, len(layers), show) as advance:
            for layer, slots in enumerate(self._slots):
                staging.deliver(layer, np.flatnonzero(self.held[layer]), addresses_in(slots))
                advance(1)
        devices.synchronize(self.backend.device)
