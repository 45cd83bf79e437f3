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
from numpy.typing import NDArray
from torch.nn import functional

from ..heads import CACHE_GROUP, HeadNorms, KeyValueCache, RelativeBias, RopeTable
from ..hybrids import Selection
from ..reference.indexer import positions_read
from ..sequences import PAGES, Region, Run, Sequences
from . import workers
from .compiling import at, bits_of_float, exp, keep_alive, kernel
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
    projected: int, tokens: int, heads: int, kv_heads: int, size: int, norms: int, norms_values: bool, epsilon: float,
    cos_sin: int, pairs: int, interleaved: bool, start: int, queries: int, keys: int, to_values: int,
    head_bytes: int, item_bytes: int,
) -> None:  # fmt: skip
    """`keys` lists the address of each token's first key head. Its values lie `to_values` bytes further on."""
    source = numba.carray(at(projected, np.float32), (tokens, heads + 2 * kv_heads, size))
    vector, ones = np.empty(size, np.float32), np.ones(size, np.float32)
    for token in range(tokens):
        position = start + token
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
            elif norms_values:
                normalize(vector, np.intp(ones.ctypes.data), epsilon, vector)
            if head < heads:
                target, stored_bytes = queries + 4 * (token * heads + head) * size, 4
            else:
                target = at(keys, np.intp)[token] + (head - heads) % kv_heads * head_bytes
                target += to_values if head >= heads + kv_heads else 0
                stored_bytes = item_bytes
            for i in range(size):
                if stored_bytes == 4:
                    at(target, np.float32)[i] = vector[i]
                else:
                    at(target, np.uint16)[i] = _half_bits(vector[i])
    keep_alive(ones)


@kernel()
def _locate_rows(
    pages: NDArray[np.int64], page: int, offset: int, row_bytes: int, positions: NDArray[np.int64]
) -> NDArray[np.int64]:
    addresses = np.empty(len(positions), np.int64)
    for i, position in enumerate(positions):
        if position // page >= len(pages):  # numba checks no index, and keys are written to these addresses
            raise IndexError("a position lies beyond the sequence's page table")
        addresses[i] = pages[position // page] + offset + position % page * row_bytes
    return addresses


def _row_addresses(run: Run, region: Region, positions: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the addresses of the first head's rows for these positions."""
    row_bytes = region.shape[2] * region.dtype.itemsize
    return _locate_rows(run.entry[PAGES:], run.page, region.offset, row_bytes, positions)


def rotate_and_cache(
    projected: torch.Tensor,
    norms: HeadNorms | None,
    rope_table: RopeTable,
    cache: KeyValueCache,
    sequences: Sequences,
    gated: bool = False,
    keys_as_values: bool = False,
) -> torch.Tensor:
    """Cache the keys and values of `projected` [tokens, q | k | v], and return the queries."""
    tokens, (kv_heads, _, size) = len(projected), cache.keys.shape
    if keys_as_values:
        projected = torch.cat([projected, projected[:, -kv_heads * size :]], 1)
    if gated:
        every = projected.unflatten(1, (-1, size))
        projected = torch.cat([every[:, : -2 * kv_heads : 2], every[:, -2 * kv_heads :]], 1).flatten(1)
    projected, heads = projected.contiguous(), projected.shape[1] // size - 2 * kv_heads
    queries = projected.new_empty(tokens, heads, size)
    for run in sequences.runs(tokens):
        count = run.end - run.start
        if cache.is_coded:  # torch makes the codes
            floats = projected.new_empty(2, kv_heads, count, size)
            keys, layout = floats.data_ptr() + 4 * size * np.arange(count), (floats[0].nbytes, 4 * count * size, 4)
        else:
            keys = _row_addresses(cache.paged(run), cache.keys, np.arange(run.start, run.end))
            layout = cache.operands[1], cache.keys.size // kv_heads, cache.dtype.itemsize
        _rotate_and_cache(
            projected.data_ptr() + 4 * run.rows.start * projected.shape[1], count, heads, kv_heads, size,
            norms.weights.data_ptr() if norms else 0, bool(norms and norms.of_values),
            norms.epsilon if norms else 0.0,
            rope_table.cos_sin.data_ptr(), rope_table.cos_sin.shape[2], rope_table.interleaved, run.start,
            queries.data_ptr() + 4 * run.rows.start * heads * size, keys.ctypes.data, *layout,
        )  # fmt: skip
        if cache.is_coded:
            cache.write(run, run.start, *floats)
    return queries


def _floats(simd: Simd, count: int, item_bytes: int, addresses: ir.Value, index: ir.Value, offset: ir.Value) -> Vector:
    """Load a row from `offset` bytes after entry `index` of a list of addresses."""
    pointer = simd.pointer(simd.load(I64, 1, simd.pointer(addresses), simd.builder.mul(index, I64(8))).lane(0))
    if item_bytes == 1:
        return simd.load(I8, count, pointer, offset).floats()
    if item_bytes == 2:
        return simd.load(I16, count, pointer, offset).from_halves()
    return simd.load(F32, count, pointer, offset)


def _cached_row(simd: Simd, form: int, cached: list[ir.Value], index: ir.Value) -> Vector:
    """Load a listed key or value. `form` and `cached` are as `_token_kernel` gives them."""
    size, item_bytes, scale_bytes = form >> 8, form >> 4 & 15, form & 15
    rows, offset, scales, scale_offset = cached
    values = _floats(simd, size, item_bytes, rows, index, offset)
    if not scale_bytes:
        return values
    return values * _floats(simd, size // CACHE_GROUP, scale_bytes, scales, index, scale_offset).repeat(CACHE_GROUP)


@intrinsic(prefer_literal=True)
def _score(typing_context: Any, form: Any, keys: Any, length: Any, query: Any, out: Any) -> Any:
    """Dot a query with each of the `length` listed keys."""
    if not isinstance(form, types.Literal):
        return None

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        simd, count = Simd(context, builder), form.literal_value >> 8
        _, keys, length, query, out = arguments
        cached = cgutils.unpack_tuple(builder, keys)
        query_vector, padding = simd.load(F32, count, simd.pointer(query)), simd.constant(F32, [0] * count)
        lanes = [min(lane, count) for lane in range(1 << (count - 1).bit_length())]
        with cgutils.for_range(builder, length) as loop:
            terms = query_vector * _cached_row(simd, form.literal_value, cached, loop.index)
            score = simd.from_scalars([terms.pick(lanes, padding).total()])
            simd.store(score, simd.pointer(out), builder.mul(loop.index, I64(4)))

    return types.void(form, types.UniTuple(types.intp, 4), *[types.intp] * 3), emit


@intrinsic(prefer_literal=True)
def _mix(typing_context: Any, form: Any, values: Any, length: Any, weights: Any, out: Any) -> Any:
    """Sum the `length` listed values, each times its softmax weight."""
    if not isinstance(form, types.Literal):
        return None

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        simd, count = Simd(context, builder), form.literal_value >> 8
        _, values, length, weights, out = arguments
        cached = cgutils.unpack_tuple(builder, values)
        total = cgutils.alloca_once_value(builder, simd.constant(F32, [0] * count).value)
        with cgutils.for_range(builder, length) as loop:
            weight = simd.load(F32, 1, simd.pointer(weights), builder.mul(loop.index, I64(4))).repeat(count)
            term = weight * _cached_row(simd, form.literal_value, cached, loop.index)
            builder.store((term + Vector(simd, builder.load(total))).value, total)
        simd.store(Vector(simd, builder.load(total)), simd.pointer(out))

    return types.void(form, types.UniTuple(types.intp, 4), *[types.intp] * 3), emit


@kernel()
def _softmax(address: int, length: int, scale: float, biases: int, sink: float) -> None:
    """Scale the scores, add any `biases`, and normalise them with the `sink` as one more logit."""
    scores, peak = at(address, np.float32), np.float32(-np.inf)
    if biases:
        for i in range(length):
            scores[i] += at(biases, np.float32)[i] / np.float32(scale)
    for i in range(length):
        peak = scores[i] if scores[i] > peak else peak
    mass = np.float32(np.exp(sink - peak * scale))
    for i in range(length):
        scores[i] = exp((scores[i] - peak) * np.float32(scale))
        mass += scores[i]
    for i in range(length):
        scores[i] /= mass


@functools.cache
def _token_kernel(size: int, value_size: int, item_bytes: int, scale_bytes: int) -> Any:
    form, value_form = (count << 8 | item_bytes << 4 | scale_bytes for count in (size, value_size))

    @kernel(f"_{form}_{value_size}", parallel=True)
    def attend_token(
        query: int, heads: int, sharing: int, page: int, rows: int, to_values: int, scales: int, to_value_scales: int,
        length: int, scale: float, biases: int, sinks: int, scratch: int, out: int,
    ) -> None:  # fmt: skip
        """`rows` and `scales` list the addresses of the first head's keys, and of their scales."""
        for task in numba.prange(heads):
            head = np.intp(task)
            scores, first = scratch + 4 * head * length, head // sharing * page * size
            offset, scale_offset = first * item_bytes, first // CACHE_GROUP * scale_bytes
            _score(form, (rows, offset, scales, scale_offset), length, query + 4 * head * size, scores)
            sink = at(sinks, np.float32)[head] if sinks else np.float32(-np.inf)
            _softmax(scores, length, scale, biases + 4 * head * length if biases else 0, sink)
            values = rows, offset + to_values, scales, scale_offset + to_value_scales
            _mix(value_form, values, length, scores, out + 4 * head * value_size)

    return attend_token


def _attend_together(
    queries: torch.Tensor,
    cache: KeyValueCache,
    run: Run,
    scale: float,
    sinks: torch.Tensor | None,
    relative: RelativeBias | None,
    out: torch.Tensor,
) -> None:
    """torch scores hidden keys too, so each block of queries is given only the keys that some of them see."""
    first, oldest, begin = run.start, cache.first_seen(run.start), 0
    keys, values = cache.read(run, first + len(queries), oldest)
    values = keys if cache.latent else values  # torch's fast form wants them equally wide
    is_biased = sinks is not None or relative is not None  # then the mask is as large as the scores
    while begin < len(queries):
        # Large blocks are more efficient, and waste little once most keys lie before them.
        lowest = cache.first_seen(first + begin)
        blocks = 1 if is_biased else max((first + begin - lowest) // (4 * _QUERY_BLOCK), 1)
        end = min(begin + _QUERY_BLOCK * blocks, len(queries))
        positions, seen = torch.arange(first + begin, first + end), torch.arange(lowest, first + end)
        mask = seen <= positions[:, None]
        if cache.window:
            mask &= seen > positions[:, None] - cache.window
        block = [part[None, :, lowest - oldest : first + end - oldest] for part in (keys, values)]
        if is_biased:
            terms = relative.between(slice(begin, end), positions, seen) if relative else torch.zeros(())
            mask = torch.where(mask, terms, -torch.inf).expand(1, queries.shape[1], -1, -1)
        if sinks is not None:  # a sink is a key and a value of zeros, whose logit the mask holds
            block = [functional.pad(part, (0, 0, 0, 1)) for part in block]
            mask = torch.cat([mask, sinks[begin:end].T[None, :, :, None]], 3)
        out[begin:end] = functional.scaled_dot_product_attention(
            queries[None, begin:end].transpose(1, 2), block[0], block[1], mask, scale=scale, enable_gqa=True
        )[0, :, :, : cache.value_size].transpose(0, 1)
        begin = end


def attend(
    queries: torch.Tensor,
    cache: KeyValueCache,
    sequences: Sequences,
    scale: float,
    gates: torch.Tensor | None = None,
    selection: Selection | None = None,
    sinks: torch.Tensor | None = None,
    relative: RelativeBias | None = None,
) -> torch.Tensor:
    """float32 [tokens, heads * value size] for queries [tokens, heads, size]."""
    queries, (tokens, heads, size) = queries.float(), queries.shape
    runs, is_decode = sequences.runs(tokens), sequences.is_decode(tokens)
    together = 0 if is_decode else tokens - (len(selection.blocks) if selection else 0)
    out = queries.new_empty(tokens, heads, cache.value_size)
    _, to_values, to_key_scales, to_value_scales = cache.operands
    if together:
        _attend_together(queries[:together], cache, runs[0], scale, sinks, relative, out[:together])
    attend_token = _token_kernel(
        size, cache.value_size, cache.keys.dtype.itemsize, cache.dtype.itemsize * cache.is_coded
    )
    alone = [token for whole in runs for token in cache.paged(whole).tokens()][together:] if together < tokens else []
    for token, run in enumerate(alone, together):
        if selection:
            positions = positions_read(selection.blocks[token - together], selection.ratio, run.start).numpy()
        else:
            positions = np.arange(cache.first_seen(run.start), run.start + 1)
        rows = _row_addresses(run, cache.keys, positions)
        scales = _row_addresses(run, cache.key_scales, positions) if cache.key_scales else rows
        scores, biases = queries.new_empty(heads, len(rows)), None
        if relative:
            biases = relative.between(run.rows, torch.tensor([run.start]), torch.from_numpy(positions)).contiguous()
        with workers.turn:
            workers.count()  # sets this thread's count, if nothing has yet
            attend_token(
                queries.data_ptr() + 4 * token * heads * size, heads, heads // cache.keys.shape[0], run.page,
                rows.ctypes.data, to_values, scales.ctypes.data, to_value_scales - to_key_scales, len(rows), scale,
                0 if biases is None else biases.data_ptr(), 0 if sinks is None else sinks[token].data_ptr(),
                scores.data_ptr(), out.data_ptr() + 4 * token * heads * cache.value_size,
            )  # fmt: skip
    if gates is not None:
        out *= each_token(lambda rows: gates[rows].sigmoid(), tokens, int(is_decode))
    return out.flatten(1)
