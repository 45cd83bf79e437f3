"""The second half of the expert that every token uses. The reference is in `reference/shared_expert.py`."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import await_inputs
from ..formats.planes import prefetch_rows
from ..matrices import DECODE_ROWS, Matrices
from ..tiles import ceil_div, matvec_options, matvec_tile, power_of_two
from .barrier import barrier
from .launching import launch, note_call
from .matmul import linear
from .operands import operand, uses_ptx
from .row_sums import row_sums, tile_cells
from .swiglu import activate


@triton.jit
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
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    INNER: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    LANE_ROWS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    prefetch_rows(down, tl.program_id(0) * TILE_ROWS, TILE_ROWS, ROWS, (INNER + 31) // 32, LAYOUT, OVERLAP)
    await_inputs(OVERLAP)
    projected += tl.program_id(1) * STRIDE
    line, group = tile_cells(TILE_TOKENS, TILE_ROWS, STEP, LANE_ROWS)
    row = tl.minimum(tl.program_id(0) * TILE_ROWS + line, ROWS - 1)
    column = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    at = tl.program_id(1) * ROWS + column
    others, weight = tl.load(routed + at, column < ROWS), tl.sigmoid(tl.load(projected + 2 * INNER))
    inner = tl.arange(0, BLOCK)[None, :]
    gate = tl.load(projected + inner, inner < INNER, other=0.0)
    scratch += (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * BLOCK  # cheaper than each lane's own SwiGLU
    tl.store(scratch + inner, gate * tl.sigmoid(gate) * tl.load(projected + INNER + inner, inner < INNER, other=0.0))
    barrier()
    GROUPS: tl.constexpr = (INNER + 31) // 32
    sums = row_sums(
        down, codebook, DECODE, LAYOUT, PTX, row, group, 0, scratch, 1, GROUPS, GROUPS, LANES, LANE_ROWS, STEP
    )
    tl.store(out + at, others + weight * sums, column < ROWS)


def add_in_decode(routed: torch.Tensor, projected: torch.Tensor, down: Matrices) -> torch.Tensor:
    note_call(add_in_decode, routed, projected, down)
    device, out = routed.device, torch.empty_like(routed)
    tile = matvec_tile(device, down.rows, down.groups, True)
    grid, block = (ceil_div(down.rows, tile.rows), len(routed)), power_of_two(32 * down.groups)
    launch(
        _shared_expert_kernel, grid,
        *operand(down, False), uses_ptx(device), projected, routed, out.new_empty(*grid, block), out,
        projected.stride(0), down.rows, down.columns, block, **matvec_options(tile, device),
    )  # fmt: skip
    return out


def add_shared_expert(
    routed: torch.Tensor, projected: torch.Tensor, down: Matrices, exact: bool, chunk: int = 0
) -> torch.Tensor:
    """Return `routed` plus the shared expert. `projected` starts with the columns gate | up | its weight's logit."""
    if (chunk or len(routed)) <= DECODE_ROWS:
        return add_in_decode(routed, projected, down)
    return linear(activate(projected, down.columns, 1.0, True, exact), [down], exact, chunk).add_(routed)
