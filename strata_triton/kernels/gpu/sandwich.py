"""All the norms between two of Gemma's branches, in one launch. The reference is in `reference/norms.py`."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import await_inputs, load_constants
from ..sandwich import MOST_OUTPUTS, Sandwich
from ..scaled import Branch
from ..tiles import ceil_div, power_of_two, rows_per_program, warps_of
from .fragments import room_in_decode, store_fragments
from .launching import launch, note_call
from .routing import branch_operands, in_float32, load_branch


@triton.jit
def _unit(values: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return values * tl.rsqrt(tl.sum(values * values, 1) / WIDTH + epsilon)[:, None]


@triton.jit
def _store(
    out: tl.tensor,
    fragments: tl.tensor,
    scales: tl.tensor,
    cast_tokens: tl.tensor,
    token: tl.tensor,
    column: tl.tensor,
    live: tl.tensor,
    values: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    tl.store(out + token * WIDTH + column, values, live)
    store_fragments(fragments, scales, token, token < cast_tokens, column, column < WIDTH, values, WIDTH)


@triton.jit(do_not_specialize=["tokens", "a_tokens", "b_tokens", "c_tokens"])
def _sandwich_kernel(
    residual: tl.tensor,
    branch: tl.tensor,
    ids: tl.tensor,
    routing_weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    beside: tl.tensor,
    post_norms: tl.tensor,
    pre_norms: tl.tensor,
    a: tl.tensor, a_fragments: tl.tensor, a_scales: tl.tensor, a_tokens: tl.tensor,
    b: tl.tensor, b_fragments: tl.tensor, b_scales: tl.tensor, b_tokens: tl.tensor,
    c: tl.tensor, c_fragments: tl.tensor, c_scales: tl.tensor, c_tokens: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:  # fmt: skip
    token = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    within = column < WIDTH
    at, live = token * WIDTH + column, (token < tokens) & within
    gain, a_gain = load_constants(post_norms + column, within), load_constants(pre_norms + column, within)
    if beside is not None:
        beside_gain = load_constants(post_norms + WIDTH + column, within)
        branch_gain = load_constants(post_norms + 2 * WIDTH + column, within)
    if b is not None:
        b_gain = load_constants(pre_norms + WIDTH + column, within)
    if c is not None:
        c_gain = load_constants(pre_norms + 2 * WIDTH + column, within)
    await_inputs(OVERLAP)
    total = tl.load(residual + at, live, other=0.0)
    known = tl.minimum(token, tokens - 1)
    added = load_branch(branch, None, ids, routing_weights, known, column, WIDTH, 0, EXPERTS, TOP_K)
    if beside is not None:
        other = _unit(tl.load(beside + at, live, other=0.0), epsilon, WIDTH) * beside_gain
        added = tl.fma(_unit(added, epsilon, WIDTH), tl.broadcast_to(branch_gain, added.shape), other)
    total = tl.fma(_unit(added, epsilon, WIDTH), tl.broadcast_to(gain, added.shape), total) * scale
    unit = _unit(total, epsilon, WIDTH)
    _store(a, a_fragments, a_scales, a_tokens, token, column, live, unit * a_gain, WIDTH)
    if b is not None:
        _store(b, b_fragments, b_scales, b_tokens, token, column, live, unit * b_gain, WIDTH)
    if c is not None:
        _store(c, c_fragments, c_scales, c_tokens, token, column, live, unit * c_gain, WIDTH)
    tl.store(residual + at, total, live)  # after the sum's barrier: on a short row, several warps read each value


def sandwich_norm(
    residual: torch.Tensor, branch: Branch, beside: torch.Tensor | None, norms: Sandwich
) -> list[torch.Tensor]:
    """Add `branch`, with any other `beside` it, to `residual` in place, and return each of the sum's norms."""
    branch = in_float32(branch)
    note_call(sandwich_norm, residual, branch, beside, norms)
    (tokens, width), together = residual.shape, rows_per_program(residual.device)
    results = [torch.empty_like(residual) for _ in range(len(norms.pre_norms))]
    outputs = [value for out in [*results, None, None][:MOST_OUTPUTS] for value in (out, *room_in_decode(out))]
    launch(
        _sandwich_kernel, (ceil_div(tokens, together),),
        residual, *branch_operands(branch), beside, norms.post_norms, norms.pre_norms, *outputs, norms.scale,
        norms.epsilon, tokens, width, together, power_of_two(width), num_warps=warps_of(256, residual.device),
    )  # fmt: skip
    return results
