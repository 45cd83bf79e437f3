"""The second half of the expert that every token uses."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import await_inputs
from ..matrices import DECODE_ROWS, Matrices
from ..scaled import Branch, CastRows, WeightedRows
from ..tiles import ceil_div, decode_dense_tile, dense_options
from .launching import launch, note_call
from .matmul import linear
from .operands import operand, uses_ptx
from .routing import branch_operands, combine, in_float32, load_branch
from .row_sums import first_cells, prefetch_the_rest, row_sums, tile_cells, token_tile


@triton.jit(do_not_specialize=["tokens"])
def _shared_expert_kernel(
    down: tl.tensor,
    codebook: tl.tensor,
    DECODE: tl.constexpr,
    LAYOUT: tl.constexpr,
    PTX: tl.constexpr,
    hidden: tl.tensor,
    scales: tl.tensor,
    routed: tl.tensor,
    ids: tl.tensor,
    routing_weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    out: tl.tensor,
    tokens: tl.tensor,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    HIDDEN_STRIDE: tl.constexpr,
    LANES: tl.constexpr,
    LANE_ROWS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    HELD: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    line, group = tile_cells(TILE_TOKENS, TILE_ROWS, STEP, LANE_ROWS)
    row = tl.minimum(tl.program_id(1) * TILE_ROWS + line, ROWS - 1)
    cells = first_cells(down, LAYOUT, row, group, GROUPS, GROUPS, LANE_ROWS, STEP, HELD)
    prefetch_the_rest(cells, down, LAYOUT, tl.program_id(1) * TILE_ROWS, TILE_ROWS, ROWS, GROUPS, GROUPS, STEP, OVERLAP)
    first, count = token_tile(tokens)
    await_inputs(OVERLAP)
    column = (tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    token = (first + tl.arange(0, TILE_TOKENS))[None, :]
    known = tl.minimum(token, first + count - 1)
    scale = tl.load(scales + known)
    others = load_branch(routed, None, ids, routing_weights, known, column, ROWS, 0, EXPERTS, TOP_K)
    sums = row_sums(
        cells, down, codebook, DECODE, LAYOUT, PTX, row, group, hidden + first * HIDDEN_STRIDE,
        count, 0, GROUPS, GROUPS, LANES, LANE_ROWS, TILE_TOKENS, STEP,
    )  # fmt: skip
    result = tl.fma(sums, tl.broadcast_to(scale, sums.shape), others)
    tl.store(out + token * ROWS + column, result, (column < ROWS) & (token < first + count))


def add_in_decode(routed: Branch, hidden: CastRows, down: Matrices) -> torch.Tensor:
    note_call(add_in_decode, routed, hidden, down)
    tokens, device = len(hidden.values), hidden.values.device
    out = torch.empty(tokens, down.rows, dtype=torch.float32, device=device)
    tile = decode_dense_tile(device, down.rows, down.groups, hidden.values.dtype == torch.float32)
    options = dense_options(tile, device)
    launch(
        _shared_expert_kernel, (ceil_div(tokens, options["TILE_TOKENS"]), ceil_div(down.rows, tile.rows)),
        *operand(down, False), uses_ptx(device), hidden.values, hidden.scales, *branch_operands(routed), out, tokens,
        down.rows, down.groups, hidden.values.stride(0), **options,
    )  # fmt: skip
    return out


def add_shared_expert(
    routed: Branch, hidden: torch.Tensor | CastRows, down: Matrices, exact: bool, chunk: int = 0
) -> torch.Tensor:
    """Return the routed experts' sum plus the shared expert. `hidden` comes from `route_with_shared`."""
    assert isinstance(hidden, CastRows)
    if (chunk or len(hidden.values)) <= DECODE_ROWS:
        return add_in_decode(in_float32(routed), hidden, down)
    shared = linear(hidden, [down], exact, chunk)
    return combine(*routed, onto=shared) if isinstance(routed, WeightedRows) else shared.add_(routed)
