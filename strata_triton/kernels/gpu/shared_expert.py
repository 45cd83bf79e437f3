"""The second half of the expert that every token uses. The twin is in `plain`."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import await_inputs
from ..formats.planes import prefetch_rows
from ..matrices import WINDOW, Matrices
from ..tiles import ceil_div, lanes_of, launch_options, power_of_two, shared_expert_tile
from .dense_rows import row_sums, tile_rows, tile_token
from .launching import launch
from .operands import operand, uses_ptx
from .products import linear
from .swiglu import activate
from .watching import watched


@triton.jit(do_not_specialize=["tokens"])
def _shared_expert_kernel(
    down: tl.tensor,
    codebook: tl.tensor,
    DECODE: tl.constexpr,
    LAYOUT: tl.constexpr,
    PTX: tl.constexpr,
    projected: tl.tensor,
    routed: tl.tensor,
    scratch: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    INNER: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    prefetch_rows(down, tl.program_id(0) * TILE_ROWS, TILE_ROWS, ROWS, (INNER + 31) // 32, LAYOUT, OVERLAP)
    await_inputs(OVERLAP)
    row, column = tile_rows(tl.program_id(0) * TILE_ROWS, ROWS, TILE_ROWS, STEP)
    inner = tl.arange(0, BLOCK)[None, :]
    inputs: tl.tuple = ()
    others: tl.tuple = ()
    shares: tl.tuple = ()
    for turn in tl.static_range(TILE_TOKENS):
        token = tile_token(1, turn, tokens, TILE_TOKENS)
        own = projected + token * STRIDE
        others = others + (tl.load(routed + token * ROWS + column, column < ROWS),)
        shares = shares + (tl.sigmoid(tl.load(own + 2 * INNER)),)
        gate = tl.load(own + inner, inner < INNER, other=0.0)
        hidden = scratch + (token * tl.num_programs(0) + tl.program_id(0)) * BLOCK  # cheaper than each lane's SwiGLU
        tl.store(hidden + inner, gate * tl.sigmoid(gate) * tl.load(own + INNER + inner, inner < INNER, other=0.0))
        inputs = inputs + (hidden,)
    tl.debug_barrier()
    GROUPS: tl.constexpr = (INNER + 31) // 32
    sums = row_sums(down, codebook, DECODE, LAYOUT, PTX, row, 0, inputs, GROUPS, GROUPS, LANES, STEP)
    for turn in tl.static_range(TILE_TOKENS):
        at = out + tile_token(1, turn, tokens, TILE_TOKENS) * ROWS + column
        tl.store(at, others[turn] + shares[turn] * sums[turn], column < ROWS)


@watched
def add_in_window(routed: torch.Tensor, projected: torch.Tensor, down: Matrices) -> torch.Tensor:
    device, tokens, out = routed.device, len(routed), torch.empty_like(routed)
    tile, block = shared_expert_tile(device, down.rows, down.groups, tokens), power_of_two(32 * down.groups)
    programs = ceil_div(down.rows, tile.rows)
    launch(
        _shared_expert_kernel, (programs, ceil_div(tokens, tile.tokens)),
        *operand(down, False), uses_ptx(device), projected, routed, out.new_empty(tokens, programs, block), out, tokens,
        projected.stride(0), down.rows, down.columns, block, lanes_of(tile, device), **launch_options(tile, device),
    )  # fmt: skip
    return out


def add_shared_expert(routed: torch.Tensor, projected: torch.Tensor, down: Matrices, exact: bool) -> torch.Tensor:
    """`routed` plus the expert. `projected` starts with the columns gate | up | the logit of its share."""
    if len(routed) <= WINDOW:
        return add_in_window(routed, projected, down)
    return linear(activate(projected, down.columns, 1.0, True, exact), [down], exact).add_(routed)
