"""Checks of the kernels that read no quantized weights."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from ..gpu import attention, norm, rope, routing
from ..gpu.launching import rehearsing
from ..gpu.results import Results
from ..heads import HeadNorms, KeyValueCache, Rotation
from ..matrices import WINDOW
from ..tiles import attention_splits, attention_tile, ceil_div, window_tile
from .check import FLOAT16_TOLERANCE, FLOAT32_TOLERANCE, Case, Check, normal

_TOKENS = 5
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Norm(Check):
    width: int

    @classmethod
    def of(cls, residual: torch.Tensor, *rest: object) -> Check:
        return cls(residual.shape[1])

    def __str__(self) -> str:
        return "norm"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        (residual, branch), weight = normal(rng, 2, _TOKENS, self.width), normal(rng, self.width)

        def run(function: Callable[..., torch.Tensor], place: torch.device) -> list[torch.Tensor]:
            own = residual.to(place, copy=True)
            return [function(own, branch.to(place, copy=True), 0.3, weight.to(place), 0.01), own]

        return Case(lambda: run(norm.add_norm, device), lambda: run(norm.add_norm_twin, _HOST))


@dataclass(frozen=True)
class _Heads(Check):
    heads: int
    kv_heads: int
    size: int
    dtype: torch.dtype

    @property
    def tolerance(self) -> float:
        return FLOAT32_TOLERANCE if self.dtype == torch.float32 else FLOAT16_TOLERANCE


@dataclass(frozen=True)
class Rope(_Heads):
    pairs: int
    interleaved: bool
    normed: bool

    @classmethod
    def of(
        cls, projected: torch.Tensor, norms: HeadNorms | None, rotation: Rotation, cache: KeyValueCache, start: object
    ) -> Check:
        kv_heads, _, size = cache.keys.shape
        heads, pairs = projected.shape[1] // size - 2 * kv_heads, rotation.turns.shape[2]
        return cls(heads, kv_heads, size, cache.keys.dtype, pairs, rotation.interleaved, norms is not None)

    def __str__(self) -> str:
        return "rotary positions"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        projected = normal(rng, _TOKENS, (self.heads + 2 * self.kv_heads) * self.size)
        weights, start, context = normal(rng, 2, self.size), torch.tensor([9], dtype=torch.int32), 16

        def run(function: Callable[..., torch.Tensor], place: torch.device) -> list[torch.Tensor]:
            keys, values = (torch.ones(self.kv_heads, context, self.size, dtype=self.dtype, device=place) for _ in "kv")
            norms = HeadNorms(weights.to(place), 0.01) if self.normed else None
            rotation = Rotation.build(context, 2 * self.pairs, 100.0, self.interleaved, place)
            queries = function(projected.to(place), norms, rotation, KeyValueCache(keys, values), start.to(place))
            return [queries, keys, values]

        return Case(lambda: run(rope.rotate_and_cache, device), lambda: run(rope.rotate_and_cache_twin, _HOST))


@dataclass(frozen=True)
class Attend(_Heads):
    window: bool

    @classmethod
    def of(cls, queries: torch.Tensor, cache: KeyValueCache, *rest: object) -> Check:
        tokens, heads, size = queries.shape
        return cls(heads, len(cache.keys), size, queries.dtype, tokens <= WINDOW)

    def __str__(self) -> str:
        return f"attention in a {'window' if self.window else 'prompt'}"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        tile = (window_tile if self.window else attention_tile)(device, self.size, self.dtype == torch.float32)
        # Enough for every loop to come round again.
        tokens, earlier = (
            (2, attention_splits(device) * tile.keys) if self.window else (tile.queries + 3, 2 * tile.keys)
        )
        queries = normal(rng, tokens, self.heads, self.size).to(self.dtype)
        keys, values = (normal(rng, self.kv_heads, earlier + tokens + 9, self.size).to(self.dtype) for _ in "kv")
        keys[:, -4:] = values[:, -4:] = torch.nan  # as unwritten places may be
        start = torch.tensor([earlier + 5], dtype=torch.int32)

        def run(function: Callable[..., torch.Tensor], place: torch.device) -> list[torch.Tensor]:
            cache = KeyValueCache(keys.to(place), values.to(place))
            return [function(queries.to(place), cache, start.to(place), self.size**-0.5)]

        return Case(lambda: run(attention.attend, device), lambda: run(attention.attend_twin, _HOST))


@dataclass(frozen=True)
class Choose(Check):
    experts: int
    used: int

    @classmethod
    def of(cls, logits: torch.Tensor, used: int) -> Check:
        return cls(logits.shape[1], used)

    def __str__(self) -> str:
        return "choice of experts"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        logits = normal(rng, _TOKENS, self.experts).round(decimals=1)  # with ties
        return Case(
            lambda: routing.choose_experts(logits.to(device), self.used),
            lambda: routing.choose_experts_twin(logits, self.used),
        )


@dataclass(frozen=True)
class Sort(Check):
    experts: int

    @classmethod
    def of(cls, ids: torch.Tensor, experts: int, heights: object) -> Check:
        return cls(experts)

    def __str__(self) -> str:
        return "sorting of routes"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        ids, heights = torch.from_numpy(rng.random((2500, 1)) ** 3 * self.experts).int(), (16, 48)

        def kernels() -> list[torch.Tensor]:
            """Each route's expert, by the bounds and by each set of tiles."""
            routes = routing.sort_routes(ids.to(device), self.experts, heights)
            if rehearsing():
                return []
            order, owners = routes.order.cpu(), torch.full((1 + len(heights), len(ids)), -1)
            for expert, (begin, end) in enumerate(itertools.pairwise(routes.bounds.tolist())):
                owners[0, order[begin:end]] = expert
            for own, height in zip(owners[1:], heights, strict=True):
                for expert, begin, end in routes.spans[height].tolist():
                    own[order[begin : min(begin + height, end)]] = expert
            return list(owners)

        return Case(kernels, lambda: [ids.flatten()] * (1 + len(heights)))


@dataclass(frozen=True)
class Combine(Check):
    width: int
    span: int
    experts: int
    used: int

    @classmethod
    def of(cls, results: Results, ids: torch.Tensor, shares: torch.Tensor, experts: int) -> Check:
        return cls(results.values.shape[1], results.span, experts, ids.shape[1])

    def __str__(self) -> str:
        return "sum of experts"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        ids = torch.from_numpy(rng.integers(self.experts, size=(_TOKENS, self.used), dtype=np.int32))
        shares, results = normal(rng, *ids.shape), Results(normal(rng, ids.numel(), self.width))
        if self.span:
            scales = normal(rng, ids.numel(), ceil_div(self.width, self.span))
            results = Results(results.values.half(), scales, self.span)
        moved = Results(results.values.to(device), scales.to(device) if self.span else None, self.span)
        return Case(
            lambda: [routing.combine(moved, ids.to(device), shares.to(device), self.experts)],
            lambda: [routing.combine_twin(results.take(torch.arange(ids.numel())), ids, shares, self.experts)],
        )
