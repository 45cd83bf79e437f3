"""The step between two dense matmuls: the activation, and its cast to float16."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..matrices import padded_columns
from ..scaled import FRAGMENT_RUN, CastRows
from ..tiles import ceil_div, power_of_two, rows_per_program, uses_fragments
from .activation import activated
from .cast import SMALLEST_SCALE
from .fragments import fragment_place
from .launching import launch, note_call


@triton.jit
def _cast_and_store(
    values: tl.tensor, row: tl.tensor, out: tl.tensor, scales: tl.tensor, factor: tl.tensor, OUT_WIDTH: tl.constexpr,
    AS_FRAGMENTS: tl.constexpr,
) -> None:  # fmt: skip
    """Store whole rows over their largest values. The scales get those times `factor`."""
    column = tl.arange(0, values.shape[1])[None, :]
    scale = tl.maximum(tl.max(tl.abs(values), 1), SMALLEST_SCALE)[:, None]
    place = fragment_place(column) if AS_FRAGMENTS else column
    tl.store(out + row * OUT_WIDTH + place, values * (1.0 / scale), column < OUT_WIDTH)
    tl.store(scales + row, scale * factor)


@triton.jit
def activate_shared(
    projected: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    gate_scale: tl.tensor,
    up_scale: tl.tensor,
    down_scale: tl.tensor,
    weight_scale: tl.tensor,
    FORM: tl.constexpr,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    STRIDE: tl.constexpr,
    INNER: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    AS_FRAGMENTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Make the input of the shared expert's down matmul. The reference is `Glu.reference`."""
    row = tl.minimum(tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), rows - 1)[:, None]
    column, source = tl.arange(0, BLOCK)[None, :], projected + row * STRIDE
    gate = tl.load(source + column, column < INNER, other=0.0) * gate_scale
    up = tl.load(source + INNER + column, column < INNER, other=0.0)
    if weight_scale is not None:
        down_scale = down_scale * tl.sigmoid(tl.load(source + 2 * INNER) * weight_scale)
    values = activated(gate, up * up_scale, FORM, GATE_CAP, UP_CAP)
    _cast_and_store(values, row, out, scales, down_scale, OUT_WIDTH, AS_FRAGMENTS)


def room_for_hidden(tokens: int, inner: int, is_decode: bool, exact: bool, device: torch.device) -> CastRows:
    """Allocate the shared expert's activations, in the form that its down matmul takes."""
    if not is_decode:
        return CastRows.empty(tokens, inner, exact, device)
    if uses_fragments(device) and not exact:
        return CastRows.empty(tokens, inner, False, device)._replace(run=FRAGMENT_RUN)
    values = torch.empty(tokens, padded_columns(inner), dtype=torch.float32, device=device)
    return CastRows(values, values.new_empty(tokens))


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
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.minimum(tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), rows - 1)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    values = tl.load(projected + row * STRIDE + column, column < INNER, other=0.0) * factor
    _cast_and_store(values * tl.sigmoid(values), row, out, scales, 1.0, OUT_WIDTH, False)


def activate(projected: torch.Tensor, inner: int, factor: float, exact: bool) -> CastRows:
    """silu(factor * the first `inner` columns)."""
    note_call(activate, projected, inner, factor, exact)
    rows, device = len(projected), projected.device
    out = CastRows.empty(rows, inner, exact, device)
    width, together = out.values.shape[1], rows_per_program(device)
    launch(
        _activate_kernel, (ceil_div(rows, together),),
        projected, out.values, out.scales, factor, rows, projected.stride(0), inner, width, together,
        power_of_two(width),
    )  # fmt: skip
    return out
