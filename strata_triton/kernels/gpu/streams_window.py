"""A hyper-connection's write and read for a window, in two launches. The twin is in `plain`."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import await_inputs, prefetch
from ..formats.planes import prefetch_rows
from ..hybrids import Connection, Streams
from ..tiles import ceil_div, lanes_of, launch_options, power_of_two, stream_tiles
from .dense_rows import row_sums, tile_rows
from .launching import launch
from .matvec import load_groups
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


@triton.jit
def _written(sources: tl.tuple, group: tl.tensor, COLUMNS: tl.constexpr, WHOLE: tl.constexpr) -> tl.tensor:
    stream, branch, strength, norm = sources
    values = load_groups(stream, group, COLUMNS, WHOLE) + strength * load_groups(branch, group, COLUMNS, WHOLE)
    return values * load_groups(norm, group, COLUMNS, WHOLE)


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
    low: tl.tensor,
    epsilon: tl.tensor,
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
    stream, token = tl.program_id(1), tl.program_id(2)
    if stream == 0:
        prefetch_rows(down, tl.program_id(0) * TILE_ROWS, TILE_ROWS, ROWS, COUNT * WIDTH // 32, LAYOUT, OVERLAP)
    prefetch(norm + stream * WIDTH, 4 * WIDTH, OVERLAP)
    await_inputs(OVERLAP)
    index, column = token * COUNT + stream, tl.arange(0, BLOCK)
    streams, branch, norm = streams + index * WIDTH, branch + token * WIDTH, norm + stream * WIDTH
    strength = strength_of(injections, stride, terms, token, stream, COUNT)
    values = tl.load(streams + column, column < WIDTH, other=0.0)
    added = tl.load(branch + column, column < WIDTH, other=0.0)
    row, place = tile_rows(tl.program_id(0) * TILE_ROWS, ROWS, TILE_ROWS, STEP)
    sums = row_sums(
        down, codebook, DECODE, LAYOUT, PTX, row, stream * (WIDTH // 32), _written, (streams, branch, strength, norm),
        WIDTH, COUNT * WIDTH // 32, LANES, STEP,
    )  # fmt: skip
    values += strength * added
    inverse = tl.rsqrt(tl.sum(values * values, 0) / WIDTH + epsilon)
    tl.store(low + index * LOW_STRIDE + FIRST_ROW + place, sums * inverse, place < ROWS)
    if tl.program_id(0) + FIRST_ROW == 0:
        tl.store(written + index * WIDTH + column, values, column < WIDTH)
        gain = tl.load(norm + column, column < WIDTH)
        tl.store(normed + index * WIDTH + column, values * inverse * gain, column < WIDTH)


@triton.jit
def _activated(sources: tl.tuple, group: tl.tensor, COLUMNS: tl.constexpr, WHOLE: tl.constexpr) -> tl.tensor:
    total = load_groups(sources[0], group, COLUMNS, WHOLE)
    for term in tl.static_range(1, len(sources)):
        total += load_groups(sources[term], group, COLUMNS, WHOLE)
    total *= 1 / len(sources)
    return total * tl.sigmoid(total)


@triton.jit
def _streams_up_kernel(
    up: tl.tensor,
    codebook: tl.tensor,
    DECODE: tl.constexpr,
    LAYOUT: tl.constexpr,
    PTX: tl.constexpr,
    low: tl.tensor,
    normed: tl.tensor,
    out: tl.tensor,
    RANK: tl.constexpr,
    LOW_STRIDE: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """Eight columns of the result. The tile has their strip of each stream's gates."""
    for strip in tl.static_range(COUNT):
        prefetch_rows(up, strip * WIDTH + tl.program_id(0) * 8, 8, COUNT * WIDTH, (RANK + 31) // 32, LAYOUT, OVERLAP)
    await_inputs(OVERLAP)
    token, cell = tl.program_id(1), tl.arange(0, TILE_ROWS * STEP)
    row = tl.minimum(cell // (8 * STEP), COUNT - 1) * WIDTH + tl.program_id(0) * 8 + cell % 8
    stream, column = tl.arange(0, TILE_ROWS // 8)[:, None], tl.program_id(0) * 8 + tl.arange(0, 8)
    values = tl.load(normed + (token * COUNT + stream) * WIDTH + column[None, :], stream < COUNT, other=0.0)
    terms: tl.tuple = ()
    for term in tl.static_range(COUNT):
        terms = terms + (low + (token * COUNT + term) * LOW_STRIDE,)
    gates = row_sums(up, codebook, DECODE, LAYOUT, PTX, row, 0, _activated, terms, RANK, (RANK + 31) // 32, LANES, STEP)
    tl.store(out + token * WIDTH + column, tl.sum(tl.sigmoid(gates) * values, 0) / COUNT)


@watched
def read_in_window(streams: Streams, branch: torch.Tensor, connection: Connection) -> tuple[Streams, torch.Tensor]:
    (tokens, count, width), device, rank = streams.values.shape, branch.device, connection.up.columns
    rows, (down, up) = sum(part.rows for part in connection.down), stream_tiles(device, count, width, rank)
    written, normed, out = torch.empty_like(streams.values), torch.empty_like(streams.values), torch.empty_like(branch)
    low, first = torch.empty(tokens, count, rows + -rows % 4, dtype=torch.float32, device=device), 0
    for part in connection.down:
        launch(
            _streams_down_kernel, (ceil_div(part.rows, down.rows), count, tokens),
            *operand(part, False), uses_ptx(device), streams.values, branch, *injections_of(streams), connection.norm,
            written, normed, low, connection.epsilon, part.rows, first, low.shape[2], count, width,
            power_of_two(width), lanes_of(down, device), **launch_options(down, device),
        )  # fmt: skip
        first += part.rows
    launch(
        _streams_up_kernel, (width // 8, tokens),
        *operand(connection.up, False), uses_ptx(device), low, normed, out,
        rank, low.shape[2], count, width, lanes_of(up, device), **launch_options(up, device),
    )  # fmt: skip
    return Streams(written, low[:, :, rank:rows]), out
