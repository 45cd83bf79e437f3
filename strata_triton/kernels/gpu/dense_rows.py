"""The dense matmuls of a decode step, for up to three matrices of any types in one launch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import await_inputs
from ..matrices import Matrices
from ..scaled import CastRows
from ..tiles import Tile, ceil_div, decode_dense_tile, dense_options
from .cast import Activations
from .fragments import fragments_of
from .launching import launch, note_call
from .operands import operand, uses_ptx
from .row_sums import first_cells, prefetch_the_rest, row_sums, tile_cells, token_tile

MOST_PARTS = 3


@triton.jit
def fill_tile(
    matrix: tl.tensor,
    codebook: tl.tensor,
    DECODE: tl.constexpr,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    PTX: tl.constexpr,
    x: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    tile: tl.tensor,
    GROUPS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    SPLITS: tl.constexpr,
    LANES: tl.constexpr,
    LANE_ROWS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    HELD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    COUNT: tl.constexpr = GROUPS if SPLITS == 1 else (GROUPS + SPLITS * STEP - 1) // (SPLITS * STEP) * STEP
    split = tl.program_id(2) if SPLITS > 1 else 0
    line, group = tile_cells(TILE_TOKENS, TILE_ROWS, STEP, LANE_ROWS)
    row, group = tl.minimum(tile * TILE_ROWS + line, ROWS - 1), split * COUNT + group
    cells = first_cells(matrix, LAYOUT, row, group, COUNT, GROUPS, LANE_ROWS, STEP, HELD)
    if split == 0:
        prefetch_the_rest(cells, matrix, LAYOUT, tile * TILE_ROWS, TILE_ROWS, ROWS, COUNT, GROUPS, STEP, OVERLAP)
    first, count = token_tile(tokens)
    await_inputs(OVERLAP)
    column = (tile * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    token, scale = (first + tl.arange(0, TILE_TOKENS))[None, :], 1.0
    if scales is not None:
        scale = tl.load(scales + token, token < first + count)
        x += first * ((GROUPS + 3) // 4 * 128)
    else:
        x += first * (32 * GROUPS)
    sums = row_sums(
        cells, matrix, codebook, DECODE, LAYOUT, PTX, row, group, x, count, split * COUNT, COUNT,
        GROUPS, LANES, LANE_ROWS, TILE_TOKENS, STEP,
    )  # fmt: skip
    tl.store(
        out + (token * SPLITS + split) * OUT_STRIDE + column, sums * scale, (column < ROWS) & (token < first + count)
    )


@triton.jit(do_not_specialize=["tokens"])
def _stacked_kernel(
    a: tl.tensor, a_codebook: tl.tensor, A_DECODE: tl.constexpr, A_LAYOUT: tl.constexpr, A_ROWS: tl.constexpr,
    b: tl.tensor, b_codebook: tl.tensor, B_DECODE: tl.constexpr, B_LAYOUT: tl.constexpr, B_ROWS: tl.constexpr,
    c: tl.tensor, c_codebook: tl.tensor, C_DECODE: tl.constexpr, C_LAYOUT: tl.constexpr, C_ROWS: tl.constexpr,
    PTX: tl.constexpr,
    x: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    GROUPS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    SPLITS: tl.constexpr,
    LANES: tl.constexpr,
    LANE_ROWS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    HELD: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:  # fmt: skip
    """The last matrices start first: they tend to be small and in floats, which take longest.

    A tile's programs for several tiles of tokens start together, so all but one find the weights in the cache.
    """
    A_TILES: tl.constexpr = (A_ROWS + TILE_ROWS - 1) // TILE_ROWS
    B_TILES: tl.constexpr = (B_ROWS + TILE_ROWS - 1) // TILE_ROWS
    tile = tl.num_programs(1) - 1 - tl.program_id(1)
    if B_ROWS == 0 or tile < A_TILES:
        fill_tile(
            a, a_codebook, A_DECODE, A_LAYOUT, A_ROWS, PTX, x, scales, out, tokens, tile,
            GROUPS, OUT_STRIDE, SPLITS, LANES, LANE_ROWS, TILE_TOKENS, TILE_ROWS, STEP, HELD, OVERLAP,
        )  # fmt: skip
    elif C_ROWS == 0 or tile < A_TILES + B_TILES:
        fill_tile(
            b, b_codebook, B_DECODE, B_LAYOUT, B_ROWS, PTX, x, scales, out + A_ROWS, tokens, tile - A_TILES,
            GROUPS, OUT_STRIDE, SPLITS, LANES, LANE_ROWS, TILE_TOKENS, TILE_ROWS, STEP, HELD, OVERLAP,
        )  # fmt: skip
    else:
        fill_tile(
            c, c_codebook, C_DECODE, C_LAYOUT, C_ROWS, PTX, x, scales, out + A_ROWS + B_ROWS, tokens,
            tile - A_TILES - B_TILES, GROUPS, OUT_STRIDE, SPLITS, LANES, LANE_ROWS, TILE_TOKENS, TILE_ROWS, STEP, HELD,
            OVERLAP,
        )  # fmt: skip


def multiply_rows(
    x: Activations | CastRows, parts: Sequence[Matrices], out: torch.Tensor, tile: Tile, splits: int = 1
) -> None:
    """Multiply into the first columns of `out`. The reference is `matmul.linear_reference`.

    With `splits`, `out` has so many rows for each token, which get the terms of as many ranges of columns.
    """
    values, scales = fragments_of(x)[:2] if tile.takes_fragments else (x.values, None)
    operands, device = [value for part in parts for value in (*operand(part, False), part.rows)], out.device
    operands += [*operand(parts[0], False), 0] * (MOST_PARTS - len(parts))
    options, tiles = dense_options(tile, device), sum(ceil_div(part.rows, tile.rows) for part in parts)
    launch(
        _stacked_kernel, (ceil_div(len(values), options["TILE_TOKENS"]), tiles, splits),
        *operands, uses_ptx(device), values, scales, out, len(values), parts[0].groups,
        out.stride(0), splits, **options,
    )  # fmt: skip


def stacked_tile(parts: Sequence[Matrices], exact: bool) -> Tile:
    rows, has_float32 = sum(part.rows for part in parts), any(part.kind.name == "F32" for part in parts)
    return decode_dense_tile(parts[0].table.device, rows, parts[0].groups, exact, has_float32)


def project_stacked(x: Activations | CastRows, parts: Sequence[Matrices], out: torch.Tensor, exact: bool) -> None:
    note_call(project_stacked, x, parts, out, exact)
    multiply_rows(x, parts, out, stacked_tile(parts, exact))
