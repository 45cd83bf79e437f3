"""The causal convolution, and the ring of recent rows that it shares with the indexer.

The reference is in `reference/recurrent.py`.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..hybrids import Convolution
from ..tiles import ceil_div, interpreted, power_of_two, warps_of
from .barrier import barrier
from .launching import launch, note_call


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


@triton.jit(do_not_specialize=["tokens", "rows"])
def _convolve_kernel(
    x: tl.tensor,
    taps: tl.tensor,
    ring: tl.tensor,
    start: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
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
    """A program takes one head. TOKENS is at least SLOTS, so only the first tile reads the ring."""
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    channel = tl.program_id(1) * SIZE + column
    within, first = (column < SIZE) & (channel < CHANNELS), tl.load(start)
    live = within & (token < tokens)
    result = convolved(x, taps, ring, first, token, channel, live, STRIDE, CHANNELS, SLOTS, TAPS, DILATION)
    if tl.program_id(1) < NORMED:
        result *= tl.rsqrt(tl.sum(result * result, 1) + epsilon)[:, None]
    tl.store(out + token.to(tl.int64) * CHANNELS + channel, result, within & (token < rows))
    if tl.program_id(0) == 0:
        remember(x, ring, first, tokens, channel, within, STRIDE, CHANNELS, SLOTS, TOKENS)


def convolve_into(
    out: torch.Tensor,
    x: torch.Tensor,
    convolution: Convolution,
    start: torch.Tensor,
    size: int,
    normed: int,
    epsilon: float,
) -> None:
    """Rows of `out` past those of `x` become zeros. The first `normed` heads of `size` channels get unit length."""
    (taps, channels), slots = convolution.taps.shape, len(convolution.ring)
    together = max(power_of_two(slots), 64 if interpreted(x.device) else 16)
    launch(
        _convolve_kernel, (ceil_div(len(out), together), ceil_div(channels, size)),
        x, convolution.taps, convolution.ring, start, out, epsilon, len(x), len(out),
        x.stride(0), channels, slots, taps, convolution.dilation, size, normed, together, power_of_two(size),
        num_warps=warps_of(256, x.device),
    )  # fmt: skip


def convolve(x: torch.Tensor, convolution: Convolution, start: torch.Tensor) -> torch.Tensor:
    """silu of the convolution of `x` [tokens, channels], whose first row is at position `start`."""
    note_call(convolve, x, convolution, start)
    out = torch.empty(x.shape, dtype=torch.float32, device=x.device)
    convolve_into(out, x, convolution, start, 512 if interpreted(x.device) else 64, 0, 0.0)
    return out
