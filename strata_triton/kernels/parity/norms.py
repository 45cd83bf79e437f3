"""Checks of the norms, scales and biases that only some families have."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from ..gpu import columns, sandwich
from ..gpu.routing import branch_reference
from ..reference import norms as reference
from ..sandwich import Sandwich
from ..scaled import Branch
from .activations import random_branch, routing_of
from .check import Case, Check, normal, paired

_TOKENS = 5


@dataclass(frozen=True)
class ScaleAndBias(Check):
    width: int
    has_factors: bool
    cap: float

    @classmethod
    def of(cls, x: torch.Tensor, factors: torch.Tensor | None, cap: float) -> Check:
        return cls(x.shape[1], factors is not None, cap)

    def __str__(self) -> str:
        return "soft cap" if self.cap else "scales and biases"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        x = normal(rng, _TOKENS, self.width) * torch.logspace(-2, 2, _TOKENS)[:, None]
        arguments = x, normal(rng, 2, self.width) if self.has_factors else None, self.cap
        return paired(columns.scale_and_bias, reference.scale_and_bias, device, arguments, lambda _, given: [*given[0]])


@dataclass(frozen=True)
class NormRanges(Check):
    first: int
    second: int
    stride: int
    offset: int  # from an aligned address, in floats
    copies: bool

    @classmethod
    def of(cls, x: torch.Tensor, weight: torch.Tensor, first: int, epsilon: float, out: torch.Tensor | None) -> Check:
        return cls(first, len(weight) - first, x.stride(0), int(x.storage_offset()) % 4, out is not None)

    def __str__(self) -> str:
        return "norms of ranges of columns"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        out = torch.zeros(_TOKENS, self.first) if self.copies else None
        arguments = normal(rng, _TOKENS, self.stride), normal(rng, self.first + self.second), self.first, 0.01, out
        return paired(
            lambda x, *rest: columns.norm_ranges(x[:, self.offset :], *rest),
            lambda x, *rest: reference.norm_ranges(x[:, self.offset :], *rest),
            device, arguments, lambda _, given: [given[0], given[4]][: 1 + self.copies],
        )  # fmt: skip


@dataclass(frozen=True)
class SandwichNorm(Check):
    width: int
    outputs: int
    has_two_branches: bool
    routing: tuple[int, int] = 0, 0

    @classmethod
    def of(cls, residual: torch.Tensor, branch: Branch, beside: torch.Tensor | None, norms: Sandwich) -> Check:
        return cls(residual.shape[1], len(norms.pre_norms), beside is not None, routing_of(branch))

    def __str__(self) -> str:
        return "norms around " + ("two branches" if self.has_two_branches else "a branch")

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        branch = random_branch(rng, _TOKENS, self.width, *self.routing)
        beside = normal(rng, _TOKENS, self.width) if self.has_two_branches else None
        norms = Sandwich(normal(rng, 3, self.width), 0.7, normal(rng, self.outputs, self.width), 0.01)
        return paired(
            sandwich.sandwich_norm,
            lambda residual, branch, *rest: reference.sandwich_norm(residual, branch_reference(branch), *rest),
            device, (normal(rng, _TOKENS, self.width), branch, beside, norms), lambda out, given: [*out, given[0]],
        )  # fmt: skip
