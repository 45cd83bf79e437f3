"""The experts' matmuls in a decode step. A program takes the routes that share an expert, and decodes it once for all.

As for dense matrices, one form takes the matrix unit and the other does not.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..formats.decoders import WITH_OFFSETS
from ..formats.intrinsics import await_inputs, dot_fragments
from ..formats.planes import load_cells, prefetch_rows
from ..matrices import Matrices
from ..scaled import Results
from ..tiles import Tile, ceil_div, matvec_options
from .cast import SMALLEST_SCALE, Activations, cast_rows
from .fragments import (
    as_weights,
    fragment_cells,
    fragment_lanes,
    fragment_place,
    fragment_totals,
    fragments_of,
    load_fragments,
    no_fragment_sums,
)
from .lanes import add_products, deal, lane_totals, no_sums
from .launching import launch
from .operands import locate, operand, uses_ptx
from .routing import SharedRoutes, member_of


@triton.jit
def _find_expert(ids: tl.tensor, first: tl.tensor, second: tl.tensor, EXPERTS: tl.constexpr) -> tl.tuple:
    """Return the addresses of the program's matrices, and whether the CPU or the peer computes them instead."""
    asked = tl.load(ids + tl.program_id(1))
    expert = tl.minimum(tl.maximum(asked, 0), EXPERTS - 1)  # the weighted sum turns any other id into NaN
    first_matrix = locate(first, expert, True)
    return first_matrix, locate(second, expert, True), (first_matrix.to(tl.int64) == 0) | (asked < 0)


@triton.jit(do_not_specialize=["is_shared"])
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
    members: tl.tensor,
    is_shared: tl.tensor,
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
    LAYERS: tl.constexpr = TILE_ROWS * STEP // LANES
    WHOLE: tl.constexpr = GROUPS % STEP == 0
    await_inputs(OVERLAP, True)
    x_rows: tl.tuple = ()
    tokens = 0
    for slot in tl.static_range(TILE_TOKENS):
        member = member_of(members, is_shared, slot)
        x_rows, tokens = x_rows + (member // FAN_OUT,), tokens + (member >= 0).to(tl.int32)
    first_matrix, second_matrix, is_elsewhere = _find_expert(ids, first, second, EXPERTS)
    if tokens == 0:
        return
    route = member_of(members, is_shared, tl.arange(0, TILE_TOKENS))[None, :]
    column = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    target, live = out + route * OUT_STRIDE + column, (route >= 0) & (column < ROWS)
    if is_elsewhere:
        tl.store(target, 0.0, live)
        return
    scale = 1.0
    if x.dtype.element_ty == tl.float16:
        scale = tl.load(x_scales + route // FAN_OUT, route >= 0)

    line, group = deal(tl.arange(0, LAYERS * LANES // LANE_ROWS), STEP, LANE_ROWS)
    row = tl.program_id(0) * TILE_ROWS + line
    if ROWS % TILE_ROWS != 0:
        row = tl.minimum(row, ROWS - 1)
    first_sums, second_sums = no_sums(LAYERS, LANES, TILE_TOKENS), no_sums(LAYERS, LANES, TILE_TOKENS)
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
        if AHEAD == 0:
            first_record, first_head = first_next
        decoded = FIRST_DECODE(first_record, first_head, first_codebook, PTX)
        first_sums = add_products(first_sums, decoded, x, totals, x_rows, tokens, lane_group, GROUPS, WHOLE, PTX)
        first_record, first_head = first_next
        if GATED:
            if AHEAD == 0:
                second_record, second_head = second_next
            other = SECOND_DECODE(second_record, second_head, second_codebook, PTX)
            second_sums = add_products(second_sums, other, x, totals, x_rows, tokens, lane_group, GROUPS, WHOLE, PTX)
            second_record, second_head = second_next

    result = lane_totals(first_sums, STEP, LANE_ROWS) * scale
    if GATED:
        result *= tl.sigmoid(result) * (lane_totals(second_sums, STEP, LANE_ROWS) * scale)
    tl.store(target, result, live)


@triton.jit
def _largest_scale(scales: tl.tensor, route: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Return the largest of COUNT scales for each lane's route. The four lanes of a route share the search."""
    LANES: tl.constexpr = route.shape[0]
    place, largest = tl.arange(0, LANES) % 4, tl.zeros((LANES,), tl.float32)
    for first in tl.static_range(0, COUNT, 4):
        largest = tl.maximum(largest, tl.load(scales + route * COUNT + tl.minimum(first + place, COUNT - 1)))
    quads = tl.max(tl.reshape(largest, (LANES // 4, 4)), 1)
    return tl.reshape(tl.broadcast_to(quads[:, None], (LANES // 4, 4)), (LANES,))


@triton.jit(do_not_specialize=["is_shared"])
def _fragments_kernel(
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
    ids: tl.tensor,
    members: tl.tensor,
    is_shared: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    FAN_OUT: tl.constexpr,
    GATED: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """Gate and up store fragments, with a power of two as the scale of every 16. Down gives each row one scale.

    Gate and up hold down back until the routes are settled, so it finds its expert and prefetches it before it waits.
    """
    LANES: tl.constexpr = TILE_ROWS * STEP // 2
    await_inputs(OVERLAP and GATED, True)
    is_idle = member_of(members, is_shared, 0) < 0
    token, lane_group = fragment_lanes(LANES, STEP)
    own = member_of(members, is_shared, token)
    route = member_of(members, is_shared, tl.arange(0, TILE_TOKENS))[None, :]
    first_matrix, second_matrix, is_elsewhere = _find_expert(ids, first, second, EXPERTS)
    if not (is_idle | is_elsewhere):
        prefetch_rows(first_matrix, tl.program_id(0) * TILE_ROWS, TILE_ROWS, ROWS, GROUPS, FIRST_LAYOUT, OVERLAP)
        if GATED:
            prefetch_rows(second_matrix, tl.program_id(0) * TILE_ROWS, TILE_ROWS, ROWS, GROUPS, SECOND_LAYOUT, OVERLAP)
    await_inputs(OVERLAP and not GATED)
    if is_idle:
        return
    column = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    if is_elsewhere:
        if not GATED:
            tl.store(out + route * OUT_STRIDE + column, 0.0, (route >= 0) & (column < ROWS))
        return

    line, group = fragment_cells(TILE_ROWS, STEP)
    row = tl.program_id(0) * TILE_ROWS + line
    if ROWS % TILE_ROWS != 0:
        row = tl.minimum(row, ROWS - 1)
    ahead = tl.minimum(group, GROUPS - 1)
    first_record, first_head = load_cells(first_matrix, row, ahead, GROUPS, FIRST_LAYOUT)
    second_record, second_head = load_cells(second_matrix, row, ahead, GROUPS, SECOND_LAYOUT)
    own = tl.where(own < 0, tl.program_id(1), own)
    if GATED:
        scale = tl.load(x_scales + route // FAN_OUT, route >= 0, other=0.0)
    else:
        largest = _largest_scale(x_scales, own, 2 * GROUPS)
        scale = tl.trans(tl.max(tl.reshape(largest, (LANES // 32, 8, 4)), 2))
        scale, inverse = tl.max(scale, 1)[None, :], 1.0 / largest
    first_sums, second_sums = no_fragment_sums(LANES), no_fragment_sums(LANES)
    for start in range(0, GROUPS, STEP):
        ahead = tl.minimum(tl.minimum(start + STEP, (GROUPS - 1) // STEP * STEP) + group, GROUPS - 1)
        inputs = load_fragments(x, own // FAN_OUT, lane_group, start, GROUPS, GROUPS % STEP == 0)
        first_next = load_cells(first_matrix, row, ahead, GROUPS, FIRST_LAYOUT)
        if GATED:
            second_next = load_cells(second_matrix, row, ahead, GROUPS, SECOND_LAYOUT)
        else:
            scales = x_scales + 2 * (own * GROUPS + tl.minimum(start + lane_group, GROUPS - 1))
            low = (tl.load(scales) * inverse).to(tl.float16)[:, None]
            high = (tl.load(scales + 1) * inverse).to(tl.float16)[:, None]
            inputs = inputs[0] * low, inputs[1] * low, inputs[2] * high, inputs[3] * high
        weights = as_weights(FIRST_DECODE(first_record, first_head, first_codebook, PTX))
        first_sums = dot_fragments(weights, inputs, first_sums, PTX)
        first_record, first_head = first_next
        if GATED:
            weights = as_weights(SECOND_DECODE(second_record, second_head, second_codebook, PTX))
            second_sums = dot_fragments(weights, inputs, second_sums, PTX)
            second_record, second_head = second_next

    if GATED:
        gate, up = tl.split(fragment_totals(first_sums, second_sums, STEP) * scale[:, :, None])
        hidden = tl.reshape(tl.where(column < ROWS, gate * tl.sigmoid(gate) * up, 0.0), (TILE_ROWS // 16, 16, 8))
        peak = tl.maximum(tl.max(tl.abs(hidden), 1), SMALLEST_SCALE)
        peak = (peak.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        SPANS: tl.constexpr = (ROWS + 31) // 32 * 2
        span = (tl.program_id(0) * (TILE_ROWS // 16) + tl.arange(0, TILE_ROWS // 16))[:, None]
        tl.store(out_scales + route * SPANS + span, peak, (route >= 0) & (span < SPANS))
        values = tl.reshape(hidden * (1.0 / peak)[:, None, :], (TILE_ROWS, 8)).to(tl.float16)
        tl.store(out + route * OUT_STRIDE + fragment_place(column), values, (route >= 0) & (column < 16 * SPANS))
    else:
        result = tl.split(fragment_totals(first_sums, first_sums, STEP))[0] * scale
        tl.store(out + route * OUT_STRIDE + column, result, (route >= 0) & (column < ROWS))


def matvec(
    x: torch.Tensor | Results,
    weights: Matrices,
    out: Results,
    tile: Tile,
    exact: bool,
    routes: SharedRoutes,
    up: Matrices | None,
) -> None:
    """Fill `out` [routes, rows]. Consecutive routes share a row of `x` when it has fewer.

    With `up`, the result is silu(weights @ x) * (up @ x). On the matrix unit, down's `x` must be such a result.
    """
    second, device, count = up or weights, weights.table.device, len(out.values)
    matrices = *operand(weights, True), *operand(second, True), uses_ptx(device)
    sizes = weights.rows, weights.groups, out.values.stride(0), len(weights.table)
    if tile.takes_fragments:
        values, scales, _ = x if isinstance(x, Results) else fragments_of(Activations(x))
        rows = 32 * ceil_div(weights.rows, 32) if up else weights.rows  # down reads whole groups
        launch(
            _fragments_kernel, (ceil_div(rows, tile.rows), count),
            *matrices, values, scales, *routes.operands, out.values, out.scales, *sizes, count // len(values),
            up is not None, **matvec_options(tile, device),
        )  # fmt: skip
        return
    values, scales, totals = x.values if isinstance(x, Results) else x, None, None
    if not (exact or weights.kind.is_float or second.kind.is_float):  # codes are small, so float16 sums are safe
        if weights.kind.name in WITH_OFFSETS or second.kind.name in WITH_OFFSETS:
            totals = values.new_empty(len(values), 2 * weights.groups)
        values, scales, _ = cast_rows(Activations(values), torch.float16, totals=totals)
    launch(
        _matvec_kernel, (ceil_div(weights.rows, tile.rows), count),
        *matrices, values, scales, totals, *routes.operands, out.values, *sizes, count // len(values), up is not None,
        **matvec_options(tile, device),
    )  # fmt: skip
