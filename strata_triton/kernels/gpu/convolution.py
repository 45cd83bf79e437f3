"""The causal convolution, and the ring of recent rows that it shares with the indexer.

The reference is in `reference/recurrent.py`.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..hybrids import Convolution
from ..sequences import Sequences
from ..tiles import ceil_div, interpreted, power_of_two, warps_of
from .barrier import barrier
from .launching import launch, note_call
from .sequences import UNSPECIALIZED, in_state, run_of


@triton.jit
def look_back(
    x: tl.tensor,
    ring: tl.tensor,
    start: tl.tensor,
    token: tl.tensor,
    channel: tl.tensor,
    live: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> tl.tensor:
    """Load the rows of these tokens. A negative token is read from the ring."""
    position = start + token
    fresh = tl.load(x + token.to(tl.int64) * STRIDE + channel, live & (token >= 0), other=0.0)
    return fresh + tl.load(
        ring + position % SLOTS * CHANNELS + channel, live & (token < 0) & (position >= 0), other=0.0
    )


@triton.jit
def remember(
    x: tl.tensor,
    ring: tl.tensor,
    start: tl.tensor,
    tokens: tl.tensor,
    channel: tl.tensor,
    live: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Put the last rows into the ring. Only the one program that reads these channels of it may do so."""
    back = tl.arange(0, ROWS)[:, None]
    token = tokens - 1 - back
    live = live & (back < SLOTS) & (token >= 0)
    rows = tl.load(x + token.to(tl.int64) * STRIDE + channel, live)
    barrier()
    tl.store(ring + (start + token) % SLOTS * CHANNELS + channel, rows, live)


@triton.jit
def convolved(
    x: tl.tensor,
    taps: tl.tensor,
    ring: tl.tensor,
    start: tl.tensor,
    token: tl.tensor,
    channel: tl.tensor,
    live: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    SLOTS: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros(live.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        rows = look_back(x, ring, start, token - (TAPS - 1 - tap) * DILATION, channel, live, STRIDE, CHANNELS, SLOTS)
        total += rows * tl.load(taps + tap * CHANNELS + channel, channel < CHANNELS, other=0.0)
    return total * tl.sigmoid(total)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "region", "tokens", "padding"])
def _convolve_kernel(
    x: tl.tensor,
    taps: tl.tensor,
    table: tl.tensor,
    stride: tl.tensor,
    skipped: tl.tensor,
    region: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    tokens: tl.tensor,
    padding: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    SLOTS: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    SIZE: tl.constexpr,
    NORMED: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes one head of one run. TOKENS is at least SLOTS, so only the first tile reads the ring."""
    row = tl.program_id(2)
    entry, first, tokens = run_of(table, stride, skipped, row, tokens)
    x, out, ring = x + row * STRIDE, out + row * CHANNELS, in_state(entry, region)
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    channel = tl.program_id(1) * SIZE + column
    within = (column < SIZE) & (channel < CHANNELS)
    live = within & (token < tokens)
    result = convolved(x, taps, ring, first, token, channel, live, STRIDE, CHANNELS, SLOTS, TAPS, DILATION)
    if tl.program_id(1) < NORMED:
        result *= tl.rsqrt(tl.sum(result * result, 1) + epsilon)[:, None]
    tl.store(out + token.to(tl.int64) * CHANNELS + channel, result, within & (token < tokens + padding))
    if tl.program_id(0) == 0:
        remember(x, ring, first, tokens, channel, within, STRIDE, CHANNELS, SLOTS, TOKENS)


def convolve_into(
    out: torch.Tensor,
    x: torch.Tensor,
    convolution: Convolution,
    sequences: Sequences,
    size: int,
    normed: int,
    epsilon: float,
) -> None:
    """Rows of `out` past those of `x` become zeros. The first `normed` heads of `size` channels get unit length."""
    (taps, channels), slots = convolution.taps.shape, convolution.ring.shape[0]
    together = max(power_of_two(slots), 64 if interpreted(x.device) else 16)
    launch(
        _convolve_kernel,
        (ceil_div(sequences.longest_run(len(out)), together), ceil_div(channels, size), len(sequences.table)),
        x, convolution.taps, *sequences.operands, convolution.ring.offset, out, epsilon, len(x), len(out) - len(x),
        x.stride(0), channels, slots, taps, convolution.dilation, size, normed, together, power_of_two(size),
        num_warps=warps_of(256, x.device),
    )  # fmt: skip


def convolve(x: torch.Tensor, convolution: Convolution, sequences: Sequences) -> torch.Tensor:
    """silu of the convolution of `x` [tokens, channels]."""
    note_call(convolve, x, convolution, sequences)
    out = torch.empty(x.shape, dtype=torch.float32, device=x.device)
    convolve_into(out, x, convolution, sequences, 512 if interpreted(x.device) else 64, 0, 0.0)
    return out
