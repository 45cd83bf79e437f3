"""A short causal convolution with no activation, and the steps of one that other kernels build in.

Each row finds its own sequence, so a tile may span the runs of a decode step. The reference is in
`reference/state_mix.py`.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..hybrids import Convolution
from ..sequences import Sequences
from ..tiles import ceil_div, interpreted, power_of_two, warps_of
from .barrier import barrier
from .convolution import look_back
from .launching import launch, note_call
from .sequences import UNSPECIALIZED, in_state, run_of, token_of


@triton.jit
def rows_before(table: tl.tensor, stride: tl.tensor, token: tl.tensor, REACH: tl.constexpr) -> tl.tensor:
    """Count the rows of the batch that come before each token in its run, up to REACH."""
    count = tl.minimum(token, REACH).to(tl.int32)
    for back in tl.static_range(REACH):
        _, _, length = run_of(table, stride, 0, tl.maximum(token - back, 0), 0)
        count = tl.where(length > 0, tl.minimum(count, back), count)
    return count


@triton.jit
def earlier_row(
    x: tl.tensor,
    ring: tl.tensor,
    token: tl.tensor,
    position: tl.tensor,
    before: tl.tensor,
    channel: tl.tensor,
    live: tl.tensor,
    LAG: tl.constexpr,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> tl.tensor:
    """Load the input of LAG positions before each token. `before` is what `rows_before` gives."""
    x += (token - before) * STRIDE
    return look_back(x, ring, position - before, before - LAG, channel, live, STRIDE, CHANNELS, SLOTS)


@triton.jit
def rows_to_remember(
    x: tl.tensor,
    ring: tl.tensor,
    stride: tl.tensor,
    token: tl.tensor,
    position: tl.tensor,
    tokens: tl.tensor,
    channel: tl.tensor,
    live: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> tl.tuple:
    """Return the arguments of the store into the ring, which must come after the ring's loads and a barrier.

    A step's rows overwrite nothing that it reads. A long chunk's last rows may, so its first tokens store them: those
    are the only ones that read the ring, and must be in one tile.
    """
    source = tl.where(stride == 0, tokens - 1 - token, token)
    live = live & (token < tl.where(stride == 0, SLOTS, tokens))
    place = ring + (position + (source - token).to(tl.int32)) % SLOTS * CHANNELS + channel
    return place, tl.load(x + source * STRIDE + channel, live, other=0.0), live


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "region", "tokens"])
def _convolve_branch_kernel(
    x: tl.tensor,
    taps: tl.tensor,
    table: tl.tensor,
    stride: tl.tensor,
    skipped: tl.tensor,
    region: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    CHANNELS: tl.constexpr,
    SLOTS: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    token, channel = tl.minimum(row, tokens - 1), (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    entry, position = token_of(table, stride, skipped, token)
    ring, before = in_state(entry, region), rows_before(table, stride, token, TAPS - 1)
    live, total = (row < tokens) & (channel < CHANNELS), tl.zeros((TOKENS, BLOCK), tl.float32)
    for tap in tl.static_range(TAPS):
        rows = earlier_row(x, ring, token, position, before, channel, live, TAPS - 1 - tap, CHANNELS, CHANNELS, SLOTS)
        weight = tl.load(taps + tap * CHANNELS + channel, channel < CHANNELS, other=0.0)
        total = tl.fma(rows, tl.broadcast_to(weight, total.shape), total)
    tl.store(out + token * CHANNELS + channel, total, live)
    place, last, is_last = rows_to_remember(
        x, ring, stride, token, position, tokens, channel, live, CHANNELS, CHANNELS, SLOTS
    )
    barrier()
    tl.store(place, last, is_last)


def convolve_branch(x: torch.Tensor, convolution: Convolution, sequences: Sequences) -> torch.Tensor:
    """Convolve `x` [tokens, channels], with no activation."""
    note_call(convolve_branch, x, convolution, sequences)
    (taps, channels), slots, out = convolution.taps.shape, convolution.ring.shape[0], torch.empty_like(x)
    together, block = (64, power_of_two(channels)) if interpreted(x.device) else (power_of_two(slots), 128)
    launch(
        _convolve_branch_kernel, (ceil_div(len(x), together), ceil_div(channels, block)),
        x, convolution.taps, *sequences.operands, convolution.ring.offset, out, len(x), channels, slots, taps, together,
        block, num_warps=warps_of(256, x.device),
    )  # fmt: skip
    return out
