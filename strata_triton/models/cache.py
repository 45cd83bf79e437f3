"""How a layer declares its part of the KV cache, and the regions that it is given for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ..kernels.sequences import Region

Shape = tuple[int, ...]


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


class StateSpec(NamedTuple):
    """A tensor of a sequence's state that is not float32."""

    shape: Shape
    dtype: torch.dtype


class CacheSpec(NamedTuple):
    """What a layer keeps of a sequence. Rows can be cut back to any position, but recurrent state cannot."""

    rows: Sequence[RowSpec] = ()
    states: Sequence[Shape | StateSpec] = ()  # of recurrent state; a plain shape is of float32
    draft_updates: Shape | None = None  # of the log of what one draft would do to the last state
    only_rings: bool = False  # all its states are written by position, so a step that runs twice does them no harm


class LayerCache(NamedTuple):
    """Where the tensors of one `CacheSpec` lie: its rows in every page, and its states in every sequence's state."""

    rows: list[Region]
    states: list[Region]
    draft_updates: torch.Tensor


Cache = Mapping[object, LayerCache]  # by the layer that declared it
