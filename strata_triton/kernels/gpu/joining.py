"""A draft head's input. The reference is in `reference/recurrent.py`."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import await_inputs
from ..hybrids import Joining
from ..sequences import Sequences
from ..tiles import ceil_div, power_of_two, rows_per_program, warps_of
from .barrier import barrier
from .launching import launch, note_call
from .sequences import UNSPECIALIZED, in_state, run_of


@triton.jit
def _store_normed(
    out: tl.tensor, values: tl.tensor, norm: tl.tensor, epsilon: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr
) -> None:
    column = tl.arange(0, values.shape[1])[None, :]
    inverse = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + epsilon)[:, None]
    tl.store(out + column, values * inverse * tl.load(norm + column, column < WIDTH, other=0.0), live)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "region", "tokens", "is_known"])
def _join_kernel(
    embedded: tl.tensor,
    states: tl.tensor,
    norms: tl.tensor,
    table: tl.tensor,
    stride: tl.tensor,
    skipped: tl.tensor,
    region: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    tokens: tl.tensor,
    is_known: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """A program takes one residual stream of some tokens of a run. The first program alone touches the ring."""
    base = tl.program_id(2)
    entry, first, tokens = run_of(table, stride, skipped, base, tokens)
    ring, known = in_state(entry, region), tokens * is_known
    embedded, states, out = embedded + base * WIDTH, states + base * (COUNT * WIDTH), out + base * (2 * COUNT * WIDTH)
    await_inputs(OVERLAP)
    token, stream = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None], tl.program_id(1)
    column = tl.arange(0, BLOCK)[None, :]
    live, channel = (token < tokens) & (column < WIDTH), stream * WIDTH + column
    kept = ring + (first + token + SLOTS - 1) % SLOTS * (COUNT * WIDTH) + channel
    earlier = tl.load(kept, live & (token == 0) & (first + token > 0), other=0.0)
    earlier += tl.load(states + (token - 1) * (COUNT * WIDTH) + channel, live & (token > 0), other=0.0)
    out += (token * COUNT + stream) * (2 * WIDTH)
    _store_normed(out, tl.load(embedded + token * WIDTH + column, live, other=0.0), norms, epsilon, live, WIDTH)
    _store_normed(out + WIDTH, earlier, norms + (1 + stream) * WIDTH, epsilon, live, WIDTH)
    barrier()
    if tl.program_id(0) == 0:
        last = tl.maximum(known - SLOTS, 0)
        while last < known:
            row = tl.load(states + last.to(tl.int64) * (COUNT * WIDTH) + channel, column < WIDTH)
            tl.store(ring + (first + last) % SLOTS * (COUNT * WIDTH) + channel, row, column < WIDTH)
            last += 1


def join_states(
    embedded: torch.Tensor, states: torch.Tensor | None, joining: Joining, sequences: Sequences
) -> torch.Tensor:
    """[tokens * streams, 2 * width]. The `states` of these tokens go into the ring; a single one's may be unknown."""
    note_call(join_states, embedded, states, joining, sequences)
    (tokens, width), count, device = embedded.shape, len(joining.norms) - 1, embedded.device
    out, together = embedded.new_empty(tokens * count, 2 * width), rows_per_program(device)
    launch(
        _join_kernel, (ceil_div(sequences.longest_run(tokens), together), count, len(sequences.table)),
        embedded, embedded if states is None else states, joining.norms, *sequences.operands, joining.ring.offset, out,
        joining.epsilon, tokens, int(states is not None), count, width, joining.ring.shape[0], together,
        power_of_two(width), num_warps=warps_of(256, device),
    )  # fmt: skip
    return out
