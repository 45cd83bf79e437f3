"""From projections to attention's inputs in plain torch, for a model without RoPE."""

from __future__ import annotations

import torch

from ..clipped_heads import ClippedHeads, Projections
from ..heads import KeyValueCache
from ..reference.clipped_heads import clip_run, split_queries
from ..sequences import Run, Sequences
from .tokenwise import each_run


def clip_and_cache(
    projected: Projections, heads: ClippedHeads, cache: KeyValueCache, sequences: Sequences, history: Sequences
) -> tuple[torch.Tensor, torch.Tensor]:
    entries = history.table.numpy()

    def of_run(run: Run) -> torch.Tensor:
        entry = entries[run.rows.start if history.is_step else 0]
        return clip_run(projected, heads, cache, run, run._replace(entry=entry))

    return split_queries(each_run(of_run, sequences, len(projected.keys)), cache)
