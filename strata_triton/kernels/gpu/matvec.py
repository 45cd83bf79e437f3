"""The experts' matmuls for few tokens: no `tl.dot`, and threads split the row."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..formats.decoders import WITH_OFFSETS
from ..formats.intrinsics import await_inputs, dot_pairs
from ..formats.planes import load_cells
from ..formats.unpack import shifted
from ..matrices import Matrices
from ..tiles import Tile, ceil_div, matvec_options
from .cast import Activations, cast_rows
from .launching import launch
from .operands import locate, operand, uses_ptx


@triton.jit
def load_groups(x: tl.tensor, group: tl.tensor, GROUPS: tl.constexpr, WHOLE: tl.constexpr) -> tl.tensor:
    """[cells, 32] activations, in loads of 16 bytes: wider ones would spread a cell over several threads."""
    RUN: tl.constexpr = 8 if x.dtype.element_ty == tl.float16 else 4
    start = x + group[:, None] * 32 + tl.arange(0, RUN)[None, :]
    runs: tl.tuple = ()
    for i in tl.static_range(32 // RUN):
        if WHOLE:
            runs = runs + (tl.load(start + RUN * i),)
        else:
            runs = runs + (tl.load(start + RUN * i, (group < GROUPS)[:, None], other=0.0),)
    if RUN == 8:
        together = tl.join(tl.join(runs[0], runs[2]), tl.join(runs[1], runs[3]))
    else:
        even = tl.join(tl.join(runs[0], runs[4]), tl.join(runs[2], runs[6]))
        together = tl.join(even, tl.join(tl.join(runs[1], runs[5]), tl.join(runs[3], runs[7])))
    together = tl.reshape(together, (group.shape[0], RUN, 32 // RUN))
    return tl.reshape(tl.permute(together, (0, 2, 1)), (group.shape[0], 32))


@triton.jit
def deal(index: tl.tensor, STEP: tl.constexpr, LANE_ROWS: tl.constexpr) -> tl.tuple:
    """The row in a tile, and the group in a step, of each of its cells or of each run of LANE_ROWS cells."""
    ACROSS: tl.constexpr = 8 // LANE_ROWS
    return index // (ACROSS * STEP) * 8 + index % ACROSS * LANE_ROWS, index // ACROSS % STEP


@triton.jit
def sum_groups(sums: tl.tensor, STEP: tl.constexpr, LANE_ROWS: tl.constexpr) -> tl.tensor:
    """The [layers, lanes, matrices] sums of cells that `deal` has dealt, as [strips, 8, matrices] sums of rows."""
    STRIPS: tl.constexpr = sums.shape[0] * sums.shape[1] // (8 * STEP)
    MATRICES: tl.constexpr = sums.shape[2]
    if LANE_ROWS == 1:
        rows = tl.sum(tl.reshape(sums, (STRIPS, STEP, 8, MATRICES)), 1)
    else:
        layers = tl.sum(tl.reshape(sums, (LANE_ROWS, STRIPS, STEP, 8 // LANE_ROWS, MATRICES)), 2)
        rows = tl.reshape(tl.permute(layers, (1, 2, 0, 3)), (STRIPS, 8, MATRICES))
    return rows


@triton.jit
def dot_cells(
    decoded: tl.tuple, x: tl.tensor, totals: tl.tensor, group: tl.tensor, GROUPS: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """[layers, lanes] sums. Every layer of the tile meets the same [lanes, 32] activations."""
    LANES: tl.constexpr = x.shape[0]
    LAYERS: tl.constexpr = decoded[1].shape[0] // LANES
    PARTS: tl.constexpr = decoded[1].shape[1]
    if PTX and len(decoded) == 3:  # noqa: SIM102
        if decoded[2].shape[1] == 1:  # ptxas 12.9 crashes for sm_86 on LLVM's form of a sum of 32 float16
            decoded = (shifted(decoded), decoded[1])
    inputs = tl.reshape(x, (1, LANES, PARTS, 16 // PARTS, 2))
    codes = tl.reshape(decoded[0], (LAYERS, LANES, PARTS, 16 // PARTS, 2)).to(x.dtype)
    sums = tl.sum(dot_pairs(codes, inputs, PTX).to(tl.float32), 3)
    if len(decoded) == 3:  # a lane's cells share the sums of its activations, so this costs less than shifting codes
        SHIFTS: tl.constexpr = decoded[2].shape[1]
        runs = tl.sum(tl.reshape(x, (1, LANES, PARTS, SHIFTS // PARTS, 32 // SHIFTS)), 4)
        sums += tl.sum(tl.reshape(decoded[2], (LAYERS, LANES, PARTS, SHIFTS // PARTS)) * runs, 3)
    sums *= tl.reshape(decoded[1], (LAYERS, LANES, PARTS))
    if len(decoded) == 4:
        if x.dtype == tl.float16:  # an offset may be large, and would magnify the rounding of a float16 sum
            run = totals + 2 * group
            both = tl.join(tl.load(run, group < GROUPS, other=0.0), tl.load(run + 1, group < GROUPS, other=0.0))
            total = tl.sum(tl.reshape(both, (1, LANES, PARTS, 2 // PARTS)), 3)
        else:
            total = tl.sum(tl.sum(inputs, 4), 3)
        sums += total * tl.reshape(decoded[2] + decoded[3] * decoded[1], (LAYERS, LANES, PARTS))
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
    PTX: tl.constexpr,
    x: tl.tensor,
    x_scales: tl.tensor,
    totals: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    FAN_OUT: tl.constexpr,
    GATED: tl.constexpr,
    LANES: tl.constexpr,
    LANE_ROWS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """A lane is a thread. The tile's cells are dealt to the lanes in layers.

    Cells are loaded a step ahead, unless a lane has several LANE_ROWS, whose registers would not hold two steps.
    """
    tl.static_assert(TILE_TOKENS == 1)
    LAYERS: tl.constexpr = TILE_ROWS * STEP // LANES
    STRIPS: tl.constexpr = TILE_ROWS // 8
    await_inputs(OVERLAP)
    route = tl.program_id(1)
    asked = tl.load(ids + route)
    expert = tl.minimum(tl.maximum(asked, 0), EXPERTS - 1)  # `combine` turns any other id into NaN
    first_matrix, second_matrix = locate(first, expert, True), locate(second, expert, True)
    column = tl.program_id(0) * TILE_ROWS + tl.arange(0, STRIPS)[:, None] * 8 + tl.arange(0, 8)[None, :]
    if (first_matrix.to(tl.int64) == 0) | (asked < 0):  # the CPU or the peer computes this expert
        tl.store(out + route * OUT_STRIDE + column, 0.0, column < ROWS)
        return
    x += route // FAN_OUT * (GROUPS * 32)
    scale = 1.0
    if x.dtype.element_ty == tl.float16:
        scale = tl.load(x_scales + route // FAN_OUT)
    if totals is not None:
        totals += route // FAN_OUT * (GROUPS * 2)

    line, group = deal(tl.arange(0, LAYERS * LANES // LANE_ROWS), STEP, LANE_ROWS)
    row = tl.program_id(0) * TILE_ROWS + line
    if ROWS % TILE_ROWS != 0:
        row = tl.minimum(row, ROWS - 1)
    first_sums = tl.zeros((LAYERS, LANES), tl.float32)
    second_sums = tl.zeros((LAYERS, LANES), tl.float32)
    AHEAD: tl.constexpr = STEP if LANE_ROWS == 1 else 0
    ahead = tl.minimum(group, GROUPS - 1)
    first_record, first_head = load_cells(first_matrix, row, ahead, GROUPS, FIRST_LAYOUT, LANE_ROWS)
    second_record, second_head = load_cells(second_matrix, row, ahead, GROUPS, SECOND_LAYOUT, LANE_ROWS)
    for start in range(0, GROUPS, STEP):
        ahead = tl.minimum(start + AHEAD + group, GROUPS - 1)
        first_next = load_cells(first_matrix, row, ahead, GROUPS, FIRST_LAYOUT, LANE_ROWS)
        if GATED:
            second_next = load_cells(second_matrix, row, ahead, GROUPS, SECOND_LAYOUT, LANE_ROWS)
        lane_group = start + deal(tl.arange(0, LANES), STEP, LANE_ROWS)[1]
        inputs = load_groups(x, lane_group, GROUPS, GROUPS % STEP == 0)
        if AHEAD == 0:
            first_record, first_head = first_next
        decoded = FIRST_DECODE(first_record, first_head, first_codebook, PTX)
        first_sums += dot_cells(decoded, inputs, totals, lane_group, GROUPS, PTX)
        first_record, first_head = first_next
        if GATED:
            if AHEAD == 0:
                second_record, second_head = second_next
            second_decoded = SECOND_DECODE(second_record, second_head, second_codebook, PTX)
            second_sums += dot_cells(second_decoded, inputs, totals, lane_group, GROUPS, PTX)
            second_record, second_head = second_next

    if GATED:
        gate, up = tl.split(sum_groups(tl.join(first_sums, second_sums), STEP, LANE_ROWS) * scale)
        result = gate * tl.sigmoid(gate) * up
    else:
        result = tl.reshape(sum_groups(first_sums[:, :, None], STEP, LANE_ROWS), (STRIPS, 8)) * scale
    tl.store(out + route * OUT_STRIDE + column, result, column < ROWS)


def matvec(
    x: torch.Tensor,
    weights: Matrices,
    out: torch.Tensor,
    tile: Tile,
    exact: bool,
    ids: torch.Tensor,
    up: Matrices | None,
) -> None:
    """Fill `out` [routes, rows]. Consecutive routes share a row of `x` when it has fewer.

    `ids` names each route's expert. With `up`, the result is silu(weights @ x) * (up @ x).
    """
    second, scales, totals = up or weights, None, None
    if not (exact or weights.kind.is_float or second.kind.is_float):  # codes are small, so float16 sums are safe
        if weights.kind.name in WITH_OFFSETS or second.kind.name in WITH_OFFSETS:
            totals = x.new_empty(len(x), 2 * weights.groups)
        x, scales, _ = cast_rows(Activations(x), torch.float16, totals=totals)
    launch(
        _matvec_kernel, (ceil_div(weights.rows, tile.rows), len(out)),
        *operand(weights, True), *operand(second, True), uses_ptx(x.device), x, scales, totals, ids, out,
        weights.rows, weights.groups, out.stride(0), len(weights.table), len(out) // len(x),
        up is not None, **matvec_options(tile, x.device),
    )  # fmt: skip
