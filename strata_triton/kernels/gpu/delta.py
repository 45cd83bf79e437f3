"""The gated delta rule, token by token in one launch. `delta_chunks.py` has its prefill form.

The reference is in `reference/recurrent.py`.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import await_inputs, prefetch
from ..hybrids import DeltaRule, DraftUpdates
from ..sequences import Sequences
from ..tiles import ceil_div, delta_decode_options, interpreted, power_of_two
from .convolution import convolved
from .delta_chunks import gated_norm, prefill_in_chunks, rates_of
from .fragments import room_for_fragments, store_fragments
from .launching import launch, note_call
from .sequences import UNSPECIALIZED, in_state, run_of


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
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SLOTS: tl.constexpr,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK: tl.constexpr,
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
    prefetch(states + head * SIZE * SIZE, 4 * SIZE * SIZE, OVERLAP)
    prefetch(taps + head * (TAPS * CHANNELS // HEADS), 4 * TAPS * CHANNELS // HEADS, OVERLAP)  # a part each
    prefetch(ring + head * (SLOTS * CHANNELS // HEADS), 4 * SLOTS * CHANNELS // HEADS, OVERLAP)
    if head == 0:
        prefetch(norm, 4 * SIZE, OVERLAP)
        prefetch(rates, 8 * HEADS, OVERLAP)
    await_inputs(OVERLAP)
    if tokens == 0:
        return
    within = column < SIZE
    at = states + (head * SIZE + column[:, None]) * SIZE + column[None, :]
    state = tl.load(at, within[:, None] & within[None, :], other=0.0)
    state = tl.where(first > 0, state, 0.0)
    gain = tl.load(norm + column, within, other=0.0)

    # The head's query, key and value are convolved together, with one spare row.
    part = tl.arange(0, 4)[:, None]
    channel = (part * KEY_HEADS + tl.where(part < 2, head % KEY_HEADS, head)) * SIZE + column[None, :]
    live = (part < 3) & within[None, :]
    token = 0
    while token < tokens:
        row, token_tile = projected + token * STRIDE, tl.zeros((4, 1), tl.int32) + token
        raw = tl.load(row + channel, live)
        z = tl.load(row + CHANNELS + head * SIZE + column, within, other=0.0)
        log_fade, strength = rates_of(row + STRIDE, rates, head, HEADS)
        mixed = convolved(projected, taps, ring, first, token_tile, channel, live, STRIDE, CHANNELS, SLOTS, TAPS, 1)
        mixed *= tl.where(part < 2, tl.rsqrt(tl.sum(mixed * mixed, 1) + epsilon)[:, None], 1.0)
        even, odd = tl.split(tl.reshape(tl.trans(mixed), (BLOCK, 2, 2)))
        query, value = tl.split(even)
        key, _ = tl.split(odd)

        fade = tl.exp(log_fade)
        state *= fade
        correction = strength * (value - tl.sum(state * key[:, None], 0))
        state = tl.fma(key[:, None], correction[None, :], state)  # explicit, so that `_accept_kernel` rounds alike
        if token == certain - 1:
            tl.store(at, state, within[:, None] & within[None, :])
        if token >= certain:
            update = updates + ((base + token - 1) * HEADS + head) * (2 * SIZE + 4)
            tl.store(update + column, key, within)
            tl.store(update + SIZE + column, correction, within)
            tl.store(update + 2 * SIZE, fade)
        read = tl.sum(state * query[:, None], 0)
        result = gated_norm(read, z, gain, epsilon, SIZE, SILU)
        tl.store(out + (token * HEADS + head) * SIZE + column, result, within)
        in_step = tl.zeros((1,), tl.int32) + base + token
        store_fragments(fragments, scales, in_step, in_step >= 0, head * SIZE + column, within, result, HEADS * SIZE)
        tl.store(
            ring + (first + token) % SLOTS * CHANNELS + channel,
            raw,
            live & ((part == 2) | (head + 0 * part < KEY_HEADS)),
        )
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
        rule.state.offset, out, *room_for_fragments(out), rule.epsilon, tokens, rule.key_heads, heads, size,
        convolution.ring.shape[0], len(convolution.taps), rule.silu_gate, power_of_two(size),
        **delta_decode_options(projected.device),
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
