"""Hyper-connections, and the n-grams' gate, which also works on their residual streams."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.nn import functional

from ..hybrids import HyperState

Product = Callable[[torch.Tensor], torch.Tensor]


def written(streams: HyperState, branch: torch.Tensor) -> torch.Tensor:
    strengths = 2 * torch.sigmoid(streams.injections / streams.values.shape[1])
    return torch.addcmul(streams.values, strengths[:, :, None], branch[:, None])


def normalize(values: torch.Tensor, norm: torch.Tensor, epsilon: float) -> torch.Tensor:
    return functional.rms_norm(values, norm.shape[1:], eps=epsilon) * norm


def mix(gates: torch.Tensor, normed: torch.Tensor) -> torch.Tensor:
    return (gates.view(normed.shape).sigmoid() * normed).mean(1)


def read(normed: torch.Tensor, down: Product, up: Product, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the logits of the next write, and the next branch's input."""
    low = down(normed.flatten(1))
    return low[:, rank:], mix(up(functional.silu(low[:, :rank] / normed.shape[1])), normed)


def gate_ngrams(
    streams: HyperState, branch: torch.Tensor, projected: torch.Tensor, norms: torch.Tensor, epsilon: float
) -> torch.Tensor:
    """Add the gated value to each residual stream, and return its norm, [tokens, streams * width].

    `projected` is each stream's key, then the value. `norms` are those of the keys, the queries and the result.
    `branch` stays unwritten.
    """
    _, count, width = streams.values.shape
    keys, value = projected.unflatten(1, (-1, width)).split([count, 1], 1)
    queries = normalize(written(streams, branch), norms[1], epsilon)
    scores = (normalize(keys, norms[0], epsilon) * queries).sum(2, keepdim=True) / width**0.5
    gated = torch.sigmoid(scores.sign() * scores.abs().clamp_min(1e-6).sqrt()) * value
    streams.values.add_(gated)
    return normalize(gated, norms[2], epsilon).flatten(1)
