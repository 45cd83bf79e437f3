"""Add a branch to the residual, and normalise the sum for the next branch."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import await_inputs
from ..tiles import ceil_div, power_of_two, rows_per_program, warps_of
from .launching import launch, note_call


@triton.jit(do_not_specialize=["tokens"])
def _add_norm_kernel(
    residual: tl.tensor,
    branch: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    await_inputs(OVERLAP)
    token = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    at, live = token * WIDTH + column, (token < tokens) & (column < WIDTH)
    gain = tl.load(weight + column, column < WIDTH, other=0.0)
    total = tl.load(residual + at, live, other=0.0) + scale * tl.load(branch + at, live, other=0.0)
    tl.store(out + at, total * tl.rsqrt(tl.sum(total * total, 1) / WIDTH + epsilon)[:, None] * gain, live)
    tl.store(residual + at, total, live)  # after the sum's barrier: on a short row, several warps read each value


def add_norm(
    residual: torch.Tensor, branch: torch.Tensor, scale: float, weight: torch.Tensor, epsilon: float
) -> torch.Tensor:
    """Add scale * branch to `residual` in place, and return its RMS norm."""
    note_call(add_norm, residual, branch, scale, weight, epsilon)
    tokens, width = residual.shape
    out, together = torch.empty_like(residual), rows_per_program(residual.device)
    launch(
        _add_norm_kernel, (ceil_div(tokens, together),),
        residual, branch, weight, out, scale, epsilon, tokens, width,
        together, power_of_two(width), num_warps=warps_of(256, residual.device),
    )  # fmt: skip
    return out


def add_norm_reference(
    residual: torch.Tensor, branch: torch.Tensor, scale: float, weight: torch.Tensor, epsilon: float
) -> torch.Tensor:
    residual += scale * branch
    return torch.nn.functional.rms_norm(residual, weight.shape, weight, epsilon)
