"""The `xmx-staged` path: a plain grouped GEMM over each batch of dequantized experts. The host never waits."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..matrices import Matrices
from ..scaled import CastRows, Results
from ..tiles import Tile, ceil_div, launch_options
from .cast import Activations, cast_rows
from .launching import launch
from .results import GAIN, epilogue_operands, finish
from .routing import SortedRoutes
from .staging import stage, staging_slots


@triton.jit(do_not_specialize=["first"])
def _staged_kernel(
    staging: tl.tensor,
    experts: tl.tensor,
    bounds: tl.tensor,
    order: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    first: tl.tensor,
    first_scales: tl.tensor,
    first_biases: tl.tensor,
    second_scales: tl.tensor,
    second_biases: tl.tensor,
    FORM: tl.constexpr,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    FAN_OUT: tl.constexpr,
    GATED: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """The programs along axis 1 take an expert's tiles of tokens in turn."""
    row_tile, slot = tl.program_id(0), tl.program_id(2)
    expert = tl.load(experts + first + slot)
    begin = tl.load(bounds + expert) + tl.program_id(1) * TILE_TOKENS
    end = tl.load(bounds + expert + 1)
    column = tl.arange(0, 32 * STEP)
    row = tl.minimum(row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS), ROWS - 1)
    weights = staging + slot.to(tl.int64) * ((1 + GATED) * ROWS * WIDTH) + row[:, None] * WIDTH + column[None, :]
    while begin < end:
        place = begin + tl.arange(0, TILE_TOKENS)
        route = tl.load(order + tl.minimum(place, end - 1))
        inputs = x + (route // FAN_OUT).to(tl.int64)[None, :] * WIDTH + column[:, None]
        first_sums = tl.zeros((TILE_ROWS, TILE_TOKENS), tl.float32)
        second_sums = tl.zeros((TILE_ROWS, TILE_TOKENS), tl.float32)
        for start in range(0, WIDTH, 32 * STEP):
            within = column < WIDTH - start
            activations = tl.load(inputs + start, within[:, None], other=0.0)
            tile = tl.load(weights + start, within[None, :], other=0.0)
            first_sums = tl.dot(tile, activations, first_sums, input_precision="ieee")
            if GATED:
                tile = tl.load(weights + ROWS * WIDTH + start, within[None, :], other=0.0)
                second_sums = tl.dot(tile, activations, second_sums, input_precision="ieee")
        scale = tl.load(x_scales + route // FAN_OUT) / GAIN
        finish(
            first_sums, second_sums, scale, route, place < end, row_tile, out, out_scales, expert,
            first_scales, first_biases, second_scales, second_biases, FORM, GATE_CAP, UP_CAP, ROWS, OUT_STRIDE, GATED,
        )  # fmt: skip
        begin += tl.num_programs(1) * TILE_TOKENS


def staged_gemm(
    x: Activations | CastRows, weights: Matrices, out: Results, tile: Tile, exact: bool, routes: SortedRoutes,
    up: Matrices | None,
) -> None:  # fmt: skip
    """Compute what `gemm` does, on dequantized batches of experts."""
    cast, scales, _ = cast_rows(x, torch.float32 if exact else torch.float16, 1, 32)
    parts, count = [weights, up] if up else [weights], len(routes.order)
    if (experts := weights.present) is None:
        idle = (routes.bounds[1:] == routes.bounds[:-1]).to(torch.uint8)
        experts = idle.argsort(stable=True)[:count]
    slots = staging_slots(parts, cast.dtype)
    if not (sizes := [min(slots, len(experts) - first) for first in range(0, len(experts), slots)]):
        return
    programs = min(ceil_div(4 * count, len(weights.table) * tile.tokens), 256)  # a hot expert has several mean loads
    for first, staging in stage(parts, experts, sizes, routes, cast.dtype):
        launch(
            _staged_kernel, (ceil_div(weights.rows, tile.rows), programs, len(staging)),
            staging, experts, routes.bounds, routes.order, cast, scales, out.values, out.scales, first,
            *epilogue_operands(weights, up), weights.rows, cast.shape[1], out.values.stride(0), count // len(cast),
            up is not None, **launch_options(tile, scales.device),
        )  # fmt: skip
