"""A hyper-connection's write and read in a decode step, in two launches. The reference is in `reference/hyper.py`.

Each program works out its matmul's input for itself, and hands it to its lanes through a row of scratch memory.
That costs less than a launch, and less than every lane working out its own columns. The row is 2-D because Triton
gives all loads of one shape one layout, and the cells must keep theirs.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import await_inputs, prefetch
from ..formats.planes import prefetch_rows
from ..hybrids import Connection, HyperState
from ..tiles import ceil_div, matvec_options, power_of_two, stream_tiles
from .barrier import barrier
from .launching import launch, note_call
from .operands import operand, uses_ptx
from .row_sums import row_sums, tile_cells


def injections_of(streams: HyperState) -> tuple[torch.Tensor, int, int]:
    """Return the first three arguments of `strength_of`."""
    terms = streams.injections.shape[1]
    return streams.injections, streams.injections.stride(0) // terms, terms


@triton.jit
def strength_of(
    injections: tl.tensor, stride: tl.tensor, terms: tl.tensor, token: tl.tensor, stream: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """Return how much of the branch a residual stream gets. There are at most as many terms as streams."""
    total = tl.load(injections + token * terms * stride + stream)
    for term in tl.static_range(1, COUNT):
        value = tl.load(injections + (token * terms + tl.minimum(term, terms - 1)) * stride + stream)
        total += tl.where(term < terms, value, 0.0)
    return 2 * tl.sigmoid(total / COUNT)


@triton.jit(do_not_specialize=["stride", "terms"])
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
    ROWS: tl.constexpr,
    FIRST_ROW: tl.constexpr,
    LOW_STRIDE: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    LANE_ROWS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """A program gives one residual stream's terms of some rows.

    Each does the write and the norm for itself, and the first stores them.
    """
    stream, token = tl.program_id(1), tl.program_id(2)
    if stream == 0:
        prefetch_rows(down, tl.program_id(0) * TILE_ROWS, TILE_ROWS, ROWS, COUNT * WIDTH // 32, LAYOUT, OVERLAP)
    prefetch(norm + stream * WIDTH, 4 * WIDTH, OVERLAP)
    await_inputs(OVERLAP)
    index, column = token * COUNT + stream, tl.arange(0, BLOCK)[None, :]
    values = tl.load(streams + index * WIDTH + column, column < WIDTH, other=0.0)
    added = tl.load(branch + token * WIDTH + column, column < WIDTH, other=0.0)
    gain = tl.load(norm + stream * WIDTH + column, column < WIDTH, other=0.0)
    values += strength_of(injections, stride, terms, token, stream, COUNT) * added
    scratch += (index * tl.num_programs(0) + tl.program_id(0)) * WIDTH
    tl.store(scratch + column, values * gain, column < WIDTH)
    inverse = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + epsilon)[:, None]
    if tl.program_id(0) + FIRST_ROW == 0:
        tl.store(written + index * WIDTH + column, values, column < WIDTH)
        tl.store(normed + index * WIDTH + column, values * gain * inverse, column < WIDTH)
    barrier()
    line, group = tile_cells(TILE_TOKENS, TILE_ROWS, STEP, LANE_ROWS)
    row = tl.minimum(tl.program_id(0) * TILE_ROWS + line, ROWS - 1)
    place = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    STREAM_GROUPS: tl.constexpr = WIDTH // 32
    sums = row_sums(
        down,
        codebook,
        DECODE,
        LAYOUT,
        PTX,
        row,
        group,
        stream * STREAM_GROUPS,
        scratch,
        1,
        STREAM_GROUPS,
        COUNT * STREAM_GROUPS,
        LANES,
        LANE_ROWS,
        STEP,
    )
    tl.store(low + index * LOW_STRIDE + FIRST_ROW + place, sums * inverse, place < ROWS)


@triton.jit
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
    COLUMNS: tl.constexpr,
    RANK: tl.constexpr,
    LOW_STRIDE: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    LANE_ROWS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """A program gives some columns of the result. Its tile has their rows of each residual stream's gates."""
    first = tl.program_id(0) * COLUMNS
    for index in tl.static_range(COUNT):
        prefetch_rows(up, index * WIDTH + first, COLUMNS, COUNT * WIDTH, (RANK + 31) // 32, LAYOUT, OVERLAP)
    await_inputs(OVERLAP)
    token = tl.program_id(1)
    line, group = tile_cells(TILE_TOKENS, TILE_ROWS, STEP, LANE_ROWS)
    row = tl.minimum(line // COLUMNS, COUNT - 1) * WIDTH + first + line % COLUMNS
    stream, column = tl.arange(0, TILE_ROWS // COLUMNS)[:, None], first + tl.arange(0, COLUMNS)
    values = tl.load(normed + (token * COUNT + stream) * WIDTH + column[None, :], stream < COUNT, other=0.0)
    inner, total = tl.arange(0, BLOCK)[None, :], tl.zeros((1, BLOCK), tl.float32)
    for term in tl.static_range(COUNT):
        total += tl.load(low + (token * COUNT + term) * LOW_STRIDE + inner, inner < RANK, other=0.0) * (1 / COUNT)
    scratch += (token * tl.num_programs(0) + tl.program_id(0)) * BLOCK
    tl.store(scratch + inner, total * tl.sigmoid(total))
    barrier()
    GROUPS: tl.constexpr = (RANK + 31) // 32
    gates = row_sums(
        up, codebook, DECODE, LAYOUT, PTX, row, group, 0, scratch, 1, GROUPS, GROUPS, LANES, LANE_ROWS, STEP
    )
    tl.store(out + token * WIDTH + column, tl.sum(tl.sigmoid(tl.reshape(gates, values.shape)) * values, 0) / COUNT)


def read_in_decode(
    streams: HyperState, branch: torch.Tensor, connection: Connection
) -> tuple[HyperState, torch.Tensor]:
    note_call(read_in_decode, streams, branch, connection)
    (tokens, count, width), device, rank = streams.values.shape, branch.device, connection.up.columns
    rows, (down, up) = sum(part.rows for part in connection.down), stream_tiles(device, count, width, rank)
    written, normed, out = torch.empty_like(streams.values), torch.empty_like(streams.values), torch.empty_like(branch)
    low, first = torch.empty(tokens, count, rows + -rows % 4, dtype=torch.float32, device=device), 0
    block, columns = max(power_of_two(rank), 32), up.rows // power_of_two(count)
    scratch = out.new_empty(tokens * width * max(count * ceil_div(rows, down.rows), block // 8))
    for part in connection.down:
        launch(
            _streams_down_kernel, (ceil_div(part.rows, down.rows), count, tokens),
            *operand(part, False), uses_ptx(device), streams.values, branch, *injections_of(streams), connection.norm,
            written, normed, scratch, low, connection.epsilon, part.rows, first, low.shape[2], count, width,
            power_of_two(width), **matvec_options(down, device),
        )  # fmt: skip
        first += part.rows
    launch(
        _streams_up_kernel, (width // columns, tokens),
        *operand(connection.up, False), uses_ptx(device), low, normed, scratch, out,
        columns, rank, low.shape[2], count, width, block, **matvec_options(up, device),
    )  # fmt: skip
    return HyperState(written, low[:, :, rank:rows]), out
