"""Checks of the sampler, and of the kernel that chains a draft head's runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..gpu import sampling as kernels
from ..reference import sampling as reference
from ..sampling import (
    LEAST_EXPONENT,
    MASK,
    REPLACEMENT,
    SETTINGS,
    TOKEN_PAGE,
    TOP_K,
    TRAIL,
    UNSET,
    Chain,
    mask_words,
)
from .check import Case, Check, normal, paired

# Each row's temperature, top-p, logarithm of min-p, and top-k. High temperatures make the filters reject winners.
_FILTERS = [
    (0.0, 1.0, LEAST_EXPONENT, 0),
    (1.0, 1.0, LEAST_EXPONENT, 0),
    (4.0, 0.8, LEAST_EXPONENT, 20),
    (9.0, 1.0, LEAST_EXPONENT, 100),
    (2.0, 0.05, LEAST_EXPONENT, 0),
    (3.0, 1.0, math.log(0.3), 0),
    (0.7, 0.95, math.log(0.05), 40),
    (1.0, 1.0, LEAST_EXPONENT, 0),
]


def _integers(rng: np.random.Generator, end: int, *shape: int) -> torch.Tensor:
    return torch.from_numpy(rng.integers(end, size=shape).astype(np.int32))


@dataclass(frozen=True)
class Sample(Check):
    columns: int
    is_draft: bool

    @classmethod
    def of(cls, logits: torch.Tensor, settings: object, masks: object, out: object, pages: object) -> Check:
        return cls(logits.shape[1], pages is not None)

    def __str__(self) -> str:
        return "sampling"

    @property
    def tolerance(self) -> float:
        """A confidence is the exponential of a difference of scores, each of which is rounded at up to 100."""
        return 1e-4

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        rows = len(_FILTERS)
        logits, settings = 3 * normal(rng, rows, self.columns), _integers(rng, 1 << 32, rows, SETTINGS)
        settings.view(torch.float32)[:, :TOP_K] = torch.tensor(_FILTERS)[:, :TOP_K]
        settings[:, TOP_K] = torch.tensor(_FILTERS)[:, TOP_K]
        settings[:, MASK] = settings[:, REPLACEMENT] = UNSET
        settings[2, MASK], logits[-1, -1] = 1, math.nan
        masks, out = _integers(rng, 1 << 32, 2, mask_words(self.columns)), torch.zeros(rows, 2, dtype=torch.int32)
        pages = _integers(rng, 4096, -(-self.columns // TOKEN_PAGE)) if self.is_draft else None

        def outcome(result: None, given: Sequence[Any]) -> list[torch.Tensor]:
            tokens, confidences = given[3][:, 0], given[3].view(torch.float32)[:, 1]
            return [tokens, confidences] if self.is_draft else [tokens]

        return paired(kernels.sample, reference.sample, device, (logits, settings, masks, out, pages), outcome)


@dataclass(frozen=True)
class AdvanceChain(Check):
    row_bytes: int

    @classmethod
    def of(cls, drawn: object, runs: object, chain: Chain) -> Check:
        return cls(chain.rows.shape[1])

    def __str__(self) -> str:
        return "chain of drafts"

    def case(self, device: torch.device, rng: np.random.Generator) -> Case:
        """The sequences have no draft, a wrong one between right ones, and the most right ones."""
        drawn = _integers(rng, 3 * TOKEN_PAGE, 5 + TRAIL, 2)
        runs = torch.full((3, TRAIL), UNSET, dtype=torch.int32)
        runs[:, 0], runs[1, 1:4], runs[2, 1:] = torch.tensor([0, 1, 5]), drawn[1:4, 0], drawn[5:-1, 0]
        runs[1, 2] += 1
        chain = Chain(
            table=_integers(rng, 50, 3, 5).long(),
            settings=_integers(rng, 50, 3, SETTINGS),
            rows=torch.zeros(3, self.row_bytes, dtype=torch.uint8),
            trail=_integers(rng, 50, 3, TRAIL, 2),
            slots=torch.tensor([1, UNSET, 0], dtype=torch.int32),
            embeddings=_integers(rng, 256, 2 * TOKEN_PAGE, self.row_bytes).to(torch.uint8),
            last=45,
        )

        def outcome(result: None, given: Sequence[Any]) -> list[torch.Tensor]:
            return [given[2].table, given[2].settings, given[2].rows, given[2].trail]

        return paired(kernels.advance_chain, reference.advance_chain, device, (drawn, runs, chain), outcome)
