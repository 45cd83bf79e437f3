"""RoPE, the cache write and attention."""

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

from ..heads import CACHE_GROUP, HeadNorms, KeyValueCache, RopeTable
from ..hybrids import Selection
from ..matrices import DECODE_ROWS
from ..reference.indexer import positions_read
from . import workers
from .compiling import at, bits_of_float, exp, kernel
from .simd import F32, I8, I16, I64, Simd, Vector
from .tokenwise import each_token, normalize

_QUERY_BLOCK = 64  # the fewest of a prompt's tokens that attend in one call


@kernel()
def _half_bits(value: np.float32) -> int:
    """Return the bits of the nearest float16. numba has no such type."""
    size, sign = abs(value), (bits_of_float(value) >> 16) & 0x8000
    if not size < np.float32(65520):
        return int(sign | (0x7E00 if np.isnan(size) else 0x7C00))
    if size < np.float32(2**-14):  # adding a half rounds to float16's subnormal steps
        return int(sign | (bits_of_float(size + np.float32(0.5)) - 0x3F000000))
    bits = bits_of_float(size)
    return int(sign | ((bits - 0x38000000 + 0xFFF + ((bits >> 13) & 1)) >> 13))


@kernel()
def _rotate_and_cache(
    projected: int, tokens: int, heads: int, kv_heads: int, size: int, norms: int, epsilon: float, cos_sin: int,
    pairs: int, interleaved: bool, start: int, queries: int, keys: int, values: int, context: int, item_bytes: int,
    origin: int,
) -> None:  # fmt: skip
    """The cache's first row is for position `origin`."""
    source = numba.carray(at(projected, np.float32), (tokens, heads + 2 * kv_heads, size))
    vector = np.empty(size, np.float32)
    for token in range(tokens):
        position = at(start, np.int32)[0] + token
        cos_sin_row = at(cos_sin + 8 * position * pairs, np.float32)
        for head in range(heads + 2 * kv_heads):
            for i in range(size):
                vector[i] = source[token, head, i]
            if head < heads + kv_heads:
                if norms:
                    normalize(vector, norms + 4 * size * (head >= heads), epsilon, vector)
                for j in range(pairs):
                    a, b = (2 * j, 2 * j + 1) if interleaved else (j, j + pairs)
                    cosine, sine = cos_sin_row[j], cos_sin_row[pairs + j]
                    vector[a], vector[b] = vector[a] * cosine - vector[b] * sine, vector[b] * cosine + vector[a] * sine
            if head < heads:
                target, stored_bytes = queries + 4 * (token * heads + head) * size, 4
            else:
                cache = keys if head < heads + kv_heads else values
                target = cache + item_bytes * ((head - heads) % kv_heads * context + position - origin) * size
                stored_bytes = item_bytes
            for i in range(size):
                if stored_bytes == 4:
                    at(target, np.float32)[i] = vector[i]
                else:
                    at(target, np.uint16)[i] = _half_bits(vector[i])


def rotate_and_cache(
    projected: torch.Tensor,
    norms: HeadNorms | None,
    rope_table: RopeTable,
    cache: KeyValueCache,
    start: torch.Tensor,
    gated: bool = False,
) -> torch.Tensor:
    """Cache the keys and values of `projected` [tokens, q | k | v] from position `start`; return the queries."""
    tokens, (kv_heads, _, size) = len(projected), cache.keys.shape
    if gated:
        every = projected.unflatten(1, (-1, size))
        projected = torch.cat([every[:, : -2 * kv_heads : 2], every[:, -2 * kv_heads :]], 1).flatten(1)
    projected, heads = projected.contiguous(), projected.shape[1] // size - 2 * kv_heads
    queries, coded = projected.new_empty(tokens, heads, size), cache.is_coded
    keys, values = projected.new_empty(2, kv_heads, tokens, size) if coded else (cache.keys, cache.values)
    _rotate_and_cache(
        projected.data_ptr(), tokens, heads, kv_heads, size,
        norms.weights.data_ptr() if norms else 0, norms.epsilon if norms else 0.0,
        rope_table.cos_sin.data_ptr(), rope_table.cos_sin.shape[2], rope_table.interleaved, start.data_ptr(),
        queries.data_ptr(), keys.data_ptr(), values.data_ptr(), keys.shape[1], keys.element_size(),
        int(start) if coded else 0,
    )  # fmt: skip
    if coded:
        cache.write(int(start), keys, values)
    return queries


def _floats(simd: Simd, count: int, item_bytes: int, address: ir.Value, row: ir.Value) -> Vector:
    pointer, offset = simd.pointer(address), simd.builder.mul(row, I64(count * item_bytes))
    if item_bytes == 1:
        return simd.load(I8, count, pointer, offset).floats()
    if item_bytes == 2:
        return simd.load(I16, count, pointer, offset).from_halves()
    return simd.load(F32, count, pointer, offset)


def _cached_row(simd: Simd, form: int, cached: ir.Value, scales: ir.Value, rows: ir.Value, index: ir.Value) -> Vector:
    """The row whose number is entry `index` of an int64 list. `form` is as `_token_kernel` packs it."""
    size, item_bytes, scale_bytes = form >> 8, form >> 4 & 15, form & 15
    row = simd.load(I64, 1, simd.pointer(rows), simd.builder.mul(index, I64(8))).lane(0)
    values = _floats(simd, size, item_bytes, cached, row)
    if not scale_bytes:
        return values
    return values * _floats(simd, size // CACHE_GROUP, scale_bytes, scales, row).repeat(CACHE_GROUP)


@intrinsic(prefer_literal=True)
def _score(typing_context: Any, form: Any, keys: Any, scales: Any, rows: Any, length: Any, query: Any, out: Any) -> Any:
    """Dot a query with each of the `length` listed keys."""
    if not isinstance(form, types.Literal):
        return None

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        simd, count = Simd(context, builder), form.literal_value >> 8
        _, keys, scales, rows, length, query, out = arguments
        query_vector, padding = simd.load(F32, count, simd.pointer(query)), simd.constant(F32, [0] * count)
        lanes = [min(lane, count) for lane in range(1 << (count - 1).bit_length())]
        with cgutils.for_range(builder, length) as loop:
            terms = query_vector * _cached_row(simd, form.literal_value, keys, scales, rows, loop.index)
            score = simd.from_scalars([terms.pick(lanes, padding).total()])
            simd.store(score, simd.pointer(out), builder.mul(loop.index, I64(4)))

    return types.void(form, *[types.intp] * 6), emit


@intrinsic(prefer_literal=True)
def _mix(
    typing_context: Any, form: Any, values: Any, scales: Any, rows: Any, length: Any, weights: Any, out: Any
) -> Any:
    """Sum the `length` listed values, each times its softmax weight."""
    if not isinstance(form, types.Literal):
        return None

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        simd, count = Simd(context, builder), form.literal_value >> 8
        _, values, scales, rows, length, weights, out = arguments
        total = cgutils.alloca_once_value(builder, simd.constant(F32, [0] * count).value)
        with cgutils.for_range(builder, length) as loop:
            weight = simd.load(F32, 1, simd.pointer(weights), builder.mul(loop.index, I64(4))).repeat(count)
            term = weight * _cached_row(simd, form.literal_value, values, scales, rows, loop.index)
            builder.store((term + Vector(simd, builder.load(total))).value, total)
        simd.store(Vector(simd, builder.load(total)), simd.pointer(out))

    return types.void(form, *[types.intp] * 6), emit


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
def _token_kernel(size: int, item_bytes: int, scale_bytes: int) -> Any:
    form = size << 8 | item_bytes << 4 | scale_bytes

    @kernel(f"_{form}", parallel=True)
    def attend_token(
        query: int, heads: int, sharing: int, keys: int, values: int, key_scales: int, value_scales: int, context: int,
        rows: int, length: int, scale: float, scratch: int, out: int,
    ) -> None:  # fmt: skip
        for task in numba.prange(heads):
            head = np.intp(task)
            scores, first = scratch + 4 * head * length, head // sharing * context * size
            offset, scale_offset = first * item_bytes, first // CACHE_GROUP * scale_bytes
            _score(form, keys + offset, key_scales + scale_offset, rows, length, query + 4 * head * size, scores)
            _softmax(scores, length, scale)
            _mix(form, values + offset, value_scales + scale_offset, rows, length, scores, out + 4 * head * size)

    return attend_token


def _attend_together(queries: torch.Tensor, cache: KeyValueCache, first: int, scale: float, out: torch.Tensor) -> None:
    """torch scores hidden keys too, so each block of queries is given only the keys up to its own end."""
    (keys, values), begin = cache.read(slice(first + len(queries))), 0
    while begin < len(queries):
        # Large blocks are more efficient, and waste little once most keys lie before them.
        end = min(begin + _QUERY_BLOCK * max((first + begin) // (4 * _QUERY_BLOCK), 1), len(queries))
        visible = torch.arange(first + end) <= torch.arange(first + begin, first + end)[:, None]
        out[begin:end] = torch.nn.functional.scaled_dot_product_attention(
            queries[None, begin:end].transpose(1, 2), keys[None, :, : first + end], values[None, :, : first + end],
            visible, scale=scale, enable_gqa=True,
        )[0].transpose(0, 1)  # fmt: skip
        begin = end


def attend(
    queries: torch.Tensor,
    cache: KeyValueCache,
    start: torch.Tensor,
    scale: float,
    gates: torch.Tensor | None = None,
    selection: Selection | None = None,
) -> torch.Tensor:
    """float32 [tokens, heads * size] for queries [tokens, heads, size], the first of them at position `start`."""
    (tokens, heads, size), (kv_heads, context, _), first = queries.shape, cache.keys.shape, int(start)
    together = 0 if tokens <= DECODE_ROWS else tokens - (len(selection.blocks) if selection else 0)
    out = torch.empty_like(queries)
    if together:
        _attend_together(queries[:together], cache, first, scale, out[:together])
    scale_bytes = 0 if cache.key_scales is None else cache.key_scales.element_size()
    addresses = [0 if part is None else part.data_ptr() for part in cache]
    for token in range(together, tokens):
        if selection:
            rows = positions_read(selection.blocks[token - together], selection.ratio, first + token)
        else:
            rows = torch.arange(first + token + 1)
        scores, offset = queries.new_empty(heads, rows.shape[0]), 4 * token * heads * size
        with workers.turn:
            workers.count()  # sets this thread's count, if nothing has yet
            _token_kernel(size, cache.keys.element_size(), scale_bytes)(
                queries.data_ptr() + offset, heads, heads // kv_heads, *addresses, context,
                rows.data_ptr(), rows.shape[0], scale, scores.data_ptr(), out.data_ptr() + offset,
            )  # fmt: skip
    return (out if gates is None else out.mul_(each_token(lambda picked: gates[picked].sigmoid(), tokens))).flatten(1)
