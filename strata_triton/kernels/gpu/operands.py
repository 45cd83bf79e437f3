"""The arguments by which a kernel is told a type."""

from __future__ import annotations

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from ... import device as devices
from ..formats import codebooks, decoders
from ..formats.layouts import layout_of
from ..matrices import Matrices
from ..tiles import uses_fragments

# In bytes. A smaller one has too few cache lines to gain, and a larger one outweighs a decode program's weights.
_SHARED_CODEBOOKS = range(2048, 8193)


@functools.cache
def format_of(name: str, device: torch.device) -> tuple[torch.Tensor, Any, int]:
    table = torch.from_numpy(codebooks.table(name))
    room = torch.empty(2 * len(table), dtype=torch.uint8, device=device)
    codebook = room[-room.data_ptr() % len(table) :][: len(table)].copy_(table)  # `gather` ORs offsets in
    return codebook, getattr(decoders, name.lower()), layout_of(name).key


def operand(weights: Matrices, routed: bool) -> tuple[torch.Tensor, torch.Tensor, Any, int]:
    """The address table (or, unless routed, the one matrix itself), the codebook, the decoder and the layout."""
    return weights.table if routed else weights.memory[0], *format_of(weights.kind.name, weights.table.device)


def shared_codebook_bytes(gate: Matrices, up: Matrices) -> int:
    """Return the size of the one codebook that gate and up's programs should copy to shared memory, or else 0."""
    device = gate.table.device
    size = len(format_of(gate.kind.name, device)[0])
    is_only_one = up.kind == gate.kind
    return size if uses_ptx(device) and uses_fragments(device) and is_only_one and size in _SHARED_CODEBOOKS else 0


def uses_ptx(device: torch.device) -> bool:
    """Whether the decoders take the PTX forms in `intrinsics.py`."""
    return devices.is_nvidia(device)


@triton.jit
def locate(weights: tl.tensor, expert: tl.tensor, ROUTED: tl.constexpr) -> tl.tensor:
    """An expert's address from the table, or the dense matrix itself."""
    if ROUTED:
        matrix = tl.load(weights + expert).to(tl.pointer_type(tl.uint8))
    else:
        matrix = weights
    return matrix
