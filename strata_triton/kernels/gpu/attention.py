"""Causal attention over the cache. The position is read on the device, so a captured step can be replayed."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl

from ..heads import KeyValueCache
from ..matrices import WINDOW
from ..tiles import attention_splits, attention_tile, ceil_div, power_of_two
from .launching import launch

UNSEEN = tl.constexpr(-1e30)  # finite, so that a split with no keys yields zeros and not NaN


@triton.jit
def _bound(count: tl.tensor) -> tl.tensor:
    return count


if not isinstance(_bound, triton.JITFunction):
    # With NumPy 2.4, the interpreter of Triton 3.6 cannot turn a scalar into a loop bound by itself.
    _bound = lambda count: count.handle.data.item()  # noqa: E731


@triton.jit
def _absorb(
    state: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key: tl.tensor,
    last: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Fold one block of keys into the running softmax. Each query sees up to its own `last` key."""
    peak, mass, total = state
    column = tl.arange(0, queries.shape[1])[None, :]
    at = key[:, None] * SIZE + column
    live = column < SIZE
    if MASKED:
        live = live & (key < length)[:, None]
    scores = tl.dot(queries, tl.trans(tl.load(keys + at, live, other=0.0)), input_precision="ieee") * scale
    if MASKED:
        scores = tl.where(key[None, :] <= last[:, None], scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    odds = tl.exp2(scores - new_peak[:, None])
    fade = tl.exp2(peak - new_peak)
    block = tl.load(values + at, live, other=0.0)
    total = tl.dot(odds.to(block.dtype), block, total * fade[:, None], input_precision="ieee")
    return new_peak, mass * fade + tl.sum(odds, 1), total


@triton.jit
def _empty_state(ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    return tl.full((ROWS,), UNSEEN, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)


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
    BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * QUERIES  # the longest rows go first
    token = first + tl.arange(0, QUERIES)
    column = tl.arange(0, BLOCK)[None, :]
    at = (token.to(tl.int64)[:, None] * HEADS + head) * SIZE + column
    live = (token < tokens)[:, None] & (column < SIZE)
    own = tl.load(queries + at, live, other=0.0)
    keys += (head // SHARING).to(tl.int64) * context * SIZE
    values += (head // SHARING).to(tl.int64) * context * SIZE
    offset = tl.load(start)
    last, length = offset + token, offset + tl.minimum(first + QUERIES, tokens)
    seen_by_all = (offset + first + 1) // KEYS * KEYS
    peak, mass, total = _empty_state(QUERIES, BLOCK)
    for block in range(0, _bound(seen_by_all), KEYS):
        key = block + tl.arange(0, KEYS)
        peak, mass, total = _absorb((peak, mass, total), own, keys, values, key, last, length, scale, SIZE, False)
    for block in range(_bound(seen_by_all), _bound(length), KEYS):
        key = block + tl.arange(0, KEYS)
        peak, mass, total = _absorb((peak, mass, total), own, keys, values, key, last, length, scale, SIZE, True)
    tl.store(out + at, total / mass[:, None], live)


@triton.jit(do_not_specialize=["context"])
def _window_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    start: tl.tensor,
    totals: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    context: tl.tensor,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """One token's heads that share a KV head, over every SPLITS-th block of keys."""
    split, kv_head, token = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    row, column = tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    head = token * HEADS + kv_head * SHARING + row
    live = (row < SHARING)[:, None] & (column < SIZE)
    own = tl.load(queries + head[:, None] * SIZE + column, live, other=0.0)
    keys += kv_head.to(tl.int64) * context * SIZE
    values += kv_head.to(tl.int64) * context * SIZE
    length = tl.load(start) + token + 1
    last = row * 0 + length - 1
    peak, mass, total = _empty_state(ROWS, BLOCK)
    for block in range(_bound(split * KEYS), _bound(length), SPLITS * KEYS):
        key = block + tl.arange(0, KEYS)
        peak, mass, total = _absorb((peak, mass, total), own, keys, values, key, last, length, scale, SIZE, True)
    part = head * SPLITS + split
    tl.store(totals + part[:, None] * SIZE + column, total, live)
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


def attend(queries: torch.Tensor, cache: KeyValueCache, start: torch.Tensor, scale: float) -> torch.Tensor:
    """float32 [tokens, heads * size] for queries [tokens, heads, size], the first of them at position `start`."""
    (tokens, heads, size), (kv_heads, context, _), device = queries.shape, cache.keys.shape, queries.device
    sharing, block = heads // kv_heads, max(power_of_two(size), 16)
    tile = attention_tile(device, size, exact=queries.dtype == torch.float32)
    out = torch.empty(tokens, heads * size, dtype=torch.float32, device=device)
    scale *= math.log2(math.e)
    if tokens > WINDOW:
        launch(
            _prompt_kernel, (heads, ceil_div(tokens, tile.queries)),
            queries, cache.keys, cache.values, start, out, scale, tokens, context,
            heads, sharing, size, block, tile.queries, tile.keys, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        return out
    splits = attention_splits(device)
    totals = torch.empty(tokens * heads, splits, size, dtype=torch.float32, device=device)
    weights = torch.empty(tokens * heads, splits, 2, dtype=torch.float32, device=device)
    launch(
        _window_kernel, (splits, kv_heads, tokens),
        queries, cache.keys, cache.values, start, totals, weights, scale, context,
        heads, sharing, size, block, max(power_of_two(sharing), 16), tile.keys, splits, num_stages=2,
    )  # fmt: skip
    launch(_merge_kernel, (tokens * heads,), totals, weights, out, size, block, splits)
    return out


def attend_twin(queries: torch.Tensor, cache: KeyValueCache, start: torch.Tensor, scale: float) -> torch.Tensor:
    length, sharing = int(start) + len(queries), queries.shape[1] // len(cache.keys)
    keys, values = (part[:, :length].double().repeat_interleave(sharing, 0) for part in (cache.keys, cache.values))
    scores = torch.einsum("thd,hkd->htk", queries.double(), keys) * scale
    future = torch.arange(length) > torch.arange(int(start), length)[:, None]
    return torch.einsum("htk,hkd->thd", scores.masked_fill(future, -torch.inf).softmax(-1), values).flatten(1).float()
