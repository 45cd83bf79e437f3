"""Checks of the norm, and of the routing's kernels."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np
import torch

from ..gpu import norm, routing
from ..gpu.launching import in_dry_run
from ..scaled import Results
from ..tiles import ceil_div
from .check import Case, Check, normal, paired

_TOKENS = 5


@dataclass(frozen=True)
class Norm(Check):
    width: int

    @classmethod
    def of(cls, residual: torch.Tensor, *rest: object) -> Check:
        return cls(residual.shape[1])

    def __str__(self) -> str:
        return "norm"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        arguments = *normal(rng, 2, _TOKENS, self.width), 0.3, normal(rng, self.width), 0.01
        return paired(norm.add_norm, norm.add_norm_reference, device, arguments, lambda out, given: [out, given[0]])


@dataclass(frozen=True)
class Choose(Check):
    experts: int
    used: int
    spare_columns: int = 0

    @classmethod
    def of(cls, logits: torch.Tensor, top_k: int) -> Check:
        return cls(logits.shape[1], top_k, logits.stride(0) - logits.shape[1])

    def __str__(self) -> str:
        return "choice of experts"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        logits = normal(rng, _TOKENS, self.experts + self.spare_columns).round(decimals=1)  # with ties
        arguments = logits[:, : self.experts], self.used
        return paired(routing.choose_experts, routing.choose_experts_reference, device, arguments, lambda both, _: both)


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
            if in_dry_run():
                return []
            order, owners = routes.order.cpu(), torch.full((1 + len(heights), len(ids)), -1)
            for expert, (begin, end) in enumerate(itertools.pairwise(routes.bounds.tolist())):
                owners[0, order[begin:end]] = expert
            for tile_owners, height in zip(owners[1:], heights, strict=True):
                for expert, begin, end in routes.spans[height].tolist():
                    tile_owners[order[begin : min(begin + height, end)]] = expert
            return list(owners)

        return Case(kernels, lambda: [ids.flatten()] * (1 + len(heights)))


@dataclass(frozen=True)
class Combine(Check):
    width: int
    span: int
    experts: int
    used: int

    @classmethod
    def of(cls, results: Results, ids: torch.Tensor, routing_weights: torch.Tensor, experts: int) -> Check:
        return cls(results.values.shape[1], results.span, experts, ids.shape[1])

    def __str__(self) -> str:
        return "sum of experts"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        ids = torch.from_numpy(rng.integers(self.experts, size=(_TOKENS, self.used), dtype=np.int32))
        routing_weights, results = normal(rng, *ids.shape), Results(normal(rng, ids.numel(), self.width))
        if self.span:
            scales = normal(rng, ids.numel(), ceil_div(self.width, self.span))
            results = Results(results.values.half(), scales, self.span)
        moved = Results(results.values.to(device), scales.to(device) if self.span else None, self.span)
        return Case(
            lambda: [routing.combine(moved, ids.to(device), routing_weights.to(device), self.experts)],
            lambda: [
                routing.combine_reference(results.take(torch.arange(ids.numel())), ids, routing_weights, self.experts)
            ],
        )
