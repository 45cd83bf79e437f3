"""The shared SIMD loop: a decoder's vectors, dotted with up to four tokens or written out as floats."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ...ggml_types import BY_NUMBER, GgmlType
from ..formats.layouts import GROUP
from . import decoders
from .compiling import at, bits_of_float, float_from_bits, kernel, renamed
from .simd import F32, I8, I32, I64, Simd, Vector

TOKENS_AT_ONCE = 4
PLANES = 3  # a quantized row: int8 codes, then per four of them a float32 scale, then an int32 bias
_PREFETCH_BYTES = 2048


class _Piece(NamedTuple):
    """One vector of weights. Scales and offsets have a lane for every four codes."""

    column: ir.Value
    codes: Vector
    scales: Vector | None
    offsets: Vector | None

    def floats(self) -> Vector:
        if self.scales is None:
            return self.codes
        weights = self.codes.floats() * self.scales.repeat(4)
        return weights if self.offsets is None else weights + self.offsets.repeat(4)


def _pieces(simd: Simd, kind: GgmlType, row: ir.Value, column: ir.Value, width: int) -> Iterator[_Piece]:
    builder, weights = simd.builder, max(width, kind.block_weights)
    data = simd.advance(row, builder.mul(builder.udiv(column, I64(kind.block_weights)), I64(kind.block_bytes)))
    for line in range(0, kind.size_of([weights]), 64):
        simd.prefetch(data, _PREFETCH_BYTES + line)
    codes, *factors = getattr(decoders, kind.name.lower())(decoders.Step(simd, kind, data, width))
    for start in range(0, weights, width):
        firsts = range(start, start + width, 4)
        scales, offsets = (f if f is None else f.pick(first * len(f) // weights for first in firsts) for f in factors)
        yield _Piece(builder.add(column, I64(start)), codes(start), scales, offsets)


def _walk_row(simd: Simd, kind: GgmlType, address: ir.Value, columns: ir.Value, use: Callable[[_Piece], None]) -> None:
    builder, row, weights = simd.builder, simd.pointer(address), max(simd.width, kind.block_weights)
    steps = builder.udiv(columns, I64(weights))
    with cgutils.for_range(builder, steps) as loop:
        for piece in _pieces(simd, kind, row, builder.mul(loop.index, I64(weights)), simd.width):
            use(piece)
    if kind.block_weights < simd.width and simd.width > GROUP:  # an odd group may be left
        done = builder.mul(steps, I64(weights))
        with builder.if_then(builder.icmp_unsigned("<", done, columns)):
            for piece in _pieces(simd, kind, row, done, GROUP):
                use(piece)


def _float_terms(simd: Simd, weights: Vector, column: ir.Value, x: ir.Value) -> Vector:
    terms = weights * simd.load(F32, len(weights), x, simd.builder.mul(column, I64(4)))
    while len(terms) > simd.width // 4:
        terms = terms[: len(terms) // 2] + terms[len(terms) // 2 :]
    return terms


def _integer_terms(simd: Simd, piece: _Piece, planes: Sequence[ir.Value]) -> Vector:
    assert piece.scales is not None
    lanes = len(piece.scales)
    codes = simd.load(I8, 4 * lanes, planes[0], piece.column)
    scales, bias = simd.load(F32, lanes, planes[1], piece.column), simd.load(I32, lanes, planes[2], piece.column)
    terms = simd.dot4(piece.codes, codes, bias).floats() * piece.scales
    if piece.offsets is not None:
        terms = terms + bias.floats() * (piece.offsets * (-1 / 128))
    terms = terms * scales
    return terms if lanes == simd.width // 4 else terms.pick(range(2 * lanes), simd.constant(F32, [0] * lanes))


@intrinsic(prefer_literal=True)
def _dot_row(typing_context: Any, number: Any, quantized: Any, row: Any, columns: Any, inputs: Any) -> Any:
    """Dot the weight row at an address with the activations at each address of the tuple `inputs`."""
    if not (isinstance(number, types.Literal) and isinstance(quantized, types.Literal)):
        return None
    result = types.UniTuple(types.float32, len(inputs))

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        simd, width = Simd(context, builder), arguments[3]
        tokens = [simd.pointer(address) for address in cgutils.unpack_tuple(builder, arguments[4])]
        planes = [[simd.advance(x, builder.mul(width, I64(plane))) for plane in range(PLANES)] for x in tokens]
        sums = [cgutils.alloca_once_value(builder, simd.constant(F32, [0] * (simd.width // 4)).value) for _ in tokens]

        def accumulate(piece: _Piece) -> None:
            if quantized.literal_value:
                terms = [_integer_terms(simd, piece, token_planes) for token_planes in planes]
            else:
                weights = piece.floats()
                terms = [_float_terms(simd, weights, piece.column, x) for x in tokens]
            for total, term in zip(sums, terms, strict=True):
                builder.store((term + Vector(simd, builder.load(total))).value, total)

        _walk_row(simd, BY_NUMBER[number.literal_value], arguments[2], width, accumulate)
        return context.make_tuple(builder, result, [Vector(simd, builder.load(total)).total() for total in sums])

    return result(number, quantized, types.intp, types.intp, inputs), emit


@intrinsic(prefer_literal=True)
def _expand_row(typing_context: Any, number: Any, row: Any, columns: Any, out: Any) -> Any:
    """Write the weight row at an address to another, as float32."""
    if not isinstance(number, types.Literal):
        return None

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        simd = Simd(context, builder)
        target = simd.pointer(arguments[3])

        def write(piece: _Piece) -> None:
            simd.store(piece.floats(), target, builder.mul(piece.column, I64(4)))

        _walk_row(simd, BY_NUMBER[number.literal_value], arguments[1], arguments[2], write)

    return types.void(number, types.intp, types.intp, types.intp), emit


@functools.cache
def multiplier(number: int, quantized: bool) -> Any:
    """A C function for one type. The threaded loop calls it by address, and so is compiled only once."""
    flag = int(quantized)

    def multiply(weights: int, rows: int, row_bytes: int, columns: int, x: int, out: int, tokens: int) -> None:
        """`x` and `out` point to lists of an address per token."""
        inputs, outputs = at(x, np.intp), at(out, np.intp)
        for t in range(0, tokens, TOKENS_AT_ONCE):
            if tokens - t == 1:
                for row in range(rows):
                    (total,) = _dot_row(number, flag, weights + row * row_bytes, columns, (inputs[t],))
                    at(outputs[t], np.float32)[row] = total
                break
            b, c, d = t + 1, min(t + 2, tokens - 1), min(t + 3, tokens - 1)  # a short tile repeats its last token
            for row in range(rows):
                tile = (inputs[t], inputs[b], inputs[c], inputs[d])
                totals = _dot_row(number, flag, weights + row * row_bytes, columns, tile)
                at(outputs[t], np.float32)[row], at(outputs[b], np.float32)[row] = totals[0], totals[1]
                at(outputs[c], np.float32)[row], at(outputs[d], np.float32)[row] = totals[2], totals[3]

    return numba.cfunc(types.void(*[types.intp] * 7), cache=True)(renamed(multiply, f"_{number}_{flag}"))


@intrinsic
def call_multiplier(typing_context: Any, function: Any, values: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        target = builder.inttoptr(arguments[0], ir.FunctionType(ir.VoidType(), [I64] * 7).as_pointer())
        builder.call(target, cgutils.unpack_tuple(builder, arguments[1]))

    return types.void(types.intp, types.UniTuple(types.intp, 7)), emit


@functools.cache
def expander(number: int) -> Any:
    @kernel(f"_{number}")
    def expand(table: int, rows: int, row_bytes: int, columns: int, wanted: int, count: int, out: int) -> None:
        for i in range(count):
            matrix, row = divmod(at(wanted, np.int64)[i], rows)
            _expand_row(number, at(table, np.intp)[matrix] + row * row_bytes, columns, out + 4 * i * columns)

    return expand


@kernel()
def quantize_row(x: int, columns: int, out: int) -> None:
    """Round a float32 row to 8 bits with a scale per group, into the planes that `_integer_terms` reads."""
    values, codes = at(x, np.float32), at(out, np.int8)
    scales, biases = at(out + columns, np.float32), at(out + 2 * columns, np.int32)
    for start in range(0, columns, GROUP):
        peak_bits = np.int32(0x03800000)  # 2**-120. As integers, NaN is the largest and so reaches the scale.
        for i in range(GROUP):
            peak_bits = max(peak_bits, np.int32(bits_of_float(values[start + i]) & 0x7FFFFFFF))
        peak = float_from_bits(peak_bits)
        inverse = np.float32(127) / peak
        for i in range(GROUP):
            codes[start + i] = bits_of_float(values[start + i] * inverse + np.float32(12582912))  # rounds
        for i in range(GROUP // 4):
            scales[start // 4 + i] = peak / np.float32(127)
    for i in range(columns // 4):
        biases[i] = -128 * (np.int32(codes[4 * i]) + codes[4 * i + 1] + codes[4 * i + 2] + codes[4 * i + 3])
