"""Some of each layer's experts, which stay on one card from the load on."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from ... import device as devices
from ...kernels.expert_shape import CopyList, ExpertPass, addresses_in
from ...kernels.paths import PathRules
from ...kernels.scaled import CastRows, Results
from ...kernels.slot_table import Integers
from ...models.layers import Target
from ...models.memory import Sequencer
from ...models.tensors import ModelTensors
from ...support.progress import progress
from ..cache.ring import Ring
from ..cache.sources import FileSource
from ..experts import Ending, Unmoving, waits_for_host
from ..needs import Needs
from .seating import Mask


class HeldExperts(Unmoving):
    """A peer's, and the main card's if the two hold all. Until `load` it can only be rehearsed."""

    def __init__(self, target: Target, needs: Needs, tensors: ModelTensors, held: Mask, rules: PathRules) -> None:
        self._target, self._needs, self._tensors, self._rules, self.held = target, needs, tensors, rules, held
        each, device = needs.config.experts, target.device
        self._slots = [
            torch.empty(int(own.sum()), shape.slot_bytes, dtype=torch.uint8, device=device)
            for own, shape in zip(held, needs.shapes, strict=True)
        ]
        self.layers: list[ExpertPass] = []
        for own, shape, slots in zip(held, needs.shapes, self._slots, strict=True):
            tables, experts = np.zeros((3, each + each % 2), np.int64), np.flatnonzero(own)
            tables[:, experts] = shape.tables_for(addresses_in(slots))
            on_card = (torch.from_numpy(numbers).to(device) for numbers in (tables, experts))
            self.layers.append(shape.matrices(next(on_card)[:, :each], next(on_card)))

    def rehearse_load(self) -> None:
        copy_list = CopyList(*self.layers[0][0].table.new_zeros(3, 2))
        for part in dict.fromkeys(part for shape in self._needs.shapes for part in shape.fetched_parts):
            self._target.backend.fetch(copy_list, part, False)

    def load(self, label: str, show: bool) -> None:
        needs, device = self._needs, self._target.device
        file = FileSource(needs, self._tensors, device, needs.landing_bytes)
        ring = Ring(self._target, needs, file, devices.SideStream(device), 1, needs.landing_bytes)
        with progress(label, len(self._slots), show) as advance:
            for layer, (own, slots) in enumerate(zip(self.held, self._slots, strict=True)):
                ring.deliver(layer, np.flatnonzero(own), addresses_in(slots))
                advance(1)
        devices.synchronize(device)

    def open(self, prepare: Callable[[], None], show: bool) -> None:
        prepare()
        self.load("Loading experts", show)

    def waits_for_host(self, tokens: int) -> bool:
        return waits_for_host(self._target, self.layers, tokens * self._needs.config.top_k, self._rules)

    def rows(
        self, layer: int, chunk: int, x: torch.Tensor | CastRows, ids: torch.Tensor,
        routes: Callable[[], Integers] | None = None,
    ) -> Results:  # fmt: skip
        return self._target.backend.expert_rows(x, [self.layers[layer]], ids, self._target.exact, self._rules, chunk)

    def window(
        self,
        layer: int,
        x: torch.Tensor,
        ids: torch.Tensor,
        routing_weights: torch.Tensor,
        sequencer: Sequencer,
        ending: Ending,
    ) -> torch.Tensor:
        return ending.after(self.rows(layer, len(x), x, ids), sequencer)
