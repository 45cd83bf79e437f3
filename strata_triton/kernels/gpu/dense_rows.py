"""A window's dense products in float32, as a step that other kernels build in, and for several types in one launch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import await_inputs
from ..formats.planes import load_cells, prefetch_rows
from ..matrices import Matrices
from ..tiles import ceil_div, lanes_of, launch_options, matvec_tile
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
def row_sums(
    matrix: tl.tensor,
    codebook: tl.tensor,
    DECODE: tl.constexpr,
    LAYOUT: tl.constexpr,
    PTX: tl.constexpr,
    row: tl.tensor,
    first: tl.tensor,
    x: tl.tensor,
    COUNT: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """[strips, 8] sums over COUNT of the GROUPS groups of each row, from `first` on, times those of `x`."""
    CELLS: tl.constexpr = row.shape[0]
    group = tl.arange(0, CELLS) // 8 % STEP
    sums = tl.zeros((CELLS // LANES, LANES), tl.float32)
    record, head = load_cells(matrix, row, first + tl.minimum(group, COUNT - 1), GROUPS, LAYOUT)
    for start in range(0, COUNT, STEP):
        ahead = load_cells(matrix, row, first + tl.minimum(start + STEP + group, COUNT - 1), GROUPS, LAYOUT)
        own = start + tl.arange(0, LANES) // 8 % STEP
        inputs = load_groups(x, own, COUNT, COUNT % STEP == 0)
        sums += dot_cells(DECODE(record, head, codebook, PTX), inputs, None, own, COUNT, PTX)
        record, head = ahead
    return tl.sum(tl.reshape(sums, (CELLS // (8 * STEP), STEP, 8)), 1)


@triton.jit
def _fill_tile(
    matrix: tl.tensor,
    codebook: tl.tensor,
    DECODE: tl.constexpr,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    PTX: tl.constexpr,
    x: tl.tensor,
    out: tl.tensor,
    tile: tl.tensor,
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
    tl.store(out + column, sums, column < ROWS)


@triton.jit
def _stacked_kernel(
    a: tl.tensor, a_codebook: tl.tensor, A_DECODE: tl.constexpr, A_LAYOUT: tl.constexpr, A_ROWS: tl.constexpr,
    b: tl.tensor, b_codebook: tl.tensor, B_DECODE: tl.constexpr, B_LAYOUT: tl.constexpr, B_ROWS: tl.constexpr,
    c: tl.tensor, c_codebook: tl.tensor, C_DECODE: tl.constexpr, C_LAYOUT: tl.constexpr, C_ROWS: tl.constexpr,
    PTX: tl.constexpr,
    x: tl.tensor,
    out: tl.tensor,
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
    x += tl.program_id(1) * (32 * GROUPS)
    out += tl.program_id(1) * OUT_STRIDE
    if tile < A_TILES:
        _fill_tile(
            a, a_codebook, A_DECODE, A_LAYOUT, A_ROWS, PTX, x, out, tile, GROUPS, LANES, TILE_ROWS, STEP, OVERLAP
        )
    elif tile < A_TILES + B_TILES:
        _fill_tile(
            b, b_codebook, B_DECODE, B_LAYOUT, B_ROWS, PTX, x, out + A_ROWS, tile - A_TILES,
            GROUPS, LANES, TILE_ROWS, STEP, OVERLAP,
        )  # fmt: skip
    elif C_ROWS > 0:
        _fill_tile(
            c, c_codebook, C_DECODE, C_LAYOUT, C_ROWS, PTX, x, out + A_ROWS + B_ROWS, tile - A_TILES - B_TILES,
            GROUPS, LANES, TILE_ROWS, STEP, OVERLAP,
        )  # fmt: skip


@watched
def project_stacked(x: torch.Tensor, parts: Sequence[Matrices], out: torch.Tensor) -> None:
    """Two or three matrices, into the first columns of `out`. The twin is `products.linear_twin`."""
    device, groups, floats = x.device, parts[0].groups, any(part.kind.is_float for part in parts)
    tile = matvec_tile(device, sum(part.rows for part in parts), groups, floats)
    operands = [value for part in parts for value in (*operand(part, False), part.rows)]
    operands += [*operand(parts[0], False), 0] * (MOST_PARTS - len(parts))
    launch(
        _stacked_kernel, (sum(ceil_div(part.rows, tile.rows) for part in parts), len(x)),
        *operands, uses_ptx(device), x, out, groups, out.stride(0), lanes_of(tile, device),
        **launch_options(tile, device),
    )  # fmt: skip
