"""How a layer declares its part of the KV cache, and the tensors that it is given for it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

Shape = tuple[int, ...]
_STATE_ALIGNMENT = 16  # floats


class CacheFormat(NamedTuple):
    """How the load's options ask for keys and values to be stored."""

    dtype: torch.dtype  # that attention works in
    int8: bool  # keys and values are stored as 8-bit codes with scales


class RowSpec(NamedTuple):
    """A tensor of [heads, rows, size] that grows with the context."""

    heads: int
    size: int
    dtype: torch.dtype
    ratio: int = 1  # positions for each row; row r is written at position (r + 1) * ratio - 1

    @property
    def row_bytes(self) -> int:
        return self.heads * self.size * self.dtype.itemsize


class CacheSpec(NamedTuple):
    """What a layer keeps of a sequence. Rows can be cut back to any position, but recurrent state cannot."""

    rows: Sequence[RowSpec] = ()
    states: Sequence[Shape] = ()  # of float32 recurrent state
    draft_updates: Shape | None = None  # of the log of what a verify batch's drafts would do to the last state

    @property
    def state_floats(self) -> list[int]:
        """The room that each state takes, with its alignment."""
        return [math.prod(shape) + -math.prod(shape) % _STATE_ALIGNMENT for shape in self.states]


class LayerCache(NamedTuple):
    """The tensors of one `CacheSpec`."""

    rows: list[torch.Tensor]
    states: list[torch.Tensor]
    draft_updates: torch.Tensor
    flat_state: torch.Tensor  # all of `states`, as one range of the model's recurrent state
    place: slice  # that range


Cache = Mapping[object, LayerCache]  # by the layer that declared it
