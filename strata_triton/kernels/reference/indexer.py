"""The indexer of sparse attention."""

from __future__ import annotations

import torch
from torch.nn import functional

from ..heads import RopeTable
from ..hybrids import Indexer, Selection
from ..sequences import Run, Sequences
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


def index_tokens(
    projected: torch.Tensor, indexer: Indexer, rope_table: RopeTable, sequences: Sequences
) -> torch.Tensor:
    """Cache the keys of the blocks that `projected` [tokens, queries | raw key] finishes; return its queries."""
    return torch.cat(
        [index_run(projected[run.rows], indexer, rope_table, run) for run in sequences.runs(len(projected))]
    )


def index_run(projected: torch.Tensor, indexer: Indexer, rope_table: RopeTable, run: Run) -> torch.Tensor:
    first, ratio, size, norms = run.start, indexer.ratio, indexer.ring.shape[1], indexer.norms

    def finish(x: torch.Tensor, which: int, positions: torch.Tensor) -> torch.Tensor:
        normed = functional.rms_norm(x, [size], norms.weights[which], norms.epsilon)
        return rotate(normed, rope_table, positions).to(indexer.keys.dtype)

    raw = with_earlier(projected[:, -size:], run.state(indexer.ring), first, first % ratio)
    blocks = torch.arange(first // ratio, (first + len(projected)) // ratio)
    means = raw[: len(blocks) * ratio].view(len(blocks), ratio, size).mean(1, keepdim=True)
    run.write(indexer.keys, first // ratio, finish(means, 1, blocks * ratio).transpose(0, 1), ratio)
    return finish(projected[:, :-size].unflatten(1, (-1, size)), 0, first + torch.arange(len(projected)))


def choose_blocks(queries: torch.Tensor, indexer: Indexer, sequences: Sequences, dense: int, end: int) -> Selection:
    """Choose blocks for all but the first `dense` tokens, none past position `end`. In a tie the earlier wins."""
    runs = sequences.runs(len(queries))
    return Selection(torch.cat([blocks_of(queries[run.rows], indexer, run, dense) for run in runs]), indexer.ratio)


def blocks_of(queries: torch.Tensor, indexer: Indexer, run: Run, dense: int) -> torch.Tensor:
    blocks = torch.zeros(len(queries) - dense, indexer.budget, dtype=torch.int32)
    for first in range(dense, len(queries), _TOKENS):
        batch = queries[first : first + _TOKENS].float()
        finished = (run.start + first + 1 + torch.arange(len(batch))) // indexer.ratio
        keys = run.read(indexer.keys, int(finished[-1]), indexer.ratio)[0].float()
        scores = (batch @ keys.T).relu_().sum(1).masked_fill_(torch.arange(len(keys)) >= finished[:, None], -1)
        best = scores.sort(dim=1, descending=True, stable=True).indices[:, : indexer.budget].sort(1).values
        blocks[first - dense : first - dense + len(batch), : best.shape[1]] = best
    return blocks


def positions_read(blocks: torch.Tensor, ratio: int, position: int) -> torch.Tensor:
    """Return the positions that the token at `position` reads, given its row of a selection."""
    finished = (position + 1) // ratio
    if finished <= len(blocks):
        return torch.arange(position + 1)
    chosen = blocks[:, None] * ratio + torch.arange(ratio)
    return torch.cat([chosen.flatten(), torch.arange(finished * ratio, position + 1)])
