"""The running softmax that the attention kernels share."""

from __future__ import annotations

import math

import triton
import triton.language as tl

from .pieces import load_piece, load_pieces, store_piece
from .rope import GROUP
from .sequences import region_at

LOG2_E = tl.constexpr(math.log2(math.e))  # a kernel's `scale` includes it
UNSEEN = tl.constexpr(-1e30)  # finite, so that a split with no keys yields zeros and not NaN


@triton.jit
def begin(rows: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, SIZE: tl.constexpr, OWNED: tl.constexpr) -> tl.tuple:
    """The queries' pieces, and an empty running softmax: its peak, its mass, and totals for OWNED columns."""
    ROWS: tl.constexpr = rows.shape[0]
    totals: tl.tuple = ()
    for _ in tl.static_range((OWNED + WIDTH - 1) // WIDTH):
        totals = totals + (tl.zeros((ROWS, WIDTH), tl.float32),)
    queries = load_pieces(rows, live, WIDTH, SIZE)
    return queries, tl.full((ROWS,), UNSEEN, tl.float32), tl.zeros((ROWS,), tl.float32), totals


@triton.jit
def with_sinks(sinks: tl.tensor, live: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """Return the peak and the mass of a softmax that has seen only its sink, or nothing where it is not `live`."""
    logits = tl.load(sinks, live, other=0.0) * (LOG2_E / scale)
    return tl.where(live, logits, UNSEEN), tl.where(live, 1.0, 0.0)


@triton.jit
def _pointers(
    page: tl.tensor, CACHED: tl.constexpr, SCALES: tl.constexpr, offset: tl.tensor, KIND: tl.constexpr
) -> tl.tuple:
    """Keys or values from an element on, in one page or in each key's: with their scales if they are 8-bit codes."""
    if SCALES:
        pointers: tl.tuple = (
            region_at(page, CACHED, tl.int8) + offset,
            region_at(page, SCALES, KIND) + offset // GROUP,
        )
    else:
        pointers = (region_at(page, CACHED, KIND) + offset,)
    return pointers


@triton.jit
def head_of(
    page: tl.tensor,
    VALUES: tl.constexpr,
    KEY_SCALES: tl.constexpr,
    VALUE_SCALES: tl.constexpr,
    place: tl.tensor,
    column: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tuple:
    """Point to the keys of the KV head at `place`, and to its values from a column on."""
    return _pointers(page, 0, KEY_SCALES, place, KIND), _pointers(page, VALUES, VALUE_SCALES, place + column, KIND)


@triton.jit
def _load_cached(
    cached: tl.tuple,
    key: tl.tensor,
    live: tl.tensor,
    PIECE: tl.constexpr,
    WIDTH: tl.constexpr,
    OWNED: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    block = load_piece(cached[0] + key * SIZE, live, PIECE, WIDTH, OWNED)
    if len(cached) == 2:
        scales = load_piece(cached[1] + key * (SIZE // GROUP), live, PIECE, WIDTH // GROUP, OWNED // GROUP)
        groups = tl.reshape(block, (key.shape[0], WIDTH // GROUP, GROUP)).to(scales.dtype) * scales[:, :, None]
        block = tl.reshape(groups, (key.shape[0], WIDTH))
    return block


@triton.jit
def absorb(
    peak: tl.tensor,
    mass: tl.tensor,
    totals: tl.tuple,
    queries: tl.tuple,
    head: tl.tuple,
    key: tl.tensor,
    live: tl.tensor,
    visible: tl.tensor,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    OWNED: tl.constexpr,
    bias: tl.tensor = None,
) -> tl.tuple:
    """Fold in a head's keys and values at the places `key` of their pages.

    `live` says which exist, and `visible` who sees them; None is all. A `bias` is added to the unscaled scores.
    """
    WIDTH: tl.constexpr = queries[0].shape[1]
    scores = tl.zeros((peak.shape[0], key.shape[0]), tl.float32) if bias is None else bias
    for piece in tl.static_range(len(queries)):
        block = _load_cached(head[0], key, live, piece, WIDTH, SIZE, SIZE)
        scores = tl.dot(queries[piece], tl.trans(block), scores, input_precision="ieee")
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    # Scaled last, or only the form without a mask would fuse the two steps, and bits would follow a tile's place.
    odds = tl.exp2((scores - new_peak[:, None]) * scale)
    fade = tl.exp2((peak - new_peak) * scale)
    sums: tl.tuple = ()
    for piece in tl.static_range(len(totals)):
        block = _load_cached(head[1], key, live, piece, WIDTH, OWNED, SIZE)
        sums = sums + (tl.dot(odds.to(block.dtype), block, totals[piece] * fade[:, None], input_precision="ieee"),)
    return new_peak, mass * fade + tl.sum(odds, 1), sums


@triton.jit
def conclude(
    out: tl.tensor, totals: tl.tuple, mass: tl.tensor, gates: tl.tensor, live: tl.tensor, OWNED: tl.constexpr
) -> None:
    """Store the results, gated unless `gates` is None. `out` and `gates` point to each row."""
    for piece in tl.static_range(len(totals)):
        result = totals[piece] / mass[:, None]
        if gates is not None:
            result *= tl.sigmoid(load_piece(gates, live, piece, result.shape[1], OWNED))
        store_piece(out, result, live, piece, OWNED)
