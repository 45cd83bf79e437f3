"""The prompts' matmul: weights are decoded once into a panel, which is then multiplied with all their tokens.

A *panel* holds `SPAN` columns of 32 rows, transposed so that each vector lane has a row. A token's values are broadcast
to the lanes, so nothing is summed across them, and a result does not depend on the tokens or rows around it.

Beside quantized weights, both sides are rounded to int16, with a scale that gives each span the Euclidean length
`_LENGTH`. By the Cauchy-Schwarz inequality no sum then leaves int32, and an outlier gets all 14 bits.

AVX2 takes Winograd's inner product, a x + b y = (a + y)(b + x) - a b - x y. Its *excesses* a b and x y belong to one
row or one token, so it halves the multiplications, for which Zen 2 has one pipe. In integers it is exact.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..formats.layouts import GROUP
from .compiling import at, c_function, kernel
from .rows import TASK_ROWS, call_multiplier
from .simd import F32, I16, I32, I64, Simd, Vector, concatenate, totals, transposed

SPAN = 256  # columns that share a scale: whole blocks of every type
_PANEL_ROWS = 32
_STEP_BYTES = 4 * _PANEL_ROWS  # a step of the panel has a 32-bit word for each row: a float, or two int16
_UNROLL = 8  # steps
_PAIRED = GROUP // 2  # a word's first column is in a group's first half, and its second so many further on
_LENGTH = 16370.0  # a weight plus an activation must fit int16
_ROUNDER = 12582912.0  # 1.5 * 2**23: adding it leaves a rounded integer in the low bits
_TINY = 2.0**-110  # it keeps a span of zeros from a division by zero, and outweighs any squares that underflow

# The scratch must start as zeros. A step of those stays, before the panel's scales and excesses, the floats of up to
# 16 rows, and the panel.
_ZEROS, _SCALES, _EXCESSES, _FLOATS = (index * _STEP_BYTES for index in range(4))
_PANEL = _FLOATS + 16 * 4 * SPAN
SCRATCH_BYTES = _PANEL + SPAN * _STEP_BYTES


class _Sum:
    """A vector that a loop adds to."""

    def __init__(self, simd: Simd, kind: ir.Type, lanes: int) -> None:
        self._simd, self._slot = simd, cgutils.alloca_once_value(simd.builder, simd.zeros(kind, lanes).value)

    def get(self) -> Vector:
        return Vector(self._simd, self._simd.builder.load(self._slot))

    def set(self, vector: Vector) -> None:
        self._simd.builder.store(vector.value, self._slot)


def _takes_winograd(simd: Simd) -> bool:
    """VNNI multiplies and adds in one instruction, so more additions would only slow it down."""
    return simd.avx2 and not simd.avx512


def _tile_tokens(simd: Simd, rounded: bool) -> int:
    """Return the most tokens whose sums and operands fit the registers."""
    return 8 if simd.avx512 else 2 if rounded else 3


@intrinsic(prefer_literal=True)
def _lanes_and_tile_tokens(typing_context: Any, rounded: Any) -> Any:
    if not isinstance(rounded, types.Literal):
        return None

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        simd = Simd(context, builder)
        return cgutils.pack_array(builder, [I64(simd.width // 4), I64(_tile_tokens(simd, rounded.literal_value))])

    return types.UniTuple(types.intp, 2)(rounded), emit


def _words(simd: Simd, floats: ir.Value, factor: Vector) -> Vector:
    """Round a vector of a group's first half, and its partner in the second, into pairs of int16."""
    rounder = simd.constant(F32, [_ROUNDER] * len(factor))
    low, high = (
        simd.load(F32, len(factor), floats, 4 * first).times_plus(factor, rounder).view(I32) for first in (0, _PAIRED)
    )
    return (low & 0xFFFF) | (high << 16)


@intrinsic
def _round_span(typing_context: Any, x: Any, columns: Any, factor: Any, out: Any) -> Any:
    """Write the words of some floats times a factor, and return their excess."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        simd, (x, columns, factor, out) = Simd(context, builder), arguments
        factors, excess = simd.from_scalars([factor]).repeat(_PAIRED), _Sum(simd, I32, _PAIRED // 2)
        with cgutils.for_range_slice(builder, I64(0), columns, I64(GROUP)) as (column, _):
            words = _words(simd, simd.advance(simd.pointer(x), builder.mul(column, I64(4))), factors)
            simd.store(words, simd.pointer(out), builder.mul(column, I64(2)))
            if _takes_winograd(simd):
                excess.set(simd.add_dot2(excess.get(), words[::2], words[1::2]))
        return excess.get().total()

    return types.int32(types.intp, types.intp, types.float32, types.intp), emit


def rounded_bytes(columns: int) -> int:
    """Return the size of a row that `round_row` writes, in whole cache lines."""
    return 2 * columns + -(-columns // (8 * SPAN)) * 64


@kernel()
def round_row(x: int, columns: int, out: int) -> None:
    """Round a float32 row to int16. A float32 scale and an int32 excess for each span follow the words."""
    for first in range(0, columns, SPAN):
        values, count, squares = at(x + 4 * first, np.float32), min(SPAN, columns - first), 0.0
        for i in range(count):
            squares += np.float64(values[i]) * np.float64(values[i])  # float32 would overflow from 2e19 on
        scale, trailer = np.float32((np.sqrt(squares) + _TINY) / _LENGTH), out + 2 * columns + first // SPAN * 8
        at(trailer, np.float32)[0] = scale
        at(trailer, np.int32)[1] = _round_span(x + 4 * first, count, np.float32(1) / scale, out + 2 * first)


def _lengths(simd: Simd, rows: Sequence[ir.Value], columns: ir.Value) -> Vector:
    """Return a lane for each row of floats: its Euclidean length. NaN and infinity reach it, and so the results."""
    builder, squares = simd.builder, [_Sum(simd, F32, len(rows)) for _ in rows]
    with cgutils.for_range_slice(builder, I64(0), builder.mul(columns, I64(4)), I64(simd.width)) as (offset, _):
        for row, total in zip(rows, squares, strict=True):
            values = simd.load(F32, len(rows), row, offset)
            total.set(values.times_plus(values, total.get()))
    return (totals([total.get() for total in squares]) + _TINY).sqrt()


@intrinsic(prefer_literal=True)
def _pack(typing_context: Any, rounded: Any, scratch: Any, columns: Any, top: Any) -> Any:
    """Move the scratch's floats, which are a row for each lane, into the panel's rows from `top` on."""
    if not isinstance(rounded, types.Literal):
        return None
    is_rounded = bool(rounded.literal_value)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        simd, (_, address, columns, top) = Simd(context, builder), arguments
        lanes, scratch, steps = simd.width // 4, simd.pointer(address), _PAIRED if is_rounded else GROUP
        rows = [simd.advance(scratch, _FLOATS + 4 * SPAN * row) for row in range(lanes)]
        share, excess = simd.advance(scratch, builder.mul(top, I64(4))), _Sum(simd, I32, lanes)
        if is_rounded:
            scales = _lengths(simd, rows, columns) * (1 / _LENGTH)
            simd.store(scales, share, _SCALES)
            inverses = simd.constant(F32, [1] * lanes) / scales
            factors = [inverses.pick([row] * lanes) for row in range(lanes)]
        with cgutils.for_range_slice(builder, I64(0), columns, I64(GROUP)) as (column, group):
            target = simd.advance(share, builder.mul(group, I64(steps * _STEP_BYTES)))
            for first in range(0, steps, lanes):
                starts = [simd.advance(simd.advance(row, 4 * first), builder.mul(column, I64(4))) for row in rows]
                if is_rounded:
                    square = transposed([_words(simd, *both) for both in zip(starts, factors, strict=True)])
                else:
                    square = transposed([simd.load(I32, lanes, start) for start in starts])
                for step, words in enumerate(square):
                    simd.store(words, target, _PANEL + (first + step) * _STEP_BYTES)
                    if is_rounded and _takes_winograd(simd) and step % 2:
                        excess.set(simd.add_dot2(excess.get(), square[step - 1], words))
        simd.store(excess.get(), share, _EXCESSES)

    return types.void(rounded, *[types.intp] * 3), emit


def _add_step(
    simd: Simd, rounded: bool, step: ir.Value, inputs: Sequence[ir.Value], sums: Sequence[Sequence[_Sum]]
) -> None:
    """Add one step of the panel, times a word of each input, to the sums [vectors, tokens]."""
    lanes, kind = simd.width // 4, I32 if rounded else F32
    values = [simd.load(kind, 1, x).repeat(lanes) for x in inputs]
    for vector, vector_sums in enumerate(sums):
        weights = simd.load(kind, lanes, step, vector * simd.width)
        for value, total in zip(values, vector_sums, strict=True):
            total.set(simd.add_dot2(total.get(), weights, value) if rounded else weights.times_plus(value, total.get()))


def _add_winograd_steps(simd: Simd, step: ir.Value, inputs: Sequence[ir.Value], sums: Sequence[Sequence[_Sum]]) -> None:
    """As `_add_step`, for two steps, and with their excesses."""
    lanes = simd.width // 4
    for token, words in enumerate(inputs):
        x, y = (simd.load(I32, 1, words, offset).repeat(lanes).view(I16) for offset in (0, 4))
        for vector, vector_sums in enumerate(sums):
            # Read anew for each token, the weights are operands in memory, and so need no instructions of their own.
            a, b = (simd.load(I16, 2 * lanes, step, offset + vector * simd.width) for offset in (0, _STEP_BYTES))
            vector_sums[token].set(simd.add_dot2(vector_sums[token].get(), a + y, b + x))


def _tile(
    simd: Simd, rounded: bool, panel: ir.Value, inputs: Sequence[ir.Value], following: Sequence[ir.Value],
    input_bytes: ir.Value,
) -> list[Vector]:  # fmt: skip
    """Return each input's dots with the panel's rows, over so many of its bytes, and prefetch the following inputs."""
    builder, lanes, winograd = simd.builder, simd.width // 4, rounded and _takes_winograd(simd)
    sums = [[_Sum(simd, I32 if rounded else F32, lanes) for _ in inputs] for _ in range(_PANEL_ROWS // lanes)]
    with cgutils.for_range_slice(builder, I64(0), input_bytes, I64(4 * _UNROLL)) as (start, _):
        for x in following:
            simd.prefetch(simd.advance(x, start), 0)
        for index in range(0, _UNROLL, 2 if winograd else 1):
            offset = builder.add(start, I64(4 * index))
            step = simd.advance(panel, builder.mul(offset, I64(_PANEL_ROWS)))
            words = [simd.advance(x, offset) for x in inputs]
            if winograd:
                _add_winograd_steps(simd, step, words, sums)
            else:
                _add_step(simd, rounded, step, words, sums)
    return [concatenate([total.get() for total in token_sums]) for token_sums in zip(*sums, strict=True)]


@intrinsic(prefer_literal=True)
def _add_tile(typing_context: Any, rounded: Any, values: Any) -> Any:
    """Add the panel's products with a list's first tokens to their sums. It holds `count` columns from `first` on."""
    if not isinstance(rounded, types.Literal):
        return None
    is_rounded = bool(rounded.literal_value)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        simd = Simd(context, builder)
        address, x, tokens, first, count, columns, sums = cgutils.unpack_tuple(builder, arguments[1])
        scratch, item_bytes = simd.pointer(address), I64(2 if is_rounded else 4)
        trailer = builder.add(builder.mul(columns, item_bytes), builder.udiv(first, I64(SPAN // 8)))
        is_first = builder.icmp_signed("==", first, I64(0))

        def add(dots: Vector, row: ir.Value, target: ir.Value) -> None:
            before = simd.load(F32, _PANEL_ROWS, builder.select(is_first, simd.advance(scratch, _ZEROS), target))
            if not is_rounded:
                simd.store(dots + before, target)
                return
            if _takes_winograd(simd):
                dots -= simd.load(I32, _PANEL_ROWS, scratch, _EXCESSES)
                dots -= simd.load(I32, 1, simd.advance(row, trailer), 4).repeat(_PANEL_ROWS)
            scaled = dots.floats() * simd.load(F32, _PANEL_ROWS, scratch, _SCALES)
            simd.store(scaled.times_plus(simd.load(F32, 1, row, trailer).repeat(_PANEL_ROWS), before), target)

        def listed(token: int) -> ir.Value:
            """Past the list's end, its first token stands in."""
            place = builder.select(builder.icmp_signed("<", I64(token), tokens), I64(8 * token), I64(0))
            return simd.pointer(simd.load(I64, 1, simd.pointer(x), place).lane(0))

        most = _tile_tokens(simd, is_rounded)
        for size in range(1, most + 1):
            with builder.if_then(builder.icmp_signed(">=" if size == most else "==", tokens, I64(size))):
                rows = [listed(token) for token in range(2 * size if size == most else size)]
                inputs = [simd.advance(row, builder.mul(first, item_bytes)) for row in rows]
                panel, input_bytes = simd.advance(scratch, _PANEL), builder.mul(count, item_bytes)
                found = _tile(simd, is_rounded, panel, inputs[:size], inputs[size:], input_bytes)
                for token, dots in enumerate(found):
                    add(dots, rows[token], simd.advance(simd.pointer(sums), 4 * TASK_ROWS * token))

    return types.void(rounded, types.UniTuple(types.intp, 7)), emit


@functools.cache
def panel_multiplier(rounded: bool) -> Any:
    """A C function for all types, which it decodes through their `expander`."""
    flag = int(rounded)

    def multiply(
        expand: int, weights: int, rows: int, row_bytes: int, columns: int, x: int, tokens: int, sums: int,
        scratch: int, next_up: int,
    ) -> None:  # fmt: skip
        """Fill `sums` [tokens, TASK_ROWS] for a list `x` of addresses, and prefetch the weights at `next_up`."""
        lanes, tile_tokens = _lanes_and_tile_tokens(flag)
        for first in range(0, columns, SPAN):
            count, skipped = min(SPAN, columns - first), first * row_bytes // columns
            for top in range(0, rows, _PANEL_ROWS):
                # Past the last row, the panel keeps what the scratch held. Nobody reads those sums.
                for row in range(top, min(top + _PANEL_ROWS, rows), lanes):
                    offset, present, floats = row * row_bytes + skipped, min(lanes, rows - row), scratch + _FLOATS
                    call_multiplier(
                        expand, (weights + offset, present, row_bytes, count, floats, 4 * SPAN, next_up + offset)
                    )
                    _pack(flag, scratch, count, row - top)
                for t in range(0, tokens, tile_tokens):
                    target = sums + 4 * (t * TASK_ROWS + top)
                    _add_tile(flag, (scratch, x + 8 * t, tokens - t, first, count, columns, target))

    return c_function(multiply, types.void(*[types.intp] * 10), f"_{flag}")


def rounded_reference(rows: torch.Tensor) -> torch.Tensor:
    """Return weights or activations [rows, columns] as the GEMM rounds them. It multiplies those exactly."""
    spans = []
    for span in rows.double().split(SPAN, 1):
        scales = (span.norm(dim=1, keepdim=True) + _TINY) / _LENGTH
        spans.append((span / scales).round() * scales)
    return torch.cat(spans, 1)
