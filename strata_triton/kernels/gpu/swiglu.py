"""The step between two dense matmuls in prefill: the activation, and its cast to float16."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..scaled import CastRows
from ..tiles import ceil_div, power_of_two, rows_per_program
from .cast import SMALLEST_SCALE
from .launching import launch, note_call


@triton.jit(do_not_specialize=["rows"])
def _activate_kernel(
    projected: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    factor: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    INNER: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.minimum(tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), rows - 1)[:, None]
    column, source = tl.arange(0, BLOCK)[None, :], projected + row * STRIDE
    values = tl.load(source + column, column < INNER, other=0.0) * factor
    values *= tl.sigmoid(values)
    if GATED:
        values *= tl.load(source + INNER + column, column < INNER, other=0.0) * tl.sigmoid(tl.load(source + 2 * INNER))
    scale = tl.maximum(tl.max(tl.abs(values), 1), SMALLEST_SCALE)[:, None]
    tl.store(out + row * OUT_WIDTH + column, values * (1.0 / scale), column < OUT_WIDTH)
    tl.store(scales + row, scale)


def activate(projected: torch.Tensor, inner: int, factor: float, gated: bool, exact: bool) -> CastRows:
    """silu(factor * the first `inner` columns). If `gated`, times as many more, and the sigmoid of the one after."""
    note_call(activate, projected, inner, factor, gated, exact)
    rows, device = len(projected), projected.device
    out = CastRows.empty(rows, inner, exact, device)
    width, together = out.values.shape[1], rows_per_program(device)
    launch(
        _activate_kernel, (ceil_div(rows, together),),
        projected, out.values, out.scales, factor, rows, projected.stride(0), inner, width, gated, together,
        power_of_two(width),
    )  # fmt: skip
    return out
