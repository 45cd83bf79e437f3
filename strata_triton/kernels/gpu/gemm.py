"""The grouped GEMM, which decodes each weight tile in registers and multiplies it on the matrix unit."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..formats.planes import load_cells
from ..matrices import Matrices
from .dequantize import scaled
from .matvec import locate
from .narrow import narrow
from .operands import operand
from .routing import SortedRoutes
from .tiles import GemmTile, ceil_div

# Times 8, every weight of a type with float16 scales is a whole multiple of that scale, and so
# loses nothing among float16's subnormals. The price is a limit of 8,188 on a weight's size.
GAIN = tl.constexpr(8.0)


@triton.jit
def _as_operand(decoded: tl.tuple, ROWS: tl.constexpr, STEP: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    """[ROWS, 32 * STEP] weights, with the pairs of the STEP groups interleaved as `narrow` does.

    In that order a thread's own cell is the fragment that the matrix unit wants from it.
    """
    weights = tl.reshape(scaled(decoded, GAIN, KIND), (2, ROWS // 16, 8, STEP, 16, 2))
    return tl.reshape(tl.permute(weights, (1, 0, 2, 4, 3, 5)), (ROWS, 32 * STEP))


@triton.jit(do_not_specialize=["tokens"])
def _gemm_kernel(
    first: tl.tensor,
    first_codebook: tl.tensor,
    FIRST_DECODE: tl.constexpr,
    FIRST_LAYOUT: tl.constexpr,
    second: tl.tensor,
    second_codebook: tl.tensor,
    SECOND_DECODE: tl.constexpr,
    SECOND_LAYOUT: tl.constexpr,
    x: tl.tensor,
    x_scales: tl.tensor,
    order: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    ROUTED: tl.constexpr,
    FAN_OUT: tl.constexpr,
    GATED: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    KIND: tl.constexpr = x.dtype.element_ty
    ROW_TILES: tl.constexpr = (ROWS + TILE_ROWS - 1) // TILE_ROWS
    WIDTH: tl.constexpr = (GROUPS + STEP - 1) // STEP * STEP * 32
    token_tile = tl.program_id(0) // ROW_TILES
    first_row = tl.program_id(0) % ROW_TILES * TILE_ROWS
    if ROUTED:
        expert = tl.load(spans + 3 * token_tile)
        begin = tl.load(spans + 3 * token_tile + 1)
        end = tl.load(spans + 3 * token_tile + 2)
    else:
        expert, begin, end = 0, token_tile * TILE_TOKENS, tokens
    if begin >= end:
        return
    place = begin + tl.arange(0, TILE_TOKENS)
    route = tl.minimum(place, end - 1)
    if ROUTED:
        route = tl.load(order + route)
    first_matrix = locate(first, expert, ROUTED)
    second_matrix = locate(second, expert, ROUTED)
    inputs = x + (route // FAN_OUT).to(tl.int64)[None, :] * WIDTH + tl.arange(0, 32 * STEP)[:, None]

    cell = tl.arange(0, TILE_ROWS * STEP)
    line = cell // STEP
    row = first_row + line % (TILE_ROWS // 2) // 8 * 16 + line // (TILE_ROWS // 2) * 8 + line % 8
    if ROWS % TILE_ROWS != 0:
        row = tl.minimum(row, ROWS - 1)
    first_sums = tl.zeros((TILE_ROWS, TILE_TOKENS), tl.float32)
    second_sums = tl.zeros((TILE_ROWS, TILE_TOKENS), tl.float32)
    for start in tl.range(0, GROUPS, STEP, num_stages=1):
        group = start + cell % STEP
        if GROUPS % STEP != 0:
            group = tl.minimum(group, GROUPS - 1)  # it meets the zeros that `narrow` pads with
        record, head = load_cells(first_matrix, row, group, GROUPS, FIRST_LAYOUT)
        if GATED:
            second_record, second_head = load_cells(second_matrix, row, group, GROUPS, SECOND_LAYOUT)
        activations = tl.load(inputs + start * 32)
        weights = _as_operand(FIRST_DECODE(record, head, first_codebook), TILE_ROWS, STEP, KIND)
        first_sums = tl.dot(weights, activations, first_sums, input_precision="ieee")
        if GATED:
            weights = _as_operand(SECOND_DECODE(second_record, second_head, second_codebook), TILE_ROWS, STEP, KIND)
            second_sums = tl.dot(weights, activations, second_sums, input_precision="ieee")

    scale = tl.load(x_scales + route // FAN_OUT)[None, :] / GAIN
    result = first_sums * scale
    if GATED:
        result = result * tl.sigmoid(result) * (second_sums * scale)
    column = first_row + tl.arange(0, TILE_ROWS)
    target = out + route.to(tl.int64)[None, :] * OUT_STRIDE + column[:, None]
    tl.store(target, result, (place < end)[None, :] & (column < ROWS)[:, None])


def gemm(
    x: torch.Tensor,
    weights: Matrices,
    out: torch.Tensor,
    tile: GemmTile,
    exact: bool,
    routes: SortedRoutes | None = None,
    up: Matrices | None = None,
) -> None:
    """The products of `matvec`, for many tokens. `routes` must be cut for `tile.tokens`."""
    narrowed, scales = narrow(x, tile.groups, torch.float32 if exact else torch.float16)
    routed = routes is not None
    order, spans = routes or (None, None)
    token_tiles = ceil_div(len(x), tile.tokens) if spans is None else len(spans)
    _gemm_kernel[(token_tiles * ceil_div(weights.rows, tile.rows),)](
        *operand(weights, routed), *operand(up or weights, routed), narrowed, scales, order, spans, out, len(x),
        weights.rows, weights.groups, out.stride(0), routed, len(out) // len(x), up is not None,
        tile.tokens, tile.rows, tile.groups, num_warps=tile.warps,
    )  # fmt: skip
