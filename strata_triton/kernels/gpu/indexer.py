"""The indexer of sparse attention: its queries and keys, their scores, and the best blocks.

The references are in `reference/indexer.py`.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import await_inputs
from ..heads import RopeTable
from ..hybrids import Indexer, Selection
from ..paths import SCORE_BYTES
from ..sequences import Sequences
from ..tiles import ceil_div, interpreted, power_of_two, score_tile, select_block, warps_of
from .convolution import look_back, remember
from .launching import launch, note_call
from .pieces import load_piece, load_pieces
from .rope import norm_and_rope, partners
from .sequences import UNSPECIALIZED, in_state, page_of, region_at, run_of, token_of

_SPAN = tl.constexpr(128)  # a row of scores is a whole number of these, so that it is aligned


@triton.jit
def _keys_of(
    entry: tl.tensor,
    region: tl.tensor,
    block: tl.tensor,
    live: tl.tensor,
    KIND: tl.constexpr,
    SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    PAGE: tl.constexpr,
) -> tl.tensor:
    """Point to the keys of blocks. Each lies in the page of its block's last position."""
    last = tl.where(live, block * RATIO + (RATIO - 1), 0)
    return region_at(page_of(entry, last, PAGE) + region, 0, KIND) + last % PAGE // RATIO * SIZE


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "ring_region", "key_region", "tokens", "key_programs"])
def _index_kernel(
    projected: tl.tensor,
    norms: tl.tensor,
    cos_sin: tl.tensor,
    queries: tl.tensor,
    table: tl.tensor,
    stride: tl.tensor,
    skipped: tl.tensor,
    ring_region: tl.tensor,
    key_region: tl.tensor,
    PAGE: tl.constexpr,
    epsilon: tl.tensor,
    tokens: tl.tensor,
    key_programs: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    RATIO: tl.constexpr,
    SLOTS: tl.constexpr,
    RING_ROWS: tl.constexpr,
    TOGETHER: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """The first programs take TOGETHER blocks of a run each, and the others as many query heads."""
    program, base = tl.program_id(0), tl.program_id(1)
    entry, first, tokens = run_of(table, stride, skipped, base, tokens)
    projected, queries, ring = projected + base * STRIDE, queries + base * (HEADS * SIZE), in_state(entry, ring_region)
    await_inputs(OVERLAP)
    row, column = tl.arange(0, TOGETHER)[:, None], tl.arange(0, BLOCK)[None, :]
    partner = partners(column, PAIRS, False)
    if program < key_programs:
        raw, block = projected + HEADS * SIZE, first // RATIO + program * TOGETHER + row
        is_finished = block < (first + tokens) // RATIO
        keys = _keys_of(entry, key_region, block, is_finished, queries.dtype.element_ty, SIZE, RATIO, PAGE)
        live = is_finished & (column < SIZE)
        vector, other = tl.zeros((TOGETHER, BLOCK), tl.float32), tl.zeros((TOGETHER, BLOCK), tl.float32)
        for member in tl.static_range(RATIO):
            token = block * RATIO + member - first
            vector += look_back(raw, ring, first, token, column, live, STRIDE, SIZE, SLOTS)
            other += look_back(raw, ring, first, token, partner, live, STRIDE, SIZE, SLOTS)
        result = norm_and_rope(
            vector / RATIO, other / RATIO, norms + SIZE, epsilon, cos_sin, block * RATIO, live, SIZE, PAIRS, False
        )
        tl.store(keys + column, result, live)
        if program == 0:
            remember(raw, ring, first, tokens, column, column < SIZE, STRIDE, SIZE, SLOTS, RING_ROWS)
    else:
        index = (program - key_programs) * TOGETHER + row
        live = (index < tokens * HEADS) & (column < SIZE)
        head = projected + (index // HEADS).to(tl.int64) * STRIDE + index % HEADS * SIZE
        vector, other = tl.load(head + column, live, other=0.0), tl.load(head + partner, live, other=0.0)
        result = norm_and_rope(vector, other, norms, epsilon, cos_sin, first + index // HEADS, live, SIZE, PAIRS, False)
        tl.store(queries + index.to(tl.int64) * SIZE + column, result, live)


def index_tokens(
    projected: torch.Tensor, indexer: Indexer, rope_table: RopeTable, sequences: Sequences
) -> torch.Tensor:
    """Cache the keys of the blocks that `projected` [tokens, queries | raw key] finishes; return its queries."""
    note_call(index_tokens, projected, indexer, rope_table, sequences)
    (slots, size), (tokens, columns), device = indexer.ring.shape, projected.shape, projected.device
    heads, together = columns // size - 1, 256 if interpreted(device) else 4
    queries = torch.empty(tokens, heads, size, dtype=indexer.keys.dtype, device=device)
    longest = sequences.longest_run(tokens)
    key_programs = ceil_div(longest, indexer.ratio * together)
    launch(
        _index_kernel, (key_programs + ceil_div(longest * heads, together), len(sequences.table)),
        projected, indexer.norms.weights, rope_table.cos_sin, queries,
        *sequences.operands, indexer.ring.offset, indexer.keys.offset, sequences.page,
        indexer.norms.epsilon, tokens, key_programs, projected.stride(0), heads, size, rope_table.cos_sin.shape[2],
        indexer.ratio, slots, power_of_two(slots), together, power_of_two(size),
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "region", "first", "count", "spans"])
def _score_kernel(
    queries: tl.tensor,
    table: tl.tensor,
    stride: tl.tensor,
    skipped: tl.tensor,
    region: tl.tensor,
    PAGE: tl.constexpr,
    scores: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    spans: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    RATIO: tl.constexpr,
    BUDGET: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """Rows are `count` tokens of a chunk from `first`, or a step's run. Only the order of the scores matters."""
    entry, start, count = run_of(table, stride, skipped, tl.program_id(2), count)
    finished = (start + first + tl.minimum((tl.program_id(1) + 1) * QUERIES, count)) // RATIO
    first, scores = first + tl.program_id(2), scores + tl.program_id(2) * (spans * _SPAN)
    await_inputs(OVERLAP)
    if (count == 0) | (finished <= BUDGET) | (tl.program_id(0) * KEYS >= finished):
        return
    row, block = tl.program_id(1) * QUERIES + tl.arange(0, QUERIES), tl.program_id(0) * KEYS + tl.arange(0, KEYS)
    keys = _keys_of(entry, region, block, block < finished, queries.dtype.element_ty, SIZE, RATIO, PAGE)
    pieces = load_pieces(keys, block < finished, WIDTH, SIZE)
    total = tl.zeros((QUERIES, KEYS), tl.float32)
    for head in range(HEADS):
        heads, dots = (
            queries + ((first + row).to(tl.int64) * HEADS + head) * SIZE,
            tl.zeros((QUERIES, KEYS), tl.float32),
        )
        for piece in tl.static_range(len(pieces)):
            query_piece = load_piece(heads, row < count, piece, WIDTH, SIZE)
            dots = tl.dot(query_piece, tl.trans(pieces[piece]), dots, input_precision="ieee")
        total += tl.maximum(dots, 0.0)
    tl.store(scores + row[:, None] * (spans * _SPAN) + block[None, :], total, (row < count)[:, None])


@triton.jit
def _ranks(scores: tl.tensor, block: tl.tensor, finished: tl.tensor) -> tl.tensor:
    """Scores as integers in the same order, up to infinity's. Blocks past the end get -1."""
    bits = tl.load(scores + block, block < (finished + 3) // 4 * 4).to(tl.int32, bitcast=True)  # in whole vectors
    return tl.where(block < finished, tl.minimum(bits & 0x7FFFFFFF, 0x7F800000), -1)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "first", "dense", "spans"])
def _select_kernel(
    scores: tl.tensor,
    table: tl.tensor,
    stride: tl.tensor,
    skipped: tl.tensor,
    chosen: tl.tensor,
    first: tl.tensor,
    dense: tl.tensor,
    spans: tl.tensor,
    RATIO: tl.constexpr,
    BUDGET: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """A program takes one token. The range with the last rank to take is halved until it is exact, or all ties."""
    token, lane = first + tl.program_id(0), tl.arange(0, BLOCK)
    finished = (token_of(table, stride, skipped, token)[1] + 1) // RATIO
    await_inputs(OVERLAP)
    if finished <= BUDGET:
        return
    scores += tl.program_id(0) * (spans * _SPAN)
    held = _ranks(scores, lane, finished)  # the rest are loaded anew in every round
    floor, step, above, reached = 0, 0x7FFFFFFF, 0, finished  # ranks past the range, and ranks from its floor up
    while (reached > BUDGET) & (step > 1):
        step = (step >> 1) + (step & 1)
        counts, at = (held - floor >= step).to(tl.int32), BLOCK
        while at < finished:
            counts += (_ranks(scores, at + lane, finished) - floor >= step).to(tl.int32)
            at += BLOCK
        count = tl.sum(counts, 0)
        floor += tl.where(count >= BUDGET, step, 0)
        reached, above = tl.where(count >= BUDGET, count, reached), tl.where(count >= BUDGET, above, count)

    chosen += (token - dense).to(tl.int64) * BUDGET
    at, higher, equal = 0, 0, 0
    while at < finished:
        rise = _ranks(scores, at + lane, finished) - floor
        kinds = tl.where(rise >= step, 1, tl.where(rise >= 0, 1 << 16, 0))
        running = tl.cumsum(kinds, 0)
        ties = equal + (running >> 16)
        taken = (rise >= step) | ((rise >= 0) & (ties <= BUDGET - above))
        tl.store(chosen + higher + (running & 0xFFFF) + tl.minimum(ties, BUDGET - above) - 1, at + lane, taken)
        both = tl.sum(kinds, 0)
        at, higher, equal = at + BLOCK, higher + (both & 0xFFFF), equal + (both >> 16)


def choose_blocks(queries: torch.Tensor, indexer: Indexer, sequences: Sequences, dense: int, end: int) -> Selection:
    """Choose blocks for all but the first `dense` tokens, none past position `end`. In a tie the earlier wins."""
    note_call(choose_blocks, queries, indexer, sequences, dense, end)
    (tokens, heads, size), device, ratio = queries.shape, queries.device, indexer.ratio
    is_decode, blocks, whole = sequences.is_decode(tokens), max(end // ratio, 1), max(power_of_two(size), 16)
    tile, spans = score_tile(device, is_decode, queries.dtype == torch.float32), ceil_div(blocks, _SPAN.value)
    together = tokens if is_decode else min(max(SCORE_BYTES // (4 * spans * _SPAN.value), 1), tokens - dense)
    scores = torch.empty(together, spans * _SPAN.value, dtype=torch.float32, device=device)
    chosen = torch.empty(tokens - dense, indexer.budget, dtype=torch.int32, device=device)
    block, threads = select_block(device, is_decode)
    for first in range(dense, tokens, together):
        count = min(together, tokens - first)
        launch(
            _score_kernel,
            (ceil_div(blocks, tile.keys), ceil_div(sequences.longest_run(count), tile.queries), len(sequences.table)),
            queries, *sequences.operands, indexer.keys.offset, sequences.page, scores, first, count, spans,
            heads, size, min(tile.columns or whole, whole), ratio, indexer.budget, tile.queries, tile.keys,
            **tile.options,
        )  # fmt: skip
        launch(
            _select_kernel, (count,),
            scores, *sequences.operands, chosen, first, dense, spans, ratio, indexer.budget, block,
            num_warps=warps_of(threads, device),
        )  # fmt: skip
    return Selection(chosen, ratio)
