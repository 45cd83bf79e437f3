"""A loop's control of a branch's inputs: the two low-rank matmuls and the norm, each for all the inputs at once.

Down is short and wide, so several programs share it, and up adds their terms in order. The gates never reach memory.
The reference is in `reference/state_mix.py`.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import await_inputs, load_constants
from ..matrices import DECODE_ROWS
from ..state_mix import LoopControl, Mix
from ..tiles import (
    Tile,
    ceil_div,
    gates_tile,
    gemm_tile,
    interpreted,
    launch_options,
    power_of_two,
    rows_per_program,
    warp_lanes,
    warps_of,
)
from .barrier import barrier
from .branch_inputs import BranchInputs, store_input
from .launching import launch


class ControlTiles(NamedTuple):
    down: Tile
    span: int  # of down's columns, for one program
    up: Tile | None  # a decode step takes each token by itself


def control_tiles(device: torch.device, control: LoopControl, tokens: int) -> ControlTiles:
    """A decode step spreads the weights over many programs. A prefill chunk has enough of them in its tokens."""
    (_, columns, _), exact, is_decode = control.down.shape, control.down.dtype == torch.float32, tokens <= DECODE_ROWS
    halves = ceil_div(columns, 256) * 128
    span = 512 if is_decode else halves
    if interpreted(device):
        down, span, up = Tile(32, 64, 4, 4), 128 if is_decode else halves, Tile(32, 256, 2, 4)
    elif not gates_tile(device, exact):
        down = up = gemm_tile(device, True)._replace(tokens=16)
    elif warp_lanes(device) < 32:  # on Intel each warp holds a dot's operands whole, so they come narrow
        down = up = Tile(16, 32, 1, 4, 1, 256)
    else:
        down, up = Tile(16, 16, 16, 4) if is_decode else Tile(64, 64, 2, 4, 3), Tile(64, 64, 2, 8)
    return ControlTiles(down, span, None if is_decode else up)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    if b.dtype == tl.float32:
        sums = tl.dot(a, b, sums, input_precision="ieee")
    else:
        sums = tl.dot(a.to(b.dtype), b, sums)
    return sums


@triton.jit
def _gate(x: tl.tensor) -> tl.tensor:
    """Return tanh, with an absolute error as small as float32 allows. The relative one does not count in a gate."""
    return 1 - 2 / (1 + tl.exp(2 * x))


@triton.jit(do_not_specialize=["tokens"])
def _control_down_kernel(
    joined: tl.tensor,
    down: tl.tensor,
    terms: tl.tensor,
    tokens: tl.tensor,
    COLUMNS: tl.constexpr,
    RANK: tl.constexpr,
    SPAN: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    SPLITS: tl.constexpr = (COLUMNS + SPAN - 1) // SPAN
    which, split = (tl.program_id(2) // SPLITS).to(tl.int64), tl.program_id(2) % SPLITS
    token = (tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS))[:, None]
    rank, first = (tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS))[None, :], split * SPAN
    down += (which * COLUMNS + first) * RANK
    left, column = tl.minimum(COLUMNS - first, SPAN), tl.arange(0, 32 * STEP)
    if 32 * STEP == SPAN:
        weights = load_constants(down + column[:, None] * RANK + rank, (column < left)[:, None] & (rank < RANK))
    await_inputs(OVERLAP)
    joined += (which * tokens + token) * COLUMNS + first + column[None, :]
    sums = tl.zeros((TILE_TOKENS, TILE_ROWS), tl.float32)
    if 32 * STEP == SPAN:
        sums = _dot(tl.load(joined, (token < tokens) & (column < left)[None, :], other=0.0), weights, sums)
    else:
        for start in range(0, SPAN, 32 * STEP):
            within = start + column < left
            rows = tl.load(joined + start, (token < tokens) & within[None, :], other=0.0)
            part = tl.load(down + (start + column[:, None]) * RANK + rank, within[:, None] & (rank < RANK), other=0.0)
            sums = _dot(rows, part, sums)
    tl.store(terms + ((which * tokens + token) * SPLITS + split) * RANK + rank, sums, (token < tokens) & (rank < RANK))


@triton.jit(do_not_specialize=["tokens"])
def _control_up_kernel(
    terms: tl.tensor,
    up: tl.tensor,
    joined: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    which, first = tl.program_id(2).to(tl.int64), tl.program_id(0) * TILE_ROWS
    token = (tl.program_id(1) * TILE_TOKENS + tl.arange(0, TILE_TOKENS))[:, None]
    column, row = (first + tl.arange(0, TILE_ROWS))[None, :], which * tokens + token
    up += which * (2 * WIDTH * RANK)
    await_inputs(OVERLAP)
    live = (token < tokens) & (column < WIDTH)
    y = tl.load(joined + 2 * row * WIDTH + column, live, other=0.0)
    message = tl.load(joined + (2 * row + 1) * WIDTH + column, live, other=0.0)
    y_length = tl.load(lengths + 2 * row, token < tokens, other=0.0)
    message_length = tl.load(lengths + 2 * row + 1, token < tokens, other=0.0)
    forget, gain = tl.zeros((TILE_TOKENS, TILE_ROWS), tl.float32), tl.zeros((TILE_TOKENS, TILE_ROWS), tl.float32)
    for start in range(0, RANK, 32 * STEP):
        rank = start + tl.arange(0, 32 * STEP)
        low, is_low = tl.zeros((TILE_TOKENS, 32 * STEP), tl.float32), (token < tokens) & (rank < RANK)[None, :]
        for split in tl.static_range(SPLITS):
            low += tl.load(terms + (row * SPLITS + split) * RANK + rank[None, :], is_low, other=0.0)
        weights, is_weight = up + column * RANK + rank[:, None], (column < WIDTH) & (rank < RANK)[:, None]
        forget = _dot(low, tl.load(weights, is_weight, other=0.0), forget)
        gain = _dot(low, tl.load(weights + WIDTH * RANK, is_weight, other=0.0), gain)
    result = (1 - _gate(forget)) * (y * y_length) + _gate(gain) * (message * message_length)
    tl.store(out + row * WIDTH + column, result, live)


@triton.jit
def _control_up_step_kernel(
    terms: tl.tensor,
    up: tl.tensor,
    joined: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """A program gives some columns of one token. A column's weights lie in one warp, so the warps never meet."""
    row = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    column, rank = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, BLOCK)[None, :]
    live = column < WIDTH
    weights, is_weight = (
        up + (tl.program_id(2) * 2 * WIDTH + column[:, None]) * RANK + rank,
        live[:, None] & (rank < RANK),
    )
    forget, gain = load_constants(weights, is_weight), load_constants(weights + WIDTH * RANK, is_weight)
    await_inputs(OVERLAP)
    y = tl.load(joined + 2 * row * WIDTH + column, live, other=0.0) * tl.load(lengths + 2 * row)
    message = tl.load(joined + (2 * row + 1) * WIDTH + column, live, other=0.0) * tl.load(lengths + 2 * row + 1)
    low = tl.zeros((COLUMNS, BLOCK), tl.float32)
    for split in tl.static_range(SPLITS):
        low += tl.load(tl.broadcast_to(terms + (row * SPLITS + split) * RANK + rank, low.shape), is_weight, other=0.0)
    result = (1 - _gate(tl.sum(forget * low, 1))) * y + _gate(tl.sum(gain * low, 1)) * message
    tl.store(out + row * WIDTH + column, result, live)


@triton.jit(do_not_specialize=["tokens"])
def _control_norm_kernel(
    out: tl.tensor,
    fragments: tl.tensor,
    scales: tl.tensor,
    norms: tl.tensor,
    epsilon: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    which, column = tl.program_id(1).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None]
    gain = load_constants(norms + which * WIDTH + column, column < WIDTH)
    await_inputs(OVERLAP)
    values = tl.load(out + (which * tokens + token) * WIDTH + column, (token < tokens) & (column < WIDTH), other=0.0)
    barrier()  # on a short row, several warps read each value that is about to be overwritten
    store_input(out, fragments, scales, which, token, tokens, column, values, gain, epsilon, WIDTH)


def apply_control(
    joined: torch.Tensor, lengths: torch.Tensor, mix: Mix, inputs: BranchInputs, tiles: ControlTiles
) -> None:
    """Fill `inputs` from `joined` [inputs, tokens, u(y) | u(m)], and the `lengths` that make y and m of those."""
    assert mix.control
    (count, tokens, width), rank, device = inputs.values.shape, mix.control.down.shape[2], joined.device
    (down, span, up), splits = tiles, ceil_div(2 * width, tiles.span)
    terms = lengths.new_empty(count, tokens, splits, rank)
    launch(
        _control_down_kernel, (ceil_div(tokens, down.tokens), ceil_div(rank, down.rows), count * splits),
        joined, mix.control.down, terms, tokens, 2 * width, rank, span, **launch_options(down, device),
    )  # fmt: skip
    operands = terms, mix.control.up, joined, lengths, inputs.values
    if up:
        grid = ceil_div(width, up.rows), ceil_div(tokens, up.tokens), count
        launch(_control_up_kernel, grid, *operands, tokens, width, rank, splits, **launch_options(up, device))
    else:
        block = power_of_two(rank)
        columns = 256 if interpreted(device) else max(1024 // block, 1)
        launch(
            _control_up_step_kernel, (ceil_div(width, columns), tokens, count),
            *operands, width, rank, splits, columns, block,
        )  # fmt: skip
    together = rows_per_program(device)
    launch(
        _control_norm_kernel, (ceil_div(tokens, together), count),
        *inputs, mix.norms, mix.epsilon, tokens, width, together, power_of_two(width), num_warps=warps_of(256, device),
    )  # fmt: skip
