"""A hyper-connection's write and read for a window, in two launches. The twin is in `plain`.

Each program works out its product's input for itself, and hands it to its lanes through a row of scratch memory.
That costs less than a launch, and less than every lane working out its own columns. The row is 2-D because Triton
gives all loads of one shape one layout, and the cells must keep theirs.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import await_inputs, prefetch
from ..formats.planes import prefetch_rows
from ..hybrids import Connection, Streams
from ..tiles import ceil_div, lanes_of, launch_options, power_of_two, stream_tiles
from .dense_rows import row_sums, tile_rows, tile_token
from .launching import launch
from .operands import operand, uses_ptx
from .watching import watched


def injections_of(streams: Streams) -> tuple[torch.Tensor, int, int]:
    """The first three arguments of `strength_of`."""
    terms = streams.injections.shape[1]
    return streams.injections, streams.injections.stride(0) // terms, terms


@triton.jit
def strength_of(
    injections: tl.tensor, stride: tl.tensor, terms: tl.tensor, token: tl.tensor, stream: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """How much of the branch a stream gets. There are at most as many terms as streams."""
    total = tl.load(injections + token * terms * stride + stream)
    for term in tl.static_range(1, COUNT):
        value = tl.load(injections + (token * terms + tl.minimum(term, terms - 1)) * stride + stream)
        total += tl.where(term < terms, value, 0.0)
    return 2 * tl.sigmoid(total / COUNT)


@triton.jit(do_not_specialize=["stride", "terms", "tokens"])
def _streams_down_kernel(
    down: tl.tensor,
    codebook: tl.tensor,
    DECODE: tl.constexpr,
    LAYOUT: tl.constexpr,
    PTX: tl.constexpr,
    streams: tl.tensor,
    branch: tl.tensor,
    injections: tl.tensor,
    stride: tl.tensor,
    terms: tl.tensor,
    norm: tl.tensor,
    written: tl.tensor,
    normed: tl.tensor,
    scratch: tl.tensor,
    low: tl.tensor,
    epsilon: tl.tensor,
    tokens: tl.tensor,
    ROWS: tl.constexpr,
    FIRST_ROW: tl.constexpr,
    LOW_STRIDE: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """One stream's terms of some rows. Each program does the write and the norm for itself; the first keeps them."""
    stream = tl.program_id(1)
    if stream == 0:
        prefetch_rows(down, tl.program_id(0) * TILE_ROWS, TILE_ROWS, ROWS, COUNT * WIDTH // 32, LAYOUT, OVERLAP)
    prefetch(norm + stream * WIDTH, 4 * WIDTH, OVERLAP)
    await_inputs(OVERLAP)
    column = tl.arange(0, BLOCK)[None, :]
    gain = tl.load(norm + stream * WIDTH + column, column < WIDTH, other=0.0)
    inputs: tl.tuple = ()
    inverses: tl.tuple = ()
    for turn in tl.static_range(TILE_TOKENS):
        token = tile_token(2, turn, tokens, TILE_TOKENS)
        index = token * COUNT + stream
        values = tl.load(streams + index * WIDTH + column, column < WIDTH, other=0.0)
        added = tl.load(branch + token * WIDTH + column, column < WIDTH, other=0.0)
        values += strength_of(injections, stride, terms, token, stream, COUNT) * added
        own = scratch + (index * tl.num_programs(0) + tl.program_id(0)) * WIDTH
        tl.store(own + column, values * gain, column < WIDTH)
        inverse = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + epsilon)[:, None]
        if tl.program_id(0) + FIRST_ROW == 0:
            tl.store(written + index * WIDTH + column, values, column < WIDTH)
            tl.store(normed + index * WIDTH + column, values * gain * inverse, column < WIDTH)
        inputs, inverses = inputs + (own,), inverses + (inverse,)
    tl.debug_barrier()
    row, place = tile_rows(tl.program_id(0) * TILE_ROWS, ROWS, TILE_ROWS, STEP)
    OWN: tl.constexpr = WIDTH // 32
    sums = row_sums(down, codebook, DECODE, LAYOUT, PTX, row, stream * OWN, inputs, OWN, COUNT * OWN, LANES, STEP)
    for turn in tl.static_range(TILE_TOKENS):
        at = low + (tile_token(2, turn, tokens, TILE_TOKENS) * COUNT + stream) * LOW_STRIDE + FIRST_ROW + place
        tl.store(at, sums[turn] * inverses[turn], place < ROWS)


@triton.jit(do_not_specialize=["tokens"])
def _streams_up_kernel(
    up: tl.tensor,
    codebook: tl.tensor,
    DECODE: tl.constexpr,
    LAYOUT: tl.constexpr,
    PTX: tl.constexpr,
    low: tl.tensor,
    normed: tl.tensor,
    scratch: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    COLUMNS: tl.constexpr,
    RANK: tl.constexpr,
    LOW_STRIDE: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """Some columns of the result. The tile has their rows of each stream's gates."""
    first = tl.program_id(0) * COLUMNS
    for own in tl.static_range(COUNT):
        prefetch_rows(up, own * WIDTH + first, COLUMNS, COUNT * WIDTH, (RANK + 31) // 32, LAYOUT, OVERLAP)
    await_inputs(OVERLAP)
    cell = tl.arange(0, TILE_ROWS * STEP)
    line = cell // (8 * STEP) * 8 + cell % 8
    row = tl.minimum(line // COLUMNS, COUNT - 1) * WIDTH + first + line % COLUMNS
    stream, column = tl.arange(0, TILE_ROWS // COLUMNS)[:, None], first + tl.arange(0, COLUMNS)
    inner = tl.arange(0, BLOCK)[None, :]
    inputs: tl.tuple = ()
    values: tl.tuple = ()
    for turn in tl.static_range(TILE_TOKENS):
        token = tile_token(1, turn, tokens, TILE_TOKENS)
        values = values + (tl.load(normed + (token * COUNT + stream) * WIDTH + column[None, :], stream < COUNT, 0.0),)
        total = tl.zeros((1, BLOCK), tl.float32)
        for term in tl.static_range(COUNT):
            total += tl.load(low + (token * COUNT + term) * LOW_STRIDE + inner, inner < RANK, other=0.0) * (1 / COUNT)
        hidden = scratch + (token * tl.num_programs(0) + tl.program_id(0)) * BLOCK
        tl.store(hidden + inner, total * tl.sigmoid(total))
        inputs = inputs + (hidden,)
    tl.debug_barrier()
    GROUPS: tl.constexpr = (RANK + 31) // 32
    gates = row_sums(up, codebook, DECODE, LAYOUT, PTX, row, 0, inputs, GROUPS, GROUPS, LANES, STEP)
    for turn in tl.static_range(TILE_TOKENS):
        mixed = tl.sum(tl.sigmoid(tl.reshape(gates[turn], (TILE_ROWS // COLUMNS, COLUMNS))) * values[turn], 0) / COUNT
        tl.store(out + tile_token(1, turn, tokens, TILE_TOKENS) * WIDTH + column, mixed)


@watched
def read_in_window(streams: Streams, branch: torch.Tensor, connection: Connection) -> tuple[Streams, torch.Tensor]:
    (tokens, count, width), device, rank = streams.values.shape, branch.device, connection.up.columns
    rows, (down, up) = sum(part.rows for part in connection.down), stream_tiles(device, count, width, rank, tokens)
    written, normed, out = torch.empty_like(streams.values), torch.empty_like(streams.values), torch.empty_like(branch)
    low, first = torch.empty(tokens, count, rows + -rows % 4, dtype=torch.float32, device=device), 0
    block, columns = max(power_of_two(rank), 32), up.rows // power_of_two(count)
    scratch = out.new_empty(tokens * width * max(count * ceil_div(rows, down.rows), block // 8))
    for part in connection.down:
        launch(
            _streams_down_kernel, (ceil_div(part.rows, down.rows), count, ceil_div(tokens, down.tokens)),
            *operand(part, False), uses_ptx(device), streams.values, branch, *injections_of(streams), connection.norm,
            written, normed, scratch, low, connection.epsilon, tokens, part.rows, first, low.shape[2], count, width,
            power_of_two(width), lanes_of(down, device), **launch_options(down, device),
        )  # fmt: skip
        first += part.rows
    launch(
        _streams_up_kernel, (width // columns, ceil_div(tokens, up.tokens)),
        *operand(connection.up, False), uses_ptx(device), low, normed, scratch, out, tokens,
        columns, rank, low.shape[2], count, width, block, lanes_of(up, device), **launch_options(up, device),
    )  # fmt: skip
    return Streams(written, low[:, :, rank:rows]), out
