"""Hyper-connections: the write to the residual streams, a prompt's read of them, and the n-grams' gate.

The references are in `reference/hyper.py`.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..formats.intrinsics import await_inputs, load_constants
from ..hybrids import Connection, HyperState
from ..matrices import DECODE_ROWS
from ..scaled import CastRows
from ..tiles import ceil_div, gates_tile, power_of_two, rows_per_program, warps_of
from .fragments import room_for_fragments, store_fragments
from .hyper_decode import read_in_decode
from .launching import launch, note_call
from .matmul import linear
from .staged_dense import mix_by_gates
from .swiglu import activate


@triton.jit
def _normalize(values: tl.tensor, norm: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """RMS-norm each row. `norm` points to each row's weights."""
    column = tl.arange(0, values.shape[1])[None, :]
    gain = tl.load(norm + column, column < WIDTH, other=0.0)
    return values * tl.rsqrt(tl.sum(values * values, 1) / WIDTH + epsilon)[:, None] * gain


@triton.jit
def _strength_of(
    injections: tl.tensor, stride: tl.tensor, token: tl.tensor, stream: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """Return how much of the branch a residual stream gets."""
    return 2 * tl.sigmoid(tl.load(injections + token * stride + stream) / COUNT)


@triton.jit(do_not_specialize=["stride", "total"])
def _write_streams_kernel(
    streams: tl.tensor,
    branch: tl.tensor,
    injections: tl.tensor,
    stride: tl.tensor,
    norm: tl.tensor,
    normed: tl.tensor,
    fragments: tl.tensor,
    scales: tl.tensor,
    epsilon: tl.tensor,
    total: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:
    """A row is one residual stream of one token. A norm's result fits float16 as it is, so its scale is 1."""
    index = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    token, stream, column = tl.minimum(index, total - 1) // COUNT, index % COUNT, tl.arange(0, BLOCK)[None, :]
    at, live = streams + index * WIDTH + column, (index < total) & (column < WIDTH)
    gain = load_constants(norm + stream * WIDTH + column, live)
    await_inputs(OVERLAP)
    added = tl.load(branch + token * WIDTH + column, live, other=0.0)
    values = tl.load(at, live, other=0.0) + _strength_of(injections, stride, token, stream, COUNT) * added
    result = values * tl.rsqrt(tl.sum(values * values, 1) / WIDTH + epsilon)[:, None] * gain
    channel = (stream * WIDTH).to(tl.int32) + column
    store_fragments(fragments, scales, token, index < total, channel, column < WIDTH, result, OUT_STRIDE)
    tl.store(normed + token * OUT_STRIDE + channel, result, live)
    if fragments is None and scales is not None:
        tl.store(scales + token, 1.0)
    tl.store(at, values, live)  # after the sum's barrier: on a short row, several warps read each value


def write_streams(
    streams: HyperState, branch: torch.Tensor, norm: torch.Tensor, epsilon: float, exact: bool, is_decode: bool
) -> CastRows | torch.Tensor:
    """Write `branch` into the residual streams in place, and return their norm: for a GEMM, as cast rows."""
    note_call(write_streams, streams, branch, norm, epsilon, exact, is_decode)
    (tokens, count, width), device = streams.values.shape, branch.device
    normed: CastRows | torch.Tensor
    if is_decode:
        normed = values = branch.new_empty(tokens, count * width)
        fragments, scales = room_for_fragments(values)
    else:
        normed = CastRows.empty(tokens, count * width, exact, device, zeros=True)
        values, fragments, scales = normed.values, None, normed.scales
    together = rows_per_program(device)
    launch(
        _write_streams_kernel, (ceil_div(tokens * count, together),),
        streams.values, branch, streams.injections, streams.injections.stride(0), norm, values, fragments, scales,
        epsilon, tokens * count, count, width, values.stride(0), together, power_of_two(width),
        num_warps=warps_of(256, device),
    )  # fmt: skip
    return normed


@triton.jit(do_not_specialize=["tokens"])
def _mix_streams_kernel(
    gates: tl.tensor,
    normed: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.minimum(tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tokens - 1)[:, None]
    column = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for stream in tl.static_range(COUNT):
        gate = tl.sigmoid(tl.load(gates + (token * COUNT + stream) * WIDTH + column, column < WIDTH, other=0.0))
        total += gate * tl.load(normed + token * STRIDE + stream * WIDTH + column, column < WIDTH, other=0.0)
    tl.store(out + token * WIDTH + column, total / COUNT, column < WIDTH)


def mix_streams(gates: torch.Tensor, normed: torch.Tensor, count: int) -> torch.Tensor:
    note_call(mix_streams, gates, normed, count)
    tokens, width, together = len(gates), gates.shape[1] // count, rows_per_program(gates.device)
    out = torch.empty(tokens, width, dtype=torch.float32, device=gates.device)
    launch(
        _mix_streams_kernel, (ceil_div(tokens, together), ceil_div(width, 512)),
        gates, normed, out, tokens, count, width, normed.stride(0), together, 512,
    )  # fmt: skip
    return out


def hyper_connection(
    streams: HyperState, branch: torch.Tensor, connection: Connection, exact: bool, chunk: int = 0
) -> tuple[HyperState, torch.Tensor]:
    """Write the last branch, and return the new residual streams and the next branch's input.

    The old streams are used up.
    """
    count, rank, is_decode = len(connection.norm), connection.up.columns, (chunk or len(branch)) <= DECODE_ROWS
    normed = write_streams(streams, branch, connection.norm, connection.epsilon, exact, is_decode)
    if isinstance(normed, torch.Tensor):
        injections, x = read_in_decode(normed, connection, exact)
        return HyperState(streams.values, injections), x
    low = linear(normed, connection.down, exact, chunk)
    hidden = activate(low, rank, 1 / count, exact)
    if tile := gates_tile(branch.device, exact):
        x = mix_by_gates(hidden, connection.up, normed.values, count, tile)
    else:
        x = mix_streams(linear(hidden, [connection.up], exact, chunk), normed.values, count)
    return HyperState(streams.values, low[:, rank:]), x


@triton.jit(do_not_specialize=["stride", "total"])
def _gate_ngrams_kernel(
    streams: tl.tensor,
    branch: tl.tensor,
    injections: tl.tensor,
    stride: tl.tensor,
    projected: tl.tensor,
    norms: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    total: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    token, stream, column = tl.minimum(index, total - 1) // COUNT, index % COUNT, tl.arange(0, BLOCK)[None, :]
    at, live = index * WIDTH + column, (index < total) & (column < WIDTH)
    row, norms = projected + token * ((COUNT + 1) * WIDTH) + column, norms + stream * WIDTH
    values = tl.load(streams + at, live, other=0.0)
    added = tl.load(branch + token * WIDTH + column, live, other=0.0)
    query = values + _strength_of(injections, stride, token, stream, COUNT) * added
    key = _normalize(tl.load(row + stream * WIDTH, live, other=0.0), norms, epsilon, WIDTH)
    score = tl.sum(key * _normalize(query, norms + COUNT * WIDTH, epsilon, WIDTH), 1)[:, None] * WIDTH**-0.5
    root = tl.sqrt(tl.maximum(tl.abs(score), 1e-6))
    gate = tl.sigmoid(tl.where(score > 0, root, tl.where(score < 0, -root, score)))
    gated = gate * tl.load(row + COUNT * WIDTH, live, other=0.0)
    tl.store(out + at, _normalize(gated, norms + 2 * COUNT * WIDTH, epsilon, WIDTH), live)
    tl.store(streams + at, values + gated, live)


def gate_ngrams(
    streams: HyperState,
    branch: torch.Tensor,
    projected: torch.Tensor,
    norms: torch.Tensor,
    epsilon: float,
    chunk: int = 0,
) -> torch.Tensor:
    note_call(gate_ngrams, streams, branch, projected, norms, epsilon)
    (tokens, count, width), device = streams.values.shape, branch.device
    out, together = torch.empty(tokens, count * width, dtype=torch.float32, device=device), rows_per_program(device)
    launch(
        _gate_ngrams_kernel, (ceil_div(tokens * count, together),),
        streams.values, branch, streams.injections, streams.injections.stride(0), projected, norms, out, epsilon,
        tokens * count, count, width, together, power_of_two(width), num_warps=warps_of(512, device),
    )  # fmt: skip
    return out
