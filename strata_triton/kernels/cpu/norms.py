"""The norms, scales and biases that only some families have, in plain torch."""

from __future__ import annotations

import torch

from ..matrices import STEP_ROWS
from ..reference import norms as reference
from ..sandwich import Sandwich
from ..scaled import Branch
from .tokenwise import summed


def _parts(tokens: int) -> list[slice]:
    """A decode step's tokens go one by one: how torch rounds an element depends on its place in a tensor."""
    return [slice(token, token + 1) for token in range(tokens)] if tokens <= STEP_ROWS else [slice(None)]


def scale_and_bias(x: torch.Tensor, factors: torch.Tensor | None, cap: float) -> None:
    for rows in _parts(len(x)):
        reference.scale_and_bias(x[rows], factors, cap)


def norm_ranges(x: torch.Tensor, weight: torch.Tensor, first: int, epsilon: float, out: torch.Tensor | None) -> None:
    for rows in _parts(len(x)):
        reference.norm_ranges(x[rows], weight, first, epsilon, None if out is None else out[rows])


def sandwich_norm(
    residual: torch.Tensor, branch: Branch, beside: torch.Tensor | None, norms: Sandwich
) -> list[torch.Tensor]:
    added = summed(branch)
    parts = [
        reference.sandwich_norm(residual[rows], added[rows], None if beside is None else beside[rows], norms)
        for rows in _parts(len(residual))
    ]
    return [torch.cat(results) for results in zip(*parts, strict=True)]
