"""Addressing within the strips that `layouts.py` describes.

A *cell* is one group of one row. Kernels index cells as a flat vector, one or a few per thread, and
every load is one scalar per cell. Triton then keeps a cell's 32 weights in one thread.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .intrinsics import prefetch


@triton.jit
def strip_start(matrix: tl.tensor, row: tl.tensor, GROUPS: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """The address of the strip that holds `row`. `matrix` points to bytes."""
    STRIP_BYTES: tl.constexpr = 8 * (GROUPS * (LAYOUT & 255) + GROUPS // (LAYOUT >> 16) * ((LAYOUT >> 8) & 255))
    return matrix + (row >> 3).to(tl.int64) * STRIP_BYTES


@triton.jit
def prefetch_rows(
    matrix: tl.tensor,
    first: tl.tensor,
    COUNT: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    LAYOUT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Prefetch COUNT rows from the start of a strip, as far as the matrix has them.

    An output layer only loses by it, so it is left out.
    """
    if OVERLAP and ROWS <= 32768:
        start = strip_start(matrix, first, GROUPS, LAYOUT)
        end = strip_start(matrix, tl.minimum(first + COUNT, ROWS + 7), GROUPS, LAYOUT)
        prefetch(start, (end.to(tl.int64) - start.to(tl.int64)).to(tl.int32), OVERLAP)


@triton.jit
def _load(plane: tl.tensor, cell: tl.tensor, KIND: tl.constexpr, LANE_ROWS: tl.constexpr) -> tl.tensor:
    """With several LANE_ROWS, each lane loads that many neighbours at once, and the result has a layer for each."""
    start = plane.to(tl.pointer_type(KIND)) + cell
    if LANE_ROWS == 1:
        values = tl.load(start)
    else:
        # A strip may start at any multiple of 8 bytes. Intel's cards, which take this form, ask for only 4.
        run = tl.multiple_of(start[:, None] + tl.arange(0, LANE_ROWS)[None, :], (4 * LANE_ROWS, 4 * LANE_ROWS))
        values = tl.reshape(tl.trans(tl.load(run)), (LANE_ROWS * cell.shape[0],))
    return values.to(tl.int32)


@triton.jit
def _in_layers(values: tl.tensor, LAYERS: tl.constexpr) -> tl.tensor:
    """A value for each lane, repeated for each of its cells."""
    if LAYERS > 1:
        values = tl.reshape(tl.broadcast_to(values[None, :], (LAYERS, values.shape[0])), (LAYERS * values.shape[0],))
    return values


@triton.jit
def load_cells(
    matrix: tl.tensor,
    row: tl.tensor,
    group: tl.tensor,
    GROUPS: tl.constexpr,
    LAYOUT: tl.constexpr,
    LANE_ROWS: tl.constexpr = 1,
) -> tl.tuple:
    """The cells' records as a tuple of int32 words, and their heads as one more word.

    With 2 or 4 LANE_ROWS, each `row` stands for the run of so many that it lies in, whose words are loaded together.
    The result then has the first rows of all those runs, then their second rows, and so on.
    """
    RECORD_BYTES: tl.constexpr = LAYOUT & 255
    HEAD_BYTES: tl.constexpr = (LAYOUT >> 8) & 255
    CELLS: tl.constexpr = 8 * GROUPS
    strip, line = strip_start(matrix, row, GROUPS, LAYOUT), row & (8 - LANE_ROWS)
    cell = tl.max_contiguous(group * 8 + line, 1)
    words = strip.to(tl.pointer_type(tl.int32)) + cell
    record: tl.tuple = ()
    for word in tl.static_range(RECORD_BYTES // 4):
        if LANE_ROWS == 1:
            record = record + (tl.load(words + word * CELLS),)
        else:
            record = record + (_load(strip + 4 * word * CELLS, cell, tl.int32, LANE_ROWS),)
    tail, heads = strip + RECORD_BYTES // 4 * 4 * CELLS, strip + RECORD_BYTES * CELLS
    block = tl.max_contiguous(group // (LAYOUT >> 16) * 8 + line, 1)
    if HEAD_BYTES == 8:
        tl.static_assert(RECORD_BYTES % 4 == 1)
        nibbles = _load(heads + 4 * GROUPS, block, tl.int32, LANE_ROWS) >> _in_layers(4 * (group & 7), LANE_ROWS)
        record = record + (_load(tail, cell, tl.uint8, LANE_ROWS) | (nibbles << 8),)
    elif RECORD_BYTES % 4 == 1:
        record = record + (_load(tail, cell, tl.uint8, LANE_ROWS),)
    elif RECORD_BYTES % 4 == 2:
        record = record + (_load(tail, cell, tl.uint16, LANE_ROWS),)
    elif RECORD_BYTES % 4 == 3:
        low = _load(tail, cell, tl.uint16, LANE_ROWS)
        record = record + (low | (_load(tail + 2 * CELLS, cell, tl.uint8, LANE_ROWS) << 16),)
    if HEAD_BYTES >= 4:
        head = _load(heads, block, tl.int32, LANE_ROWS)
    elif HEAD_BYTES == 2:
        head = _load(heads, block, tl.uint16, LANE_ROWS)
    else:
        head = _in_layers(block * 0, LANE_ROWS)
    return record, head
