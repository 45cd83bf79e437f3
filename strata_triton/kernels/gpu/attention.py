"""Causal attention over the paged KV cache. Positions are read on the device, so a captured step can be replayed."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import await_inputs
from ..heads import KeyValueCache
from ..hybrids import Selection
from ..reference.indexer import positions_read
from ..sequences import Sequences
from ..tiles import (
    attention_splits,
    attention_tile,
    ceil_div,
    decode_tile,
    interpreted,
    power_of_two,
    sparse_tile,
    warps_of,
)
from .fragments import room_for_fragments, store_fragments
from .launching import launch, note_call
from .pieces import bound, store_piece
from .sequences import UNSPECIALIZED, page_of, token_of
from .softmax import absorb, begin, conclude, head_of


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "region", "tokens"])
def _prompt_kernel(
    queries: tl.tensor,
    table: tl.tensor,
    stride: tl.tensor,
    skipped: tl.tensor,
    region: tl.tensor,
    VALUES: tl.constexpr,
    KEY_SCALES: tl.constexpr,
    VALUE_SCALES: tl.constexpr,
    PAGE: tl.constexpr,
    gates: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    OWNED: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program gives OWNED columns of one head's results, for a tile of tokens. KEYS divides PAGE."""
    KIND: tl.constexpr = queries.dtype.element_ty
    head, column = tl.program_id(0), tl.program_id(2) * OWNED
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * QUERIES  # the longest rows go first
    token = first + tl.arange(0, QUERIES)
    at = (token.to(tl.int64) * HEADS + head) * SIZE
    query_pieces, peak, mass, totals = begin(queries + at, token < tokens, WIDTH, SIZE, OWNED)
    entry, offset = token_of(table, stride, skipped, 0)
    place = head // SHARING * (PAGE * SIZE)
    last, length = offset + token, offset + tl.minimum(first + QUERIES, tokens)
    seen_by_all, lane = (offset + first + 1) // KEYS * KEYS, tl.arange(0, KEYS)
    for block in range(0, bound(seen_by_all), KEYS):
        page = page_of(entry, block, PAGE) + region
        cached = head_of(page, VALUES, KEY_SCALES, VALUE_SCALES, place, column, KIND)
        peak, mass, totals = absorb(
            peak, mass, totals, query_pieces, cached, block % PAGE + lane, None, None, scale, SIZE, OWNED
        )
    for block in range(bound(seen_by_all), bound(length), KEYS):
        page, key = page_of(entry, block, PAGE) + region, block + lane
        cached = head_of(page, VALUES, KEY_SCALES, VALUE_SCALES, place, column, KIND)
        visible = key[None, :] <= last[:, None]
        peak, mass, totals = absorb(
            peak, mass, totals, query_pieces, cached, block % PAGE + lane, key < length, visible, scale, SIZE, OWNED
        )
    if gates is not None:
        gates += token.to(tl.int64) * GATE_STRIDE + 2 * head * SIZE + column
    conclude(out + at + column, totals, mass, gates, token < tokens, OWNED)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "region", "dense"])
def _decode_kernel(
    queries: tl.tensor,
    table: tl.tensor,
    stride: tl.tensor,
    skipped: tl.tensor,
    region: tl.tensor,
    VALUES: tl.constexpr,
    KEY_SCALES: tl.constexpr,
    VALUE_SCALES: tl.constexpr,
    PAGE: tl.constexpr,
    gates: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    weights: tl.tensor,
    chosen: tl.tensor,
    dense: tl.tensor,
    RATIO: tl.constexpr,
    BUDGET: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    OWNED: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """A program gives OWNED columns of one token's heads that share a KV head.

    It takes every SPLITS-th tile of the keys that the token reads.
    With one split `out` gets the result, and otherwise it and `weights` get what `_merge_kernel` needs.
    """
    KIND: tl.constexpr = queries.dtype.element_ty
    split, token, kv_head = tl.program_id(0) % SPLITS, dense + tl.program_id(0) // SPLITS, tl.program_id(1)
    entry, position = token_of(table, stride, skipped, token)
    await_inputs(OVERLAP)
    row, column = tl.arange(0, ROWS), tl.program_id(2) * OWNED if OWNED < SIZE else 0
    head = token.to(tl.int64) * HEADS + kv_head * SHARING + row
    query_pieces, peak, mass, totals = begin(queries + head * SIZE, row < SHARING, WIDTH, SIZE, OWNED)
    place, length = kv_head * (PAGE * SIZE), position + 1
    if chosen is not None:
        chosen += (token - dense).to(tl.int64) * BUDGET
        dropped = tl.maximum(length // RATIO - BUDGET, 0)  # blocks; the unfinished one follows the chosen ones
        listed = tl.where(dropped > 0, BUDGET, 0)
        length -= dropped * RATIO
    for first in range(bound(split * KEYS), bound(length), SPLITS * KEYS):
        key = first + tl.arange(0, KEYS)
        live = key < length
        if chosen is not None:
            block = key // RATIO
            key = (
                tl.where(block < listed, tl.load(chosen + block, block < listed), block + dropped) * RATIO + key % RATIO
            )
            page = page_of(entry, tl.minimum(key, position), PAGE) + region
        else:
            page = page_of(entry, first, PAGE) + region
        cached = head_of(page, VALUES, KEY_SCALES, VALUE_SCALES, place, column, KIND)
        peak, mass, totals = absorb(
            peak, mass, totals, query_pieces, cached, key & (PAGE - 1), live, live[None, :], scale, SIZE, OWNED
        )
    if SPLITS == 1:
        if gates is not None:
            gates += token.to(tl.int64) * GATE_STRIDE + 2 * (kv_head * SHARING + row) * SIZE + column
        conclude(out + head * SIZE + column, totals, mass, gates, row < SHARING, OWNED)
    else:
        part = head * SPLITS + split
        for piece in tl.static_range(len(totals)):
            store_piece(out + part * SIZE + column, totals[piece], row < SHARING, piece, OWNED)
        if column == 0:
            tl.store(weights + 2 * part, peak * scale, row < SHARING)
            tl.store(weights + 2 * part + 1, mass, row < SHARING)


@triton.jit
def _merge_kernel(
    totals: tl.tensor,
    weights: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    fragments: tl.tensor,
    scales: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    await_inputs(OVERLAP)
    head = tl.program_id(0)
    part, column = head * SPLITS + tl.arange(0, SPLITS), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = 1.0
    if gates is not None:
        gate = tl.sigmoid(
            tl.load(gates + head // HEADS * GATE_STRIDE + head % HEADS * 2 * SIZE + column, column < SIZE)
        )
    parts = tl.load(totals + part[:, None] * SIZE + column[None, :], (column < SIZE)[None, :], other=0.0)
    peaks, masses = tl.load(weights + 2 * part), tl.load(weights + 2 * part + 1)
    fade = tl.exp2(peaks - tl.max(peaks, 0))
    result = tl.sum(parts * fade[:, None], 0) / tl.sum(masses * fade, 0)
    result *= gate
    tl.store(out + head * SIZE + column, result, column < SIZE)
    token, channel = tl.zeros((1,), tl.int32) + head // HEADS, head % HEADS * SIZE + column
    store_fragments(fragments, scales, token, token >= 0, channel, column < SIZE, result, HEADS * SIZE)


def attend(
    queries: torch.Tensor,
    cache: KeyValueCache,
    sequences: Sequences,
    scale: float,
    gates: torch.Tensor | None = None,
    selection: Selection | None = None,
) -> torch.Tensor:
    """float32 [tokens, heads * size] for queries [tokens, heads, size].

    `gates` are shaped like the queries, with a head's worth of columns between them. Their sigmoid scales the result.
    """
    note_call(attend, queries, cache, sequences, scale, gates, selection)
    (tokens, heads, size), (kv_heads, page, _), device = queries.shape, cache.keys.shape, queries.device
    sharing, block, exact = heads // kv_heads, max(power_of_two(size), 16), queries.dtype == torch.float32
    out = torch.empty(tokens, heads * size, dtype=torch.float32, device=device)
    scale, gate_stride = scale * math.log2(math.e), 0 if gates is None else gates.stride(0)
    is_decode, paged = sequences.is_decode(tokens), (*sequences.operands, *cache.operands, page)
    together = 0 if is_decode else tokens - (len(selection.blocks) if selection else 0)
    if together:
        tile = attention_tile(device, size, exact, cache.is_coded)
        owned = tile.owned(size)
        launch(
            _prompt_kernel, (heads, ceil_div(together, tile.queries), size // owned),
            queries, *paged, gates, out, scale, together, gate_stride,
            heads, sharing, size, min(tile.columns or block, block), owned, tile.queries, min(tile.keys, page),
            **tile.options,
        )  # fmt: skip
    if together == tokens:
        return out

    tile, splits, totals, weights = sparse_tile(device, size, exact), 1, out, None
    if is_decode:
        tile, splits = decode_tile(device, size, exact), attention_splits(device)
        totals = torch.empty(tokens * heads, splits, size, dtype=torch.float32, device=device)
        weights = torch.empty(tokens * heads, splits, 2, dtype=torch.float32, device=device)
    chosen, ratio, budget = (
        (selection.blocks, selection.ratio, selection.blocks.shape[1]) if selection else (None, 0, 0)
    )
    owned = tile.owned(size)
    launch(
        _decode_kernel, ((tokens - together) * splits, kv_heads, size // owned),
        queries, *paged, gates, totals, scale, weights, chosen, together, ratio, budget, gate_stride,
        heads, sharing, size, min(tile.columns or block, block), owned, max(power_of_two(sharing), tile.queries),
        min(tile.keys, page), splits, **tile.options,
    )  # fmt: skip
    if splits > 1:
        block = min(block, 128 if interpreted(device) else 32)  # one warp's, since a sum across several is slow
        launch(
            _merge_kernel, (tokens * heads, ceil_div(size, block)),
            totals, weights, gates, out, *room_for_fragments(out), gate_stride, heads, size, block, splits,
            num_warps=warps_of(32, device),
        )  # fmt: skip
    return out


def attend_reference(
    queries: torch.Tensor,
    cache: KeyValueCache,
    sequences: Sequences,
    scale: float,
    gates: torch.Tensor | None = None,
    selection: Selection | None = None,
) -> torch.Tensor:
    sharing, results = queries.shape[1] // cache.keys.shape[0], []
    for run in sequences.runs(len(queries)):
        keys, values = (part.double().repeat_interleave(sharing, 0) for part in cache.read(run, run.end))
        scores = torch.einsum("thd,hkd->htk", queries[run.rows].double(), keys) * scale
        hidden = torch.arange(run.end) > torch.arange(run.start, run.end)[:, None]
        for place, token in enumerate(run.tokens()):
            if selection and (from_end := token.rows.start - len(queries)) >= -len(selection.blocks):
                hidden[place] = True
                hidden[place, positions_read(selection.blocks[from_end], selection.ratio, token.start)] = False
        results.append(torch.einsum("htk,hkd->thd", scores.masked_fill(hidden, -torch.inf).softmax(-1), values))
    mixed = torch.cat(results)
    return (mixed if gates is None else mixed * gates.sigmoid()).flatten(1).float()
