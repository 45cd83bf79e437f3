"""The norms, scales and biases that only some families have."""

from __future__ import annotations

import torch
from torch.nn import functional

from ..sandwich import Sandwich


def scale_and_bias(x: torch.Tensor, factors: torch.Tensor | None, cap: float) -> None:
    if factors is not None:
        x.mul_(factors[0]).add_(factors[1])
    if cap:
        x.div_(cap).tanh_().mul_(cap)


def norm_ranges(x: torch.Tensor, weight: torch.Tensor, first: int, epsilon: float, out: torch.Tensor | None) -> None:
    for columns in (slice(0, first), slice(first, len(weight)))[: 1 + (len(weight) > first)]:
        x[:, columns] = functional.rms_norm(x[:, columns], weight[columns].shape, weight[columns], epsilon)
    if out is not None:
        out.copy_(x[:, :first])


def sandwich_norm(
    residual: torch.Tensor, branch: torch.Tensor, beside: torch.Tensor | None, norms: Sandwich
) -> list[torch.Tensor]:
    def unit(x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, x.shape[1:], eps=norms.epsilon)

    if beside is not None:
        branch = unit(beside) * norms.post_norms[1] + unit(branch) * norms.post_norms[2]
    residual.add_(unit(branch) * norms.post_norms[0]).mul_(norms.scale)
    return list(unit(residual) * norms.pre_norms[:, None])
