"""A window's dense products in float32, as a step that other kernels build in, and for several types in one launch.

A program decodes its weights once for up to TILE_TOKENS tokens. Each token's sums keep one order, whatever that is.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import await_inputs
from ..formats.planes import load_cells, prefetch_rows
from ..matrices import Matrices
from ..tiles import Tile, ceil_div, lanes_of, launch_options, matvec_tile
from .launching import launch
from .matvec import dot_cells, load_groups
from .operands import operand, uses_ptx
from .watching import watched

MOST_PARTS = 3


@triton.jit
def tile_rows(first: tl.tensor, ROWS: tl.constexpr, TILE_ROWS: tl.constexpr, STEP: tl.constexpr) -> tl.tuple:
    """The row of each cell of a tile, kept below ROWS, and the row of each of its [strips, 8] sums."""
    cell = tl.arange(0, TILE_ROWS * STEP)
    of_cells = tl.minimum(first + cell // (8 * STEP) * 8 + cell % 8, ROWS - 1)
    return of_cells, first + tl.arange(0, TILE_ROWS // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]


@triton.jit
def tile_token(AXIS: tl.constexpr, turn: tl.constexpr, tokens: tl.tensor, TILE_TOKENS: tl.constexpr) -> tl.tensor:
    """A short tile repeats the last token."""
    if TILE_TOKENS == 1:
        token = tl.program_id(AXIS)
    else:
        token = tl.minimum(tl.program_id(AXIS) * TILE_TOKENS + turn, tokens - 1)
    return token


@triton.jit
def row_sums(
    matrix: tl.tensor,
    codebook: tl.tensor,
    DECODE: tl.constexpr,
    LAYOUT: tl.constexpr,
    PTX: tl.constexpr,
    row: tl.tensor,
    first: tl.tensor,
    x: tl.tuple,
    COUNT: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    """For each pointer in `x`, [strips, 8] sums over COUNT of the GROUPS groups of each row, from `first` on."""
    CELLS: tl.constexpr = row.shape[0]
    group = tl.arange(0, CELLS) // 8 % STEP
    sums: tl.tuple = ()
    for _ in tl.static_range(len(x)):
        sums = sums + (tl.zeros((CELLS // LANES, LANES), tl.float32),)
    record, head = load_cells(matrix, row, first + tl.minimum(group, COUNT - 1), GROUPS, LAYOUT)
    for start in range(0, COUNT, STEP):
        ahead = load_cells(matrix, row, first + tl.minimum(start + STEP + group, COUNT - 1), GROUPS, LAYOUT)
        own = start + tl.arange(0, LANES) // 8 % STEP
        decoded = DECODE(record, head, codebook, PTX)
        grown: tl.tuple = ()
        for turn in tl.static_range(len(x)):
            inputs = load_groups(x[turn], own, COUNT, COUNT % STEP == 0)
            grown = grown + (sums[turn] + dot_cells(decoded, inputs, None, own, COUNT, PTX),)
        sums = grown
        record, head = ahead
    totals: tl.tuple = ()
    for turn in tl.static_range(len(x)):
        totals = totals + (tl.sum(tl.reshape(sums[turn], (CELLS // (8 * STEP), STEP, 8)), 1),)
    return totals


@triton.jit
def _fill_tile(
    matrix: tl.tensor,
    codebook: tl.tensor,
    DECODE: tl.constexpr,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    PTX: tl.constexpr,
    x: tl.tuple,
    out: tl.tuple,
    tile: tl.tensor,
    OFFSET: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    prefetch_rows(matrix, tile * TILE_ROWS, TILE_ROWS, ROWS, GROUPS, LAYOUT, OVERLAP)
    await_inputs(OVERLAP)
    row, column = tile_rows(tile * TILE_ROWS, ROWS, TILE_ROWS, STEP)
    sums = row_sums(matrix, codebook, DECODE, LAYOUT, PTX, row, 0, x, GROUPS, GROUPS, LANES, STEP)
    for turn in tl.static_range(len(x)):
        tl.store(out[turn] + OFFSET + column, sums[turn], column < ROWS)


@triton.jit(do_not_specialize=["tokens"])
def _stacked_kernel(
    a: tl.tensor, a_codebook: tl.tensor, A_DECODE: tl.constexpr, A_LAYOUT: tl.constexpr, A_ROWS: tl.constexpr,
    b: tl.tensor, b_codebook: tl.tensor, B_DECODE: tl.constexpr, B_LAYOUT: tl.constexpr, B_ROWS: tl.constexpr,
    c: tl.tensor, c_codebook: tl.tensor, C_DECODE: tl.constexpr, C_LAYOUT: tl.constexpr, C_ROWS: tl.constexpr,
    PTX: tl.constexpr,
    x: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    GROUPS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    LANES: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:  # fmt: skip
    """The last matrices start first: they tend to be small and in floats, which take longest."""
    A_TILES: tl.constexpr = (A_ROWS + TILE_ROWS - 1) // TILE_ROWS
    B_TILES: tl.constexpr = (B_ROWS + TILE_ROWS - 1) // TILE_ROWS
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    inputs: tl.tuple = ()
    outputs: tl.tuple = ()
    for turn in tl.static_range(TILE_TOKENS):
        token = tile_token(1, turn, tokens, TILE_TOKENS)
        inputs, outputs = inputs + (x + token * (32 * GROUPS),), outputs + (out + token * OUT_STRIDE,)
    if B_ROWS == 0 or tile < A_TILES:
        _fill_tile(
            a, a_codebook, A_DECODE, A_LAYOUT, A_ROWS, PTX, inputs, outputs, tile, 0,
            GROUPS, LANES, TILE_ROWS, STEP, OVERLAP,
        )  # fmt: skip
    elif C_ROWS == 0 or tile < A_TILES + B_TILES:
        _fill_tile(
            b, b_codebook, B_DECODE, B_LAYOUT, B_ROWS, PTX, inputs, outputs, tile - A_TILES, A_ROWS,
            GROUPS, LANES, TILE_ROWS, STEP, OVERLAP,
        )  # fmt: skip
    else:
        _fill_tile(
            c, c_codebook, C_DECODE, C_LAYOUT, C_ROWS, PTX, inputs, outputs, tile - A_TILES - B_TILES, A_ROWS + B_ROWS,
            GROUPS, LANES, TILE_ROWS, STEP, OVERLAP,
        )  # fmt: skip


def multiply_rows(x: torch.Tensor, parts: Sequence[Matrices], out: torch.Tensor, tile: Tile) -> None:
    """Up to three matrices, into the first columns of `out`. The twin is `products.linear_twin`."""
    operands = [value for part in parts for value in (*operand(part, False), part.rows)]
    operands += [*operand(parts[0], False), 0] * (MOST_PARTS - len(parts))
    launch(
        _stacked_kernel, (sum(ceil_div(part.rows, tile.rows) for part in parts), ceil_div(len(x), tile.tokens)),
        *operands, uses_ptx(x.device), x, out, len(x), parts[0].groups, out.stride(0), lanes_of(tile, x.device),
        **launch_options(tile, x.device),
    )  # fmt: skip


@watched
def project_stacked(x: torch.Tensor, parts: Sequence[Matrices], out: torch.Tensor) -> None:
    rows, floats = sum(part.rows for part in parts), any(part.kind.is_float for part in parts)
    multiply_rows(x, parts, out, matvec_tile(x.device, rows, parts[0].groups, len(x), floats))
