"""What some families do to a matmul's results in place: scales, biases, a soft cap, and norms of ranges of columns."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import await_inputs, load_constants
from ..tiles import ceil_div, power_of_two, rows_per_program, warps_of
from .fragments import room_in_decode, store_fragments
from .launching import launch, note_call


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the quotient would lose its digits, so a series takes over there."""
    fade, square = tl.exp(-2.0 * tl.abs(x)), x * x
    series = x * (1.0 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315))))
    return tl.where(square < 0.04, series, tl.where(x < 0, -1.0, 1.0) * (1.0 - fade) / (1.0 + fade))


@triton.jit(do_not_specialize=["tokens"])
def _scale_and_bias_kernel(
    x: tl.tensor,
    factors: tl.tensor,
    tokens: tl.tensor,
    CAP: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    token = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    column = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    scale, bias = 1.0, 0.0
    if factors is not None:
        scale = load_constants(factors + column, column < WIDTH)
        bias = load_constants(factors + WIDTH + column, column < WIDTH)
    await_inputs(OVERLAP)
    at, live = x + token * WIDTH + column, (token < tokens) & (column < WIDTH)
    values = tl.load(at, live, other=0.0) * scale + bias
    if CAP > 0:
        values = CAP * _tanh(values * (1 / CAP))
    tl.store(at, values, live)


def scale_and_bias(x: torch.Tensor, factors: torch.Tensor | None, cap: float) -> None:
    """Make `x` cap * tanh((x * factors[0] + factors[1]) / cap). A `cap` of 0 is none."""
    note_call(scale_and_bias, x, factors, cap)
    (tokens, width), together = x.shape, rows_per_program(x.device)
    launch(
        _scale_and_bias_kernel, (ceil_div(tokens, together), ceil_div(width, 1024)),
        x, factors, tokens, cap, width, together, 1024,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens", "cast_tokens"])
def _norm_ranges_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    fragments: tl.tensor,
    scales: tl.tensor,
    cast_tokens: tl.tensor,
    epsilon: tl.tensor,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """A program takes one of the two ranges."""
    token = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    column, is_first = tl.arange(0, BLOCK)[None, :], tl.program_id(1) == 0
    start, width = tl.program_id(1) * FIRST, tl.where(is_first, FIRST, SECOND)
    gain = load_constants(weight + start + column, column < width)
    await_inputs(OVERLAP)
    at, live = x + token * STRIDE + start + column, (token < tokens) & (column < width)
    values = tl.load(at, live, other=0.0)
    result = values * tl.rsqrt(tl.sum(values * values, 1) / width + epsilon)[:, None] * gain
    tl.store(at, result, live)
    if out is not None:  # noqa: SIM102 - the first test is the compiler's
        if is_first:
            tl.store(out + token * FIRST + column, result, live)
            store_fragments(fragments, scales, token, token < cast_tokens, column, column < FIRST, result, FIRST)


def norm_ranges(x: torch.Tensor, weight: torch.Tensor, first: int, epsilon: float, out: torch.Tensor | None) -> None:
    """Give the `first` columns their RMS norm in place, and the next ones that `weight` reaches another.

    `out` gets a contiguous copy of the first range, for a matmul.
    """
    note_call(norm_ranges, x, weight, first, epsilon, out)
    second, together = len(weight) - first, rows_per_program(x.device)
    launch(
        _norm_ranges_kernel, (ceil_div(len(x), together), 2 if second else 1),
        x, weight, out, *room_in_decode(out), epsilon, len(x), x.stride(0), first, second, together,
        power_of_two(max(first, second)), num_warps=warps_of(256 if first > 1024 else 128, x.device),
    )  # fmt: skip
