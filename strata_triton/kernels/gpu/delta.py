"""The gated delta rule, token by token in one launch. `delta_chunks.py` has its prefill form.

The reference is in `reference/recurrent.py`.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import await_inputs, load_constants, prefetch
from ..hybrids import DeltaRule, DraftUpdates
from ..sequences import Sequences
from ..tiles import ceil_div, delta_decode_options, interpreted, power_of_two
from .convolution import look_back
from .delta_chunks import gated_norm, prefill_in_chunks, rates_from
from .fragments import room_for_fragments, store_fragments, sum_last
from .launching import launch, note_call
from .sequences import UNSPECIALIZED, in_state, run_of


@triton.jit
def _times_state(state: tl.tensor, key: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """Return `key` times the state. Each warp has every WARPS-th row, and first sums its own."""
    BLOCK: tl.constexpr = state.shape[0]
    terms = tl.sum(tl.reshape(state * key[:, None], (BLOCK // WARPS, WARPS, BLOCK)), 0)
    return tl.reshape(sum_last(tl.trans(terms)[None, :, :]), (BLOCK,))


@triton.jit
def _load_token(
    row: tl.tensor, channel: tl.tensor, live: tl.tensor, Z: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tuple:
    """Load what a head needs of a token's projection: its query, key and value, its gate, and its two rates."""
    head, column = tl.program_id(0), tl.arange(0, channel.shape[1])
    z, rates = tl.load(row + Z + head * SIZE + column, column < SIZE, other=0.0), row + Z + HEADS * SIZE + head
    return tl.load(row + channel, live, other=0.0), z, tl.load(rates), tl.load(rates + HEADS)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "ring_region", "state_region", "tokens"])
def _delta_decode_kernel(
    projected: tl.tensor,
    taps: tl.tensor,
    rates: tl.tensor,
    norm: tl.tensor,
    updates: tl.tensor,
    table: tl.tensor,
    stride: tl.tensor,
    skipped: tl.tensor,
    ring_region: tl.tensor,
    state_region: tl.tensor,
    out: tl.tensor,
    fragments: tl.tensor,
    scales: tl.tensor,
    epsilon: tl.tensor,
    tokens: tl.tensor,
    KEY_HEADS: tl.constexpr,
    RUN: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SLOTS: tl.constexpr,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK: tl.constexpr,
    WARPS: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """A program holds one value head's state, of the sequence whose run begins at its row."""
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * SIZE
    STRIDE: tl.constexpr = CHANNELS + HEADS * (SIZE + 2)
    head, base, column = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    entry, first, tokens = run_of(table, stride, skipped, base, tokens)
    ring, states, certain = (
        in_state(entry, ring_region),
        in_state(entry, state_region),
        tl.where(stride == 0, tokens, 1),
    )
    projected, out = projected + base * STRIDE, out + base * (HEADS * SIZE)
    # The head's query, key and value are convolved together, with one spare row.
    within, part = column < SIZE, tl.arange(0, 4)[:, None]
    channel = (part * KEY_HEADS + tl.where(part < 2, head // RUN % KEY_HEADS, head)) * SIZE + column[None, :]
    live = (part < 3) & within[None, :]
    if tokens > 0:
        prefetch(states + head * SIZE * SIZE, 4 * SIZE * SIZE, OVERLAP)
        prefetch(ring + head * (SLOTS * CHANNELS // HEADS), 4 * SLOTS * CHANNELS // HEADS, OVERLAP)  # a part each
    weights: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        weights = weights + (load_constants(taps + tap * CHANNELS + channel, live),)
    gain = load_constants(norm + column, within)
    decay, bias = load_constants(rates + head, head >= 0), load_constants(rates + HEADS + head, head >= 0)
    await_inputs(OVERLAP)
    if tokens == 0:
        return
    raw, z, b, a = _load_token(projected, channel, live, CHANNELS, HEADS, SIZE)
    earlier: tl.tuple = ()
    for tap in tl.static_range(TAPS - 1):
        back = tl.zeros((4, 1), tl.int32) + (tap + 1 - TAPS)
        earlier = earlier + (look_back(projected, ring, first, back, channel, live, STRIDE, CHANNELS, SLOTS),)
    at = states + (head * SIZE + column[:, None]) * SIZE + column[None, :]
    state = tl.load(at, within[:, None] & (column < tl.where(first > 0, SIZE, 0))[None, :], other=0.0)

    token = 0
    while token < tokens:
        following = projected + tl.minimum(token + 1, tokens - 1) * STRIDE
        next_raw, next_z, next_b, next_a = _load_token(following, channel, live, CHANNELS, HEADS, SIZE)
        log_fade, strength = rates_from(a + bias, decay, b)
        window, mixed = earlier + (raw,), raw * weights[TAPS - 1]
        later: tl.tuple = ()
        for tap in tl.static_range(TAPS - 1):
            mixed, later = tl.fma(window[tap], weights[tap], mixed), later + (window[tap + 1],)
        mixed *= tl.sigmoid(mixed)
        mixed *= tl.where(part < 2, tl.rsqrt(tl.sum(mixed * mixed, 1) + epsilon)[:, None], 1.0)
        even, odd = tl.split(tl.reshape(tl.trans(mixed), (BLOCK, 2, 2)))
        query, value = tl.split(even)
        key, _ = tl.split(odd)

        fade = tl.exp(log_fade)
        state *= fade
        correction = strength * (value - _times_state(state, key, WARPS))
        state = tl.fma(key[:, None], correction[None, :], state)  # explicit, so that `_accept_kernel` rounds alike
        if token == certain - 1:
            tl.store(at, state, within[:, None] & within[None, :])
        if token >= certain:
            update = updates + ((base + token - 1) * HEADS + head) * (2 * SIZE + 4)
            tl.store(update + column, key, within)
            tl.store(update + SIZE + column, correction, within)
            tl.store(update + 2 * SIZE, fade)
        read = _times_state(state, query, WARPS)
        result = gated_norm(read, z, gain, epsilon, SIZE, SILU)
        tl.store(out + (token * HEADS + head) * SIZE + column, result, within)
        in_step = tl.zeros((1,), tl.int32) + base + token
        store_fragments(fragments, scales, in_step, in_step >= 0, head * SIZE + column, within, result, HEADS * SIZE)
        tl.store(
            ring + (first + token) % SLOTS * CHANNELS + channel,
            raw,
            live & ((part == 2) | (head + 0 * part == head // RUN % KEY_HEADS * RUN)),
        )
        earlier, raw, z, b, a = later, next_raw, next_z, next_b, next_a
        token += 1


def delta_rule(projected: torch.Tensor, rule: DeltaRule, sequences: Sequences, exact: bool) -> torch.Tensor:
    """[tokens, value heads * size]. The states move on, but not over a step's drafts."""
    note_call(delta_rule, projected, rule, sequences, exact)
    if not sequences.is_decode(len(projected)):
        return prefill_in_chunks(projected, rule, sequences, exact)
    (heads, size, _), tokens, convolution = rule.state.shape, len(projected), rule.convolution
    out = torch.empty(tokens, heads * size, dtype=torch.float32, device=projected.device)
    launch(
        _delta_decode_kernel, (heads, len(sequences.table)),
        projected, convolution.taps, rule.rates, rule.norm, rule.updates, *sequences.operands, convolution.ring.offset,
        rule.state.offset, out, *room_for_fragments(out), rule.epsilon, tokens, rule.key_heads, rule.run, heads, size,
        convolution.ring.shape[0], len(convolution.taps), rule.silu_gate, power_of_two(size),
        **delta_decode_options(projected.device, power_of_two(size)),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["first", "end", "drafts"])
def _accept_kernel(
    states: tl.tensor,
    offsets: tl.tensor,
    updates: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    drafts: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    head, layer = tl.program_id(1), tl.program_id(2)
    row, column = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, BLOCK)[None, :]
    at = states + tl.multiple_of(tl.load(offsets + layer), 16) + (head * SIZE + row) * SIZE + column
    state, draft = tl.load(at, (row < SIZE) & (column < SIZE)), first
    while draft < end:
        update = updates + ((layer * drafts + draft) * HEADS + head) * (2 * SIZE + 4)
        key, correction = tl.load(update + row, row < SIZE), tl.load(update + SIZE + column, column < SIZE)
        state = tl.fma(key, correction, state * tl.load(update + 2 * SIZE))
        draft += 1
    tl.store(at, state, (row < SIZE) & (column < SIZE))


def accept_drafts(state: torch.Tensor, drafted: DraftUpdates, row: int, count: int) -> None:
    """Move a sequence's state on over the first `count` drafts after its `row` of the last step."""
    note_call(accept_drafts, state, drafted, row, count)
    layers, drafts, heads, columns = drafted.updates.shape
    size = columns // 2 - 2
    rows = power_of_two(size) if interpreted(state.device) else 16
    launch(
        _accept_kernel, (ceil_div(size, rows), heads, layers),
        state, drafted.offsets, drafted.updates, row, row + count, drafts, heads, size, rows, power_of_two(size),
    )  # fmt: skip
