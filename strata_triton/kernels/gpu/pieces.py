"""Heads as tuples of pieces, for dots on cards whose registers cannot hold a whole one."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def bound(count: tl.tensor) -> tl.tensor:
    return count


if not isinstance(bound, triton.JITFunction):
    # With NumPy 2.4, the interpreter of Triton 3.6 cannot turn a scalar into a loop bound by itself.
    bound = lambda count: count.handle.data.item()  # noqa: E731


@triton.jit
def load_piece(
    rows: tl.tensor, live: tl.tensor, PIECE: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """Heads are taken WIDTH columns at a time. `rows` point to them, and `live` may be None."""
    column = PIECE * WIDTH + tl.arange(0, WIDTH)[None, :]
    within = column < SIZE
    if live is not None:
        within = within & live[:, None]
    return tl.load(rows[:, None] + column, within, other=0)


@triton.jit
def load_pieces(rows: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, SIZE: tl.constexpr) -> tl.tuple:
    pieces: tl.tuple = ()
    for piece in tl.static_range((SIZE + WIDTH - 1) // WIDTH):
        pieces = pieces + (load_piece(rows, live, piece, WIDTH, SIZE),)
    return pieces


@triton.jit
def store_piece(rows: tl.tensor, piece: tl.tensor, live: tl.tensor, PIECE: tl.constexpr, SIZE: tl.constexpr) -> None:
    column = PIECE * piece.shape[1] + tl.arange(0, piece.shape[1])[None, :]
    tl.store(rows[:, None] + column, piece, live[:, None] & (column < SIZE))
