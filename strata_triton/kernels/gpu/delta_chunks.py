"""The gated delta rule for prefill, in chunks of tokens that go through the matrix unit.

Take a chunk with the state S before it, and let F[i, j] be how much token j has faded by token i, and f[i] how much
S has. The corrections U that its tokens write obey (I + strict lower(b F K K')) U = b (V - f K S). That inverse
does not depend on S, so all chunks work theirs out at once, and a scan then has only matmuls left to do.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..hybrids import DeltaRule
from ..sequences import Sequences
from ..tiles import ceil_div, delta_tiles, interpreted, power_of_two, warps_of
from .convolution import convolve_into
from .launching import launch
from .pieces import bound, load_piece
from .sequences import UNSPECIALIZED, in_state, token_of

# Nothing of the state outlives such a token in float32, and the bound keeps sums of logarithms precise.
LEAST_LOG_FADE = tl.constexpr(-30.0)


@triton.jit
def rates_from(a: tl.tensor, decay: tl.tensor, b: tl.tensor) -> tl.tuple:
    """The logarithm of the state's fade, and the strength of the correction."""
    log_fade = decay * (tl.where(a > 0, a, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(a))))
    return tl.where(log_fade < LEAST_LOG_FADE, LEAST_LOG_FADE, log_fade), tl.sigmoid(b)


@triton.jit
def rates_of(row_end: tl.tensor, rates: tl.tensor, head: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    a = tl.load(row_end - HEADS + head) + tl.load(rates + HEADS + head)
    return rates_from(a, tl.load(rates + head), tl.load(row_end - 2 * HEADS + head))


@triton.jit
def gated_norm(
    read: tl.tensor, z: tl.tensor, gain: tl.tensor, epsilon: tl.tensor, SIZE: tl.constexpr, SILU: tl.constexpr
) -> tl.tensor:
    """Norm and gate the last axis. The queries' factor of 1 / sqrt(SIZE) is applied here, where it costs no range."""
    read *= SIZE**-0.5
    normed = read * tl.rsqrt(tl.sum(read * read, len(read.shape) - 1, keep_dims=True) / SIZE + epsilon) * gain
    return normed * (z * tl.sigmoid(z) if SILU else tl.sigmoid(z))


@triton.jit(do_not_specialize=["tokens"])
def _delta_solve_kernel(
    projected: tl.tensor,
    mixed: tl.tensor,
    rates: tl.tensor,
    squares: tl.tensor,
    log_fades: tl.tensor,
    tokens: tl.tensor,
    KEY_HEADS: tl.constexpr,
    RUN: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """For one chunk and head: the inverse times b, how much each token reads of each correction, and log f."""
    KIND: tl.constexpr = mixed.dtype.element_ty
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * SIZE
    chunk, head, place = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, CHUNK)
    token, i, j = chunk * CHUNK + place, place[:, None], place[None, :]
    row_end = projected + tl.minimum(token + 1, tokens) * (CHANNELS + HEADS * (SIZE + 2))
    log_fade, strength = rates_of(row_end, rates, head, HEADS)
    log_fade = tl.cumsum(tl.where(token < tokens, log_fade, 0.0), 0)  # the padding's keys are zeros
    tl.store(log_fades + (chunk * HEADS + head) * CHUNK + place, log_fade)

    queries = mixed + token * CHANNELS + head // RUN % KEY_HEADS * SIZE
    overlaps, reads = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    for piece in tl.static_range((SIZE + WIDTH - 1) // WIDTH):
        keys = load_piece(queries + KEY_HEADS * SIZE, None, piece, WIDTH, SIZE)
        overlaps = tl.dot(keys, tl.trans(keys), overlaps, input_precision="ieee")
        reads = tl.dot(load_piece(queries, None, piece, WIDTH, SIZE), tl.trans(keys), reads, input_precision="ieee")
    fades = tl.exp(tl.where(i >= j, log_fade[:, None] - log_fade[None, :], -float("inf")))
    square = squares + (chunk * HEADS + head) * (2 * CHUNK * CHUNK) + i * CHUNK + j
    tl.store(square + CHUNK * CHUNK, reads * fades)

    # Inverses of the diagonal blocks, doubled in size each round. A power series would overflow on repeated keys.
    lower = tl.where(i > j, overlaps * fades * strength[:, None], 0.0).to(KIND)
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower.to(tl.float32), 0.0))
    block = 2
    while block < CHUNK:
        bridges = tl.where(((i ^ j) & -block) == block, lower, 0.0).to(KIND)
        product = tl.dot(inverse.to(KIND), bridges, input_precision="ieee")
        inverse = tl.dot((-product).to(KIND), inverse.to(KIND), inverse, input_precision="ieee")
        block *= 2
    tl.store(square, inverse * strength[None, :])


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "region", "chunks"])
def _delta_scan_kernel(
    mixed: tl.tensor,
    squares: tl.tensor,
    log_fades: tl.tensor,
    table: tl.tensor,
    stride: tl.tensor,
    skipped: tl.tensor,
    region: tl.tensor,
    out: tl.tensor,
    chunks: tl.tensor,
    KEY_HEADS: tl.constexpr,
    RUN: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """A program carries VALUES columns of one state through all chunks.

    Everything is transposed, so that each dot's first operand is the last one's result and stays in its warp.
    """
    KIND: tl.constexpr = mixed.dtype.element_ty
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * SIZE
    PIECES: tl.constexpr = (SIZE + WIDTH - 1) // WIDTH
    head, place = tl.program_id(1), tl.arange(0, CHUNK)
    column, key = (tl.program_id(0) * VALUES + tl.arange(0, VALUES))[:, None], tl.arange(0, WIDTH)[None, :]
    entry, start = token_of(table, stride, skipped, 0)
    at = in_state(entry, region) + (head * SIZE + key) * SIZE + column
    state: tl.tuple = ()
    for piece in tl.static_range(PIECES):
        stored = tl.load(at + piece * WIDTH * SIZE, (column < SIZE) & (piece * WIDTH + key < SIZE), other=0.0)
        state = state + (tl.where(start > 0, stored, 0.0),)

    for chunk in range(0, bound(chunks)):
        token, index = (chunk * CHUNK + place).to(tl.int64), chunk * HEADS + head
        queries = mixed + token * CHANNELS + head // RUN % KEY_HEADS * SIZE
        keys: tl.tuple = ()
        recalled, read = tl.zeros((VALUES, CHUNK), tl.float32), tl.zeros((VALUES, CHUNK), tl.float32)
        for piece in tl.static_range(PIECES):
            keys = keys + (load_piece(queries + KEY_HEADS * SIZE, None, piece, WIDTH, SIZE),)
            query_piece = load_piece(queries, None, piece, WIDTH, SIZE)
            recalled = tl.dot(state[piece].to(KIND), tl.trans(keys[piece]), recalled, input_precision="ieee")
            read = tl.dot(state[piece].to(KIND), tl.trans(query_piece), read, input_precision="ieee")
        log_fade = tl.load(log_fades + index * CHUNK + place)[None, :]
        last = tl.load(log_fades + index * CHUNK + CHUNK - 1)
        values = tl.load(
            mixed + token[None, :] * CHANNELS + (2 * KEY_HEADS + head) * SIZE + column, column < SIZE, other=0.0
        )
        square = squares + index.to(tl.int64) * (2 * CHUNK * CHUNK) + place[None, :] * CHUNK + place[:, None]
        errors = values - recalled * tl.exp(log_fade)
        corrections = tl.dot(errors.to(KIND), tl.load(square), input_precision="ieee")
        read = tl.dot(
            corrections.to(KIND), tl.load(square + CHUNK * CHUNK), read * tl.exp(log_fade), input_precision="ieee"
        )
        tl.store(out + (token[None, :] * HEADS + head) * SIZE + column, read, column < SIZE)
        lasting = (corrections * tl.exp(last - log_fade)).to(KIND)
        moved: tl.tuple = ()
        for piece in tl.static_range(PIECES):
            moved = moved + (tl.dot(lasting, keys[piece], state[piece] * tl.exp(last), input_precision="ieee"),)
        state = moved

    for piece in tl.static_range(PIECES):
        tl.store(at + piece * WIDTH * SIZE, state[piece], (column < SIZE) & (piece * WIDTH + key < SIZE))


@triton.jit(do_not_specialize=["total"])
def _delta_norm_kernel(
    read: tl.tensor,
    projected: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    total: tl.tensor,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SILU: tl.constexpr,
    TOGETHER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = (tl.program_id(0).to(tl.int64) * TOGETHER + tl.arange(0, TOGETHER))[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    live, row = (index < total) & (column < SIZE), projected + index // HEADS * (CHANNELS + HEADS * (SIZE + 2))
    z = tl.load(row + CHANNELS + index % HEADS * SIZE + column, live, other=0.0)
    values, gain = (
        tl.load(read + index * SIZE + column, live, other=0.0),
        tl.load(norm + column, column < SIZE, other=0.0),
    )
    tl.store(out + index * SIZE + column, gated_norm(values.to(tl.float32), z, gain, epsilon, SIZE, SILU), live)


def prefill_in_chunks(projected: torch.Tensor, rule: DeltaRule, sequences: Sequences, exact: bool) -> torch.Tensor:
    (heads, size, _), tokens, device = rule.state.shape, len(projected), projected.device
    solve, scan = delta_tiles(device, exact)
    chunk, block, channels = solve.keys, max(power_of_two(size), 16), rule.convolution.taps.shape[1]
    chunks, dtype, values = ceil_div(tokens, chunk), torch.float32 if exact else torch.float16, min(scan.queries, block)
    sizes = rule.key_heads, rule.run, heads, size, min(solve.columns or block, block), chunk

    mixed = torch.empty(chunks * chunk, channels, dtype=dtype, device=device)
    convolve_into(mixed, projected, rule.convolution, sequences, size, 2 * rule.key_heads, rule.epsilon)
    squares = torch.empty(chunks, heads, 2, chunk, chunk, dtype=dtype, device=device)
    log_fades = torch.empty(chunks, heads, chunk, dtype=torch.float32, device=device)
    launch(
        _delta_solve_kernel, (chunks, heads),
        projected, mixed, rule.rates, squares, log_fades, tokens, *sizes, **solve.options,
    )  # fmt: skip
    read = torch.empty(chunks * chunk, heads * size, dtype=dtype, device=device)
    launch(
        _delta_scan_kernel, (ceil_div(size, values), heads),
        mixed, squares, log_fades, *sequences.operands, rule.state.offset, read, chunks, *sizes, values,
        **scan.options,
    )  # fmt: skip
    del mixed, squares
    out, together = (
        torch.empty(tokens, heads * size, dtype=torch.float32, device=device),
        256 if interpreted(device) else 16,
    )
    launch(
        _delta_norm_kernel, (ceil_div(tokens * heads, together),),
        read, projected, rule.norm, out, rule.epsilon, tokens * heads,
        channels, heads, size, rule.silu_gate, together, power_of_two(size), num_warps=warps_of(256, device),
    )  # fmt: skip
    return out
