"""A decode step's dense matmul for one tile, as steps that kernels build in: `first_cells`, and then `row_sums`.

It has two forms. A tile of 16 tokens takes the matrix unit (`fragments.py`), and a tile of 4 takes float32 activations
(`lanes.py`). Both decode a weight once for the tile, and one binary serves any number of tokens alike.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ..formats.intrinsics import dot_fragments
from ..formats.planes import load_cells, prefetch_rows
from .fragments import (
    as_weights,
    fragment_cells,
    fragment_lanes,
    load_fragments,
    no_fragment_sums,
    sum_last,
    warp_terms,
)
from .lanes import add_tokens, deal, lane_totals, no_sums
from .results import GAIN


@triton.jit
def token_tile(tokens: tl.tensor) -> tl.tuple:
    """Return the first of a program's tokens, and their number. The programs along axis 0 share them evenly."""
    each = (tokens + tl.num_programs(0) - 1) // tl.num_programs(0)
    return tl.program_id(0) * each, tl.minimum(each, tokens - tl.program_id(0) * each)


@triton.jit
def tile_cells(
    TILE_TOKENS: tl.constexpr, TILE_ROWS: tl.constexpr, STEP: tl.constexpr, LANE_ROWS: tl.constexpr
) -> tl.tuple:
    """The row in the tile, and the group in a step, of each cell or of each run of LANE_ROWS cells."""
    if TILE_TOKENS == 16:
        line, group = fragment_cells(TILE_ROWS, STEP)
    else:
        line, group = deal(tl.arange(0, TILE_ROWS * STEP // LANE_ROWS), STEP, LANE_ROWS)
    return line, group


@triton.jit
def first_cells(
    matrix: tl.tensor,
    LAYOUT: tl.constexpr,
    row: tl.tensor,
    group: tl.tensor,
    COUNT: tl.constexpr,
    GROUPS: tl.constexpr,
    LANE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    HELD: tl.constexpr,
) -> tl.tuple:
    """Load the cells of the first step, or those of all COUNT groups if a lane's take at most HELD registers.

    Each step has its record's words, and then its head. Unless a kernel may still be writing these weights,
    this may come before `await_inputs`.
    """
    STEPS: tl.constexpr = (COUNT + STEP - 1) // STEP
    cells: tl.tuple = ()
    for step in tl.static_range(STEPS if STEPS * 2 * ((LAYOUT & 255) // 4 + 2) <= HELD else 1):
        record, head = load_cells(matrix, row, tl.minimum(group + step * STEP, GROUPS - 1), GROUPS, LAYOUT, LANE_ROWS)
        cells = cells + record + (head,)
    return cells


@triton.jit
def prefetch_the_rest(
    cells: tl.tuple,
    matrix: tl.tensor,
    LAYOUT: tl.constexpr,
    first: tl.tensor,
    TILE_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    COUNT: tl.constexpr,
    GROUPS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Prefetch a tile's rows, unless `first_cells` has loaded all their COUNT groups."""
    if len(cells) // (((LAYOUT & 255) + 3) // 4 + 1) * STEP < COUNT:
        prefetch_rows(matrix, first, TILE_ROWS, ROWS, GROUPS, LAYOUT, OVERLAP)


@triton.jit
def cells_of(cells: tl.tuple, INDEX: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tuple:
    """Return one step's record and head, of those that `first_cells` has loaded."""
    WORDS: tl.constexpr = ((LAYOUT & 255) + 3) // 4
    record: tl.tuple = ()
    for word in tl.static_range(WORDS):
        record = record + (cells[INDEX * (WORDS + 1) + word],)
    return record, cells[INDEX * (WORDS + 1) + WORDS]


@triton.jit
def _add_step(
    low: tl.tuple,
    high: tl.tuple,
    decoded: tl.tuple,
    x: tl.tensor,
    tokens: tl.tensor,
    start: tl.tensor,
    GROUPS: tl.constexpr,
    STEP: tl.constexpr,
    WHOLE: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tuple:
    """Multiply one step's cells with the tokens 0 to 7, and if there are more with the tokens 8 to 15."""
    token, group = fragment_lanes(low[0].shape[0], STEP)
    inputs = load_fragments(x, tl.minimum(token, tokens - 1), group, start, GROUPS, WHOLE)
    weights = as_weights(decoded)
    low = dot_fragments(weights, inputs, low, PTX)
    if tokens > 8:
        more = load_fragments(x, tl.minimum(token + 8, tokens - 1), group, start, GROUPS, WHOLE)
        high = dot_fragments(weights, more, high, PTX)
    return low, high


@triton.jit
def row_sums(
    cells: tl.tuple,
    matrix: tl.tensor,
    codebook: tl.tensor,
    DECODE: tl.constexpr,
    LAYOUT: tl.constexpr,
    PTX: tl.constexpr,
    row: tl.tensor,
    group: tl.tensor,
    x: tl.tensor,
    tokens: tl.tensor,
    first: tl.tensor,
    COUNT: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
    LANE_ROWS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """[rows, TILE_TOKENS] sums over COUNT of the GROUPS groups of each row, from `first` on, times those of `x`.

    `group` counts `first` in. A COUNT that is not all the groups must be a whole number of steps. Only the first
    `tokens` columns mean anything. Rows of float16 lie a whole number of 128 columns apart.
    """
    WHOLE: tl.constexpr = GROUPS % COUNT == 0 and COUNT % STEP == 0
    LOADED: tl.constexpr = len(cells) // (((LAYOUT & 255) + 3) // 4 + 1)
    record, head = cells_of(cells, 0, LAYOUT)
    if TILE_TOKENS == 16:
        low, high = no_fragment_sums(LANES), no_fragment_sums(LANES)
        if LOADED * STEP >= COUNT:
            for step in tl.static_range(LOADED):
                record, head = cells_of(cells, step, LAYOUT)
                decoded = DECODE(record, head, codebook, PTX)
                low, high = _add_step(low, high, decoded, x, tokens, first + step * STEP, GROUPS, STEP, WHOLE, PTX)
        else:
            IS_WIDE: tl.constexpr = (LAYOUT & 255) >= 128  # the registers would not hold two steps of float32
            for start in range(0, COUNT, STEP):
                wanted = tl.minimum(group + tl.minimum(start + STEP, (COUNT - 1) // STEP * STEP), GROUPS - 1)
                if not IS_WIDE:
                    ahead = load_cells(matrix, row, wanted, GROUPS, LAYOUT)
                decoded = DECODE(record, head, codebook, PTX)
                low, high = _add_step(low, high, decoded, x, tokens, first + start, GROUPS, STEP, WHOLE, PTX)
                if IS_WIDE:
                    ahead = load_cells(matrix, row, wanted, GROUPS, LAYOUT)
                record, head = ahead
        terms = tl.permute(tl.join(warp_terms(low, STEP), warp_terms(high, STEP)), (0, 1, 2, 5, 3, 4))
        result = sum_last(tl.reshape(terms, (2 * LANES // STEP, 16, STEP // 4))) * (1 / GAIN)
    else:
        AHEAD: tl.constexpr = STEP if LANE_ROWS == 1 else 0  # the registers would not hold two steps of several rows
        sums, x_rows = no_sums(row.shape[0] * LANE_ROWS // LANES, LANES), tl.zeros((), tl.int64)
        for slot in tl.static_range(TILE_TOKENS):
            x_rows |= tl.where(slot < tokens, slot + 1, 0).to(tl.int64) << (16 * slot)
        for start in range(0, COUNT, STEP):
            ahead = load_cells(matrix, row, tl.minimum(group + start + AHEAD, GROUPS - 1), GROUPS, LAYOUT, LANE_ROWS)
            if AHEAD == 0:
                record, head = ahead
            lane_group = first + start + deal(tl.arange(0, LANES), STEP, LANE_ROWS)[1]
            decoded = DECODE(record, head, codebook, PTX)
            sums = add_tokens(sums, decoded, x, None, x_rows, lane_group, GROUPS, WHOLE, PTX)
            record, head = ahead
        result = lane_totals(sums, STEP, LANE_ROWS)
    return result
