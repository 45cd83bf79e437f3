"""A decode step's dense matmul for one tile, as a step that kernels build in. It has two forms.

With float32 activations a program takes one token. With float16 ones it takes all on the matrix unit, so that weights
are decoded once. Either way one binary serves any rows alike, and a token's sums cannot depend on their number.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ..formats.intrinsics import dot_fragments
from ..formats.planes import load_cells
from .dequantize import scaled
from .matvec import deal, dot_cells, load_groups, sum_groups
from .results import GAIN

FRAGMENT_ORDER = 4, 8  # the step and the run that `cast_rows` must give float16 activations


@triton.jit
def tile_cells(
    TILE_TOKENS: tl.constexpr, TILE_ROWS: tl.constexpr, STEP: tl.constexpr, LANE_ROWS: tl.constexpr
) -> tl.tuple:
    """The row in the tile, and the group in a step, of each cell or of each run of LANE_ROWS cells."""
    cell = tl.arange(0, TILE_ROWS * STEP // LANE_ROWS)
    if TILE_TOKENS == 1:
        line, group = deal(cell, STEP, LANE_ROWS)
    else:
        LANES: tl.constexpr = TILE_ROWS * STEP // 2
        line = cell % LANES // (8 * STEP) * 16 + cell // LANES * 8 + cell // 4 % 8
        group = cell // 32 % (STEP // 4) * 4 + cell % 4
    return line, group


@triton.jit
def row_sums(
    matrix: tl.tensor,
    codebook: tl.tensor,
    DECODE: tl.constexpr,
    LAYOUT: tl.constexpr,
    PTX: tl.constexpr,
    row: tl.tensor,
    group: tl.tensor,
    first: tl.tensor,
    x: tl.tensor,
    tokens: tl.tensor,
    COUNT: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
    LANE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """[rows, tokens] sums over COUNT of the GROUPS groups of each row, from `first` on, times those of `x`.

    Rows of float16 lie a whole number of 128 columns apart.
    """
    CELLS: tl.constexpr = row.shape[0] * LANE_ROWS
    lane = tl.arange(0, LANES)
    record, head = load_cells(matrix, row, first + tl.minimum(group, COUNT - 1), GROUPS, LAYOUT, LANE_ROWS)
    if x.dtype.element_ty == tl.float32:
        AHEAD: tl.constexpr = STEP if LANE_ROWS == 1 else 0  # as in the experts' mat-vec
        sums = tl.zeros((CELLS // LANES, LANES), tl.float32)
        for start in range(0, COUNT, STEP):
            wanted = first + tl.minimum(start + AHEAD + group, COUNT - 1)
            ahead = load_cells(matrix, row, wanted, GROUPS, LAYOUT, LANE_ROWS)
            if AHEAD == 0:
                record, head = ahead
            lane_group = start + deal(lane, STEP, LANE_ROWS)[1]
            inputs = load_groups(x, lane_group, COUNT, COUNT % STEP == 0)
            sums += dot_cells(DECODE(record, head, codebook, PTX), inputs, None, lane_group, COUNT, PTX)
            record, head = ahead
        result = tl.reshape(sum_groups(sums[:, :, None], STEP, LANE_ROWS), (CELLS // STEP, 1))
    else:
        zeros, token, warp = tl.zeros((LANES,), tl.float32), lane // 4 % 8, lane // 32 % (STEP // 4)
        parts = (zeros, zeros, zeros, zeros)
        x += (token * ((COUNT + 3) // 4 * 128) + warp * 128 + lane % 4 * 8)[:, None] + tl.arange(0, 8)[None, :]
        for start in range(0, COUNT, STEP):
            ahead = (record, head)
            if COUNT > STEP:
                ahead = load_cells(matrix, row, first + tl.minimum(start + STEP + group, COUNT - 1), GROUPS, LAYOUT)
            live = ((token < tokens) & (start + 4 * warp + lane % 4 < COUNT))[:, None]
            runs: tl.tuple = ()
            for run in tl.static_range(4):
                runs = runs + (tl.load(x + (start + run) * 32, live, other=0.0),)
            weights = tl.reshape(scaled(DECODE(record, head, codebook, PTX), GAIN, tl.float16), (2, LANES, 32))
            parts = dot_fragments(weights, runs, parts, PTX)
            record, head = ahead
        joined = tl.join(tl.join(parts[0], parts[2]), tl.join(parts[1], parts[3]))
        summed = tl.sum(tl.reshape(joined, (LANES // (8 * STEP), STEP // 4, 8, 4, 2, 2)), 1)
        result = tl.reshape(tl.permute(summed, (0, 3, 1, 2, 4)), (CELLS // STEP, 8)) * (1 / GAIN)
    return result
