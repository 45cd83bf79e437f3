"""The arguments of the step from projections to attention's inputs in a model without RoPE, on both backends."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from .sequences import Region

CLIP_EPSILON = 1e-6  # clip(v, c) is v * min(1, c / (|v| + CLIP_EPSILON))


class Projections(NamedTuple):
    """Contiguous float32 [tokens, columns]. Keys and values may be followed by each head's taps, the latest first."""

    queries: torch.Tensor  # the queries, as many gates, the relative queries, and whatever else shares their matmul
    keys: torch.Tensor
    values: torch.Tensor


@dataclass(frozen=True, eq=False)
class ClippedHeads:
    """Queries are scaled and clipped. Keys are convolved and clipped, and values are convolved and normalised."""

    query_scales: torch.Tensor  # float32 [heads, size]
    relative_scales: torch.Tensor  # float32 [heads, rank]
    clip: float  # of queries and keys
    relative_clip: float
    # Both kinds of query are then multiplied by 1 + growth * ln(max(1, (position + 1) / growth_floor)).
    growth: float
    growth_floor: float
    taps: torch.Tensor  # float32 [2, taps, channels], the oldest first: the keys', then the values'
    token_tap_scale: float  # of the taps that come with a token, which are added to those
    ring: Region  # [2, slots, channels]: the convolutions' latest inputs
    epsilon: float  # of the values' norm
