"""The `onemkl` path: the vendor's GEMM on each dequantized expert. The host waits once, for the experts' loads."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..matrices import Matrices
from .launching import launch, rehearsing
from .narrow import narrow
from .results import GAIN, Results, finish
from .routing import SortedRoutes
from .staging import routed_first, stage
from .tiles import Tile, ceil_div


@triton.jit(do_not_specialize=["begin", "count"])
def _scatter_kernel(
    products: tl.tensor,
    order: tl.tensor,
    x_scales: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    begin: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    FAN_OUT: tl.constexpr,
    GATED: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    place = tl.minimum(tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS), count - 1)
    row = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    source = products + place.to(tl.int64)[None, :] * ((1 + GATED) * ROWS) + row[:, None]
    first_sums = tl.load(source, (row < ROWS)[:, None], other=0.0).to(tl.float32)
    second_sums = tl.load(source + GATED * ROWS, (row < ROWS)[:, None], other=0.0).to(tl.float32)
    route = tl.load(order + begin + place)
    live = tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS) < count
    scale = tl.load(x_scales + route // FAN_OUT)
    finish(first_sums, second_sums, scale, route, live, tl.program_id(1), out, out_scales, ROWS, OUT_STRIDE, GATED)


def library_gemm(
    x: torch.Tensor, weights: Matrices, out: Results, tile: Tile, exact: bool, routes: SortedRoutes, up: Matrices | None
) -> None:
    """The products of `gemm`. The tile is only that of the step that puts them in place."""
    narrowed, scales = narrow(x, 1, torch.float32 if exact else torch.float16)
    parts, fan_out = [weights, up] if up else [weights], len(routes.order) // len(x)
    if rehearsing():
        sources, loads = routes.order.new_zeros(1), [1]
    else:
        sources, loads = routes.order // fan_out, [load for load in routes.bounds.diff().tolist() if load]
    begin = 0
    for first, staging in stage(parts, routed_first(routes), len(loads), routes, narrowed.dtype):
        own_loads = loads[first : first + len(staging)]
        count = sum(own_loads)
        inputs = narrowed.index_select(0, sources[begin : begin + count])
        products = inputs.new_empty(count, len(parts) * weights.rows)
        matrices = staging.flatten(1, 2).mT
        for rows, matrix, target in zip(inputs.split(own_loads), matrices, products.split(own_loads), strict=True):
            target.addmm_(rows, matrix, beta=0, alpha=1 / GAIN.value)
        launch(
            _scatter_kernel, (ceil_div(count, tile.tokens), ceil_div(weights.rows, tile.rows)),
            products, routes.order, scales, out.values, out.scales, begin, count,
            weights.rows, out.values.stride(0), fan_out, up is not None, tile.tokens, tile.rows, num_warps=tile.warps,
        )  # fmt: skip
        begin += count
