"""What a product writes, and the step that ends all three paths."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..tiles import ceil_div
from .narrow import SMALLEST_SCALE

# Times 8, every weight of a type with float16 scales is a whole multiple of that scale, and so
# loses nothing among float16's subnormals. The price is a limit of 8,188 on a weight's size.
GAIN = tl.constexpr(8.0)


class Results(NamedTuple):
    """A row per route: float32, or to halve the traffic float16, with a scale for every `span` columns."""

    values: torch.Tensor
    scales: torch.Tensor | None = None
    span: int = 0

    @classmethod
    def empty(cls, routes: int, width: int, span: int, device: torch.device) -> Results:
        values = torch.empty(routes, width, dtype=torch.float16 if span else torch.float32, device=device)
        if not span:
            return cls(values)
        return cls(values, torch.empty(routes, ceil_div(width, span), dtype=torch.float32, device=device), span)

    def take(self, routes: torch.Tensor) -> torch.Tensor:
        """Some rows in float32."""
        if self.scales is None:
            return self.values[routes]
        return self.values[routes] * self.scales[routes].repeat_interleave(self.span, 1)[:, : self.values.shape[1]]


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
