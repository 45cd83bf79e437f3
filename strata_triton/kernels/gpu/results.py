"""The epilogue of the matmuls: scale the sums, add any biases, apply the activation, and store them."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from ..activation import SILU
from ..matrices import Matrices
from .activation import activated
from .cast import SMALLEST_SCALE

# Times 8, every weight of a type with float16 scales is a whole multiple of that scale, and so
# loses nothing among float16's subnormals. The price is a limit of 8,188 on a weight's size.
GAIN = tl.constexpr(8.0)


def epilogue_operands(weights: Matrices, up: Matrices | None) -> tuple[Any, ...]:
    """Return the scales and the biases of both matrices, and the three constants of the activation."""
    if up is None:
        return weights.scales, weights.biases, None, None, *SILU
    return weights.scales, weights.biases, up.scales, up.biases, *weights.activation


@triton.jit
def times_scale(scale: tl.tensor, scales: tl.tensor, expert: tl.tensor) -> tl.tensor:
    """Return the activations' `scale`, times the expert's if it has one."""
    if scales is not None:
        scale = scale * tl.load(scales + expert)
    return scale


@triton.jit
def load_bias(biases: tl.tensor, expert: tl.tensor, row: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return tl.load(biases + expert * ROWS + tl.minimum(row, ROWS - 1))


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
    expert: tl.tensor,
    first_scales: tl.tensor,
    first_biases: tl.tensor,
    second_scales: tl.tensor,
    second_biases: tl.tensor,
    FORM: tl.constexpr,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    ROWS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """The end of all three GEMM paths: from sums of [rows, tokens] to each token's row, which is its route's.

    `expert` is one for all, or [1, tokens].
    """
    TILE_ROWS: tl.constexpr = first_sums.shape[0]
    ROW_TILES: tl.constexpr = (ROWS + TILE_ROWS - 1) // TILE_ROWS
    route, live, scale = route.to(tl.int64)[None, :], live[None, :], scale[None, :]
    column = (row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    result, factor = first_sums, times_scale(scale, first_scales, expert)
    IS_HALVED: tl.constexpr = out.dtype.element_ty == tl.float16
    if first_biases is not None:
        result, factor = result * factor + load_bias(first_biases, expert, column, ROWS), 1.0
    elif not IS_HALVED:
        result *= factor
    if GATED:
        up = second_sums * times_scale(scale, second_scales, expert)
        if second_biases is not None:
            up += load_bias(second_biases, expert, column, ROWS)
        result = activated(result, up, FORM, GATE_CAP, UP_CAP)
    elif IS_HALVED:
        peak = tl.maximum(tl.max(tl.abs(result), 0), SMALLEST_SCALE)[None, :]
        tl.store(out_scales + route * ROW_TILES + row_tile, peak * factor, live)
        result *= 1.0 / peak
    tl.store(out + route * OUT_STRIDE + column, result, live & (column < ROWS))
