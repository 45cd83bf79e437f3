"""Causal attention over the cache. The position is read on the device, so a captured step can be replayed."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from ..heads import KeyValueCache
from ..matrices import WINDOW
from ..tiles import attention_splits, attention_tile, ceil_div, power_of_two, window_tile
from .launching import launch
from .watching import watched

UNSEEN = tl.constexpr(-1e30)  # finite, so that a split with no keys yields zeros and not NaN


@triton.jit
def _bound(count: tl.tensor) -> tl.tensor:
    return count


if not isinstance(_bound, triton.JITFunction):
    # With NumPy 2.4, the interpreter of Triton 3.6 cannot turn a scalar into a loop bound by itself.
    _bound = lambda count: count.handle.data.item()  # noqa: E731


@triton.jit
def _load_piece(
    rows: tl.tensor, live: tl.tensor, PIECE: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """Heads are taken WIDTH columns at a time. `rows` point to them, and `live` may be None."""
    column = PIECE * WIDTH + tl.arange(0, WIDTH)[None, :]
    within = column < SIZE
    if live is not None:
        within = within & live[:, None]
    return tl.load(rows[:, None] + column, within, other=0.0)


@triton.jit
def _store_piece(rows: tl.tensor, piece: tl.tensor, live: tl.tensor, PIECE: tl.constexpr, SIZE: tl.constexpr) -> None:
    column = PIECE * piece.shape[1] + tl.arange(0, piece.shape[1])[None, :]
    tl.store(rows[:, None] + column, piece, live[:, None] & (column < SIZE))


@triton.jit
def _begin(rows: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, SIZE: tl.constexpr, OWNED: tl.constexpr) -> tl.tuple:
    """The queries' pieces, and an empty running softmax: its peak, its mass, and totals for OWNED columns."""
    ROWS: tl.constexpr = rows.shape[0]
    queries: tl.tuple = ()
    for piece in tl.static_range((SIZE + WIDTH - 1) // WIDTH):
        queries = queries + (_load_piece(rows, live, piece, WIDTH, SIZE),)
    totals: tl.tuple = ()
    for _ in tl.static_range((OWNED + WIDTH - 1) // WIDTH):
        totals = totals + (tl.zeros((ROWS, WIDTH), tl.float32),)
    return queries, tl.full((ROWS,), UNSEEN, tl.float32), tl.zeros((ROWS,), tl.float32), totals


@triton.jit
def _absorb(
    peak: tl.tensor,
    mass: tl.tensor,
    totals: tl.tuple,
    queries: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    key: tl.tensor,
    last: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    OWNED: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Fold one block of keys into the running softmax. Each query sees up to its own `last` key."""
    WIDTH: tl.constexpr = queries[0].shape[1]
    live = key < length if MASKED else None
    scores = tl.zeros((peak.shape[0], key.shape[0]), tl.float32)
    for piece in tl.static_range(len(queries)):
        block = _load_piece(keys + key * SIZE, live, piece, WIDTH, SIZE)
        scores = tl.dot(queries[piece], tl.trans(block), scores, input_precision="ieee")
    scores *= scale
    if MASKED:
        scores = tl.where(key[None, :] <= last[:, None], scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    odds = tl.exp2(scores - new_peak[:, None])
    fade = tl.exp2(peak - new_peak)
    sums: tl.tuple = ()
    for piece in tl.static_range(len(totals)):
        block = _load_piece(values + key * SIZE, live, piece, WIDTH, OWNED)
        sums = sums + (tl.dot(odds.to(block.dtype), block, totals[piece] * fade[:, None], input_precision="ieee"),)
    return new_peak, mass * fade + tl.sum(odds, 1), sums


@triton.jit(do_not_specialize=["tokens", "context"])
def _prompt_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    start: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    context: tl.tensor,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    OWNED: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program gives OWNED columns of one head's results, for a tile of tokens."""
    if OWNED < SIZE:
        values += tl.program_id(2) * OWNED
        out += tl.program_id(2) * OWNED
    head = tl.program_id(0)
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * QUERIES  # the longest rows go first
    token = first + tl.arange(0, QUERIES)
    at = (token.to(tl.int64) * HEADS + head) * SIZE
    own, peak, mass, totals = _begin(queries + at, token < tokens, WIDTH, SIZE, OWNED)
    keys += (head // SHARING).to(tl.int64) * context * SIZE
    values += (head // SHARING).to(tl.int64) * context * SIZE
    offset = tl.load(start)
    last, length = offset + token, offset + tl.minimum(first + QUERIES, tokens)
    seen_by_all = (offset + first + 1) // KEYS * KEYS
    for block in range(0, _bound(seen_by_all), KEYS):
        key = block + tl.arange(0, KEYS)
        peak, mass, totals = _absorb(
            peak, mass, totals, own, keys, values, key, last, length, scale, SIZE, OWNED, False
        )
    for block in range(_bound(seen_by_all), _bound(length), KEYS):
        key = block + tl.arange(0, KEYS)
        peak, mass, totals = _absorb(peak, mass, totals, own, keys, values, key, last, length, scale, SIZE, OWNED, True)
    for piece in tl.static_range(len(totals)):
        _store_piece(out + at, totals[piece] / mass[:, None], token < tokens, piece, OWNED)


@triton.jit(do_not_specialize=["context"])
def _window_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    start: tl.tensor,
    parts: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    context: tl.tensor,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """One token's heads that share a KV head, over every SPLITS-th block of keys."""
    split, kv_head, token = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    row = tl.arange(0, ROWS)
    head = token * HEADS + kv_head * SHARING + row
    own, peak, mass, totals = _begin(queries + head * SIZE, row < SHARING, WIDTH, SIZE, SIZE)
    keys += kv_head.to(tl.int64) * context * SIZE
    values += kv_head.to(tl.int64) * context * SIZE
    length = tl.load(start) + token + 1
    last = row * 0 + length - 1
    for block in range(_bound(split * KEYS), _bound(length), SPLITS * KEYS):
        key = block + tl.arange(0, KEYS)
        peak, mass, totals = _absorb(peak, mass, totals, own, keys, values, key, last, length, scale, SIZE, SIZE, True)
    part = head * SPLITS + split
    for piece in tl.static_range(len(totals)):
        _store_piece(parts + part * SIZE, totals[piece], row < SHARING, piece, SIZE)
    tl.store(weights + 2 * part, peak, row < SHARING)
    tl.store(weights + 2 * part + 1, mass, row < SHARING)


@triton.jit
def _merge_kernel(
    totals: tl.tensor, weights: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr
) -> None:
    head = tl.program_id(0)
    part, column = head * SPLITS + tl.arange(0, SPLITS), tl.arange(0, BLOCK)
    parts = tl.load(totals + part[:, None] * SIZE + column[None, :], (column < SIZE)[None, :], other=0.0)
    peaks, masses = tl.load(weights + 2 * part), tl.load(weights + 2 * part + 1)
    fade = tl.exp2(peaks - tl.max(peaks, 0))
    tl.store(out + head * SIZE + column, tl.sum(parts * fade[:, None], 0) / tl.sum(masses * fade, 0), column < SIZE)


@watched
def attend(queries: torch.Tensor, cache: KeyValueCache, start: torch.Tensor, scale: float) -> torch.Tensor:
    """float32 [tokens, heads * size] for queries [tokens, heads, size], the first of them at position `start`."""
    (tokens, heads, size), (kv_heads, context, _), device = queries.shape, cache.keys.shape, queries.device
    sharing, block = heads // kv_heads, max(power_of_two(size), 16)
    tile = (attention_tile if tokens > WINDOW else window_tile)(device, size, queries.dtype == torch.float32)
    width = min(tile.columns or block, block)
    out = torch.empty(tokens, heads * size, dtype=torch.float32, device=device)
    scale *= math.log2(math.e)
    if tokens > WINDOW:
        owned = tile.results if tile.results and size % tile.results == 0 else size
        launch(
            _prompt_kernel, (heads, ceil_div(tokens, tile.queries), size // owned),
            queries, cache.keys, cache.values, start, out, scale, tokens, context,
            heads, sharing, size, width, owned, tile.queries, tile.keys, **tile.options,
        )  # fmt: skip
        return out
    splits = attention_splits(device)
    totals = torch.empty(tokens * heads, splits, size, dtype=torch.float32, device=device)
    weights = torch.empty(tokens * heads, splits, 2, dtype=torch.float32, device=device)
    launch(
        _window_kernel, (splits, kv_heads, tokens),
        queries, cache.keys, cache.values, start, totals, weights, scale, context,
        heads, sharing, size, width, max(power_of_two(sharing), tile.queries), tile.keys, splits, **tile.options,
    )  # fmt: skip
    launch(_merge_kernel, (tokens * heads,), totals, weights, out, size, block, splits)
    return out


def attend_twin(queries: torch.Tensor, cache: KeyValueCache, start: torch.Tensor, scale: float) -> torch.Tensor:
    length, sharing = int(start) + len(queries), queries.shape[1] // len(cache.keys)
    keys, values = (part[:, :length].double().repeat_interleave(sharing, 0) for part in (cache.keys, cache.values))
    scores = torch.einsum("thd,hkd->htk", queries.double(), keys) * scale
    future = torch.arange(length) > torch.arange(int(start), length)[:, None]
    return torch.einsum("htk,hkd->thd", scores.masked_fill(future, -torch.inf).softmax(-1), values).flatten(1).float()
