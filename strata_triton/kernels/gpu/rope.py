"""From a projection to attention's inputs: head norms, rotary positions and the cache write in one launch."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from ..heads import HeadNorms, KeyValueCache, Rotation
from ..tiles import ceil_div, interpreted, power_of_two
from .launching import launch
from .watching import watched


@triton.jit(do_not_specialize=["total", "context"])
def _rope_kernel(
    projected: tl.tensor,
    norms: tl.tensor,
    turns: tl.tensor,
    start: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    epsilon: tl.tensor,
    total: tl.tensor,
    context: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    NORMED: tl.constexpr,
    TOGETHER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes TOGETHER of the `total` heads: each token's query, key and value heads in turn."""
    index = (tl.program_id(0).to(tl.int64) * TOGETHER + tl.arange(0, TOGETHER))[:, None]
    token, head = index // (HEADS + 2 * KV_HEADS), index % (HEADS + 2 * KV_HEADS)
    column = tl.arange(0, BLOCK)[None, :]
    live = (index < total) & (column < SIZE)
    turned = live & (column < 2 * PAIRS)
    if INTERLEAVED:
        pair, leads, partner = column // 2, column % 2 == 0, column ^ 1
    else:
        pair, leads, partner = column % PAIRS, column < PAIRS, (column + PAIRS) % (2 * PAIRS)
    position = tl.load(start) + token
    raw = tl.load(projected + index * SIZE + column, live, other=0.0)
    own, other = raw, tl.load(projected + index * SIZE + partner, turned, other=0.0)
    if NORMED:
        weight = norms + tl.where(head < HEADS, 0, SIZE)
        inverse = tl.rsqrt(tl.sum(raw * raw, 1) / SIZE + epsilon)[:, None]
        own = own * inverse * tl.load(weight + column, live, other=0.0)
        other = other * inverse * tl.load(weight + partner, turned, other=0.0)
    cosine = tl.load(turns + position * (2 * PAIRS) + pair, turned, other=1.0)
    sine = tl.load(turns + position * (2 * PAIRS) + PAIRS + pair, turned, other=0.0)
    result = own * cosine + other * tl.where(leads, -sine, sine)

    is_value = head >= HEADS + KV_HEADS
    slot = (tl.where(is_value, head - HEADS - KV_HEADS, head - HEADS) * context + position) * SIZE + column
    tl.store(queries + (token * HEADS + head) * SIZE + column, result, live & (head < HEADS))
    tl.store(keys + slot, result, live & (head >= HEADS) & (head < HEADS + KV_HEADS))
    tl.store(values + slot, raw, live & is_value)


@watched
def rotate_and_cache(
    projected: torch.Tensor, norms: HeadNorms | None, rotation: Rotation, cache: KeyValueCache, start: torch.Tensor
) -> torch.Tensor:
    """Cache the keys and values of `projected` [tokens, q | k | v] from position `start`; return the queries."""
    kv_heads, context, size = cache.keys.shape
    heads, total = projected.shape[1] // size - 2 * kv_heads, projected.numel() // size
    queries = torch.empty(len(projected), heads, size, dtype=cache.keys.dtype, device=projected.device)
    together = 256 if interpreted(projected.device) else 4
    launch(
        _rope_kernel, (ceil_div(total, together),),
        projected, norms.weights if norms else None, rotation.turns, start, queries, cache.keys, cache.values,
        norms.epsilon if norms else 0.0, total, context, heads, kv_heads, size,
        rotation.turns.shape[2], rotation.interleaved, norms is not None, together, power_of_two(size),
    )  # fmt: skip
    return queries


def rotate_and_cache_twin(
    projected: torch.Tensor, norms: HeadNorms | None, rotation: Rotation, cache: KeyValueCache, start: torch.Tensor
) -> torch.Tensor:
    kv_heads, _, size = cache.keys.shape
    heads = projected.unflatten(1, (-1, size))
    queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    positions = slice(int(start), int(start) + len(projected))
    cosine, sine = rotation.turns[positions, None].unbind(2)
    pair = torch.arange(cosine.shape[-1])
    first, second = (2 * pair, 2 * pair + 1) if rotation.interleaved else (pair, pair + len(pair))

    def rotate(x: torch.Tensor, which: int) -> torch.Tensor:
        x = torch.nn.functional.rms_norm(x, [size], norms.weights[which], norms.epsilon) if norms else x.clone()
        a, b = x[..., first], x[..., second]
        x[..., first], x[..., second] = a * cosine - b * sine, b * cosine + a * sine
        return x

    cache.keys[:, positions] = rotate(keys, 1).transpose(0, 1)
    cache.values[:, positions] = values.transpose(0, 1)
    return rotate(queries, 0)
