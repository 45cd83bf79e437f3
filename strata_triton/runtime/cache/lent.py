"""Experts' raw bytes in the memory of helper cards, as a source in front of the file."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import torch

from ... import device as devices
from ...kernels.slot_table import Integers
from ...models.tensors import ModelTensors
from ...support.progress import progress
from ..cards.link import Copy, Link
from ..cards.seating import Mask
from ..needs import RING_ENTRIES, Needs
from .sources import ExpertSource, FileSource, Finish, runs


class HelperCard:
    def __init__(self, link: Link, needs: Needs, held: Mask) -> None:
        self.link, self.held, self._needs, self._row_of = link, held, needs, held.cumsum(1) - 1
        self._blocks: list[torch.Tensor] = []  # [experts, raw bytes], for each layer

    def load(self, tensors: ModelTensors, show: bool) -> None:
        needs, device = self._needs, self.link.device
        file = FileSource(needs, tensors, device, needs.staging_bytes)

        def load_layer(layer: int) -> None:
            experts, size = np.flatnonzero(self.held[layer]), needs.shapes[layer].raw_bytes
            self._blocks.append(torch.empty(len(experts), size, dtype=torch.uint8, device=device))
            for first in range(0, len(experts), most := needs.staging_bytes // size):
                batch = experts[first : first + most]
                file.send(layer, batch, self._blocks[layer], first + np.arange(len(batch)))()

        with progress(f"Loading {self.link.name}", len(self.held), show) as advance:
            for layer in range(len(self.held)):
                loaded = self.link.run(functools.partial(load_layer, layer))
                advance(1)
        self.link.wait_for(loaded)

    def copies(self, layer: int, experts: Integers, target: torch.Tensor, rows: Integers) -> list[Copy]:
        places, block = self._row_of[layer, experts], self._blocks[layer]
        spans = ((int(rows[begin]), int(places[begin]), end - begin) for begin, end in runs(places, rows))
        return [(target[row : row + count].view(-1), block[at : at + count].view(-1)) for row, at, count in spans]


class HelperSource:
    """It asks the helpers first, and the source behind it for all the rest at once. Each thread needs its own."""

    def __init__(
        self, helpers: Sequence[HelperCard], behind: ExpertSource, needs: Needs, device: torch.device, batch_bytes: int
    ) -> None:
        self._helpers, self._behind, self._needs, self._device = helpers, behind, needs, device
        staged = next((helper.link for helper in helpers if not helper.link.is_direct), None)
        self._stagings = [staged.staging(batch_bytes) if staged else torch.empty(0) for _ in range(RING_ENTRIES)]
        self._turn, self.is_on, self.bytes_lent = 0, True, 0

    def send(self, layer: int, experts: Integers, target: torch.Tensor, rows: Integers) -> Finish | None:
        missing, arrivals = np.ones(len(experts), bool), list[tuple[Link, devices.Fence]]()
        staging, shape = self._stagings[self._turn], self._needs.shapes[layer]
        self._turn = (self._turn + 1) % RING_ENTRIES
        for helper in self._helpers if self.is_on else ():
            if not (held := helper.held[layer, experts]).any():
                continue
            copies, count = helper.copies(layer, experts[held], target, rows[held]), int(held.sum())
            with helper.link.blamed():
                arrivals.append((helper.link, helper.link.homeward.move(copies, staging, devices.Fence(self._device))))
            missing, staging = missing & ~held, staging[count * shape.raw_bytes :]
            self.bytes_lent += count * shape.file_bytes
        rest = self._behind.send(layer, experts[missing], target, rows[missing]) if missing.any() else None

        def finish() -> None:
            if rest:
                rest()
            for link, arrival in arrivals:
                link.wait_for(arrival)

        return finish if arrivals else rest
