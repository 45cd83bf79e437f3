"""From a projection to attention's inputs: head norms, RoPE and the cache write in one launch."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import await_inputs
from ..heads import CACHE_GROUP, HeadNorms, KeyValueCache, RopeTable
from ..reference.indexer import rotate
from ..sequences import Sequences
from ..tiles import ceil_div, interpreted, power_of_two
from .launching import launch, note_call
from .sequences import UNSPECIALIZED, page_address, region_at, token_of

GROUP = tl.constexpr(CACHE_GROUP)


@triton.jit
def partners(column: tl.tensor, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr) -> tl.tensor:
    """Return the other column of each RoPE pair. A column that is not rotated is its own partner."""
    return tl.where(column < 2 * PAIRS, column ^ 1 if INTERLEAVED else (column + PAIRS) % (2 * PAIRS), column)


@triton.jit
def norm_and_rope(
    heads: tl.tensor,
    other: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    cos_sin: tl.tensor,
    position: tl.tensor,
    live: tl.tensor,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Normalise [heads, columns] and apply RoPE, given each column's partner in `other`. `norm` may be None."""
    column = tl.arange(0, heads.shape[1])[None, :]
    rotated = live & (column < 2 * PAIRS)
    if INTERLEAVED:
        pair, leads = column // 2, column % 2 == 0
    else:
        pair, leads = column % PAIRS, column < PAIRS
    if norm is not None:
        inverse = tl.rsqrt(tl.sum(heads * heads, 1) / SIZE + epsilon)[:, None]
        heads = heads * inverse * tl.load(norm + column, column < SIZE, other=0.0)
        other = other * inverse * tl.load(norm + partners(column, PAIRS, INTERLEAVED), column < SIZE, other=0.0)
    cosine = tl.load(cos_sin + position * (2 * PAIRS) + pair, rotated, other=1.0)
    sine = tl.load(cos_sin + position * (2 * PAIRS) + PAIRS + pair, rotated, other=0.0)
    return heads * cosine + other * tl.where(leads, -sine, sine)


@triton.jit
def store_heads(
    page: tl.tensor,
    CACHED: tl.constexpr,
    SCALES: tl.constexpr,
    KIND: tl.constexpr,
    slot: tl.tensor,
    heads: tl.tensor,
    live: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    """Store heads in their pages: with SCALES, as 8-bit codes. NaN is kept in its group's scale."""
    ROWS: tl.constexpr = heads.shape[0]
    BLOCK: tl.constexpr = heads.shape[1]
    if SCALES:
        cached, scales = region_at(page, CACHED, tl.int8), region_at(page, SCALES, KIND)
        groups, group = tl.reshape(heads, (ROWS, BLOCK // GROUP, GROUP)), tl.arange(0, BLOCK // GROUP)[None, :]
        peak = tl.max(tl.where(groups == groups, tl.abs(groups), float("inf")), 2)
        tl.store(scales + slot * (SIZE // GROUP) + group, peak / 127, live & (group < SIZE // GROUP))
        heads = tl.reshape(tl.floor(groups * tl.where(peak > 1e-30, 127 / peak, 0.0)[:, :, None] + 0.5), (ROWS, BLOCK))
    else:
        cached = region_at(page, CACHED, KIND)
    column = tl.arange(0, BLOCK)[None, :]
    tl.store(cached + slot * SIZE + column, heads.to(cached.dtype.element_ty), live & (column < SIZE))


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "region", "ring", "total"])
def _rope_kernel(
    projected: tl.tensor,
    norms: tl.tensor,
    cos_sin: tl.tensor,
    queries: tl.tensor,
    table: tl.tensor,
    stride: tl.tensor,
    skipped: tl.tensor,
    region: tl.tensor,
    VALUES: tl.constexpr,
    KEY_SCALES: tl.constexpr,
    VALUE_SCALES: tl.constexpr,
    PAGE: tl.constexpr,
    ring: tl.tensor,
    RING_BYTES: tl.constexpr,
    epsilon: tl.tensor,
    total: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    GATED: tl.constexpr,
    KEYS_AS_VALUES: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    TOGETHER: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """A program takes TOGETHER of the `total` heads: each token's query, key and value heads in turn."""
    KIND: tl.constexpr = queries.dtype.element_ty
    index = (tl.program_id(0).to(tl.int64) * TOGETHER + tl.arange(0, TOGETHER))[:, None]
    token, head = tl.minimum(index, total - 1) // (HEADS + 2 * KV_HEADS), index % (HEADS + 2 * KV_HEADS)
    column = tl.arange(0, BLOCK)[None, :]
    entry, position = token_of(table, stride, skipped, token)
    live, page = (index < total) & (column < SIZE), page_address(entry, position, PAGE, ring, RING_BYTES) + region
    await_inputs(OVERLAP)
    source = projected + token * STRIDE + (head + GATED * tl.minimum(head, HEADS)) * SIZE
    is_value = head >= HEADS + KV_HEADS
    if KEYS_AS_VALUES:
        source -= tl.where(is_value, KV_HEADS * SIZE, 0)
    raw = tl.load(source + column, live, other=0.0)
    other = tl.load(source + partners(column, PAIRS, INTERLEAVED), live & (column < 2 * PAIRS), other=0.0)
    if norms is not None:
        norms += tl.where(head < HEADS, 0, SIZE)
    result = norm_and_rope(raw, other, norms, epsilon, cos_sin, position, live, SIZE, PAIRS, INTERLEAVED)
    if NORMS_VALUES:
        raw *= tl.rsqrt(tl.sum(raw * raw, 1) / SIZE + epsilon)[:, None]

    slot = tl.where(is_value, head - HEADS - KV_HEADS, head - HEADS) * PAGE + position % PAGE
    tl.store(queries + (token * HEADS + head) * SIZE + column, result, live & (head < HEADS))
    is_key = (head >= HEADS) & (head < HEADS + KV_HEADS)
    store_heads(page, 0, KEY_SCALES, KIND, slot, result, (index < total) & is_key, SIZE)
    store_heads(page, VALUES, VALUE_SCALES, KIND, slot, raw, (index < total) & is_value, SIZE)


def rotate_and_cache(
    projected: torch.Tensor,
    norms: HeadNorms | None,
    rope_table: RopeTable,
    cache: KeyValueCache,
    sequences: Sequences,
    gated: bool = False,
    keys_as_values: bool = False,
) -> torch.Tensor:
    """Cache the keys and values of `projected` [tokens, q | k | v], and return the queries.

    If `gated`, each query head is followed by as many columns that are passed over. With `keys_as_values` there is no
    v, and the values are the keys before their norm and RoPE.
    """
    note_call(rotate_and_cache, projected, norms, rope_table, cache, sequences, gated, keys_as_values)
    (kv_heads, _, size), (tokens, columns) = cache.keys.shape, projected.shape
    heads = (columns // size - (2 - keys_as_values) * kv_heads) // (1 + gated)
    queries = torch.empty(tokens, heads, size, dtype=cache.dtype, device=projected.device)
    total, together = tokens * (heads + 2 * kv_heads), 256 if interpreted(projected.device) else 4
    launch(
        _rope_kernel, (ceil_div(total, together),),
        projected, norms.weights if norms else None, rope_table.cos_sin, queries, *sequences.operands, *cache.operands,
        *cache.paging, norms.epsilon if norms else 0.0, total, projected.stride(0), heads, kv_heads, size,
        rope_table.cos_sin.shape[2], rope_table.interleaved, int(gated), keys_as_values,
        bool(norms and norms.of_values), together, power_of_two(size),
    )  # fmt: skip
    return queries


def rotate_and_cache_reference(
    projected: torch.Tensor,
    norms: HeadNorms | None,
    rope_table: RopeTable,
    cache: KeyValueCache,
    sequences: Sequences,
    gated: bool = False,
    keys_as_values: bool = False,
) -> torch.Tensor:
    kv_heads, _, size = cache.keys.shape
    heads = projected.unflatten(1, (-1, size))
    if keys_as_values:
        heads = torch.cat([heads, heads[:, -kv_heads:]], 1)
    queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    runs = sequences.runs(len(projected))
    positions = torch.cat([torch.arange(run.start, run.end) for run in runs])

    def finish(x: torch.Tensor, which: int) -> torch.Tensor:
        x = torch.nn.functional.rms_norm(x, [size], norms.weights[which], norms.epsilon) if norms else x
        return rotate(x, rope_table, positions)

    keys = finish(keys, 1)
    if norms and norms.of_values:
        values = torch.nn.functional.rms_norm(values, [size], eps=norms.epsilon)
    for run in runs:
        cache.write(run, run.start, keys[run.rows].transpose(0, 1), values[run.rows].transpose(0, 1))
    return finish(queries[:, :: 1 + gated], 0)
