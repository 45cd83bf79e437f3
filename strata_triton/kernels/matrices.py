"""Quantized matrices as the kernels see them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..support.ggml_types import GgmlType
from .activation import SILU, Activation
from .formats.layouts import GROUP, STRIP, layout_of

Bytes = NDArray[np.uint8]

DECODE_ROWS = 8  # up to this many tokens take the decode kernels, whose arithmetic ignores their number
STEP_ROWS = 16  # and so does a decode step of up to this many, which may be of several sequences
LONGEST_GRAPH = 512  # tokens of a prefill chunk that is padded, and replayed as a graph


def padded_columns(columns: int) -> int:
    """Kernels work on whole groups. Only rows of plain floats ever need the padding."""
    return columns + -columns % GROUP


def stored_bytes(kind: GgmlType, rows: int, columns: int) -> int:
    """Return the bytes of one matrix in strips."""
    return -(-rows // STRIP) * layout_of(kind.name).strip_bytes(padded_columns(columns) // GROUP)


def pad_to_groups(x: torch.Tensor) -> torch.Tensor:
    missing = -x.shape[1] % GROUP
    return torch.nn.functional.pad(x, (0, missing)) if missing else x


@dataclass(frozen=True, eq=False)
class Matrices:
    """Equally shaped matrices in a backend's layout: one for a dense layer, or one per expert."""

    kind: GgmlType
    rows: int
    columns: int
    table: torch.Tensor  # int64 [matrices] on the device: where each one starts
    memory: tuple[Any, ...]  # what those addresses point into
    present: torch.Tensor | None = None  # int64: the only ones to multiply, if not all; the others' addresses are 0
    # The experts' epilogue. A dense matmul has none.
    scales: torch.Tensor | None = None  # float32 [matrices]: a factor for each one's products
    biases: torch.Tensor | None = None  # float32 [matrices, rows], added after that
    activation: Activation = SILU  # gate's joins its results with up's

    @property
    def groups(self) -> int:
        return padded_columns(self.columns) // GROUP
