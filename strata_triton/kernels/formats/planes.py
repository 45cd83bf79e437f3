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
    """COUNT rows from the start of a strip, as far as the matrix has them. An output layer only loses by it."""
    if OVERLAP and ROWS <= 32768:
        start = strip_start(matrix, first, GROUPS, LAYOUT)
        end = strip_start(matrix, tl.minimum(first + COUNT, ROWS + 7), GROUPS, LAYOUT)
        prefetch(start, (end.to(tl.int64) - start.to(tl.int64)).to(tl.int32), OVERLAP)


@triton.jit
def _load(plane: tl.tensor, cell: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    return tl.load(plane.to(tl.pointer_type(KIND)) + cell).to(tl.int32)


@triton.jit
def load_cells(
    matrix: tl.tensor, row: tl.tensor, group: tl.tensor, GROUPS: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tuple:
    """The cells' records as a tuple of int32 words, and their heads as one more word."""
    RECORD_BYTES: tl.constexpr = LAYOUT & 255
    HEAD_BYTES: tl.constexpr = (LAYOUT >> 8) & 255
    CELLS: tl.constexpr = 8 * GROUPS
    strip = strip_start(matrix, row, GROUPS, LAYOUT)
    cell = tl.max_contiguous(group * 8 + (row & 7), 1)
    words = strip.to(tl.pointer_type(tl.int32)) + cell
    record: tl.tuple = ()
    for word in tl.static_range(RECORD_BYTES // 4):
        record = record + (tl.load(words + word * CELLS),)
    tail = strip + RECORD_BYTES // 4 * 4 * CELLS
    block = tl.max_contiguous(group // (LAYOUT >> 16) * 8 + (row & 7), 1)
    if HEAD_BYTES == 8:
        tl.static_assert(RECORD_BYTES % 4 == 1)
        nibbles = _load(strip + RECORD_BYTES * CELLS + 4 * GROUPS, block, tl.int32)
        record = record + (_load(tail, cell, tl.uint8) | (nibbles >> 4 * (group & 7) << 8),)
    elif RECORD_BYTES % 4 == 1:
        record = record + (_load(tail, cell, tl.uint8),)
    elif RECORD_BYTES % 4 == 2:
        record = record + (_load(tail, cell, tl.uint16),)
    elif RECORD_BYTES % 4 == 3:
        record = record + (_load(tail, cell, tl.uint16) | (_load(tail + 2 * CELLS, cell, tl.uint8) << 16),)
    if HEAD_BYTES >= 4:
        head = _load(strip + RECORD_BYTES * CELLS, block, tl.int32)
    elif HEAD_BYTES == 2:
        head = _load(strip + RECORD_BYTES * CELLS, block, tl.uint16)
    else:
        head = block * 0
    return record, head
