"""A helper card's memory, which holds experts in the file's layout."""

from __future__ import annotations

import numpy as np
import torch

from ...kernels.slot_table import Integers
from ...support.copying import runs
from ...support.progress import progress
from ..planner.needs import Needs
from ..planner.placement import Mask
from .file import FileSource
from .read_buffers import ReadBuffers
from .transport import Copy, Link


class HelperSource:
    """Experts in the memory of a helper card, which runs no kernel."""

    def __init__(self, link: Link, needs: Needs, held: Mask) -> None:
        self.link, self.held, self._needs, self._row_of = link, held, needs, held.cumsum(1) - 1
        self._blocks: list[torch.Tensor] = []  # [experts, bytes], for each layer

    def load(self, file: FileSource, show: bool) -> None:
        needs, link = self._needs, self.link
        buffers = ReadBuffers(file.read, needs, link.device, needs.read_buffer_bytes)
        with progress(f"Loading {link.name}", needs.layers, show) as advance, link.current():
            for layer, shape in enumerate(needs.shapes):
                experts, most = np.flatnonzero(self.held[layer]), needs.read_buffer_bytes // shape.raw_bytes
                self._blocks.append(torch.empty(len(experts), shape.raw_bytes, dtype=torch.uint8, device=link.device))
                for first in range(0, len(experts), most):
                    rows = np.arange(first, min(first + most, len(experts)))
                    buffers.send(layer, experts[rows], self._blocks[layer], rows)()
                advance(1)
        link.wait_for(link.fence())

    def copies(self, layer: int, experts: Integers, out: torch.Tensor, rows: Integers) -> list[Copy]:
        """List the copies that make out[rows] the bytes of `experts`."""
        places, block = self._row_of[layer, experts], self._blocks[layer]
        spans = ((int(rows[begin]), int(places[begin]), end - begin) for begin, end in runs(places, rows))
        return [(out[row : row + count].view(-1), block[at : at + count].view(-1)) for row, at, count in spans]
