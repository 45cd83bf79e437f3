"""The steps around latent attention."""

from __future__ import annotations

import torch

from ..heads import KeyValueCache, RopeTable
from ..sequences import Sequences
from .indexer import rotate


def head_matmul(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Return [tokens, heads, rows] for dequantized weights [heads * rows, columns]."""
    return torch.einsum("thc,hrc->thr", x[:, :, : weights.shape[1]], weights.unflatten(0, (x.shape[1], -1)))


def rotate_and_cache_latent(
    projected: torch.Tensor,
    latents: torch.Tensor,
    rope_table: RopeTable,
    cache: KeyValueCache,
    sequences: Sequences,
    queries: torch.Tensor,
) -> None:
    rotary = 2 * rope_table.cos_sin.shape[2]
    for run in sequences.runs(len(projected)):
        heads = torch.cat([projected[run.rows, :, -rotary:], latents[run.rows, None, -rotary:]], 1)
        rotated = rotate(heads, rope_table, torch.arange(run.start, run.end))
        queries[run.rows, :, -rotary:] = rotated[:, :-1]
        cache.write(run, run.start, torch.cat([latents[run.rows, :-rotary], rotated[:, -1]], 1)[None])
