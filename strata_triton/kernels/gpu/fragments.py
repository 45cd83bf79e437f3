"""A decode step's matmul on NVIDIA's matrix unit. A warp takes 16 rows, 4 groups and 8 tokens at a time.

The weights never leave the registers that they are decoded in. So the activations must be *fragments*: float16, in the
order in which the lanes want them. The kernel that makes them usually stores that form too, which spares a cast.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..formats.layouts import GROUP
from ..matrices import STEP_ROWS
from ..scaled import FRAGMENT_RUN, FRAGMENT_STEP, LONGEST_STEP, CastRows
from ..tiles import uses_fragments
from .cast import Activations, attach_cast, cast_rows
from .dequantize import scaled
from .results import GAIN


def fragments_of(x: Activations | CastRows) -> CastRows:
    return cast_rows(x, torch.float16, FRAGMENT_STEP, FRAGMENT_RUN)


def room_for_fragments(x: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """Allocate the fragments of rows that a kernel is about to write, which must then call `store_fragments`.

    Their scale is 1, so the rows must be of a size that suits float16, as those of a norm are. The padding
    of a row to whole steps stays unwritten, since `load_fragments` passes over it.
    """
    if not uses_fragments(x.device) or x.shape[1] % GROUP:
        return None, None
    cast = CastRows.empty(len(x), x.shape[1], False, x.device)._replace(run=FRAGMENT_RUN)
    attach_cast(x, cast, FRAGMENT_STEP)
    return cast.values, cast.scales


def room_in_decode(x: torch.Tensor | None) -> tuple[torch.Tensor | None, torch.Tensor | None, int]:
    """Do as `room_for_fragments`, and count the rows that have room. A prefill chunk needs none, and gets one.

    So one binary serves all lengths, and they keep their bits.
    """
    if x is None:
        return None, None, 0
    cast = x if len(x) <= STEP_ROWS else x[:1]
    return *room_for_fragments(cast), len(cast)


def in_fragment_order(x: torch.Tensor) -> torch.Tensor:
    """Pad rows to whole steps, and put their columns where `fragment_place` does."""
    return in_column_order(torch.nn.functional.pad(x, (0, -x.shape[1] % LONGEST_STEP)))  # it is its own inverse


def in_column_order(fragments: torch.Tensor) -> torch.Tensor:
    return fragments.unflatten(1, (-1, 4, 4, 8)).transpose(2, 3).flatten(1)


@triton.jit
def fragment_place(column: tl.tensor) -> tl.tensor:
    """Return where a column lies in its row of fragments.

    It counts in fours, so that a thread stores as many float16 as it has loaded float32.
    """
    four = column // 4
    return (four // 32 * 32 + four // 2 % 4 * 8 + four // 8 % 4 * 2 + four % 2) * 4 + column % 4


@triton.jit
def store_fragments(
    fragments: tl.tensor,
    scales: tl.tensor,
    token: tl.tensor,
    is_token: tl.tensor,
    column: tl.tensor,
    is_column: tl.tensor,
    values: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Store `values` as fragments, if there is room for them. The two masks are shaped like `token` and `column`."""
    if fragments is not None:
        STRIDE: tl.constexpr = (WIDTH + 127) // 128 * 128
        tl.store(fragments + token * STRIDE + fragment_place(column), values.to(tl.float16), is_token & is_column)
        tl.store(scales + token, 1.0, is_token)


@triton.jit
def fragment_cells(TILE_ROWS: tl.constexpr, STEP: tl.constexpr) -> tl.tuple:
    """Return the row in the tile, and the group in a step, of each cell. A lane has two, eight rows apart."""
    LANES: tl.constexpr = TILE_ROWS * STEP // 2
    cell = tl.arange(0, 2 * LANES)
    line = cell % LANES // (8 * STEP) * 16 + cell // LANES * 8 + cell // 4 % 8
    return line, cell // 32 % (STEP // 4) * 4 + cell % 4


@triton.jit
def fragment_lanes(LANES: tl.constexpr, STEP: tl.constexpr) -> tl.tuple:
    """Return the token among eight, and the group in a step, whose activations each lane loads."""
    lane = tl.arange(0, LANES)
    return lane // 4 % 8, lane // 32 % (STEP // 4) * 4 + lane % 4


@triton.jit
def load_fragments(
    x: tl.tensor,
    row: tl.tensor,
    group: tl.tensor,
    start: tl.tensor,
    GROUPS: tl.constexpr,
    WHOLE: tl.constexpr,
    live: tl.tensor = None,
) -> tl.tuple:
    """Load each lane's group, counted from `start`, of its row of `x`. Unless WHOLE, some lie past the row's end.

    Those get zeros, and so do the lanes that are not `live`.
    """
    at = (row * ((GROUPS + 3) // 4 * 128) + group // 4 * 128 + group % 4 * 8)[:, None] + tl.arange(0, 8)[None, :]
    if not WHOLE:
        live = start + group < GROUPS if live is None else live & (start + group < GROUPS)
    runs: tl.tuple = ()
    for run in tl.static_range(4):
        if live is None:
            runs = runs + (tl.load(x + at + (start + run) * 32),)
        else:
            runs = runs + (tl.load(x + at + (start + run) * 32, live[:, None], other=0.0),)
    return runs


@triton.jit
def as_weights(decoded: tl.tuple) -> tl.tensor:
    """Turn a decoder's result into what `dot_fragments` takes. The sums are then too large by GAIN."""
    return tl.reshape(scaled(decoded, GAIN, tl.float16), (2, decoded[1].shape[0] // 2, 32))


@triton.jit
def no_fragment_sums(LANES: tl.constexpr) -> tl.tuple:
    zeros = tl.zeros((LANES,), tl.float32)
    return zeros, zeros, zeros, zeros


@triton.jit
def sum_last(values: tl.tensor) -> tl.tensor:
    """Sum [rows, columns, terms] over the terms, by halves.

    That brings a sum's terms into one thread. Across warps, `tl.sum` would meet bank conflicts of 32 ways.
    """
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    TERMS: tl.constexpr = values.shape[2]
    for level in tl.static_range(1, 6):
        if (TERMS >> level) > 0:
            even, odd = tl.split(tl.reshape(values, (ROWS, COLUMNS, TERMS >> level, 2)))
            values = even + odd
    return tl.reshape(values, (ROWS, COLUMNS))


@triton.jit
def warp_terms(sums: tl.tuple, STEP: tl.constexpr) -> tl.tensor:
    """Lay out the lanes' sums as [bands of 16 rows, 2 halves, 8 rows, 8 tokens, the warps that share a band]."""
    BANDS: tl.constexpr = sums[0].shape[0] // (8 * STEP)
    joined = tl.join(tl.join(sums[0], sums[2]), tl.join(sums[1], sums[3]))
    terms = tl.permute(tl.reshape(joined, (BANDS, STEP // 4, 8, 4, 2, 2)), (0, 4, 2, 3, 5, 1))
    return tl.reshape(terms, (BANDS, 2, 8, 8, STEP // 4))
