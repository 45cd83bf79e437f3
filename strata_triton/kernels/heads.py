"""The arguments of the attention kernels, on both backends: the KV cache, the RoPE table and the head norms."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from .sequences import Region, Run

CACHE_GROUP = 32


@dataclass(frozen=True)
class KeyValueCache:
    """One layer's keys and values in a page, each [KV heads, positions, head size]. Unwritten places hold anything."""

    keys: Region
    values: Region
    # For int8 codes: a factor for every CACHE_GROUP of them, in the precision that attention works in.
    key_scales: Region | None = None
    value_scales: Region | None = None

    @property
    def is_coded(self) -> bool:
        return self.key_scales is not None

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that attention works in."""
        return (self.key_scales or self.keys).dtype

    @property
    def operands(self) -> tuple[int, ...]:
        """The keys' offset, and the distances from there to the other three, which are alike in all layers or 0."""
        others = self.values, self.key_scales, self.value_scales
        return self.keys.offset, *(region.offset - self.keys.offset if region else 0 for region in others)

    def _with_scales(self) -> list[tuple[Region, Region | None]]:
        return [(self.keys, self.key_scales), (self.values, self.value_scales)]

    def read(self, run: Run, end: int) -> list[torch.Tensor]:
        """Return a sequence's keys and values before `end` as float32 [KV heads, positions, head size]."""
        parts = []
        for cached, scales in self._with_scales():
            rows = run.read(cached, end).float()
            parts.append(rows * run.read(scales, end).float().repeat_interleave(CACHE_GROUP, 2) if scales else rows)
        return parts

    def write(self, run: Run, start: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Store float32 keys and values from position `start` on. It is the reverse of `read`."""
        for heads, (cached, scales) in zip((keys, values), self._with_scales(), strict=True):
            if scales:
                groups = heads.unflatten(2, (-1, CACHE_GROUP))
                run.write(scales, start, steps := groups.abs().amax(3) / 127)
                heads = (groups / steps.clamp_min(1e-32)[..., None]).round().flatten(2)
            run.write(cached, start, heads)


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
