"""The check of the kernel that returns evicted experts to the file's layout."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from ... import device as devices
from ...support.ggml_types import BY_NAME
from ..expert_shape import CopyList, ExpertShape, Part, addresses_in
from ..formats.layouts import GROUP, layout_of
from ..gpu.fetching import unpack_reference, write_back
from ..matrices import padded_columns
from .check import Case, Check


@dataclass(frozen=True)
class WriteBack(Check):
    """The middle part of the last and the first of three slots. All other bytes of the raw forms must stay."""

    kind: str
    columns: int
    pinned: bool = False  # the target; a model's own binaries are checked without that risk

    @classmethod
    def of(cls, copy_list: CopyList, part: Part, to_host: bool) -> Check:
        return cls(part.kind.name, part.columns)

    def __str__(self) -> str:
        return f"write back {self.kind}"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        kind, layout = BY_NAME[self.kind], layout_of(self.kind)
        shape = ExpertShape.of([(kind, rows, self.columns) for rows in (8, 40, 8)], repacked=True)
        _, part, after = shape.parts
        slots = torch.from_numpy(rng.integers(256, size=(3, shape.slot_bytes), dtype=np.uint8))
        before = torch.from_numpy(rng.integers(256, size=(3, shape.raw_bytes), dtype=np.uint8))

        def kernels() -> list[torch.Tensor]:
            held = slots.to(device)
            pages = devices.HostPages(before.numel(), device) if self.pinned else None
            raw = pages.lock().view_as(before).copy_(before) if pages else before.to(device, copy=True)
            packed = CopyList.packed(addresses_in(held)[[2, 0]], addresses_in(raw)[:2])
            write_back(CopyList(*torch.from_numpy(packed).to(device)), part, self.pinned)
            devices.synchronize(device)  # reading pinned memory does not wait for the kernel
            return [raw.to("cpu", copy=True)]

        def reference() -> list[torch.Tensor]:
            blocks = padded_columns(self.columns) // (GROUP * layout.block_groups)
            rows = unpack_reference(slots[[2, 0], part.slot_offset : after.slot_offset].flatten(), layout, blocks)
            raw = before.clone()
            raw[:2, part.raw_offset : after.raw_offset] = rows.view(2, -1)
            return [raw]

        return Case(kernels, reference)
