"""From projections to attention's inputs: short convolutions, clips, and the cache write."""

from __future__ import annotations

import torch
from torch.nn import functional

from ..clipped_heads import CLIP_EPSILON, ClippedHeads, Projections
from ..heads import KeyValueCache
from ..sequences import Run, Sequences
from .recurrent import with_earlier


def _clipped(x: torch.Tensor, limit: float) -> torch.Tensor:
    return x * (limit / (x.norm(dim=-1, keepdim=True) + CLIP_EPSILON)).clamp_max(1)


def _convolved(projected: torch.Tensor, heads: ClippedHeads, which: int, run: Run) -> torch.Tensor:
    """Return the keys (0) or the values (1) as [KV heads, tokens, size]."""
    (_, taps, channels), size, tokens = heads.taps.shape, heads.query_scales.shape[1], len(projected)
    rows = with_earlier(projected[:, :channels], run.state(heads.ring)[which], run.start, taps - 1)
    rows, total = rows.unflatten(1, (-1, size)), projected.new_zeros(tokens, channels // size, size)
    for index, tap in enumerate(heads.taps[which].unflatten(1, (-1, size))):
        if projected.shape[1] > channels:
            tap = tap + heads.token_tap_scale * projected[:, channels + taps - 1 - index :: taps, None]
        total.addcmul_(rows[index : index + tokens], tap)
    return total.transpose(0, 1)


def clip_run(projected: Projections, heads: ClippedHeads, cache: KeyValueCache, run: Run, history: Run) -> torch.Tensor:
    """Do one run's work, and return [tokens, heads, the query | the relative query]."""
    keys = _clipped(_convolved(projected.keys[run.rows], heads, 0, history), heads.clip)
    values = _convolved(projected.values[run.rows], heads, 1, history)
    cache.write(run, run.start, keys, functional.rms_norm(values, values.shape[2:], eps=heads.epsilon))

    def finished(first: int, scales: torch.Tensor, limit: float) -> torch.Tensor:
        columns = projected.queries[run.rows, first : first + scales.numel()]
        return _clipped(columns.unflatten(1, scales.shape) * scales, limit)

    queries = finished(0, heads.query_scales, heads.clip)
    relative = finished(2 * heads.query_scales.numel(), heads.relative_scales, heads.relative_clip)
    growth = 1 + heads.growth * (torch.arange(run.start + 1, run.end + 1) / heads.growth_floor).clamp_min(1).log()
    return torch.cat([queries, relative], 2) * growth[:, None, None]


def split_queries(both: torch.Tensor, cache: KeyValueCache) -> tuple[torch.Tensor, torch.Tensor]:
    size = cache.keys.shape[2]
    return both[:, :, :size].contiguous(), both[:, :, size:].contiguous()


def clip_and_cache(
    projected: Projections, heads: ClippedHeads, cache: KeyValueCache, sequences: Sequences, history: Sequences
) -> tuple[torch.Tensor, torch.Tensor]:
    """Cache the keys and values, and return the queries and the relative queries.

    The convolutions' ring is in the state of `history`. That of `sequences` may be a stand-in that only has the cache.
    """
    tokens = len(projected.keys)
    runs = zip(sequences.runs(tokens), history.runs(tokens), strict=True)
    return split_queries(torch.cat([clip_run(projected, heads, cache, *pair) for pair in runs]), cache)
