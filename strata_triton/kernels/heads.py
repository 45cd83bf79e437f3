"""The arguments of the attention kernels, on both backends: the KV cache, the RoPE table and the head norms."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

CACHE_GROUP = 32


class KeyValueCache(NamedTuple):
    """One layer's keys and values, each [KV heads, context, head size]. Unwritten places hold anything."""

    keys: torch.Tensor
    values: torch.Tensor
    # For int8 codes: a factor for every CACHE_GROUP of them, in the precision that attention works in.
    key_scales: torch.Tensor | None = None
    value_scales: torch.Tensor | None = None

    @property
    def is_coded(self) -> bool:
        return self.key_scales is not None

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that attention works in."""
        return (self.keys if self.key_scales is None else self.key_scales).dtype

    def read(self, positions: slice | torch.Tensor) -> list[torch.Tensor]:
        """Keys and values as float32 [KV heads, positions, head size], in plain torch."""
        return [
            cached[:, positions].float()
            if scales is None
            else (cached[:, positions].unflatten(2, (-1, CACHE_GROUP)) * scales[:, positions, :, None].float()).flatten(
                2
            )
            for cached, scales in zip(self[:2], self[2:], strict=True)
        ]

    def write(self, start: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Store float32 keys and values from position `start` on. It is the reverse of `read`."""
        positions = slice(start, start + keys.shape[1])
        for heads, cached, scales in zip((keys, values), self[:2], self[2:], strict=True):
            if scales is not None:
                groups = heads.unflatten(2, (-1, CACHE_GROUP))
                scales[:, positions] = steps = groups.abs().amax(3) / 127
                heads = (groups / steps.clamp_min(1e-32)[..., None]).round().flatten(2)
            cached[:, positions] = heads


@dataclass(frozen=True, eq=False)
class RopeTable:
    cos_sin: torch.Tensor  # float32 [context, 2, pairs]: cosines and sines; later dimensions stay as they are
    interleaved: bool  # pairs are (2j, 2j + 1) rather than (j, j + pairs)

    @staticmethod
    def build(context: int, dimensions: int, base: float, interleaved: bool, device: torch.device) -> RopeTable:
        frequencies = base ** -(torch.arange(0, dimensions, 2, dtype=torch.float64) / dimensions)
        angles = torch.arange(context, dtype=torch.float64)[:, None] * frequencies
        return RopeTable(torch.stack([angles.cos().float(), angles.sin().float()], dim=1).to(device), interleaved)


@dataclass(frozen=True, eq=False)
class HeadNorms:
    weights: torch.Tensor  # float32 [2, head size]: for queries, then for keys
    epsilon: float
