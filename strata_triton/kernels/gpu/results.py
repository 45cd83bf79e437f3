"""The epilogue of all three GEMM paths: scale the sums, apply SwiGLU, and store them."""

from __future__ import annotations

import triton
import triton.language as tl

from .cast import SMALLEST_SCALE

# Times 8, every weight of a type with float16 scales is a whole multiple of that scale, and so
# loses nothing among float16's subnormals. The price is a limit of 8,188 on a weight's size.
GAIN = tl.constexpr(8.0)


@triton.jit
def finish(
    first_sums: tl.tensor,
    second_sums: tl.tensor,
    scale: tl.tensor,
    route: tl.tensor,
    live: tl.tensor,
    row_tile: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    ROWS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """Scale sums of [rows, tokens], apply SwiGLU if GATED, and store each token as its route's row."""
    TILE_ROWS: tl.constexpr = first_sums.shape[0]
    route = route.to(tl.int64)
    if GATED:
        gate = first_sums * scale[None, :]
        result = gate * tl.sigmoid(gate) * (second_sums * scale[None, :])
    elif out.dtype.element_ty == tl.float16:
        peak = tl.maximum(tl.max(tl.abs(first_sums), 0), SMALLEST_SCALE)
        tl.store(out_scales + route * ((ROWS + TILE_ROWS - 1) // TILE_ROWS) + row_tile, peak * scale, live)
        result = first_sums * (1.0 / peak)[None, :]
    else:
        result = first_sums * scale[None, :]
    column = row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
    tl.store(out + route[None, :] * OUT_STRIDE + column[:, None], result, live[None, :] & (column < ROWS)[:, None])
