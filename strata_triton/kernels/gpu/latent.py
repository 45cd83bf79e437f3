"""The kernels around latent attention: a matmul for each head, and RoPE with the cache write.

The references are in `reference/latent.py`.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import await_inputs, dot_fragments, load_constants
from ..formats.planes import load_cells
from ..heads import KeyValueCache, RopeTable
from ..matrices import DECODE_ROWS, Matrices
from ..sequences import Sequences
from ..tiles import ceil_div, head_tile, interpreted, launch_options, power_of_two
from .dequantize import scaled
from .fragments import (
    as_weights,
    fragment_cells,
    fragment_lanes,
    no_fragment_sums,
    room_in_decode,
    store_fragments,
    sum_last,
    warp_terms,
)
from .launching import launch, note_call
from .operands import operand, uses_ptx
from .results import GAIN
from .rope import norm_and_rope, store_heads
from .row_sums import cells_of, first_cells
from .sequences import UNSPECIALIZED, page_of, token_of


@triton.jit(do_not_specialize=["tokens", "cast_tokens"])
def _head_matmul_kernel(
    matrix: tl.tensor,
    codebook: tl.tensor,
    DECODE: tl.constexpr,
    LAYOUT: tl.constexpr,
    PTX: tl.constexpr,
    x: tl.tensor,
    out: tl.tensor,
    fragments: tl.tensor,
    scales: tl.tensor,
    cast_tokens: tl.tensor,
    tokens: tl.tensor,
    EXACT: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PITCH: tl.constexpr,
    OUT_PITCH: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """A head has ROWS of the matrix. The inputs are of a size that suits float16, as attention's own are."""
    KIND: tl.constexpr = tl.float32 if EXACT else tl.float16
    GROUPS: tl.constexpr = (COLUMNS + 31) // 32
    ROW_TILES: tl.constexpr = (ROWS + TILE_ROWS - 1) // TILE_ROWS
    head, top = tl.program_id(1), tl.program_id(0) % ROW_TILES * TILE_ROWS
    token = (tl.program_id(0) // ROW_TILES).to(tl.int64) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    cell, column = tl.arange(0, TILE_ROWS * STEP), tl.arange(0, 32 * STEP)
    row = head * ROWS + tl.minimum(top + cell // STEP, ROWS - 1)
    record, scale = cells_of(first_cells(matrix, LAYOUT, row, cell % STEP, STEP, GROUPS, 1, STEP, 0), 0, LAYOUT)
    await_inputs(OVERLAP)
    inputs = x + (token * HEADS + head)[:, None] * PITCH + column[None, :]
    sums = tl.zeros((TILE_TOKENS, TILE_ROWS), tl.float32)
    for start in range(0, GROUPS, STEP):
        ahead = record, scale
        if GROUPS > STEP:
            ahead = load_cells(matrix, row, tl.minimum(start + STEP + cell % STEP, GROUPS - 1), GROUPS, LAYOUT)
        is_input = (token < tokens)[:, None] & (start * 32 + column < COLUMNS)[None, :]
        activations = tl.load(inputs + start * 32, is_input, other=0.0).to(KIND)
        weights = tl.reshape(scaled(DECODE(record, scale, codebook, PTX), GAIN, KIND), (TILE_ROWS, 32 * STEP))
        sums = tl.dot(activations, tl.trans(weights), sums, input_precision="ieee")
        record, scale = ahead
    result, line, token = sums * (1 / GAIN), (top + tl.arange(0, TILE_ROWS))[None, :], token[:, None]
    tl.store(out + (token * HEADS + head) * OUT_PITCH + line, result, (token < tokens) & (line < ROWS))
    store_fragments(
        fragments, scales, token, token < cast_tokens, head * ROWS + line, line < ROWS, result, HEADS * ROWS
    )


@triton.jit(do_not_specialize=["tokens", "cast_tokens"])
def _head_matvec_kernel(
    matrix: tl.tensor,
    codebook: tl.tensor,
    DECODE: tl.constexpr,
    LAYOUT: tl.constexpr,
    PTX: tl.constexpr,
    x: tl.tensor,
    out: tl.tensor,
    fragments: tl.tensor,
    scales: tl.tensor,
    cast_tokens: tl.tensor,
    tokens: tl.tensor,
    EXACT: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PITCH: tl.constexpr,
    OUT_PITCH: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """This form is a decode step's, in the manner of `fragments.py`. One step takes a whole row."""
    GROUPS: tl.constexpr = (COLUMNS + 31) // 32
    ROW_TILES: tl.constexpr = (ROWS + TILE_ROWS - 1) // TILE_ROWS
    LANES: tl.constexpr = TILE_ROWS * STEP // 2
    head, top = tl.program_id(1), tl.program_id(0) % ROW_TILES * TILE_ROWS
    first = tl.program_id(0) // ROW_TILES * TILE_TOKENS
    line, group = fragment_cells(TILE_ROWS, STEP)
    row = head * ROWS + tl.minimum(top + line, ROWS - 1)
    record, scale = cells_of(first_cells(matrix, LAYOUT, row, group, STEP, GROUPS, 1, STEP, 0), 0, LAYOUT)
    await_inputs(OVERLAP)
    slot, lane_group = fragment_lanes(LANES, STEP)
    source = x + ((first + slot) * HEADS + head)[:, None] * PITCH
    inputs: tl.tuple = ()
    for run in tl.static_range(4):
        column = lane_group[:, None] * 32 + run * 8 + tl.arange(0, 8)[None, :]
        is_input = (first + slot < tokens)[:, None] & (column < COLUMNS)
        inputs = inputs + (tl.load(source + column, is_input, other=0.0).to(tl.float16),)
    sums = dot_fragments(as_weights(DECODE(record, scale, codebook, PTX)), inputs, no_fragment_sums(LANES), PTX)
    result = sum_last(tl.reshape(warp_terms(sums, STEP), (TILE_ROWS, TILE_TOKENS, STEP // 4))) * (1 / GAIN)
    place, token = (top + tl.arange(0, TILE_ROWS))[:, None], (first + tl.arange(0, TILE_TOKENS))[None, :]
    tl.store(out + (token * HEADS + head) * OUT_PITCH + place, result, (token < tokens) & (place < ROWS))
    store_fragments(
        fragments, scales, token, token < cast_tokens, head * ROWS + place, place < ROWS, result, HEADS * ROWS
    )


def head_matmul(x: torch.Tensor, weights: Matrices, out: torch.Tensor, exact: bool, chunk: int = 0) -> None:
    """Multiply the first columns of each head of `x` [tokens, heads, pitch] by that head's rows of the matrix.

    The results fill the first columns of each head's part of `out` [tokens, heads * any pitch].
    """
    (tokens, heads, pitch), device = x.shape, x.device
    tile = head_tile(device, weights.groups, chunk or tokens, exact)
    note_call(head_matmul, x, weights, out, exact, chunk)
    rows, out_pitch = weights.rows // heads, out.shape[1] // heads
    kernel = _head_matvec_kernel if tile.tokens == DECODE_ROWS else _head_matmul_kernel
    launch(
        kernel, (ceil_div(tokens, tile.tokens) * ceil_div(rows, tile.rows), heads),
        *operand(weights, False), uses_ptx(device), x, out, *room_in_decode(out if out_pitch == rows else None), tokens,
        exact, heads, rows, weights.columns, pitch, out_pitch, **launch_options(tile, device),
    )  # fmt: skip


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "region", "tokens"])
def _latent_rope_kernel(
    projected: tl.tensor,
    latents: tl.tensor,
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
    tokens: tl.tensor,
    LATENT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    PITCH: tl.constexpr,
    LATENT: tl.constexpr,
    PAIRS: tl.constexpr,
    TOKENS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    ROPE_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """The first program of some tokens caches their latents, and each other one rotates HEAD_BLOCK of their queries."""
    KIND: tl.constexpr = queries.dtype.element_ty
    SIZE: tl.constexpr = LATENT + 2 * PAIRS
    first = tl.program_id(0).to(tl.int64) * TOKENS
    if tl.program_id(1) == 0:
        token, column = tl.minimum(first + tl.arange(0, TOKENS), tokens - 1)[:, None], tl.arange(0, BLOCK)[None, :]
        entry, position = token_of(table, stride, skipped, token)
        page, is_rotated = page_of(entry, position, PAGE) + region, (column >= LATENT) & (column < SIZE)
        angle = cos_sin + position * (2 * PAIRS) + (column - LATENT) // 2
        cosine = tl.where(is_rotated, load_constants(angle, is_rotated), 1.0)
        sine = load_constants(angle + PAIRS, is_rotated)
        await_inputs(OVERLAP)
        raw = tl.load(latents + token * LATENT_STRIDE + column, column < SIZE, other=0.0)
        other = tl.load(latents + token * LATENT_STRIDE + (column ^ 1), is_rotated, other=0.0)
        key = raw * cosine + other * tl.where(column % 2 == 0, -sine, sine)
        store_heads(page, 0, KEY_SCALES, KIND, position % PAGE, key, token >= 0, SIZE)
    else:
        index, place = tl.arange(0, TOKENS * HEAD_BLOCK)[:, None], tl.arange(0, ROPE_BLOCK)[None, :]
        owner, head = first + index // HEAD_BLOCK, (tl.program_id(1) - 1) * HEAD_BLOCK + index % HEAD_BLOCK
        turns = token_of(table, stride, skipped, tl.minimum(owner, tokens - 1))[1]
        live, row = (owner < tokens) & (head < HEADS) & (place < 2 * PAIRS), owner * HEADS + head
        await_inputs(OVERLAP)
        source = projected + (row + 1) * PITCH - 2 * PAIRS
        query, partner = tl.load(source + place, live, other=0.0), tl.load(source + (place ^ 1), live, other=0.0)
        rotated = norm_and_rope(query, partner, None, 0.0, cos_sin, turns, live, 2 * PAIRS, PAIRS, True)
        tl.store(queries + row * SIZE + LATENT + place, rotated, live)


def rotate_and_cache_latent(
    projected: torch.Tensor,
    latents: torch.Tensor,
    rope_table: RopeTable,
    cache: KeyValueCache,
    sequences: Sequences,
    queries: torch.Tensor,
) -> None:
    """Cache `latents` [tokens, latent | rotary key], and put the last columns of each head of `projected` at the end of
    that head of `queries`. Both rotary parts are rotated, in neighbouring pairs.
    """
    note_call(rotate_and_cache_latent, projected, latents, rope_table, cache, sequences, queries)
    (tokens, heads, pitch), pairs = projected.shape, rope_table.cos_sin.shape[2]
    together, head_block = 32 if interpreted(projected.device) else 1, min(power_of_two(heads), 16)
    launch(
        _latent_rope_kernel, (ceil_div(tokens, together), 1 + ceil_div(heads, head_block)),
        projected, latents, rope_table.cos_sin, queries, *sequences.operands, *cache.operands, cache.keys.shape[1],
        tokens, latents.stride(0), heads, pitch, cache.latent, pairs, together, head_block, power_of_two(2 * pairs),
        power_of_two(cache.keys.shape[2]),
    )  # fmt: skip
