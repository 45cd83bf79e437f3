"""Names and block sizes of ggml's tensor types."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from gguf.constants import GGML_QUANT_SIZES


class GgmlType(NamedTuple):
    number: int
    name: str
    block_weights: int
    block_bytes: int

    @property
    def is_float(self) -> bool:
        return self.block_weights == 1

    def size_of(self, shape: Sequence[int]) -> int:
        return math.prod(shape) // self.block_weights * self.block_bytes


BY_NUMBER = {int(kind): GgmlType(int(kind), kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()}
BY_NUMBER |= {42: GgmlType(42, "Q2_0", 64, 18), 43: GgmlType(43, "F8_E4M3", 1, 1)}  # newer than gguf 0.19
BY_NAME = {kind.name: kind for kind in BY_NUMBER.values()}
