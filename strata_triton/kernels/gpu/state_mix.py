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
from ..tiles import ceil_div, power_of_two, rows_per_program, state_mix_options
from .branch_inputs import BranchInputs, store_input
from .launching import launch, note_call
from .loop_control import apply_control, control_tiles
from .routing import branch_operands, branch_reference, in_float32, load_branch
from .sequences import UNSPECIALIZED, in_state, token_of
from .short_convolution import rows_before

_EPSILON = tl.constexpr(STATE_EPSILON)
_STATES, _MESSAGES = tl.constexpr(4), tl.constexpr(2)  # that are loaded, and scored, together


@triton.jit
def _sums_of_rows(values: tl.tuple) -> tl.tuple:
    """Sum the rows of two or four tiles together, so that the warps meet once and not for each."""
    if len(values) == 2:
        a, b = tl.split(tl.sum(tl.join(values[0], values[1]), 1))
        sums: tl.tuple = a[:, None], b[:, None]
    else:
        first, second = tl.split(tl.sum(tl.join(tl.join(values[0], values[1]), tl.join(values[2], values[3])), 1))
        a, b = tl.split(first)
        c, d = tl.split(second)
        sums = a[:, None], b[:, None], c[:, None], d[:, None]
    return sums


@triton.jit
def _load_stored(
    rows: tl.tensor, live: tl.tensor, size: tl.tensor, first: tl.tensor, slots: tl.tuple, TOGETHER: tl.constexpr
) -> tl.tuple:
    """Load some stored states. `rows` point into the first slot, and `slots` are the first three of `Slots`."""
    count, shared, gap = slots
    loaded: tl.tuple = ()
    for index in tl.static_range(TOGETHER):
        slot = first + index + tl.where(first + index < shared, 0, gap)
        loaded = loaded + (load_constants(rows + slot * size, tl.where(first + index < count, live, False)),)
    return loaded


@triton.jit
def _mix_stored(
    loaded: tl.tuple, rows: tl.tensor, live: tl.tensor, size: tl.tensor, slots: tl.tuple, query: tl.tensor,
    MOST: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return a running softmax of stored states: its greatest score, its mass and its sum. The first are `loaded`."""
    TOGETHER: tl.constexpr = len(loaded)
    peak = tl.full((live.shape[0], 1), -1e38, tl.float32)
    mass, total = tl.zeros(peak.shape, tl.float32), tl.zeros(live.shape, tl.float32)
    for first in tl.static_range(0, MOST, TOGETHER):
        if first > 0:
            loaded = _load_stored(rows, live, size, first, slots, TOGETHER)
        products: tl.tuple = ()
        for index in tl.static_range(TOGETHER):
            products = products + (loaded[index].to(tl.float32) * query,)
        scores, highest = _sums_of_rows(products), peak
        for index in tl.static_range(TOGETHER):
            highest = tl.where(first + index < slots[0], tl.maximum(highest, scores[index]), highest)
        fade = tl.exp(peak - highest)
        peak, mass, total = highest, mass * fade, total * fade
        for index in tl.static_range(TOGETHER):
            weight = tl.where(first + index < slots[0], tl.exp(scores[index] - peak), 0.0)
            mass, total = mass + weight, total + loaded[index].to(tl.float32) * weight
    return peak, mass, total


@triton.jit
def _finish_mix(softmax: tl.tuple, unit: tl.tensor, score: tl.tensor, takes_it: tl.tensor) -> tl.tensor:
    """Return the mix, with one more state if it `takes_it`."""
    peak, mass, total = softmax
    score = tl.where(takes_it, score, float("-inf"))
    highest = tl.maximum(peak, score)
    fade, weight = tl.exp(peak - highest), tl.exp(score - highest)
    inverse = 1 / (mass * fade + weight)
    return total * (fade * inverse) + unit * (weight * inverse)


@triton.jit
def _store_unit(
    joined: tl.tensor, lengths: tl.tensor, row: tl.tensor, live: tl.tensor, column: tl.tensor, values: tl.tensor,
    squares: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Store u of some rows for the loop control, and the factors that undo it."""
    length = tl.sqrt(squares / WIDTH + _EPSILON)
    tl.store(joined + row * WIDTH + column, (values * (1 / length)).to(joined.dtype.element_ty), live)
    tl.store(lengths + row + column, length, live & (column == 0))


_COUNTS = ["region", "tokens", "adds", "count", "shared", "gap", "first_message", "messages", "restarts", "keep"]


@triton.jit(do_not_specialize=[*UNSPECIALIZED, *_COUNTS])
def _state_mix_kernel(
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
    MOST_STATES: tl.constexpr,
    MOST_MESSAGES: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """A program makes one input of its tokens. Under a loop control, `out` and `scales` are that kernel's inputs."""
    which = (tl.program_id(0) % INPUTS).to(tl.int64)
    row = ((tl.program_id(0) // INPUTS).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    # In runs of four, float16 and float32 share a layout, and no row passes through shared memory.
    token, column = tl.minimum(row, tokens - 1), tl.max_contiguous(tl.multiple_of(tl.arange(0, BLOCK), 4), 4)[None, :]
    at, within = token * WIDTH + column, column < WIDTH
    live = (row < tokens) & within
    writes = tl.where(which == 0, live, False)  # what the programs of a token have in common
    size, slots, message_slots = tl.cast(tokens, tl.int64) * WIDTH, (count, shared, gap), (messages, 0, first_message)
    if queries is not None:
        query = load_constants(queries + which * WIDTH + column, within) * WIDTH**-0.5
        first_states = _load_stored(stored + at, live, size, 0, slots, _STATES)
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
    if message_queries is not None:
        message_query = load_constants(message_queries + which * WIDTH + column, within) * WIDTH**-0.5
        first_messages = _load_stored(stored + at, live, size, 0, message_slots, _MESSAGES)
    else:
        gain = load_constants(norms + which * WIDTH + column, within)
    if queries is not None:
        softmax = _mix_stored(first_states, stored + at, live, size, slots, query, MOST_STATES)
    if message_queries is not None:
        message_softmax = _mix_stored(
            first_messages, stored + at, live, size, message_slots, message_query, MOST_MESSAGES
        )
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
    if message_queries is not None:
        squares, score, message_score, _ = _sums_of_rows((x * x, x * query, x * message_query, x))
    else:
        squares, score = _sums_of_rows((x * x, x if queries is None else x * query))
    inverse = tl.rsqrt(squares / WIDTH + _EPSILON)
    unit = x * inverse
    if keep >= 0:
        tl.store(stored + keep * size + at, unit.to(stored.dtype.element_ty), writes)

    if queries is not None:
        x = _finish_mix(softmax, unit, score * inverse, restarts == 0)
    if message_queries is not None:
        message = _finish_mix(message_softmax, unit, message_score * inverse, restarts != 0)
        squares, message_squares = _sums_of_rows((x * x, message * message))
        _store_unit(out, scales, 2 * (which * tokens + token), live, column, x, squares, WIDTH)
        _store_unit(out, scales, 2 * (which * tokens + token) + 1, live, column, message, message_squares, WIDTH)
    else:
        whole = tl.arange(0, BLOCK)[None, :]  # the hint would hide the fragments' own runs from the compiler
        store_input(out, fragments, scales, which, row, tokens, whole, x, gain, epsilon, WIDTH)


def most_states(slots: Slots) -> tuple[int, int]:
    """Return the most stored states, and the most messages, of the binary that serves these slots."""
    states, messages = _STATES.value, _MESSAGES.value
    return max(ceil_div(slots.stored, states), 1) * states, max(ceil_div(slots.messages, messages), 1) * messages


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
        _state_mix_kernel, (ceil_div(tokens, together) * count,),
        states.stored, x if states.open is None else states.open, int(states.open is not None),
        *branch_operands(branch), *history, mix.queries, control.queries if control else None, mix.norms, mix.epsilon,
        *map(int, slots), x, *out, tokens, *most_states(slots), count, width, together, block,
        **state_mix_options(device, block, convolution is not None),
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
