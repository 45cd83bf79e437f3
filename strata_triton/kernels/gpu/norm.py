"""Add a branch to the residual, and normalise the sum for the next branch."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import await_inputs, load_constants
from ..scaled import Branch
from ..tiles import ceil_div, power_of_two, rows_per_program, warps_of
from .fragments import room_in_decode, store_fragments
from .launching import launch, note_call
from .routing import branch_operands, branch_reference, in_float32, load_branch


@triton.jit(do_not_specialize=["tokens", "cast_tokens"])
def _add_norm_kernel(
    residual: tl.tensor,
    branch: tl.tensor,
    ids: tl.tensor,
    routing_weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    weight: tl.tensor,
    out: tl.tensor,
    fragments: tl.tensor,
    scales: tl.tensor,
    cast_tokens: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    token = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    at, live = token * WIDTH + column, (token < tokens) & (column < WIDTH)
    gain = load_constants(weight + column, column < WIDTH)
    await_inputs(OVERLAP)
    known = tl.minimum(token, tokens - 1)
    added = load_branch(branch, None, ids, routing_weights, known, column, WIDTH, 0, EXPERTS, TOP_K)
    total = tl.load(residual + at, live, other=0.0) + scale * added
    result = total * tl.rsqrt(tl.sum(total * total, 1) / WIDTH + epsilon)[:, None] * gain
    tl.store(out + at, result, live)
    store_fragments(fragments, scales, token, token < cast_tokens, column, column < WIDTH, result, WIDTH)
    tl.store(residual + at, total, live)  # after the sum's barrier: on a short row, several warps read each value


def add_norm(
    residual: torch.Tensor, branch: Branch, scale: float, weight: torch.Tensor, epsilon: float
) -> torch.Tensor:
    """Add scale * branch to `residual` in place, and return its RMS norm."""
    branch = in_float32(branch)
    note_call(add_norm, residual, branch, scale, weight, epsilon)
    tokens, width = residual.shape
    out, together = torch.empty_like(residual), rows_per_program(residual.device)
    launch(
        _add_norm_kernel, (ceil_div(tokens, together),),
        residual, *branch_operands(branch), weight, out, *room_in_decode(out), scale, epsilon, tokens,
        width, together, power_of_two(width), num_warps=warps_of(256, residual.device),
    )  # fmt: skip
    return out


def add_norm_reference(
    residual: torch.Tensor, branch: Branch, scale: float, weight: torch.Tensor, epsilon: float
) -> torch.Tensor:
    residual += scale * branch_reference(branch)
    return torch.nn.functional.rms_norm(residual, weight.shape, weight, epsilon)
