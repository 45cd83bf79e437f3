"""Rotary positions, the cache write and attention."""

from __future__ import annotations

import functools
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..heads import HeadNorms, KeyValueCache, Rotation
from ..matrices import WINDOW
from . import workers
from .compiling import at, bits_of_float, exp, kernel
from .simd import F32, I16, I64, Simd, Vector
from .tokenwise import normalize


@kernel()
def _half_bits(value: np.float32) -> int:
    """The nearest float16. numba has no such type."""
    size, sign = abs(value), (bits_of_float(value) >> 16) & 0x8000
    if not size < np.float32(65520):
        return int(sign | (0x7E00 if np.isnan(size) else 0x7C00))
    if size < np.float32(2**-14):  # adding a half rounds to float16's subnormal steps
        return int(sign | (bits_of_float(size + np.float32(0.5)) - 0x3F000000))
    bits = bits_of_float(size)
    return int(sign | ((bits - 0x38000000 + 0xFFF + ((bits >> 13) & 1)) >> 13))


@kernel()
def _rotate_and_cache(
    projected: int, tokens: int, heads: int, kv_heads: int, size: int, norms: int, epsilon: float, turns: int,
    pairs: int, interleaved: bool, start: int, queries: int, keys: int, values: int, context: int, item_bytes: int,
) -> None:  # fmt: skip
    source = numba.carray(at(projected, np.float32), (tokens, heads + 2 * kv_heads, size))
    own = np.empty(size, np.float32)
    for token in range(tokens):
        position = at(start, np.int32)[0] + token
        turn = at(turns + 8 * position * pairs, np.float32)
        for head in range(heads + 2 * kv_heads):
            for i in range(size):
                own[i] = source[token, head, i]
            if head < heads + kv_heads:
                if norms:
                    normalize(own, norms + 4 * size * (head >= heads), epsilon, own)
                for j in range(pairs):
                    a, b = (2 * j, 2 * j + 1) if interleaved else (j, j + pairs)
                    cosine, sine = turn[j], turn[pairs + j]
                    own[a], own[b] = own[a] * cosine - own[b] * sine, own[b] * cosine + own[a] * sine
            if head < heads:
                target, stored_bytes = queries + 4 * (token * heads + head) * size, 4
            else:
                cache = keys if head < heads + kv_heads else values
                target = cache + item_bytes * ((head - heads) % kv_heads * context + position) * size
                stored_bytes = item_bytes
            for i in range(size):
                if stored_bytes == 4:
                    at(target, np.float32)[i] = own[i]
                else:
                    at(target, np.uint16)[i] = _half_bits(own[i])


def rotate_and_cache(
    projected: torch.Tensor, norms: HeadNorms | None, rotation: Rotation, cache: KeyValueCache, start: torch.Tensor
) -> torch.Tensor:
    """Cache the keys and values of `projected` [tokens, q | k | v] from position `start`; return the queries."""
    (tokens, width), (kv_heads, context, size) = projected.shape, cache.keys.shape
    heads = width // size - 2 * kv_heads
    queries = projected.new_empty(tokens, heads, size)
    _rotate_and_cache(
        projected.data_ptr(), tokens, heads, kv_heads, size,
        norms.weights.data_ptr() if norms else 0, norms.epsilon if norms else 0.0,
        rotation.turns.data_ptr(), rotation.turns.shape[2], rotation.interleaved, start.data_ptr(),
        queries.data_ptr(), cache.keys.data_ptr(), cache.values.data_ptr(), context, cache.keys.element_size(),
    )  # fmt: skip
    return queries


def _cached_row(simd: Simd, size: int, item_bytes: int, cached: ir.Value, index: ir.Value) -> Vector:
    pointer, offset = simd.pointer(cached), simd.builder.mul(index, I64(size * item_bytes))
    if item_bytes == 4:
        return simd.load(F32, size, pointer, offset)
    return simd.load(I16, size, pointer, offset).from_halves()


@intrinsic(prefer_literal=True)
def _score(typing_context: Any, size: Any, item_bytes: Any, keys: Any, length: Any, query: Any, out: Any) -> Any:
    """Dot a query with each of the first `length` keys."""
    if not (isinstance(size, types.Literal) and isinstance(item_bytes, types.Literal)):
        return None

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        simd, count = Simd(context, builder), size.literal_value
        own, padding = simd.load(F32, count, simd.pointer(arguments[4])), simd.constant(F32, [0] * count)
        lanes = [min(lane, count) for lane in range(1 << (count - 1).bit_length())]
        with cgutils.for_range(builder, arguments[3]) as loop:
            terms = own * _cached_row(simd, count, item_bytes.literal_value, arguments[2], loop.index)
            score = simd.from_scalars([terms.pick(lanes, padding).total()])
            simd.store(score, simd.pointer(arguments[5]), builder.mul(loop.index, I64(4)))

    return types.void(size, item_bytes, *[types.intp] * 4), emit


@intrinsic(prefer_literal=True)
def _mix(typing_context: Any, size: Any, item_bytes: Any, values: Any, length: Any, shares: Any, out: Any) -> Any:
    """Sum the first `length` values, each times its share."""
    if not (isinstance(size, types.Literal) and isinstance(item_bytes, types.Literal)):
        return None

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        simd, count = Simd(context, builder), size.literal_value
        total = cgutils.alloca_once_value(builder, simd.constant(F32, [0] * count).value)
        with cgutils.for_range(builder, arguments[3]) as loop:
            share = simd.load(F32, 1, simd.pointer(arguments[4]), builder.mul(loop.index, I64(4))).repeat(count)
            term = share * _cached_row(simd, count, item_bytes.literal_value, arguments[2], loop.index)
            builder.store((term + Vector(simd, builder.load(total))).value, total)
        simd.store(Vector(simd, builder.load(total)), simd.pointer(arguments[5]))

    return types.void(size, item_bytes, *[types.intp] * 4), emit


@kernel()
def _softmax(address: int, length: int, scale: float) -> None:
    scores, peak, mass = at(address, np.float32), np.float32(-np.inf), np.float32(0)
    for i in range(length):
        peak = scores[i] if scores[i] > peak else peak
    for i in range(length):
        scores[i] = exp((scores[i] - peak) * np.float32(scale))
        mass += scores[i]
    for i in range(length):
        scores[i] /= mass


@functools.cache
def _window_kernel(size: int, item_bytes: int) -> Any:
    @kernel(f"_{size}_{item_bytes}", parallel=True)
    def attend_window(
        queries: int, tokens: int, heads: int, sharing: int, keys: int, values: int, context: int, start: int,
        scale: float, scratch: int, out: int,
    ) -> None:  # fmt: skip
        for task in numba.prange(tokens * heads):
            index = np.intp(task)
            length, scores = start + index // heads + 1, scratch + 4 * index * (start + tokens)
            offset = index % heads // sharing * context * size * item_bytes
            _score(size, item_bytes, keys + offset, length, queries + 4 * index * size, scores)
            _softmax(scores, length, scale)
            _mix(size, item_bytes, values + offset, length, scores, out + 4 * index * size)

    return attend_window


def attend(queries: torch.Tensor, cache: KeyValueCache, start: torch.Tensor, scale: float) -> torch.Tensor:
    """float32 [tokens, heads * size] for queries [tokens, heads, size], the first of them at position `start`."""
    (tokens, heads, size), (kv_heads, context, _), first = queries.shape, cache.keys.shape, int(start)
    length = first + tokens
    if tokens > WINDOW:
        keys, values = (part[None, :, :length].float() for part in (cache.keys, cache.values))
        visible = torch.arange(length) <= torch.arange(first, length)[:, None]
        mixed = torch.nn.functional.scaled_dot_product_attention(
            queries.transpose(0, 1)[None], keys, values, visible, scale=scale, enable_gqa=True
        )
        return mixed[0].transpose(0, 1).flatten(1).contiguous()
    out = queries.new_empty(tokens, heads * size)
    scores = queries.new_empty(tokens * heads, length)
    with workers.turn:
        workers.count()  # sets this thread's count, if nothing has yet
        _window_kernel(size, cache.keys.element_size())(
            queries.data_ptr(), tokens, heads, heads // kv_heads, cache.keys.data_ptr(), cache.values.data_ptr(),
            context, first, scale, scores.data_ptr(), out.data_ptr(),
        )  # fmt: skip
    return out
