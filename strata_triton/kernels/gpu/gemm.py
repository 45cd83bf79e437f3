"""The fused grouped GEMM, which decodes each weight tile in registers and multiplies it on the matrix unit."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ... import device as devices
from ..formats.intrinsics import drain_matmuls, to_shared_memory
from ..formats.planes import load_cells
from ..matrices import Matrices
from ..scaled import CastRows, Results
from ..tiles import Tile, ceil_div, fragment_run, has_room_for_codebook, launch_options, triton_version
from .cast import Activations, cast_rows
from .dequantize import scaled
from .launching import launch
from .operands import locate, operand, shared_codebook_bytes, uses_ptx
from .results import GAIN, epilogue_operands, finish
from .routing import SortedRoutes

_HAS_UNSAFE_PIPELINES = triton_version() < (3, 9)  # the first Triton that was seen not to need `_must_drain`


@triton.jit
def _as_operand(
    decoded: tl.tuple, ROWS: tl.constexpr, STEP: tl.constexpr, RUN: tl.constexpr, KIND: tl.constexpr
) -> tl.tensor:
    """[ROWS, 32 * STEP] weights, with runs of the STEP groups interleaved as `cast_rows` does.

    In that order a thread's own cell is the fragment that the matrix unit wants from it.
    """
    weights = tl.reshape(scaled(decoded, GAIN, KIND), (2, ROWS // 16, 8, STEP, 32 // RUN, RUN))
    return tl.reshape(tl.permute(weights, (1, 0, 2, 4, 3, 5)), (ROWS, 32 * STEP))


@triton.jit
def _accumulate(weights: tl.tensor, activations: tl.tuple, sums: tl.tuple) -> tl.tuple:
    result: tl.tuple = ()
    for piece in tl.static_range(len(sums)):
        result = result + (tl.dot(weights, activations[piece], sums[piece], input_precision="ieee"),)
    return result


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
    PTX: tl.constexpr,
    x: tl.tensor,
    x_scales: tl.tensor,
    order: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    tokens: tl.tensor,
    first_scales: tl.tensor,
    first_biases: tl.tensor,
    second_scales: tl.tensor,
    second_biases: tl.tensor,
    FORM: tl.constexpr,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    ROUTED: tl.constexpr,
    FAN_OUT: tl.constexpr,
    GATED: tl.constexpr,
    RUN: tl.constexpr,
    SPLITS: tl.constexpr,
    CODEBOOK_BYTES: tl.constexpr,
    DRAINS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    KIND: tl.constexpr = x.dtype.element_ty
    ROW_TILES: tl.constexpr = (ROWS + TILE_ROWS - 1) // TILE_ROWS
    # Triton's shapes are powers of two, so a height of 96 is two pieces, 64 and 32, that share the decoded weights.
    PIECES: tl.constexpr = 1 + (TILE_TOKENS % 3 == 0)
    TALL: tl.constexpr = TILE_TOKENS * 2 // (PIECES + 1)
    token_tile, row_tile = tl.program_id(0) // ROW_TILES, tl.program_id(0) % ROW_TILES
    if ROUTED:
        expert = tl.load(spans + 3 * token_tile)
        begin = tl.load(spans + 3 * token_tile + 1)
        end = tl.load(spans + 3 * token_tile + 2)
    else:
        expert, begin, end = 0, token_tile * TILE_TOKENS, tokens
    if begin >= end:
        return
    first_matrix = locate(first, expert, ROUTED)
    if ROUTED:  # noqa: SIM102 - the first test is the compiler's
        if first_matrix.to(tl.int64) == 0:  # another pass has this expert
            return
    second_matrix = locate(second, expert, ROUTED)
    routes: tl.tuple = ()
    live: tl.tuple = ()
    first_sums: tl.tuple = ()
    for piece in tl.static_range(PIECES):
        place = begin + piece * TALL + tl.arange(0, TALL >> piece)
        live = live + (place < end,)
        if ROUTED:
            place = tl.load(order + place, live[piece], other=0)
        routes = routes + (place,)
        first_sums = first_sums + (tl.zeros((TILE_ROWS, TALL >> piece), tl.float32),)
    second_sums = first_sums

    cell = tl.arange(0, TILE_ROWS * STEP)
    line = cell // STEP
    row = row_tile * TILE_ROWS + line % (TILE_ROWS // 2) // 8 * 16 + line // (TILE_ROWS // 2) * 8 + line % 8
    if ROWS % TILE_ROWS != 0:
        row = tl.minimum(row, ROWS - 1)
    # Cells are loaded a step ahead, into registers. That leaves Triton's pipeliner the activations alone.
    # A group past the end meets the zeros that `cast_rows` pads with.
    skipped = 0
    if SPLITS > 1:
        skipped = tl.program_id(1) * (GROUPS // SPLITS)
        x += skipped * 32
        out += tl.program_id(1) * tokens * OUT_STRIDE
    group = tl.minimum(skipped + cell % STEP, GROUPS - 1)
    first_record, first_head = load_cells(first_matrix, row, group, GROUPS, FIRST_LAYOUT)
    second_record, second_head = load_cells(second_matrix, row, group, GROUPS, SECOND_LAYOUT)
    if CODEBOOK_BYTES > 0:
        first_codebook = to_shared_memory(first_codebook, CODEBOOK_BYTES)
        second_codebook = first_codebook
    for start in range(0, GROUPS // SPLITS, STEP):
        ahead = tl.minimum(skipped + start + STEP + cell % STEP, GROUPS - 1)
        first_next = load_cells(first_matrix, row, ahead, GROUPS, FIRST_LAYOUT)
        if GATED:
            second_next = load_cells(second_matrix, row, ahead, GROUPS, SECOND_LAYOUT)
        activations: tl.tuple = ()
        for piece in tl.static_range(PIECES):
            inputs = x + (routes[piece] // FAN_OUT).to(tl.int64)[None, :] * WIDTH + tl.arange(0, 32 * STEP)[:, None]
            activations = activations + (tl.load(inputs + start * 32, live[piece][None, :], other=0.0),)
        drain_matmuls(DRAINS)
        weights = _as_operand(FIRST_DECODE(first_record, first_head, first_codebook, PTX), TILE_ROWS, STEP, RUN, KIND)
        first_sums = _accumulate(weights, activations, first_sums)
        first_record, first_head = first_next
        if GATED:
            decoded = SECOND_DECODE(second_record, second_head, second_codebook, PTX)
            second_sums = _accumulate(_as_operand(decoded, TILE_ROWS, STEP, RUN, KIND), activations, second_sums)
            second_record, second_head = second_next

    for piece in tl.static_range(PIECES):
        finish(
            first_sums[piece], second_sums[piece],
            tl.load(x_scales + routes[piece] // FAN_OUT, live[piece], other=0.0) / GAIN,
            routes[piece], live[piece], row_tile, out, out_scales, expert,
            first_scales, first_biases, second_scales, second_biases, FORM, GATE_CAP, UP_CAP, ROWS, OUT_STRIDE, GATED,
        )  # fmt: skip


def _must_drain(weights: Matrices, up: Matrices | None, tile: Tile, exact: bool) -> bool:
    """Return whether a step must wait for the matmuls of the one before.

    On Hopper, older Tritons let a pipelined loop decode into registers that the matrix unit may still be reading.
    The code of gate and up has shown no such write, and in the i-quants the wait would make it spill.
    """
    if up and weights.kind == up.kind and up.kind.name.startswith("IQ"):
        return False
    device = weights.table.device
    is_pipelined = tile.stages > 1 and not exact and devices.family(device) == "hopper"
    return is_pipelined and uses_ptx(device) and _HAS_UNSAFE_PIPELINES


def gemm(
    x: Activations | CastRows,
    weights: Matrices,
    out: Results,
    tile: Tile,
    exact: bool,
    routes: SortedRoutes | None = None,
    up: Matrices | None = None,
    splits: int = 1,
) -> None:
    """Compute what `matvec` does, for many tokens. `routes` must be cut for `tile.tokens`.

    With `splits`, `out` has the rows that many times over, and gets the terms of as many ranges of columns.
    """
    device = x.values.device
    cast, scales, run = cast_rows(x, torch.float32 if exact else torch.float16, tile.groups, fragment_run(device))
    routed, (tokens, width) = routes is not None, cast.shape
    order, spans = (routes.order, routes.spans[tile.tokens]) if routes else (None, None)
    token_tiles = ceil_div(tokens, tile.tokens) if spans is None else spans.shape[0]
    first = operand(weights, routed)
    codebook_bytes = shared_codebook_bytes(weights, up) if up and has_room_for_codebook(device, tile) else 0
    launch(
        _gemm_kernel, (token_tiles * ceil_div(weights.rows, tile.rows), splits),
        *first, *(operand(up, routed) if up else first), uses_ptx(device),
        cast, scales, order, spans, out.values, out.scales, tokens, *epilogue_operands(weights, up),
        weights.rows, weights.groups, width, out.values.stride(0), routed, out.values.shape[0] // (splits * tokens),
        up is not None, run, splits, codebook_bytes, _must_drain(weights, up, tile, exact),
        **launch_options(tile, device),
    )  # fmt: skip
