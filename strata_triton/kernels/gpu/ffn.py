"""A dense FFN: gate and up in one matmul, the activation and its cast in one launch, and then down."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..activation import Glu
from ..formats.intrinsics import await_inputs
from ..formats.layouts import GROUP
from ..matrices import Matrices
from ..scaled import FRAGMENT_RUN, FRAGMENT_STEP, LONGEST_STEP, CastRows
from ..tiles import ceil_div, fragment_run, power_of_two, rows_per_program, warps_of
from ..tuning.choosing import choose_dense
from ..tuning.problems import MATVEC, Choice
from .activation import activated
from .cast import SMALLEST_SCALE
from .launching import launch, note_call
from .matmul import linear

_MOST_THREADS = 512
_THREAD_COLUMNS = 4  # in each piece of a row


class RowForm(NamedTuple):
    """The form in which a matmul reads its activations. `step` and `run` are as in `cast_rows`."""

    dtype: torch.dtype
    step: int = 1
    run: int = GROUP
    scaled: bool = True  # otherwise the rows keep their size, and are not given scales

    @classmethod
    def read_by(cls, choice: Choice, exact: bool, device: torch.device) -> RowForm:
        if choice.path == MATVEC:
            as_fragments = cls(torch.float16, FRAGMENT_STEP, FRAGMENT_RUN)
            return as_fragments if choice.tile.takes_fragments else cls(torch.float32, scaled=False)
        dtype = torch.float32 if exact else torch.float16
        return cls(dtype, choice.tile.groups, fragment_run(device)) if choice.path == "xmx" else cls(dtype)


@triton.jit(do_not_specialize=["rows"])
def _glu_kernel(
    projected: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    gate_scale: tl.tensor,
    up_scale: tl.tensor,
    down_scale: tl.tensor,
    rows: tl.tensor,
    INNER: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    FORM: tl.constexpr,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    STEP: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """A program holds a row in pieces of BLOCK, since one tensor would be padded to a power of two."""
    PIECES: tl.constexpr = (OUT_WIDTH + BLOCK - 1) // BLOCK
    await_inputs(OVERLAP)
    row = tl.minimum(tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), rows - 1)[:, None]
    column, source = tl.arange(0, BLOCK)[None, :], projected + row * (2 * INNER)
    pieces: tl.tuple = ()
    peaks = tl.zeros((ROWS, BLOCK), tl.float32)
    for piece in tl.static_range(PIECES):
        at, within = source + piece * BLOCK + column, column < INNER - piece * BLOCK
        gate, up = tl.load(at, within, other=0.0) * gate_scale, tl.load(at + INNER, within, other=0.0) * up_scale
        pieces = pieces + (activated(gate, up, FORM, GATE_CAP, UP_CAP),)
        peaks = tl.maximum(peaks, tl.abs(pieces[piece]))
    if scales is None:
        factor = down_scale
    else:
        peak = tl.maximum(tl.max(peaks, 1), SMALLEST_SCALE)[:, None]
        tl.store(scales + row, peak * down_scale)
        factor = 1.0 / peak
    for piece in tl.static_range(PIECES):
        values = (pieces[piece] * factor).to(out.dtype.element_ty)
        values = tl.reshape(values, (ROWS, BLOCK // (32 * STEP), STEP, 32 // RUN, RUN))
        values = tl.reshape(tl.permute(values, (0, 1, 3, 2, 4)), (ROWS, BLOCK))
        tl.store(out + row * OUT_WIDTH + piece * BLOCK + column, values, column < OUT_WIDTH - piece * BLOCK)


def activate_and_cast(projected: torch.Tensor, glu: Glu, form: RowForm) -> torch.Tensor | CastRows:
    """Turn the columns gate | up into down's input. The reference is `Glu.reference`."""
    note_call(activate_and_cast, projected, glu, form)
    rows, inner, device = len(projected), projected.shape[1] // 2, projected.device
    width = inner + -inner % (LONGEST_STEP if form.scaled else GROUP)
    out = torch.empty(rows, width, dtype=form.dtype, device=device)
    scales = torch.empty(rows, dtype=torch.float32, device=device) if form.scaled else None
    threads, together = min(max(power_of_two(width) // 8, 64), _MOST_THREADS), rows_per_program(device)
    launch(
        _glu_kernel, (ceil_div(rows, together),),
        projected, out, scales, glu.gate_scale, glu.up_scale, glu.down_scale, rows, inner, width, *glu.activation,
        form.step, form.run, together, threads * _THREAD_COLUMNS, num_warps=warps_of(threads, device),
    )  # fmt: skip
    return out if scales is None else CastRows(out, scales, form.run)


def dense_ffn(
    x: torch.Tensor, gate_and_up: Sequence[Matrices], down: Matrices, glu: Glu, exact: bool, chunk: int = 0
) -> torch.Tensor:
    form = RowForm.read_by(choose_dense(down, chunk or len(x), exact), exact, x.device)
    return linear(activate_and_cast(linear(x, gate_and_up, exact, chunk), glu, form), [down], exact, chunk)
