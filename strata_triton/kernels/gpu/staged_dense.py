"""Dense matmuls of a prompt on weights that have been dequantized first, which pays once many tokens share them.

The references are `matmul.linear_reference` and `reference/hyper.py`.
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from ..matrices import Matrices
from ..scaled import CastRows
from ..tiles import Tile, ceil_div, launch_options
from .cast import Activations, cast_rows
from .launching import launch, note_call
from .results import GAIN
from .staging import stage_dense

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _product(
    x: tl.tensor, weights: tl.tensor, token: tl.tensor, row: tl.tensor, X_STRIDE: tl.constexpr, WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the [tokens, rows] sums of these rows of `x` with these of the staged weights."""
    column = tl.arange(0, 32 * STEP)
    x += token.to(tl.int64)[:, None] * X_STRIDE + column[None, :]
    weights += row[None, :] * WIDTH + column[:, None]
    sums = tl.zeros((token.shape[0], row.shape[0]), tl.float32)
    for start in range(0, WIDTH, 32 * STEP):
        if WIDTH % (32 * STEP) == 0:
            sums = tl.dot(tl.load(x + start), tl.load(weights + start), sums)
        else:
            within = column < WIDTH - start
            inputs = tl.load(x + start, within[None, :], other=0.0)
            sums = tl.dot(inputs, tl.load(weights + start, within[:, None], other=0.0), sums)
    return sums


@triton.jit(do_not_specialize=["tokens"])
def _staged_dense_kernel(
    staging: tl.tensor,
    x: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Programs that start together take eight tiles of tokens, so that both operands stay in the cache."""
    token_tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    if token_tile * TILE_TOKENS >= tokens:
        return
    token = token_tile * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    row, known = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS), tl.minimum(token, tokens - 1)
    sums = _product(x, staging, known, tl.minimum(row, ROWS - 1), X_STRIDE, WIDTH, STEP)
    sums *= tl.load(scales + known)[:, None] / GAIN
    target = out + token.to(tl.int64)[:, None] * OUT_STRIDE + row[None, :]
    tl.store(target, sums, (token < tokens)[:, None] & (row < ROWS)[None, :])


def staged_linear(x: Activations | CastRows, weights: Matrices, out: torch.Tensor, tile: Tile) -> None:
    """Multiply in float16, into the first columns of `out`. The matrix must fit the staging buffer."""
    (cast, scales, _), staging = cast_rows(x, torch.float16), stage_dense(weights)
    launch(
        _staged_dense_kernel, (8, ceil_div(weights.rows, tile.rows), ceil_div(len(cast), 8 * tile.tokens)),
        staging, cast, scales, out, len(cast), *staging.shape, cast.stride(0), out.stride(0),
        **launch_options(tile, out.device),
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _gated_mix_kernel(
    staging: tl.tensor,
    low: tl.tensor,
    scales: tl.tensor,
    normed: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    LOW_STRIDE: tl.constexpr,
    NORMED_STRIDE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A program gives some columns of the result, and computes their gates for each residual stream in turn."""
    token = tl.program_id(1) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    column, known = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS), tl.minimum(token, tokens - 1)
    # `tl.sigmoid` would negate the sums, and then ptxas 12.8 may drop the matmul as unused.
    scale, within = tl.load(scales + known)[:, None] * (-_LOG2_E / GAIN), (column < WIDTH)[None, :]
    normed += known.to(tl.int64)[:, None] * NORMED_STRIDE + column[None, :]
    total = tl.zeros((TILE_TOKENS, TILE_ROWS), tl.float32)
    for stream in range(COUNT):
        values = tl.load(normed + stream * WIDTH, within, other=0.0)
        gates = _product(low, staging, known, stream * WIDTH + tl.minimum(column, WIDTH - 1), LOW_STRIDE, RANK, STEP)
        total += values / (1 + tl.exp2(gates * scale))
    target = out + token.to(tl.int64)[:, None] * WIDTH + column[None, :]
    tl.store(target, total * (1 / COUNT), (token < tokens)[:, None] & within)


def mix_by_gates(low: CastRows, up: Matrices, normed: torch.Tensor, count: int, tile: Tile) -> torch.Tensor:
    """Do a hyper-connection's up matmul and its read in one launch, so that the gates never reach memory."""
    note_call(mix_by_gates, low, up, normed, count, tile)
    tokens, width, staging = len(normed), up.rows // count, stage_dense(up)
    out = torch.empty(tokens, width, dtype=torch.float32, device=normed.device)
    launch(
        _gated_mix_kernel, (ceil_div(width, tile.rows), ceil_div(tokens, tile.tokens)),
        staging, low.values, low.scales, normed, out, tokens, count, width, staging.shape[1], low.values.stride(0),
        normed.stride(0), **launch_options(tile, out.device),
    )  # fmt: skip
    return out
