"""What the attention kernels of both backends are told."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False)
class KeyValueCache:
    """One layer's keys and values, each [KV heads, context, head size]. Unwritten places hold anything."""

    keys: torch.Tensor
    values: torch.Tensor


@dataclass(frozen=True, eq=False)
class Rotation:
    turns: torch.Tensor  # float32 [context, 2, pairs]: cosines and sines; later dimensions stay as they are
    interleaved: bool  # pairs are (2j, 2j + 1) rather than (j, j + pairs)

    @staticmethod
    def build(context: int, dimensions: int, base: float, interleaved: bool, device: torch.device) -> Rotation:
        frequencies = base ** -(torch.arange(0, dimensions, 2, dtype=torch.float64) / dimensions)
        angles = torch.arange(context, dtype=torch.float64)[:, None] * frequencies
        return Rotation(torch.stack([angles.cos().float(), angles.sin().float()], dim=1).to(device), interleaved)


@dataclass(frozen=True, eq=False)
class HeadNorms:
    weights: torch.Tensor  # float32 [2, head size]: for queries, then for keys
    epsilon: float
