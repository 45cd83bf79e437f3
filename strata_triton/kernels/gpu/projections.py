"""Several dense matmuls with inputs of their own. In a decode step, three matrices share a launch.

The reference is `matmul.linear_reference`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..matrices import DECODE_ROWS, Matrices, pad_to_groups
from ..tiles import ceil_div, dense_options
from ..tuning.choosing import choose_dense
from .cast import Activations
from .dense_rows import MOST_PARTS, fill_tile, stacked_tile
from .fragments import fragments_of
from .launching import launch, note_call
from .matmul import project
from .operands import operand, uses_ptx


class Projection(NamedTuple):
    x: Activations
    weights: Matrices
    out: torch.Tensor  # it gets the product in its first columns


@triton.jit(do_not_specialize=["tokens"])
def _projections_kernel(
    a: tl.tensor, a_codebook: tl.tensor, A_DECODE: tl.constexpr, A_LAYOUT: tl.constexpr, A_ROWS: tl.constexpr,
    a_x: tl.tensor, a_scales: tl.tensor, a_out: tl.tensor, A_STRIDE: tl.constexpr,
    b: tl.tensor, b_codebook: tl.tensor, B_DECODE: tl.constexpr, B_LAYOUT: tl.constexpr, B_ROWS: tl.constexpr,
    b_x: tl.tensor, b_scales: tl.tensor, b_out: tl.tensor, B_STRIDE: tl.constexpr,
    c: tl.tensor, c_codebook: tl.tensor, C_DECODE: tl.constexpr, C_LAYOUT: tl.constexpr, C_ROWS: tl.constexpr,
    c_x: tl.tensor, c_scales: tl.tensor, c_out: tl.tensor, C_STRIDE: tl.constexpr,
    PTX: tl.constexpr,
    tokens: tl.tensor,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
    LANE_ROWS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    STEP: tl.constexpr,
    HELD: tl.constexpr,
    OVERLAP: tl.constexpr = False,
) -> None:  # fmt: skip
    """The programs are ordered as in `dense_rows.py`, whose kernel has one input and one output for all three."""
    A_TILES: tl.constexpr = (A_ROWS + TILE_ROWS - 1) // TILE_ROWS
    B_TILES: tl.constexpr = (B_ROWS + TILE_ROWS - 1) // TILE_ROWS
    tile = tl.num_programs(1) - 1 - tl.program_id(1)
    if B_ROWS == 0 or tile < A_TILES:
        fill_tile(
            a, a_codebook, A_DECODE, A_LAYOUT, A_ROWS, PTX, a_x, a_scales, a_out, tokens, tile,
            GROUPS, A_STRIDE, 1, LANES, LANE_ROWS, TILE_TOKENS, TILE_ROWS, STEP, HELD, OVERLAP,
        )  # fmt: skip
    elif C_ROWS == 0 or tile < A_TILES + B_TILES:
        fill_tile(
            b, b_codebook, B_DECODE, B_LAYOUT, B_ROWS, PTX, b_x, b_scales, b_out, tokens, tile - A_TILES,
            GROUPS, B_STRIDE, 1, LANES, LANE_ROWS, TILE_TOKENS, TILE_ROWS, STEP, HELD, OVERLAP,
        )  # fmt: skip
    else:
        fill_tile(
            c, c_codebook, C_DECODE, C_LAYOUT, C_ROWS, PTX, c_x, c_scales, c_out, tokens, tile - A_TILES - B_TILES,
            GROUPS, C_STRIDE, 1, LANES, LANE_ROWS, TILE_TOKENS, TILE_ROWS, STEP, HELD, OVERLAP,
        )  # fmt: skip


def project_together(projections: Sequence[Projection], exact: bool) -> None:
    """Do up to three of a decode step's matmuls, whose inputs have one shape."""
    note_call(project_together, projections, exact)
    parts, first = [projection.weights for projection in projections], projections[0]
    tile, tokens, device = stacked_tile(parts, exact), len(first.out), first.out.device

    def operands(x: Activations, weights: Matrices, out: torch.Tensor, rows: int) -> tuple[object, ...]:
        values, scales = fragments_of(x)[:2] if tile.takes_fragments else (x.values, None)
        return *operand(weights, False), rows, values, scales, out, out.stride(0)

    arguments = [value for projection in projections for value in operands(*projection, projection.weights.rows)]
    arguments += operands(*first, 0) * (MOST_PARTS - len(parts))
    options, tiles = dense_options(tile, device), sum(ceil_div(part.rows, tile.rows) for part in parts)
    launch(
        _projections_kernel, (ceil_div(tokens, options["TILE_TOKENS"]), tiles),
        *arguments, uses_ptx(device), tokens, first.weights.groups, **options,
    )  # fmt: skip


def linear_each(
    inputs: Sequence[torch.Tensor], stacks: Sequence[Sequence[Matrices]], exact: bool, chunk: int = 0
) -> list[torch.Tensor]:
    """Do as `linear` for each input and its stack of parts. An input that is given twice is cast once."""
    activations, tokens = {id(x): Activations(pad_to_groups(x)) for x in inputs}, len(inputs[0])
    results, projections = [], []
    for x, parts in zip(inputs, stacks, strict=True):
        out, start = x.new_empty(tokens, sum(part.rows for part in parts)), 0
        results.append(out)
        for part in parts:
            projections.append(Projection(activations[id(x)], part, out[:, start:] if start else out))
            start += part.rows
    if (chunk or tokens) > DECODE_ROWS:
        for projection in projections:
            project(*projection, choose_dense(projection.weights, chunk or tokens, exact), exact)
    else:
        projections.sort(key=lambda projection: -projection.weights.rows)  # the small ones get a tile that suits them
        for first in range(0, len(projections), MOST_PARTS):
            project_together(projections[first : first + MOST_PARTS], exact)
    return results
