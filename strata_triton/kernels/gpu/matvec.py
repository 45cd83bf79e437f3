"""The experts' matmuls in a decode step. A program takes the routes that share an expert, and decodes it once for all.

As for dense matrices, one form takes the matrix unit and the other does not.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..formats.decoders import WITH_OFFSETS
from ..formats.intrinsics import await_inputs, dot_fragments, prefetch, to_shared_memory
from ..formats.planes import load_cells, prefetch_rows
from ..matrices import Matrices, padded_columns
from ..scaled import Results
from ..tiles import HELD_REGISTERS, Tile, ceil_div, matvec_options
from .activation import activated
from .cast import SMALLEST_SCALE, Activations, cast_rows
from .dequantize import scaled
from .fragments import (
    as_weights,
    fragment_cells,
    fragment_lanes,
    fragment_place,
    fragments_of,
    load_fragments,
    no_fragment_sums,
    sum_last,
    warp_terms,
)
from .lanes import add_tokens, deal, lane_totals, no_sums, without_shifts
from .launching import launch
from .operands import locate, operand, shared_codebook_bytes, uses_ptx
from .results import GAIN, epilogue_operands, load_bias, times_scale
from .routing import SharedRoutes, member_of
from .row_sums import cells_of, first_cells, prefetch_the_rest


@triton.jit
def _find_expert(ids: tl.tensor, first: tl.tensor, second: tl.tensor, EXPERTS: tl.constexpr) -> tl.tuple:
    """Return the program's expert, its matrices' addresses, and whether the CPU or the peer computes it instead."""
    asked = tl.load(ids + tl.program_id(1))
    expert = tl.minimum(tl.maximum(asked, 0), EXPERTS - 1)  # the weighted sum turns any other id into NaN
    first_matrix, second_matrix = locate(first, expert, True), locate(second, expert, True)
    # Both are tested, or the compiler would put off the second load until the first has arrived.
    is_absent = (first_matrix.to(tl.int64) == 0) | (second_matrix.to(tl.int64) == 0)
    return expert, first_matrix, second_matrix, is_absent | (asked < 0)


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
    first_scales: tl.tensor,
    first_biases: tl.tensor,
    second_scales: tl.tensor,
    second_biases: tl.tensor,
    FORM: tl.constexpr,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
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
    await_inputs(OVERLAP)
    x_rows = tl.zeros((), tl.int64)
    for slot in tl.static_range(TILE_TOKENS):
        x_rows |= ((member_of(members, is_shared, slot) + FAN_OUT) // FAN_OUT).to(tl.int64) << (16 * slot)
    expert, first_matrix, second_matrix, is_elsewhere = _find_expert(ids, first, second, EXPERTS)
    if x_rows == 0:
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
    first_sums, second_sums = no_sums(LAYERS, LANES), no_sums(LAYERS, LANES)
    AHEAD: tl.constexpr = STEP if LANE_ROWS == 1 else 0
    ahead = tl.minimum(group, GROUPS - 1)
    first_record, first_head = load_cells(first_matrix, row, ahead, GROUPS, FIRST_LAYOUT, LANE_ROWS)
    second_record, second_head = load_cells(second_matrix, row, ahead, GROUPS, SECOND_LAYOUT, LANE_ROWS)
    for start in range(0, GROUPS, STEP):
        ahead = tl.minimum(start + AHEAD + group, GROUPS - 1)
        first_next = load_cells(first_matrix, row, ahead, GROUPS, FIRST_LAYOUT, LANE_ROWS)
        if GATED and AHEAD > 0:
            second_next = load_cells(second_matrix, row, ahead, GROUPS, SECOND_LAYOUT, LANE_ROWS)
        lane_group = start + deal(tl.arange(0, LANES), STEP, LANE_ROWS)[1]
        if AHEAD == 0:
            first_record, first_head = first_next
        decoded = FIRST_DECODE(first_record, first_head, first_codebook, PTX)
        if GATED and LANE_ROWS > 1:
            decoded = without_shifts(decoded)
        first_sums = add_tokens(first_sums, decoded, x, totals, x_rows, lane_group, GROUPS, WHOLE, PTX)
        first_record, first_head = first_next
        if GATED:  # in a loop of its own, since the registers would not hold both matrices' weights
            if AHEAD == 0:
                second_next = load_cells(second_matrix, row, ahead, GROUPS, SECOND_LAYOUT, LANE_ROWS)
                second_record, second_head = second_next
            other = SECOND_DECODE(second_record, second_head, second_codebook, PTX)
            if LANE_ROWS > 1:
                other = without_shifts(other)
            second_sums = add_tokens(second_sums, other, x, totals, x_rows, lane_group, GROUPS, WHOLE, PTX)
            second_record, second_head = second_next

    result = lane_totals(first_sums, STEP, LANE_ROWS) * times_scale(scale, first_scales, expert)
    if first_biases is not None:
        result += load_bias(first_biases, expert, column, ROWS)
    if GATED:
        up = lane_totals(second_sums, STEP, LANE_ROWS) * times_scale(scale, second_scales, expert)
        if second_biases is not None:
            up += load_bias(second_biases, expert, column, ROWS)
        result = activated(result, up, FORM, GATE_CAP, UP_CAP)
    tl.store(target, result, live)


@triton.jit(do_not_specialize=["is_shared"])
def _gate_up_kernel(
    gate: tl.tensor,
    gate_codebook: tl.tensor,
    GATE_DECODE: tl.constexpr,
    GATE_LAYOUT: tl.constexpr,
    up: tl.tensor,
    up_codebook: tl.tensor,
    UP_DECODE: tl.constexpr,
    UP_LAYOUT: tl.constexpr,
    PTX: tl.constexpr,
    x: tl.tensor,
    x_scales: tl.tensor,
    ids: tl.tensor,
    members: tl.tensor,
    is_shared: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    gate_scales: tl.tensor,
    gate_biases: tl.tensor,
    up_scales: tl.tensor,
    up_biases: tl.tensor,
    FORM: tl.constexpr,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    FAN_OUT: tl.constexpr,
    CODEBOOK_BYTES: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """A warp's 16 rows are a strip of gate and the same strip of up.

    The results are stored as fragments, with a power of two as the scale of each strip.
    """
    STRIPS: tl.constexpr = TILE_ROWS // 16
    LANES: tl.constexpr = 8 * STRIPS * STEP
    if tl.program_id(0) + tl.program_id(1) == 0:  # the last step's reads have pushed the address tables out of L2
        prefetch(gate, tl.full((), 8 * EXPERTS, tl.int32), OVERLAP)
        prefetch(up, tl.full((), 8 * EXPERTS, tl.int32), OVERLAP)
    if CODEBOOK_BYTES > 0:
        gate_codebook = to_shared_memory(gate_codebook, CODEBOOK_BYTES)
        up_codebook = gate_codebook
    await_inputs(OVERLAP)
    slot, group = fragment_lanes(LANES, STEP)
    own, route = member_of(members, is_shared, slot), member_of(members, is_shared, tl.arange(0, TILE_TOKENS))[None, :]
    is_idle = member_of(members, is_shared, 0) < 0
    expert, gate_matrix, up_matrix, is_elsewhere = _find_expert(ids, gate, up, EXPERTS)
    if is_idle | is_elsewhere:
        return
    strip = tl.program_id(0) * STRIPS + tl.arange(0, LANES) // (8 * STEP)
    row = tl.minimum(strip, (ROWS - 1) // 8) * 8 + slot
    if ROWS % 8 != 0:
        row = tl.minimum(row, ROWS - 1)
    gate_record, gate_head = load_cells(gate_matrix, row, tl.minimum(group, GROUPS - 1), GROUPS, GATE_LAYOUT)
    up_record, up_head = load_cells(up_matrix, row, tl.minimum(group, GROUPS - 1), GROUPS, UP_LAYOUT)
    token, sums = tl.maximum(own, 0) // FAN_OUT, no_fragment_sums(LANES)
    scale = tl.load(x_scales + route // FAN_OUT, route >= 0, other=0.0) * (1 / GAIN)
    # The epilogue's constants are loaded here, so that the loop hides their latency.
    column = (tl.program_id(0) * (8 * STRIPS) + tl.arange(0, 8 * STRIPS))[:, None]
    gate_scale, up_scale = times_scale(scale, gate_scales, expert), times_scale(scale, up_scales, expert)
    if gate_biases is not None:
        gate_bias = load_bias(gate_biases, expert, column, ROWS)
    if up_biases is not None:
        up_bias = load_bias(up_biases, expert, column, ROWS)
    for start in range(0, GROUPS, STEP):
        ahead = tl.minimum(start + STEP + group, GROUPS - 1)
        gate_next = load_cells(gate_matrix, row, ahead, GROUPS, GATE_LAYOUT)
        up_next = load_cells(up_matrix, row, ahead, GROUPS, UP_LAYOUT)
        inputs = load_fragments(x, token, group, start, GROUPS, GROUPS % STEP == 0, own >= 0)
        gate_weights = scaled(GATE_DECODE(gate_record, gate_head, gate_codebook, PTX), GAIN, tl.float16)
        up_weights = scaled(UP_DECODE(up_record, up_head, up_codebook, PTX), GAIN, tl.float16)
        sums = dot_fragments(tl.permute(tl.join(gate_weights, up_weights), (2, 0, 1)), inputs, sums, PTX)
        gate_record, gate_head = gate_next
        up_record, up_head = up_next

    terms = tl.reshape(tl.permute(warp_terms(sums, STEP), (0, 2, 3, 1, 4)), (8 * STRIPS, 16, STEP // 4))
    gates, ups = tl.split(tl.reshape(sum_last(terms), (8 * STRIPS, 8, 2)))
    gates, ups = gates * gate_scale, ups * up_scale
    if gate_biases is not None:
        gates += gate_bias
    if up_biases is not None:
        ups += up_bias
    hidden = tl.reshape(tl.where(column < ROWS, activated(gates, ups, FORM, GATE_CAP, UP_CAP), 0.0), (STRIPS, 8, 8))
    peak = tl.maximum(tl.max(tl.abs(hidden), 1), SMALLEST_SCALE)
    peak = (peak.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    SPANS: tl.constexpr = (ROWS + 31) // 32 * 4
    span = (tl.program_id(0) * STRIPS + tl.arange(0, STRIPS))[:, None]
    tl.store(out_scales + route * SPANS + span, peak, (route >= 0) & (span < SPANS))
    values = tl.reshape(hidden * (1.0 / peak)[:, None, :], (8 * STRIPS, 8)).to(tl.float16)
    tl.store(out + route * OUT_STRIDE + fragment_place(column), values, (route >= 0) & (column < 8 * SPANS))


@triton.jit
def _scales_of(scales: tl.tensor, route: tl.tensor, group: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    """Load the scales of the four runs in each lane's group, as [lanes, 4]."""
    at = (route * GROUPS + tl.minimum(group, GROUPS - 1)) * 4
    return tl.load(scales + at[:, None] + tl.arange(0, 4)[None, :])


@triton.jit
def _rescaled(
    x: tl.tensor,
    scales: tl.tensor,
    inverse: tl.tensor,
    route: tl.tensor,
    group: tl.tensor,
    start: tl.tensor,
    GROUPS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    """Load each lane's fragments of one step, times their scales and the `inverse` of the route's largest."""
    inputs = load_fragments(x, route, group, start, GROUPS, GROUPS % STEP == 0)
    factors = (_scales_of(scales, route, start + group, GROUPS) * inverse).to(tl.float16)
    even, odd = tl.split(tl.reshape(factors, (route.shape[0], 1, 2, 2)))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    return inputs[0] * a, inputs[1] * b, inputs[2] * c, inputs[3] * d


@triton.jit(do_not_specialize=["is_shared", "is_arriving"])
def _down_kernel(
    down: tl.tensor,
    codebook: tl.tensor,
    DECODE: tl.constexpr,
    LAYOUT: tl.constexpr,
    PTX: tl.constexpr,
    x: tl.tensor,
    x_scales: tl.tensor,
    ids: tl.tensor,
    members: tl.tensor,
    is_shared: tl.tensor,
    is_arriving: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    HELD: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """It brings the strips of what `_gate_up_kernel` has stored to one scale, the largest.

    It starts only once that kernel has waited for the routes, so it may find its expert before it waits itself.
    It then loads the weights too, unless another stream is still writing some.
    """
    LANES: tl.constexpr = TILE_ROWS * STEP // 2
    slot, lane_group = fragment_lanes(LANES, STEP)
    own, route = member_of(members, is_shared, slot), member_of(members, is_shared, tl.arange(0, TILE_TOKENS))[None, :]
    is_idle = member_of(members, is_shared, 0) < 0
    expert, matrix, _, is_elsewhere = _find_expert(ids, down, down, EXPERTS)
    top = tl.program_id(0) * TILE_ROWS
    column = (top + tl.arange(0, TILE_ROWS))[:, None]
    target, live = out + route * OUT_STRIDE + column, (route >= 0) & (column < ROWS)
    if is_idle | is_elsewhere:
        await_inputs(OVERLAP)
        tl.store(target, 0.0, live)
        return

    line, group = fragment_cells(TILE_ROWS, STEP)
    row = top + line
    if ROWS % TILE_ROWS != 0:
        row = tl.minimum(row, ROWS - 1)
    if is_arriving != 0:
        prefetch_rows(matrix, top, TILE_ROWS, ROWS, GROUPS, LAYOUT, OVERLAP)
        await_inputs(OVERLAP)
    cells = first_cells(matrix, LAYOUT, row, group, GROUPS, GROUPS, 1, STEP, HELD)
    prefetch_the_rest(cells, matrix, LAYOUT, top, TILE_ROWS, ROWS, GROUPS, GROUPS, STEP, OVERLAP)
    await_inputs(OVERLAP)
    factor = times_scale(1 / GAIN, scales, expert)
    if biases is not None:
        bias = load_bias(biases, expert, column, ROWS)
    own, peaks = tl.where(own < 0, tl.program_id(1), own), tl.zeros((LANES, 4), tl.float32)
    for first in tl.static_range(0, GROUPS, 4):  # a route's four lanes share the search
        peaks = tl.maximum(peaks, _scales_of(x_scales, own, first + lane_group % 4, GROUPS))
    largest = tl.max(tl.reshape(tl.max(peaks, 1), (LANES // 4, 4)), 1)
    inverse = 1.0 / tl.reshape(tl.broadcast_to(largest[:, None], (LANES // 4, 4)), (LANES, 1))
    sums = no_fragment_sums(LANES)
    LOADED: tl.constexpr = len(cells) // (((LAYOUT & 255) + 3) // 4 + 1)
    record, head = cells_of(cells, 0, LAYOUT)
    if LOADED * STEP >= GROUPS:
        for step in tl.static_range(LOADED):
            record, head = cells_of(cells, step, LAYOUT)
            inputs = _rescaled(x, x_scales, inverse, own, lane_group, step * STEP, GROUPS, STEP)
            sums = dot_fragments(as_weights(DECODE(record, head, codebook, PTX)), inputs, sums, PTX)
    else:
        for start in range(0, GROUPS, STEP):
            ahead = load_cells(matrix, row, tl.minimum(start + STEP + group, GROUPS - 1), GROUPS, LAYOUT)
            inputs = _rescaled(x, x_scales, inverse, own, lane_group, start, GROUPS, STEP)
            sums = dot_fragments(as_weights(DECODE(record, head, codebook, PTX)), inputs, sums, PTX)
            record, head = ahead

    scale = tl.reshape(
        tl.permute(tl.reshape(largest, (TILE_ROWS // 16, STEP // 4, 8)), (0, 2, 1)),
        (TILE_ROWS // 16, 1, 1, 8, STEP // 4),
    )
    result = sum_last(tl.reshape(warp_terms(sums, STEP) * (scale * factor), (TILE_ROWS, 8, STEP // 4)))
    if biases is not None:
        result += bias
    tl.store(target, result, live)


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

    With `up`, the result is the activation of both products. On the matrix unit, down's `x` must be such a result.
    """
    second, device, count = up or weights, weights.table.device, len(out.values)
    matrices = *operand(weights, True), *operand(second, True), uses_ptx(device)
    sizes = weights.rows, weights.groups, out.values.stride(0), len(weights.table)
    epilogue = epilogue_operands(weights, up)
    if tile.takes_fragments and up:
        assert isinstance(x, torch.Tensor)
        launch(
            _gate_up_kernel, (ceil_div(padded_columns(weights.rows), tile.rows // 2), count),
            *matrices, *fragments_of(Activations(x))[:2], *routes.operands, out.values, out.scales, *epilogue, *sizes,
            count // len(x), shared_codebook_bytes(weights, up), **matvec_options(tile, device),
        )  # fmt: skip
        return
    if tile.takes_fragments:
        assert isinstance(x, Results)
        launch(
            _down_kernel, (ceil_div(weights.rows, tile.rows), count),
            *matrices[4:], x.values, x.scales, *routes.operands, int(routes.is_arriving), out.values, *epilogue[:2],
            *sizes, HELD_REGISTERS, **matvec_options(tile, device),
        )  # fmt: skip
        return
    values, scales, totals = x.values if isinstance(x, Results) else x, None, None
    if not (exact or weights.kind.is_float or second.kind.is_float):  # codes are small, so float16 sums are safe
        if weights.kind.name in WITH_OFFSETS or second.kind.name in WITH_OFFSETS:
            totals = values.new_empty(len(values), 2 * weights.groups)
        values, scales, _ = cast_rows(Activations(values), torch.float16, totals=totals)
    launch(
        _matvec_kernel, (ceil_div(weights.rows, tile.rows), count),
        *matrices, values, scales, totals, *routes.operands, out.values, *epilogue, *sizes, count // len(values),
        up is not None, **matvec_options(tile, device),
    )  # fmt: skip
