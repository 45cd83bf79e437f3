"""Cast activations to float16 for a matmul. A row is divided by its largest value, so any magnitude is safe."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import await_inputs
from ..scaled import FRAGMENT_RUN, CastRows
from ..tiles import ceil_div, power_of_two, rows_per_program, warps_of
from .launching import launch

SMALLEST_SCALE = tl.constexpr(1e-37)
# Fragments of this size keep a scale of 1, and so are the ones that the kernel which made the row would have stored.
_LEAST_UNSCALED, _MOST_UNSCALED = tl.constexpr(2.0**-6), tl.constexpr(2.0**14)
_FRAGMENT_RUN = tl.constexpr(FRAGMENT_RUN)


class Activations:
    """float32 rows, with the casts that have been made of them, so that several matmuls can share one."""

    def __init__(self, values: torch.Tensor) -> None:
        self.values, self.casts = values, dict[tuple[torch.dtype, int, int], CastRows](getattr(values, "casts", {}))


def attach_cast(x: torch.Tensor, cast: CastRows, step: int) -> None:
    """Let a cast travel with a tensor that will not be changed. Views and copies of the tensor do not have it."""
    vars(x)["casts"] = {(cast.values.dtype, step, cast.run): cast}


@triton.jit(do_not_specialize=["rows"])
def _cast_kernel(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    totals: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    await_inputs(OVERLAP)
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    values = tl.load(x + row * WIDTH + column, (row < rows) & (column < WIDTH), other=0.0)
    scale = tl.maximum(tl.max(tl.abs(values), 1), SMALLEST_SCALE)[:, None]
    if RUN == _FRAGMENT_RUN:
        scale = tl.where((scale >= _LEAST_UNSCALED) & (scale <= _MOST_UNSCALED), 1.0, scale)
    values *= 1.0 / scale
    if totals is not None:
        part = tl.arange(0, BLOCK // 16)[None, :]
        sums = tl.sum(tl.reshape(values, (ROWS, BLOCK // 16, 16)), 2)
        tl.store(totals + row * (OUT_WIDTH // 16) + part, sums, (row < rows) & (part < OUT_WIDTH // 16))
    values = tl.reshape(values.to(out.dtype.element_ty), (ROWS, BLOCK // (32 * STEP), STEP, 32 // RUN, RUN))
    values = tl.reshape(tl.permute(values, (0, 1, 3, 2, 4)), (ROWS, BLOCK))
    tl.store(out + row * OUT_WIDTH + column, values, (row < rows) & (column < OUT_WIDTH))
    tl.store(scales + row, scale, row < rows)


def cast_rows(
    x: Activations | CastRows, dtype: torch.dtype, step: int = 1, run: int = 32, totals: torch.Tensor | None = None
) -> CastRows:
    """Divide rows by their scales, pad them to whole steps, and interleave each step's groups in runs of `run`.

    `totals` gets the float32 sum of every 16 of those values, before they are rounded or interleaved.
    """
    if isinstance(x, CastRows):
        return x
    if totals is None and (dtype, step, run) in x.casts:
        return x.casts[dtype, step, run]
    (rows, width), device = x.values.shape, x.values.device
    out_width = width + -width % (32 * step)
    out = torch.empty(rows, out_width, dtype=dtype, device=device)
    scales = torch.empty(rows, dtype=torch.float32, device=device)
    together = rows_per_program(device)
    launch(
        _cast_kernel, (ceil_div(rows, together),),
        x.values, out, scales, totals, rows, width, out_width, step, run, together, power_of_two(out_width),
        num_warps=warps_of(256 if width > 1024 else 128, device),
    )  # fmt: skip
    x.casts[dtype, step, run] = CastRows(out, scales, run)
    return x.casts[dtype, step, run]


def cast_rows_reference(x: torch.Tensor, dtype: torch.dtype, step: int, run: int) -> tuple[torch.Tensor, torch.Tensor]:
    scales = x.abs().amax(1).clamp_min(SMALLEST_SCALE.value)
    if run == FRAGMENT_RUN:
        scales[(scales >= _LEAST_UNSCALED.value) & (scales <= _MOST_UNSCALED.value)] = 1
    return interleaved(x / scales[:, None], step, run).to(dtype), scales


def interleaved(x: torch.Tensor, step: int, run: int) -> torch.Tensor:
    """Pad and order columns as `cast_rows` does."""
    if padding := -x.shape[1] % (32 * step):
        x = torch.nn.functional.pad(x, (0, padding))
    return x.unflatten(1, (-1, step, 32 // run, run)).transpose(2, 3).flatten(1)
