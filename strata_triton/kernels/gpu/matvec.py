"""Products for few tokens: no `tl.dot`, threads split the row, and all sums are float32."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..formats.planes import load_cells
from ..matrices import Matrices
from .operands import operand
from .tiles import ceil_div, matvec_tile


@triton.jit
def locate(weights: tl.tensor, expert: tl.tensor, ROUTED: tl.constexpr) -> tl.tensor:
    """An expert's address from the table, or the dense matrix itself."""
    if ROUTED:
        matrix = tl.load(weights + expert).to(tl.pointer_type(tl.uint8))
    else:
        matrix = weights
    return matrix


@triton.jit
def _load_groups(x: tl.tensor, group: tl.tensor, GROUPS: tl.constexpr, WHOLE: tl.constexpr) -> tl.tensor:
    """[cells, 32] activations, in loads of four: wider ones would spread a cell over several threads."""
    start = x + group[:, None] * 32 + tl.arange(0, 4)[None, :]
    quads: tl.tuple = ()
    for i in tl.static_range(8):
        if WHOLE:
            quads = quads + (tl.load(start + 4 * i),)
        else:
            quads = quads + (tl.load(start + 4 * i, (group < GROUPS)[:, None], other=0.0),)
    even = tl.join(tl.join(quads[0], quads[4]), tl.join(quads[2], quads[6]))
    odd = tl.join(tl.join(quads[1], quads[5]), tl.join(quads[3], quads[7]))
    together = tl.reshape(tl.join(even, odd), (group.shape[0], 4, 8))
    return tl.reshape(tl.permute(together, (0, 2, 1)), (group.shape[0], 32))


@triton.jit
def _dot_cells(decoded: tl.tuple, x: tl.tensor) -> tl.tensor:
    """[strips, lanes] sums. Every strip of the tile meets the same [lanes, 32] activations."""
    LANES: tl.constexpr = x.shape[0]
    STRIPS: tl.constexpr = decoded[1].shape[0] // LANES
    PARTS: tl.constexpr = decoded[1].shape[1]
    inputs = tl.reshape(x, (1, LANES, PARTS, 32 // PARTS))
    codes = tl.reshape(decoded[0], (STRIPS, LANES, PARTS, 32 // PARTS)).to(tl.float32)
    sums = tl.sum(codes * inputs, 3) * tl.reshape(decoded[1], (STRIPS, LANES, PARTS))
    if len(decoded) == 3:
        sums += tl.sum(inputs, 3) * tl.reshape(decoded[2], (STRIPS, LANES, PARTS))
    return tl.sum(sums, 2)


@triton.jit
def _matvec_kernel(
    first: tl.tensor,
    first_codebook: tl.tensor,
    FIRST_DECODE: tl.constexpr,
    FIRST_LAYOUT: tl.constexpr,
    second: tl.tensor,
    second_codebook: tl.tensor,
    SECOND_DECODE: tl.constexpr,
    SECOND_LAYOUT: tl.constexpr,
    x: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    FAN_OUT: tl.constexpr,
    GATED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    LANES: tl.constexpr = 8 * STEP
    STRIPS: tl.constexpr = TILE_ROWS // 8
    route = tl.program_id(1)
    expert = 0
    if EXPERTS > 0:  # `combine` turns the result of an id out of range into NaN
        expert = tl.minimum(tl.maximum(tl.load(ids + route), 0), EXPERTS - 1)
    first_matrix = locate(first, expert, EXPERTS > 0)
    second_matrix = locate(second, expert, EXPERTS > 0)
    x += route // FAN_OUT * (GROUPS * 32)

    cell = tl.arange(0, STRIPS * LANES)
    row = tl.program_id(0) * TILE_ROWS + cell // LANES * 8 + cell % 8
    if ROWS % TILE_ROWS != 0:
        row = tl.minimum(row, ROWS - 1)
    first_sums = tl.zeros((STRIPS, LANES), tl.float32)
    second_sums = tl.zeros((STRIPS, LANES), tl.float32)
    for start in tl.range(0, GROUPS, STEP, num_stages=1):
        group = start + cell % LANES // 8
        if GROUPS % STEP != 0:
            group = tl.minimum(group, GROUPS - 1)
        record, head = load_cells(first_matrix, row, group, GROUPS, FIRST_LAYOUT)
        if GATED:
            second_record, second_head = load_cells(second_matrix, row, group, GROUPS, SECOND_LAYOUT)
        inputs = _load_groups(x, start + tl.arange(0, LANES) // 8, GROUPS, GROUPS % STEP == 0)
        first_sums += _dot_cells(FIRST_DECODE(record, head, first_codebook), inputs)
        if GATED:
            second_sums += _dot_cells(SECOND_DECODE(second_record, second_head, second_codebook), inputs)

    if GATED:
        gate, up = tl.split(tl.sum(tl.reshape(tl.join(first_sums, second_sums), (STRIPS, STEP, 8, 2)), 1))
        result = gate * tl.sigmoid(gate) * up
    else:
        result = tl.sum(tl.reshape(first_sums, (STRIPS, STEP, 8)), 1)
    column = tl.program_id(0) * TILE_ROWS + tl.arange(0, STRIPS)[:, None] * 8 + tl.arange(0, 8)[None, :]
    tl.store(out + route * OUT_STRIDE + column, result, column < ROWS)


def matvec(
    x: torch.Tensor, weights: Matrices, out: torch.Tensor, ids: torch.Tensor | None = None, up: Matrices | None = None
) -> None:
    """Fill `out` [routes, rows]. Consecutive routes share a row of `x` when it has fewer.

    `ids` names each route's expert. With `up`, the result is silu(weights @ x) * (up @ x).
    """
    routed, gated = ids is not None, up is not None
    tile = matvec_tile(x.device, weights.rows, weights.groups, routed)
    _matvec_kernel[ceil_div(weights.rows, tile.rows), len(out)](
        *operand(weights, routed), *operand(up or weights, routed), x, ids, out,
        weights.rows, weights.groups, out.stride(0), len(weights.table) if routed else 0, len(out) // len(x), gated,
        tile.rows, tile.groups, num_warps=tile.warps,
    )  # fmt: skip
