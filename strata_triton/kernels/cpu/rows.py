"""The shared SIMD loop: a decoder's vectors, dotted with up to four tokens or written out as floats."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ...support.ggml_types import BY_NUMBER, GgmlType
from ..formats.layouts import GROUP
from ..matrices import Matrices, padded_columns
from . import decoders, stripes_avx2, stripes_vbmi
from .compiling import at, bits_of_float, c_function, float_from_bits, kernel
from .decoders import STRIPE
from .simd import F32, I8, I32, I64, Simd, Vector, totals

TOKENS_AT_ONCE = 4
TASK_ROWS = 64  # a thread takes so many rows of a matrix at a time
PLANES = 3  # a quantized row: int8 codes, then per four of them a float32 scale, then an int32 bias
_PREFETCH_BYTES = 2048

# The row function, whether it takes 8-bit activations, the address table, rows, columns, bytes per row.
Operand = tuple[int, int, int, int, int, int]


class _Row(NamedTuple):
    start: ir.Value
    ahead: int | ir.Value = _PREFETCH_BYTES  # from the bytes that are read to those that are prefetched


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


def _decode(
    simd: Simd, kind: GgmlType, row: _Row, column: ir.Value, weights: int, width: int
) -> tuple[decoders.Step, decoders.Decoded]:
    builder = simd.builder
    data = simd.advance(row.start, builder.mul(builder.udiv(column, I64(kind.block_weights)), I64(kind.block_bytes)))
    for line in range(0, kind.size_of([weights]), 64):
        simd.prefetch(simd.advance(data, row.ahead), line)
    step = decoders.Step(simd, kind, data, weights, width)
    return step, getattr(decoders, kind.name.lower())(step)


def _pieces(simd: Simd, kind: GgmlType, row: _Row, column: ir.Value, width: int) -> Iterator[_Piece]:
    weights = max(width, kind.block_weights)
    _, decoded = _decode(simd, kind, row, column, weights, width)
    for start in range(0, weights, width):
        scales, offsets = decoded.factors(range(start, start + width, 4), weights)
        yield _Piece(simd.builder.add(column, I64(start)), decoded.codes(start), scales, offsets)


def _whole(simd: Simd, columns: ir.Value, weights: int) -> ir.Value:
    """The columns that whole steps cover."""
    return simd.builder.and_(columns, I64(-weights))


def _walk_row(
    simd: Simd, kind: GgmlType, row: _Row, first: ir.Value, columns: ir.Value, use: Callable[[_Piece], None]
) -> None:
    builder, weights = simd.builder, max(simd.width, kind.block_weights)
    done = _whole(simd, columns, weights)
    with cgutils.for_range_slice(builder, first, done, I64(weights)) as (column, _):
        for piece in _pieces(simd, kind, row, column, simd.width):
            use(piece)
    if kind.block_weights < simd.width and simd.width > GROUP:  # an odd group may be left
        with builder.if_then(builder.icmp_unsigned("<", done, columns)):
            for piece in _pieces(simd, kind, row, done, GROUP):
                use(piece)


def _float_terms(simd: Simd, weights: Vector, column: ir.Value, x: ir.Value) -> Vector:
    values, lanes = simd.load(F32, len(weights), x, simd.builder.mul(column, I64(4))), simd.width // 4
    terms = weights[:lanes] * values[:lanes]
    for start in range(lanes, len(weights), lanes):
        terms = weights[start : start + lanes].times_plus(values[start : start + lanes], terms)
    return terms


def _integer_terms(simd: Simd, piece: _Piece, planes: Sequence[ir.Value]) -> Vector:
    assert piece.scales is not None
    lanes = len(piece.scales)
    codes = simd.load(I8, 4 * lanes, planes[0], piece.column)
    scales, bias = simd.load(F32, lanes, planes[1], piece.column), simd.load(I32, lanes, planes[2], piece.column)
    dots = simd.dot4(piece.codes, codes, bias).floats()
    if piece.offsets is None:
        terms = dots * piece.scales * scales
    else:
        terms = dots.times_plus(piece.scales, bias.floats() * (piece.offsets * (-1 / 128))) * scales
    return terms if lanes == simd.width // 4 else terms.pick(range(2 * lanes), simd.zeros(F32, lanes))


def _stripe_form(simd: Simd) -> ModuleType | None:
    return stripes_vbmi if simd.vbmi else stripes_avx2 if simd.avx2 and not simd.avx512 else None


def _dot_row(
    simd: Simd, kind: GgmlType, quantized: bool, row: _Row, columns: ir.Value, inputs: Sequence[ir.Value]
) -> Vector:
    """A lane for each input: its dot with the row of weights."""
    builder, zeros = simd.builder, simd.zeros(F32, simd.width // 4)
    planes = [[simd.advance(x, builder.mul(columns, I64(plane))) for plane in range(PLANES)] for x in inputs]
    sums = [cgutils.alloca_once_value(builder, zeros.value) for _ in inputs]

    def add(terms: Sequence[Vector]) -> None:
        for total, term in zip(sums, terms, strict=True):
            builder.store((term + Vector(simd, builder.load(total))).value, total)

    def add_piece(piece: _Piece) -> None:
        if quantized:
            add([_integer_terms(simd, piece, token_planes) for token_planes in planes])
        else:
            weights = piece.floats()
            add([_float_terms(simd, weights, piece.column, x) for x in inputs])

    if quantized and (form := _stripe_form(simd)):
        striped = _whole(simd, columns, STRIPE)
        with cgutils.for_range_slice(builder, I64(0), striped, I64(STRIPE)) as (column, _):
            tokens = [(simd.advance(codes, column), simd.advance(scales, column)) for codes, scales, _ in planes]
            for terms in form.terms(*_decode(simd, kind, row, column, STRIPE, simd.width), tokens):
                add(terms)
        if kind.block_weights < STRIPE:
            _walk_row(simd, kind, row, striped, columns, add_piece)
    else:
        _walk_row(simd, kind, row, I64(0), columns, add_piece)
    return totals([Vector(simd, builder.load(total)) for total in sums])


@intrinsic(prefer_literal=True)
def _multiply_tile(typing_context: Any, number: Any, quantized: Any, values: Any) -> Any:
    """Do `multiplier`'s work for the first tokens of its lists, in the smallest tile that holds them."""
    if not (isinstance(number, types.Literal) and isinstance(quantized, types.Literal)):
        return None
    kind, rounded = BY_NUMBER[number.literal_value], bool(quantized.literal_value)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        simd = Simd(context, builder)
        weights, rows, row_bytes, columns, x, out, tokens = cgutils.unpack_tuple(builder, arguments[2])

        def listed(addresses: ir.Value, token: int) -> ir.Value:
            """A short tile repeats its first token."""
            place = builder.select(builder.icmp_signed("<", I64(token), tokens), I64(8 * token), I64(0))
            return simd.pointer(simd.load(I64, 1, simd.pointer(addresses), place).lane(0))

        def tile(size: int, *larger: int) -> None:
            if larger:
                with builder.if_else(builder.icmp_signed("<=", tokens, I64(size))) as (fits, exceeds):
                    with fits:
                        tile(size)
                    with exceeds:
                        tile(*larger)
                return
            inputs, outputs = ([listed(addresses, token) for token in range(size)] for addresses in (x, out))
            with cgutils.for_range(builder, rows) as loop:
                row = _Row(simd.advance(simd.pointer(weights), builder.mul(loop.index, row_bytes)))
                found = _dot_row(simd, kind, rounded, row, columns, inputs)
                for token, target in enumerate(outputs):
                    simd.store(found[token : token + 1], target, builder.mul(loop.index, I64(4)))

        tile(*((1, 2, TOKENS_AT_ONCE) if rounded else (1, TOKENS_AT_ONCE)))

    return types.void(number, quantized, types.UniTuple(types.intp, 7)), emit


@intrinsic(prefer_literal=True)
def _expand_row(typing_context: Any, number: Any, row: Any, columns: Any, out: Any, ahead: Any) -> Any:
    """Write the weight row at an address to another, as float32."""
    if not isinstance(number, types.Literal):
        return None

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        simd = Simd(context, builder)
        source, target = _Row(simd.pointer(arguments[1]), arguments[4]), simd.pointer(arguments[3])

        def write(piece: _Piece) -> None:
            simd.store(piece.floats(), target, builder.mul(piece.column, I64(4)))

        _walk_row(simd, BY_NUMBER[number.literal_value], source, I64(0), arguments[2], write)

    return types.void(number, *[types.intp] * 4), emit


@functools.cache
def multiplier(number: int, quantized: bool) -> Any:
    """A C function for one type. The threaded loop calls it by address, and so is compiled only once."""
    flag = int(quantized)

    def multiply(weights: int, rows: int, row_bytes: int, columns: int, x: int, out: int, tokens: int) -> None:
        """`x` and `out` point to lists of an address per token."""
        for t in range(0, tokens, TOKENS_AT_ONCE):
            _multiply_tile(number, flag, (weights, rows, row_bytes, columns, x + 8 * t, out + 8 * t, tokens - t))

    return c_function(multiply, types.void(*[types.intp] * 7), f"_{number}_{flag}")


def geometry(weights: Matrices) -> tuple[int, int, int, int]:
    """Return an operand's last four fields."""
    columns, kind = padded_columns(weights.columns), weights.kind
    return weights.table.data_ptr(), weights.rows, columns, columns // kind.block_weights * kind.block_bytes


def rounds_activations(weights: Matrices, exact: bool) -> bool:
    return not (exact or weights.kind.is_float)


def operand_of(weights: Matrices, exact: bool) -> Operand:
    quantized = rounds_activations(weights, exact)
    return multiplier(weights.kind.number, quantized).address, int(quantized), *geometry(weights)


@intrinsic
def call_multiplier(typing_context: Any, function: Any, values: Any) -> Any:
    """Call the C function at an address, such as a `multiplier`, with a tuple of integers."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        target = builder.inttoptr(arguments[0], ir.FunctionType(ir.VoidType(), [I64] * len(values)).as_pointer())
        builder.call(target, cgutils.unpack_tuple(builder, arguments[1]))

    return types.void(types.intp, types.UniTuple(types.intp, len(values))), emit


@functools.cache
def expander(number: int) -> Any:
    """A C function that writes rows of one type as float32."""

    def expand(weights: int, rows: int, row_bytes: int, columns: int, out: int, out_stride: int, next_up: int) -> None:
        """As many bytes as it reads are prefetched from `next_up` on."""
        for row in range(rows):
            _expand_row(number, weights + row * row_bytes, columns, out + row * out_stride, next_up - weights)

    return c_function(expand, types.void(*[types.intp] * 7), f"_{number}")


@intrinsic
def _make_stripes(typing_context: Any, row: Any, columns: Any) -> Any:
    """Rearrange a quantized row into stripes, on the CPUs that use them."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        simd, (address, width) = Simd(context, builder), arguments
        if form := _stripe_form(simd):
            with cgutils.for_range_slice(builder, I64(0), _whole(simd, width, STRIPE), I64(STRIPE)) as (column, _):
                codes = simd.advance(simd.pointer(address), column)
                form.rearrange(simd, codes, simd.advance(codes, width))

    return types.void(types.intp, types.intp), emit


@kernel()
def quantize_row(x: int, columns: int, out: int) -> None:
    """Round a float32 row to 8 bits with a scale per group, into the planes that `_dot_row` reads."""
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
    _make_stripes(out, columns)
