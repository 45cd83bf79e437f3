"""Causal attention over the paged KV cache. Positions are read on the device, so a captured step can be replayed."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import await_inputs
from ..heads import KeyValueCache, RelativeBias
from ..hybrids import Selection
from ..reference.indexer import positions_read
from ..sequences import Sequences
from ..tiles import (
    attention_splits,
    attention_tile,
    ceil_div,
    decode_tile,
    heads_per_program,
    interpreted,
    power_of_two,
    sparse_tile,
    warps_of,
)
from .fragments import room_for_fragments, store_fragments
from .launching import launch, note_call
from .pieces import bound, load_piece, store_piece
from .sequences import UNSPECIALIZED, page_address, page_of, token_of
from .softmax import LOG2_E, absorb, begin, conclude, head_of, with_sinks


@triton.jit
def _bias_at(
    relative: tl.tensor,
    biases: tl.tensor,
    distance: tl.tensor,
    scale: tl.tensor,
    DISTANCES: tl.constexpr,
    RANK: tl.constexpr,
) -> tl.tensor:
    """Return [rows, distances] of the relative bias, as terms of the unscaled scores."""
    rows = load_piece(biases + distance * RANK, (distance >= 0) & (distance < DISTANCES), 0, relative.shape[1], RANK)
    return tl.dot(relative, tl.trans(rows), input_precision="ieee") * (LOG2_E / scale)


@triton.jit
def _bias_of_tile(
    relative: tl.tensor,
    biases: tl.tensor,
    gap: tl.tensor,
    scale: tl.tensor,
    DISTANCES: tl.constexpr,
    RANK: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Return the bias between a tile of tokens and one of keys that begins `gap` earlier."""
    QUERIES: tl.constexpr = relative.shape[0]
    SPAN: tl.constexpr = 2 * (QUERIES if QUERIES > KEYS else KEYS)
    by_distance = _bias_at(relative, biases, gap - KEYS + tl.arange(0, SPAN), scale, DISTANCES, RANK)
    return tl.gather(by_distance, tl.arange(0, QUERIES)[:, None] - tl.arange(0, KEYS)[None, :] + KEYS, 1)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "region", "ring", "sink_stride", "tokens"])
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
    ring: tl.tensor,
    RING_BYTES: tl.constexpr,
    WINDOW: tl.constexpr,
    sinks: tl.tensor,
    sink_stride: tl.tensor,
    relative: tl.tensor,
    biases: tl.tensor,
    DISTANCES: tl.constexpr,
    RANK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    gates: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    GATE_PITCH: tl.constexpr,
    out: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    OWNED: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program gives OWNED columns of one head's results, for a tile of tokens. KEYS divides PAGE.

    The tiles of keys that all its tokens see whole, and without a bias, take a loop without masks.
    """
    KIND: tl.constexpr = queries.dtype.element_ty
    head, column = tl.program_id(0), tl.program_id(2) * OWNED
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * QUERIES  # the longest rows go first
    token = first + tl.arange(0, QUERIES)
    row = token.to(tl.int64) * HEADS + head
    query_pieces, peak, mass, totals = begin(queries + row * SIZE, token < tokens, WIDTH, SIZE, OWNED)
    if sinks is not None:
        peak, mass = with_sinks(sinks + token.to(tl.int64) * sink_stride + head, token < tokens, scale)
    entry, offset = token_of(table, stride, skipped, 0)
    place = head // SHARING * (PAGE * SIZE)
    last, length = offset + token, offset + tl.minimum(first + QUERIES, tokens)
    seen_by_all, lane = (offset + first + 1) // KEYS * KEYS, tl.arange(0, KEYS)
    if relative is not None:
        relative = load_piece(relative + row * RANK, token < tokens, 0, RANK_BLOCK, RANK)
        seen_by_all = tl.maximum(offset + first + 1 - DISTANCES, 0) // KEYS * KEYS
    if WINDOW > 0:
        oldest = tl.maximum(offset + first + 1 - WINDOW, 0)
        seen_by_all = oldest // KEYS * KEYS
    else:
        for block in range(0, bound(seen_by_all), KEYS):
            page = page_of(entry, block, PAGE) + region
            cached = head_of(page, VALUES, KEY_SCALES, VALUE_SCALES, place, column, KIND)
            peak, mass, totals = absorb(
                peak, mass, totals, query_pieces, cached, block % PAGE + lane, None, None, scale, SIZE, OWNED
            )
    for block in range(bound(seen_by_all), bound(length), KEYS):
        page, key = page_address(entry, block, PAGE, ring, RING_BYTES) + region, block + lane
        cached = head_of(page, VALUES, KEY_SCALES, VALUE_SCALES, place, column, KIND)
        live, visible = key < length, key[None, :] <= last[:, None]
        bias = None  # by itself, since Triton 3.3 takes no None in a tuple
        if WINDOW > 0:
            live, visible = live & (key >= oldest), visible & (key[None, :] > last[:, None] - WINDOW)
        if relative is not None:
            bias = _bias_of_tile(relative, biases, offset + first - block, scale, DISTANCES, RANK, KEYS)
        peak, mass, totals = absorb(
            peak, mass, totals, query_pieces, cached, block % PAGE + lane, live, visible, scale, SIZE, OWNED, bias
        )
    if gates is not None:
        gates += token.to(tl.int64) * GATE_STRIDE + head * GATE_PITCH + column
    conclude(out + row * VALUE_SIZE + column, totals, mass, gates, token < tokens, OWNED)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "region", "ring", "sink_stride", "dense"])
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
    ring: tl.tensor,
    RING_BYTES: tl.constexpr,
    WINDOW: tl.constexpr,
    sinks: tl.tensor,
    sink_stride: tl.tensor,
    relative: tl.tensor,
    biases: tl.tensor,
    DISTANCES: tl.constexpr,
    RANK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    gates: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    GATE_PITCH: tl.constexpr,
    out: tl.tensor,
    scale: tl.tensor,
    weights: tl.tensor,
    chosen: tl.tensor,
    dense: tl.tensor,
    RATIO: tl.constexpr,
    BUDGET: tl.constexpr,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TOGETHER: tl.constexpr,
    WIDTH: tl.constexpr,
    OWNED: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """A program gives OWNED columns of TOGETHER of one token's heads, which share a KV head.

    It takes every SPLITS-th tile of the keys that the token reads.
    With one split `out` gets the result, and otherwise it and `weights` get what `_merge_kernel` needs.
    """
    KIND: tl.constexpr = queries.dtype.element_ty
    split, token = tl.program_id(0) % SPLITS, dense + tl.program_id(0) // SPLITS
    entry, position = token_of(table, stride, skipped, token)
    await_inputs(OVERLAP)
    is_head, column = tl.arange(0, ROWS) < TOGETHER, tl.program_id(2) * OWNED if OWNED < VALUE_SIZE else 0
    head = tl.program_id(1) * TOGETHER + tl.arange(0, ROWS)
    row = token.to(tl.int64) * HEADS + head
    query_pieces, peak, mass, totals = begin(queries + row * SIZE, is_head, WIDTH, SIZE, OWNED)
    if sinks is not None:
        has_sink = tl.arange(0, ROWS) < tl.where(split == 0, TOGETHER, 0)
        peak, mass = with_sinks(sinks + token.to(tl.int64) * sink_stride + head, has_sink, scale)
    if relative is not None:
        relative = load_piece(relative + row * RANK, is_head, 0, RANK_BLOCK, RANK)
    place, length, start = tl.program_id(1) // (SHARING // TOGETHER) * (PAGE * SIZE), position + 1, split * KEYS
    if WINDOW > 0:
        start += tl.maximum(length - WINDOW, 0) // KEYS * KEYS
    if chosen is not None:
        chosen += (token - dense).to(tl.int64) * BUDGET
        dropped = tl.maximum(length // RATIO - BUDGET, 0)  # blocks; the unfinished one follows the chosen ones
        listed = tl.where(dropped > 0, BUDGET, 0)
        length -= dropped * RATIO
    for first in range(bound(start), bound(length), SPLITS * KEYS):
        key = first + tl.arange(0, KEYS)
        live = key < length
        bias = None
        if WINDOW > 0:
            live &= key >= length - WINDOW
        if chosen is not None:
            block = key // RATIO
            key = (
                tl.where(block < listed, tl.load(chosen + block, block < listed), block + dropped) * RATIO + key % RATIO
            )
            page = page_of(entry, tl.minimum(key, position), PAGE) + region
        else:
            page = page_address(entry, first, PAGE, ring, RING_BYTES) + region
        if relative is not None:
            bias = _bias_at(relative, biases, position - key, scale, DISTANCES, RANK)
        cached = head_of(page, VALUES, KEY_SCALES, VALUE_SCALES, place, column, KIND)
        peak, mass, totals = absorb(
            peak, mass, totals, query_pieces, cached, key & (PAGE - 1), live, live[None, :], scale, SIZE, OWNED, bias
        )
    if SPLITS == 1:
        if gates is not None:
            gates += token.to(tl.int64) * GATE_STRIDE + head * GATE_PITCH + column
        conclude(out + row * VALUE_SIZE + column, totals, mass, gates, is_head, OWNED)
    else:
        part = row * SPLITS + split
        for piece in tl.static_range(len(totals)):
            store_piece(out + part * VALUE_SIZE + column, totals[piece], is_head, piece, OWNED)
        if column == 0:
            tl.store(weights + 2 * part, peak * scale, is_head)
            tl.store(weights + 2 * part + 1, mass, is_head)


@triton.jit
def _merge_kernel(
    totals: tl.tensor,
    weights: tl.tensor,
    gates: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    GATE_PITCH: tl.constexpr,
    out: tl.tensor,
    fragments: tl.tensor,
    scales: tl.tensor,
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
            tl.load(gates + head // HEADS * GATE_STRIDE + head % HEADS * GATE_PITCH + column, column < SIZE)
        )
    parts = tl.load(totals + part[:, None] * SIZE + column[None, :], (column < SIZE)[None, :], other=0.0)
    peaks, masses = tl.load(weights + 2 * part), tl.load(weights + 2 * part + 1)
    fade = tl.exp2(peaks - tl.max(peaks, 0))
    result = tl.sum(parts * fade[:, None], 0) / tl.sum(masses * fade, 0)
    result *= gate
    tl.store(out + head * SIZE + column, result, column < SIZE)
    token, channel = tl.zeros((1,), tl.int32) + head // HEADS, head % HEADS * SIZE + column
    store_fragments(fragments, scales, token, token >= 0, channel, column < SIZE, result, HEADS * SIZE)


def _bias_operands(sinks: torch.Tensor | None, relative: RelativeBias | None) -> tuple[object, ...]:
    of_sinks = (None, 0) if sinks is None else (sinks, sinks.stride(0))
    if relative is None:
        return *of_sinks, None, None, 0, 0, 0
    distances, rank = relative.table.shape
    return *of_sinks, relative.queries, relative.table, distances, rank, max(power_of_two(rank), 16)


def attend(
    queries: torch.Tensor,
    cache: KeyValueCache,
    sequences: Sequences,
    scale: float,
    gates: torch.Tensor | None = None,
    selection: Selection | None = None,
    sinks: torch.Tensor | None = None,
    relative: RelativeBias | None = None,
) -> torch.Tensor:
    """float32 [tokens, heads * value size] for queries [tokens, heads, size].

    The sigmoid of the `gates`, which are shaped like the queries, scales the result. The `sinks` [tokens, heads] are
    one more logit in each softmax, with a value of zeros. Both may be strided.
    """
    note_call(attend, queries, cache, sequences, scale, gates, selection, sinks, relative)
    (tokens, heads, size), (kv_heads, page, _), device = queries.shape, cache.keys.shape, queries.device
    sharing, block, exact = heads // kv_heads, max(power_of_two(size), 16), queries.dtype == torch.float32
    value_size, scale = cache.value_size, scale * LOG2_E.value
    out = torch.empty(tokens, heads * value_size, dtype=torch.float32, device=device)
    gating = (None, 0, 0) if gates is None else (gates, gates.stride(0), gates.stride(1))
    paged = *sequences.operands, *cache.operands, *cache.paging, cache.window
    inputs, sizes = (queries, *paged, *_bias_operands(sinks, relative), *gating), (heads, sharing, size, value_size)
    is_decode = sequences.is_decode(tokens)
    together = 0 if is_decode else tokens - (len(selection.blocks) if selection else 0)
    if together:
        tile = attention_tile(device, size, exact, cache.is_coded, relative is not None)
        owned = tile.owned(value_size)
        launch(
            _prompt_kernel, (heads, ceil_div(together, tile.queries), value_size // owned),
            *inputs, out, scale, together, *sizes, min(tile.columns or block, block), owned, tile.queries,
            min(tile.keys, page), **tile.options,
        )  # fmt: skip
    if together == tokens:
        return out

    tile, splits, totals, weights = sparse_tile(device, size, exact), 1, out, None
    if is_decode:
        tile = decode_tile(device, size, exact)
        splits = attention_splits(device, ceil_div(cache.window, tile.keys))
        totals = torch.empty(tokens * heads, splits, value_size, dtype=torch.float32, device=device)
        weights = torch.empty(tokens * heads, splits, 2, dtype=torch.float32, device=device)
    chosen, ratio, budget = (
        (selection.blocks, selection.ratio, selection.blocks.shape[1]) if selection else (None, 0, 0)
    )
    owned, count = tile.owned(value_size), heads_per_program(device, sharing, size)
    launch(
        _decode_kernel, ((tokens - together) * splits, heads // count, value_size // owned),
        *inputs, totals, scale, weights, chosen, together, ratio, budget, *sizes, count,
        min(tile.columns or block, block), owned, max(power_of_two(count), tile.queries), min(tile.keys, page), splits,
        **tile.options,
    )  # fmt: skip
    if splits > 1:
        block = min(block, 128 if interpreted(device) else 32)  # one warp's, since a sum across several is slow
        launch(
            _merge_kernel, (tokens * heads, ceil_div(value_size, block)),
            totals, weights, *gating, out, *room_for_fragments(out), heads, value_size, block, splits,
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
    sinks: torch.Tensor | None = None,
    relative: RelativeBias | None = None,
) -> torch.Tensor:
    sharing, results = queries.shape[1] // cache.keys.shape[0], []
    for run in sequences.runs(len(queries)):
        first = cache.first_seen(run.start)
        keys, values = (part.double().repeat_interleave(sharing, 0) for part in cache.read(run, run.end, first))
        scores = torch.einsum("thd,hkd->htk", queries[run.rows].double(), keys) * scale
        positions, seen = torch.arange(run.start, run.end), torch.arange(first, run.end)
        distances = positions[:, None] - seen
        hidden = (distances < 0) | (distances >= (cache.window or run.end))
        for place, token in enumerate(run.tokens()):
            if selection and (from_end := token.rows.start - len(queries)) >= -len(selection.blocks):
                hidden[place] = True
                hidden[place, positions_read(selection.blocks[from_end], selection.ratio, token.start)] = False
        if relative:
            scores += relative.between(run.rows, positions, seen)
        scores = scores.masked_fill(hidden, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[run.rows].T[:, :, None]], 2)
        results.append(torch.einsum("htk,hkd->thd", scores.softmax(-1)[:, :, : len(seen)], values))
    mixed = torch.cat(results)
    return (mixed if gates is None else mixed * gates.sigmoid()).flatten(1).float()
