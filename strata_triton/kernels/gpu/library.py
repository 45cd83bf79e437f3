"""The `onemkl` path: the vendor's GEMM on dequantized weights. For experts, the host waits to learn their loads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import triton
import triton.language as tl

from ..formats.layouts import STRIP
from ..matrices import Matrices, stored_bytes
from ..paths import STAGING_BYTES
from ..scaled import CastRows, Results
from ..tiles import Tile, ceil_div
from .cast import Activations, cast_rows
from .launching import in_dry_run, launch
from .results import GAIN, epilogue_operands, finish
from .routing import SortedRoutes
from .staging import stage, staging_slots

_ROUNDING = 16  # of a batch's height: the library builds a kernel for each new shape
_LEAST_FILL = 0.75  # an expert with less than this fraction of the batch's height starts a new one
_NVFP4_SHRINK = 2.0**-4  # of a dense matrix's sums: its weights reach 2,688 before their scale, which comes later


@triton.jit(do_not_specialize=["begin", "count"])
def _scatter_kernel(
    batch_sums: tl.tensor,
    routes: tl.tensor,
    owners: tl.tensor,
    x_scales: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    begin: tl.tensor,
    count: tl.tensor,
    first_scales: tl.tensor,
    first_biases: tl.tensor,
    second_scales: tl.tensor,
    second_biases: tl.tensor,
    FORM: tl.constexpr,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    ROWS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    FAN_OUT: tl.constexpr,
    GATED: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    place = tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    route = tl.load(routes + begin + place, place < count, other=-1)
    row = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    source = batch_sums + place.to(tl.int64)[None, :] * ((1 + GATED) * ROWS) + row[:, None]
    within = (row < ROWS)[:, None] & (route >= 0)[None, :]
    first_sums = tl.load(source, within, other=0.0).to(tl.float32)
    second_sums = tl.load(source + GATED * ROWS, within, other=0.0).to(tl.float32)
    scale = tl.load(x_scales + route // FAN_OUT, route >= 0, other=0.0)
    expert = 0
    if owners is not None:
        expert = tl.load(owners + begin + place, place < count, other=0)[None, :]
    finish(
        first_sums, second_sums, scale, route, route >= 0, tl.program_id(1), out, out_scales, expert,
        first_scales, first_biases, second_scales, second_biases, FORM, GATE_CAP, UP_CAP, ROWS, OUT_STRIDE, GATED,
    )  # fmt: skip


def _shrink(parts: Sequence[Matrices]) -> float:
    """Return a power of two near the experts' scales, if those are small. Without it, sums could leave float16."""
    scales = [part.scales for part in parts if part.scales is not None]
    if len(scales) < len(parts) or in_dry_run():
        return 1.0
    largest = float(torch.stack(scales).abs().max())
    return 2.0 ** math.ceil(math.log2(largest)) if 0 < largest < 1 else 1.0


def plan_batches(bounds: np.ndarray, slots: int, only: np.ndarray | None = None) -> tuple[np.ndarray, list[np.ndarray]]:
    """The routed experts, busiest first, and for each batch of them [experts, height] places in the sorted routes.

    A batch has one height, so its experts have like loads. A place of -1 is padding.
    """
    loads = np.diff(bounds)
    if only is not None:
        loads[~np.isin(np.arange(len(loads)), only)] = 0
    experts = np.argsort(-loads, kind="stable")[: np.count_nonzero(loads)]
    heights = loads[experts] + -loads[experts] % _ROUNDING
    batches, first = [], 0
    while first < len(experts):
        count = np.count_nonzero(heights[first : first + slots] >= _LEAST_FILL * heights[first])
        members, steps = experts[first : first + count, None], np.arange(heights[first])
        batches.append(np.where(steps < loads[members], bounds[members] + steps, -1))
        first += int(count)
    return experts, batches


def library_gemm(
    x: Activations | CastRows, weights: Matrices, out: Results, tile: Tile, exact: bool, routes: SortedRoutes,
    up: Matrices | None,
) -> None:  # fmt: skip
    """Compute what `gemm` does. The tile is only that of the kernel that scatters the results."""
    cast, scales, _ = cast_rows(x, torch.float32 if exact else torch.float16, 1, 32)
    parts, fan_out = [weights, up] if up else [weights], len(routes.order) // len(cast)
    if in_dry_run():  # the sort has not run, so make up one route
        routes = SortedRoutes(routes.order.new_zeros(1), routes.bounds.new_tensor([0, 1]), {})
    only = None if weights.present is None or in_dry_run() else weights.present.cpu().numpy()
    experts, batches = plan_batches(routes.bounds.cpu().numpy(), staging_slots(parts, cast.dtype), only)
    if not batches:
        return
    places = torch.from_numpy(np.concatenate(batches, axis=None)).to(scales.device)
    padded = torch.where(places < 0, -1, routes.order[places])
    sources = padded.clamp_min(0) // fan_out
    owners, shrink = None, _shrink(parts)  # each place's expert
    if any(part.scales is not None or part.biases is not None for part in parts):
        heights = [batch.shape[1] for batch in batches for _ in batch]
        owners, scales = torch.from_numpy(np.repeat(experts, heights)).to(scales.device), scales / shrink
    stages = stage(parts, torch.from_numpy(experts).to(scales.device), list(map(len, batches)), routes, cast.dtype)
    begin = 0
    for batch, (_, staging) in zip(batches, stages, strict=True):
        inputs = cast.index_select(0, sources[begin : begin + batch.size]).unflatten(0, batch.shape)
        batch_sums = inputs.new_empty(*batch.shape, len(parts) * weights.rows)
        if not in_dry_run():  # if the library fails, that is for the path's check to find
            batch_sums.baddbmm_(inputs, staging.flatten(1, 2).mT, beta=0, alpha=shrink / GAIN.value)
        launch(
            _scatter_kernel, (ceil_div(batch.size, tile.tokens), ceil_div(weights.rows, tile.rows)),
            batch_sums, padded, owners, scales, out.values, out.scales, begin, batch.size,
            *epilogue_operands(weights, up),
            weights.rows, out.values.stride(0), fan_out, up is not None, tile.tokens, tile.rows, num_warps=tile.warps,
        )  # fmt: skip
        begin += batch.size


def library_linear(x: Activations | CastRows, weights: Matrices, out: torch.Tensor, exact: bool) -> None:
    """A dense layer, in bands of rows that each fit the staging buffer. A band is staged as a lone expert."""
    cast, scales, _ = cast_rows(x, torch.float32 if exact else torch.float16, 1, 32)
    cast, bounds = cast[:, : weights.groups * 32], torch.arange(2, dtype=torch.int32, device=scales.device)
    only, height = bounds[:1], max(STAGING_BYTES // cast[0].nbytes // STRIP, 1) * STRIP
    shrink = 1.0
    if weights.kind.name == "NVFP4":
        shrink, scales = _NVFP4_SHRINK, scales / _NVFP4_SHRINK
    for first in range(0, weights.rows, height):
        table = weights.table + stored_bytes(weights.kind, first, weights.columns) if first else weights.table
        band = replace(weights, rows=min(height, weights.rows - first), table=table)
        ((_, staging),) = stage([band], only, [1], SortedRoutes(only, bounds, {}), cast.dtype)
        if not in_dry_run():
            sums = cast.new_empty(len(cast), band.rows)
            sums.addmm_(cast, staging[0, 0].T, beta=0, alpha=shrink / GAIN.value)
            torch.mul(sums, scales[:, None], out=out[:, first : first + band.rows])
        del staging  # before the next band's is made
