"""The indexer of sparse attention."""

from __future__ import annotations

import torch
from torch.nn import functional

from ..heads import RopeTable
from ..hybrids import Indexer, Selection
from .recurrent import with_earlier

_TOKENS = 256  # scored at a time


def rotate(x: torch.Tensor, rope_table: RopeTable, positions: torch.Tensor) -> torch.Tensor:
    """Apply RoPE to `x` [positions, heads, size]."""
    cosine, sine = rope_table.cos_sin[positions, None].unbind(2)
    pair, rotated = torch.arange(cosine.shape[-1]), x.clone()
    first, second = (2 * pair, 2 * pair + 1) if rope_table.interleaved else (pair, pair + len(pair))
    a, b = x[..., first], x[..., second]
    rotated[..., first], rotated[..., second] = a * cosine - b * sine, b * cosine + a * sine
    return rotated


def index_tokens(projected: torch.Tensor, indexer: Indexer, rope_table: RopeTable, start: torch.Tensor) -> torch.Tensor:
    """Cache the keys of the blocks that `projected` [tokens, queries | raw key] finishes; return its queries."""
    first, ratio, size, norms = int(start), indexer.ratio, indexer.ring.shape[1], indexer.norms

    def finish(x: torch.Tensor, which: int, positions: torch.Tensor) -> torch.Tensor:
        normed = functional.rms_norm(x, [size], norms.weights[which], norms.epsilon)
        return rotate(normed, rope_table, positions).to(indexer.keys.dtype)

    raw = with_earlier(projected[:, -size:], indexer.ring, first, first % ratio)
    blocks = torch.arange(first // ratio, (first + len(projected)) // ratio)
    means = raw[: len(blocks) * ratio].view(len(blocks), ratio, size).mean(1, keepdim=True)
    indexer.keys[0, blocks] = finish(means, 1, blocks * ratio)[:, 0]
    return finish(projected[:, :-size].unflatten(1, (-1, size)), 0, first + torch.arange(len(projected)))


def choose_blocks(queries: torch.Tensor, indexer: Indexer, start: torch.Tensor, skipped: int, end: int) -> Selection:
    """Choose blocks for all but the first `skipped` tokens, none past position `end`. In a tie the earlier wins."""
    blocks = torch.zeros(len(queries) - skipped, indexer.budget, dtype=torch.int32)
    for first in range(skipped, len(queries), _TOKENS):
        batch = queries[first : first + _TOKENS].float()
        finished = (int(start) + first + 1 + torch.arange(len(batch))) // indexer.ratio
        keys = indexer.keys[0, : int(finished[-1])].float()
        scores = (batch @ keys.T).relu_().sum(1).masked_fill_(torch.arange(len(keys)) >= finished[:, None], -1)
        best = scores.sort(dim=1, descending=True, stable=True).indices[:, : indexer.budget].sort(1).values
        blocks[first - skipped : first - skipped + len(batch), : best.shape[1]] = best
    return Selection(blocks, indexer.ratio)


def positions_read(blocks: torch.Tensor, ratio: int, position: int) -> torch.Tensor:
    """Return the positions that the token at `position` reads, given its row of a selection."""
    finished = (position + 1) // ratio
    if finished <= len(blocks):
        return torch.arange(position + 1)
    chosen = blocks[:, None] * ratio + torch.arange(ratio)
    return torch.cat([chosen.flatten(), torch.arange(finished * ratio, position + 1)])
