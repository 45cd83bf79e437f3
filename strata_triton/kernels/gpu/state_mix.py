"""One launch between two branches: sum the experts' rows, convolve them, add them, mix the states, and normalise.

The stored states and the convolution's ring were written at least two launches ago. So a program reads them, and mixes
them, while the kernel before it still runs. The reference is in `reference/state_mix.py`.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import await_inputs, load_constants
from ..hybrids import Convolution
from ..reference import state_mix as reference
from ..scaled import Branch
from ..sequences import Sequences
from ..state_mix import STATE_EPSILON, Mix, Slots, States
from ..tiles import ceil_div, power_of_two, rows_per_program, warps_of
from .branch_inputs import BranchInputs, store_input
from .launching import launch, note_call
from .loop_control import apply_control, control_tiles
from .routing import branch_operands, branch_reference, in_float32, load_branch
from .sequences import UNSPECIALIZED, in_state, token_of
from .short_convolution import rows_before

_EPSILON = tl.constexpr(STATE_EPSILON)


@triton.jit
def _score(unit: tl.tensor, query: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.sum(unit * query, 1)[:, None] * WIDTH**-0.5


@triton.jit
def _with_state(softmax: tl.tuple, unit: tl.tensor, score: tl.tensor) -> tl.tuple:
    """Add a state to a running softmax: its greatest score, its mass and its sum. A score of -inf adds nothing."""
    peak, mass, total = softmax
    highest = tl.maximum(peak, score)
    fade, weight = tl.exp(peak - highest), tl.exp(score - highest)
    return highest, mass * fade + weight, total * fade + unit * weight


@triton.jit
def _mix_stored(
    rows: tl.tensor,
    live: tl.tensor,
    query: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    shared: tl.tensor,
    gap: tl.tensor,
    WIDTH: tl.constexpr,
    TOGETHER: tl.constexpr,
) -> tl.tuple:
    """Return the running softmax of so many stored states. `rows` point into the first slot."""
    peak = tl.full((live.shape[0], 1), -1e38, tl.float32)
    mass, total, first = tl.zeros(peak.shape, tl.float32), tl.zeros(live.shape, tl.float32), 0
    while first < count:
        loaded: tl.tuple = ()
        for index in tl.static_range(TOGETHER):
            slot = (first + index + tl.where(first + index < shared, 0, gap)).to(tl.int64)
            is_state = tl.where(first + index < count, live, False)
            loaded = loaded + (load_constants(rows + slot * tokens * WIDTH, is_state),)
        for index in tl.static_range(TOGETHER):
            if first + index < count:
                unit = loaded[index].to(tl.float32)
                peak, mass, total = _with_state((peak, mass, total), unit, _score(unit, query, WIDTH))
        first += TOGETHER
    return peak, mass, total


@triton.jit
def _finish_mix(
    softmax: tl.tuple, unit: tl.tensor, query: tl.tensor, takes_it: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    _, mass, total = _with_state(softmax, unit, tl.where(takes_it, _score(unit, query, WIDTH), float("-inf")))
    return total * (1 / mass)


@triton.jit
def _store_unit(
    joined: tl.tensor, lengths: tl.tensor, row: tl.tensor, is_row: tl.tensor, column: tl.tensor, values: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Store u of some rows for the loop control, and the factors that undo it."""
    length = tl.sqrt(tl.sum(values * values, 1) / WIDTH + _EPSILON)[:, None]
    unit = (values * (1 / length)).to(joined.dtype.element_ty)
    tl.store(joined + row * WIDTH + column, unit, is_row & (column < WIDTH))
    tl.store(lengths + row, length, is_row)


_COUNTS = ["region", "tokens", "adds", "count", "shared", "gap", "first_message", "messages", "restarts", "keep"]


@triton.jit(do_not_specialize=[*UNSPECIALIZED, *_COUNTS])
def _mix_kernel(
    stored: tl.tensor,
    residual: tl.tensor,
    adds: tl.tensor,
    branch: tl.tensor,
    ids: tl.tensor,
    routing_weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    taps: tl.tensor,
    table: tl.tensor,
    stride: tl.tensor,
    skipped: tl.tensor,
    region: tl.tensor,
    TAPS: tl.constexpr,
    SLOTS: tl.constexpr,
    queries: tl.tensor,
    message_queries: tl.tensor,
    norms: tl.tensor,
    epsilon: tl.tensor,
    count: tl.tensor,
    shared: tl.tensor,
    gap: tl.tensor,
    first_message: tl.tensor,
    messages: tl.tensor,
    restarts: tl.tensor,
    keep: tl.tensor,
    new_residual: tl.tensor,
    out: tl.tensor,
    fragments: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """A program makes one input of its tokens. Under a loop control, `out` and `scales` are that kernel's inputs."""
    which = (tl.program_id(0) % INPUTS).to(tl.int64)
    row = ((tl.program_id(0) // INPUTS).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    token, column = tl.minimum(row, tokens - 1), tl.arange(0, BLOCK)[None, :]
    at, within = token * WIDTH + column, column < WIDTH
    live = (row < tokens) & within
    writes = tl.where(which == 0, live, False)  # what the programs of a token have in common
    if TAPS > 0:  # the taps go from the oldest to the latest, wherever their inputs are, so a row keeps its bits
        entry, position = token_of(table, stride, skipped, token)
        ring, before = in_state(entry, region) + column, rows_before(table, stride, token, TAPS - 1)
        added = tl.zeros((TOKENS, BLOCK), tl.float32)
        for tap in tl.static_range(TAPS - 1):
            earlier = position - (TAPS - 1 - tap)
            rows = load_constants(ring + earlier % SLOTS * WIDTH, live & (earlier >= 0) & (earlier < position - before))
            added = tl.fma(
                rows, tl.broadcast_to(load_constants(taps + tap * WIDTH + column, within), rows.shape), added
            )
        latest_tap = load_constants(taps + (TAPS - 1) * WIDTH + column, within)
    if queries is not None:
        query = load_constants(queries + which * WIDTH + column, within)
        softmax = _mix_stored(stored + at, live, query, tokens, count, shared, gap, WIDTH, 4)
    if message_queries is not None:
        message_query = load_constants(message_queries + which * WIDTH + column, within)
        message_softmax = _mix_stored(stored + at, live, message_query, tokens, messages, 0, first_message, WIDTH, 2)
    else:
        gain = load_constants(norms + which * WIDTH + column, within)
    await_inputs(OVERLAP)

    x = tl.load(residual + at, tl.where(adds != 0, live, False), other=0.0)
    fresh = load_branch(branch, None, ids, routing_weights, token, column, WIDTH, 0, EXPERTS, TOP_K)
    if TAPS > 0:
        lag = tl.max(before)
        while lag > 0:  # a draft's earlier inputs are in this batch, and their programs may not have summed them yet
            source = tl.maximum(token - lag, 0)
            drafted = load_branch(branch, None, ids, routing_weights, source, column, WIDTH, 0, EXPERTS, TOP_K)
            weight = tl.load(taps + (TAPS - 1 - lag) * WIDTH + column, within, other=0.0)
            added = tl.where(lag <= before, tl.fma(drafted, tl.broadcast_to(weight, added.shape), added), added)
            lag -= 1
        tl.store(ring + position % SLOTS * WIDTH, fresh, writes)
        x += tl.fma(fresh, tl.broadcast_to(latest_tap, added.shape), added)
    else:
        x += fresh
    tl.store(new_residual + at, x, writes)
    unit = x * tl.rsqrt(tl.sum(x * x, 1) / WIDTH + _EPSILON)[:, None]
    if keep >= 0:
        tl.store(stored + keep.to(tl.int64) * tokens * WIDTH + at, unit.to(stored.dtype.element_ty), writes)

    if queries is not None:
        x = _finish_mix(softmax, unit, query, restarts == 0, WIDTH)
    if message_queries is not None:
        message = _finish_mix(message_softmax, unit, message_query, restarts != 0, WIDTH)
        _store_unit(out, scales, 2 * (which * tokens + token), row < tokens, column, x, WIDTH)
        _store_unit(out, scales, 2 * (which * tokens + token) + 1, row < tokens, column, message, WIDTH)
    else:
        store_input(out, fragments, scales, which, row, tokens, column, x, gain, epsilon, WIDTH)


def mix_states(
    states: States,
    branch: Branch,
    convolution: Convolution | None,
    mix: Mix,
    slots: Slots,
    sequences: Sequences,
    chunk: int = 0,
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Return the open state with the branch added, and the next branch's inputs. Only a step may have a convolution."""
    branch = in_float32(branch)
    note_call(mix_states, states, branch, convolution, mix, slots, sequences, chunk)
    (_, tokens, width), count, control = states.stored.shape, len(mix.norms), mix.control
    x, device = mix.norms.new_empty(tokens, width), mix.norms.device
    inputs = out = BranchInputs.empty(count, tokens, width, device)
    if control:
        joined, lengths = states.stored.new_empty(count, tokens, 2 * width), x.new_empty(count, tokens, 2)
        out = BranchInputs(joined, None, lengths)
    history: tuple[object, ...] = None, None, 0, 0, 0, 0, 0
    if convolution:
        ring = convolution.ring
        history = convolution.taps, *sequences.operands, ring.offset, len(convolution.taps), ring.shape[0]
    together, block = rows_per_program(device), power_of_two(width)
    launch(
        _mix_kernel, (ceil_div(tokens, together) * count,),
        states.stored, x if states.open is None else states.open, int(states.open is not None),
        *branch_operands(branch), *history, mix.queries, control.queries if control else None, mix.norms, mix.epsilon,
        *map(int, slots), x, *out, tokens, count, width, together, block,
        num_warps=warps_of(min(max(block // 8, 128), 512), device),
    )  # fmt: skip
    if control:
        apply_control(joined, lengths, mix, inputs, control_tiles(device, control, chunk or tokens))
    return x, inputs.apart()


def mix_states_reference(
    states: States, branch: Branch, convolution: Convolution | None, mix: Mix, slots: Slots, sequences: Sequences,
    chunk: int = 0,
) -> tuple[torch.Tensor, list[torch.Tensor]]:  # fmt: skip
    added = branch_reference(branch)
    if convolution:
        added = reference.convolve_branch(added, convolution, sequences)
    x, inputs = reference.add_and_mix(states, added, mix, slots)
    return x, list(inputs)
