"""The arguments by which a kernel is told a type."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..formats import codebooks, decoders
from ..formats.layouts import layout_of
from ..matrices import Matrices


@functools.cache
def _format(name: str, device: torch.device) -> tuple[torch.Tensor, Any, int]:
    codebook = torch.from_numpy(codebooks.packed_halves(name)).to(device)
    return codebook, getattr(decoders, name.lower()), layout_of(name).key


def operand(weights: Matrices, routed: bool) -> tuple[torch.Tensor, torch.Tensor, Any, int]:
    """The address table (or, unless routed, the one matrix itself), the codebook, the decoder and the layout."""
    return weights.table if routed else weights.memory[0], *_format(weights.kind.name, weights.table.device)
