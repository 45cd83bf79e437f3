"""From projections to attention's inputs in a model without RoPE: convolutions, clips and the cache write, fused.

The reference is in `reference/clipped_heads.py`.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..clipped_heads import CLIP_EPSILON, ClippedHeads, Projections
from ..formats.intrinsics import await_inputs, load_constants
from ..heads import KeyValueCache
from ..sequences import Sequences
from ..tiles import ceil_div, interpreted, power_of_two, warps_of
from .barrier import barrier
from .launching import launch, note_call
from .rope import store_heads
from .sequences import UNSPECIALIZED, in_state, page_address, token_of
from .short_convolution import earlier_row, rows_before, rows_to_remember

_EPSILON = tl.constexpr(CLIP_EPSILON)


@triton.jit
def _clipped(heads: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return heads * tl.minimum(limit / (tl.sqrt(tl.sum(heads * heads, 1)) + _EPSILON), 1.0)[:, None]


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "region", "history_region", "tokens", "pages"])
def _clip_kernel(
    projected: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    query_scales: tl.tensor,
    relative_scales: tl.tensor,
    clip: tl.tensor,
    relative_clip: tl.tensor,
    growth: tl.tensor,
    growth_floor: tl.tensor,
    taps: tl.tensor,
    token_tap_scale: tl.tensor,
    epsilon: tl.tensor,
    history: tl.tensor,
    history_region: tl.tensor,
    table: tl.tensor,
    stride: tl.tensor,
    skipped: tl.tensor,
    region: tl.tensor,
    VALUES: tl.constexpr,
    KEY_SCALES: tl.constexpr,
    VALUE_SCALES: tl.constexpr,
    PAGE: tl.constexpr,
    pages: tl.tensor,
    RING_BYTES: tl.constexpr,
    queries: tl.tensor,
    relative: tl.tensor,
    tokens: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    KV_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    RANK: tl.constexpr,
    TAPS: tl.constexpr,
    SLOTS: tl.constexpr,
    TOKENS: tl.constexpr,
    TOGETHER: tl.constexpr,
    BLOCK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """A program takes TOGETHER heads of TOKENS tokens. Those for keys come first, then for values, then for queries."""
    KV_PROGRAMS: tl.constexpr = (KV_HEADS + TOGETHER - 1) // TOGETHER
    CHANNELS: tl.constexpr = KV_HEADS * SIZE
    KIND: tl.constexpr = queries.dtype.element_ty
    line, column = tl.arange(0, TOKENS * TOGETHER)[:, None], tl.arange(0, BLOCK)[None, :]
    row = tl.program_id(0).to(tl.int64) * TOKENS + line // TOGETHER
    token = tl.minimum(row, tokens - 1)
    entry, position = token_of(table, stride, skipped, token)
    if tl.program_id(1) >= 2 * KV_PROGRAMS:
        head = (tl.program_id(1) - 2 * KV_PROGRAMS) * TOGETHER + line % TOGETHER
        rank, is_head = tl.arange(0, RANK_BLOCK)[None, :], (row < tokens) & (head < HEADS)
        live, is_relative = is_head & (column < SIZE), is_head & (rank < RANK)
        scales = load_constants(query_scales + head * SIZE + column, live)
        rank_scales = load_constants(relative_scales + head * RANK + rank, is_relative)
        factor = 1 + growth * tl.log(tl.maximum((position + 1) / growth_floor, 1.0))
        await_inputs(OVERLAP)
        source = projected + token * QUERY_STRIDE
        query = tl.load(source + head * SIZE + column, live, other=0.0) * scales
        short = tl.load(source + 2 * HEADS * SIZE + head * RANK + rank, is_relative, other=0.0) * rank_scales
        query, short = _clipped(query, clip) * factor, _clipped(short, relative_clip) * factor
        tl.store(queries + (token * HEADS + head) * SIZE + column, query.to(KIND), live)
        tl.store(relative + (token * HEADS + head) * RANK + rank, short.to(KIND), is_relative)
    else:
        which = tl.program_id(1) // KV_PROGRAMS
        head = tl.program_id(1) % KV_PROGRAMS * TOGETHER + line % TOGETHER
        channel, is_head = head * SIZE + column, (row < tokens) & (head < KV_HEADS)
        live, before = is_head & (column < SIZE), rows_before(table, stride, token, TAPS - 1)
        ring = in_state(history + token * stride, history_region) + which * (SLOTS * CHANNELS)
        page = page_address(entry, position, PAGE, pages, RING_BYTES) + region
        weights: tl.tuple = ()
        for tap in tl.static_range(TAPS):
            weights = weights + (load_constants(taps + (which * TAPS + tap) * CHANNELS + channel, live),)
        await_inputs(OVERLAP)
        x, total = keys if which == 0 else values, tl.zeros(live.shape, tl.float32)
        for tap in tl.static_range(TAPS):
            weight = weights[tap]
            if KV_STRIDE > CHANNELS:
                at = token * KV_STRIDE + CHANNELS + head * TAPS + (TAPS - 1 - tap)
                weight += token_tap_scale * tl.load(x + at, is_head, other=0.0)
            rows = earlier_row(
                x, ring, token, position, before, channel, live, TAPS - 1 - tap, KV_STRIDE, CHANNELS, SLOTS
            )
            total = tl.fma(rows, weight, total)
        place, last, is_last = rows_to_remember(
            x, ring, stride, token, position, tokens, channel, live, KV_STRIDE, CHANNELS, SLOTS
        )
        slot = head * PAGE + position % PAGE
        if which == 0:
            store_heads(page, 0, KEY_SCALES, KIND, slot, _clipped(total, clip), is_head, SIZE)
        else:
            normed = total * tl.rsqrt(tl.sum(total * total, 1) / SIZE + epsilon)[:, None]
            store_heads(page, VALUES, VALUE_SCALES, KIND, slot, normed, is_head, SIZE)
        barrier()
        tl.store(place, last, is_last)


def clip_and_cache(
    projected: Projections, heads: ClippedHeads, cache: KeyValueCache, sequences: Sequences, history: Sequences
) -> tuple[torch.Tensor, torch.Tensor]:
    """Cache the keys and values, and return the queries and the relative queries."""
    note_call(clip_and_cache, projected, heads, cache, sequences, history)
    (count, size), rank, kv_heads = heads.query_scales.shape, heads.relative_scales.shape[1], cache.keys.shape[0]
    tokens, device, slots = len(projected.keys), projected.keys.device, heads.ring.shape[1]
    queries = torch.empty(tokens, count, size, dtype=cache.dtype, device=device)
    relative = queries.new_empty(tokens, count, rank)
    if interpreted(device):
        tile, together, threads = 32, power_of_two(count), 128
    else:
        tile, together, threads = (1, 4, 128) if sequences.is_decode(tokens) else (power_of_two(slots), 1, 256)
    launch(
        _clip_kernel, (ceil_div(tokens, tile), 2 * ceil_div(kv_heads, together) + ceil_div(count, together)),
        *projected, heads.query_scales, heads.relative_scales, heads.clip, heads.relative_clip, heads.growth,
        float(heads.growth_floor), heads.taps, heads.token_tap_scale, heads.epsilon, history.table, heads.ring.offset,
        *sequences.operands, *cache.operands, *cache.paging, queries, relative, tokens, projected.queries.shape[1],
        projected.keys.shape[1], count, kv_heads, size, rank, heads.taps.shape[1], slots, tile, together,
        power_of_two(size), power_of_two(rank), num_warps=warps_of(threads, device),
    )  # fmt: skip
    return queries, relative
