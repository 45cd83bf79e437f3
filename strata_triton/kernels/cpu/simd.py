"""LLVM vectors with Python's operators. Only this file names vector instructions.

Each method has a portable form, unless its docstring begins with the extension that it needs.
NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose another instruction set than the machine's own.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numpy.typing import NDArray

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32 = ir.FloatType()
_FOUR_FLOATS = ir.VectorType(F32, 4)
_FUSABLE = ("contract",)


def _bits(kind: ir.Type) -> int:
    return 32 if kind == F32 else int(kind.width)


@dataclass(frozen=True)
class Vector:
    simd: Simd
    value: ir.Value

    @property
    def kind(self) -> ir.Type:
        return self.value.type.element

    def __len__(self) -> int:
        return int(self.value.type.count)

    def _operand(self, other: Operand) -> ir.Value:
        """A number applies to all lanes, and a sequence is spread evenly over them."""
        if isinstance(other, Vector):
            return other.value
        values = other if isinstance(other, Sequence) else [other]
        return self.simd.constant(self.kind, (values[i * len(values) // len(self)] for i in range(len(self)))).value

    def _apply(self, name: str, other: Operand) -> Vector:
        builder = self.simd.builder
        if self.kind == F32:
            return Vector(self.simd, getattr(builder, "f" + name)(self.value, self._operand(other), flags=_FUSABLE))
        return Vector(self.simd, getattr(builder, name)(self.value, self._operand(other)))

    def __add__(self, other: Operand) -> Vector:
        return self._apply("add", other)

    def __sub__(self, other: Operand) -> Vector:
        return self._apply("sub", other)

    def __mul__(self, other: Operand) -> Vector:
        return self._apply("mul", other)

    def __truediv__(self, other: Operand) -> Vector:
        return self._apply("div", other)

    def __and__(self, other: Operand) -> Vector:
        return self._apply("and_", other)

    def __or__(self, other: Operand) -> Vector:
        return self._apply("or_", other)

    def __xor__(self, other: Operand) -> Vector:
        return self._apply("xor", other)

    def __lshift__(self, other: Operand) -> Vector:
        return self._apply("shl", other)

    def __rshift__(self, other: Operand) -> Vector:
        return self._apply("lshr", other)

    def __neg__(self) -> Vector:
        return self * -1

    def __lt__(self, other: Operand) -> Vector:
        return Vector(self.simd, self.simd.builder.icmp_signed("<", self.value, self._operand(other)))

    def __getitem__(self, lanes: slice) -> Vector:
        return self.pick(range(len(self))[lanes])

    def has(self, bits: Operand) -> Vector:
        return Vector(self.simd, self.simd.builder.icmp_signed("!=", (self & bits).value, self._operand(0)))

    def where(self, yes: Vector, no: Operand) -> Vector:
        return Vector(self.simd, self.simd.builder.select(self.value, yes.value, yes._operand(no)))

    def view(self, kind: ir.Type) -> Vector:
        count = len(self) * _bits(self.kind) // _bits(kind)
        return Vector(self.simd, self.simd.builder.bitcast(self.value, ir.VectorType(kind, count)))

    def _convert(self, how: str, kind: ir.Type) -> Vector:
        return Vector(self.simd, getattr(self.simd.builder, how)(self.value, ir.VectorType(kind, len(self))))

    def widen(self, kind: ir.Type = I32, signed: bool = False) -> Vector:
        return self._convert("sext" if signed else "zext", kind)

    def truncate(self, kind: ir.Type) -> Vector:
        return self._convert("trunc", kind)

    def times_plus(self, factor: Vector, addend: Vector) -> Vector:
        """Return self * factor + addend.

        Where two products are added, this says which one is fused. LLVM's own choice varies with the code around.
        """
        name = f"llvm.fmuladd.v{len(self)}f32"
        return Vector(self.simd, self.simd._call(name, self.value.type, self.value, factor.value, addend.value))

    def sqrt(self) -> Vector:
        return Vector(self.simd, self.simd._call(f"llvm.sqrt.v{len(self)}f32", self.value.type, self.value))

    def rotate_left(self, bits: Operand) -> Vector:
        name = f"llvm.fshl.v{len(self)}i{_bits(self.kind)}"
        return Vector(self.simd, self.simd._call(name, self.value.type, self.value, self.value, self._operand(bits)))

    def count_ones(self) -> Vector:
        name = f"llvm.ctpop.v{len(self)}i{_bits(self.kind)}"
        return Vector(self.simd, self.simd._call(name, self.value.type, self.value))

    def floats(self) -> Vector:
        """The value of signed integers."""
        return self.widen(signed=True)._convert("sitofp", F32)

    def from_halves(self) -> Vector:
        """float16 bits as float32."""
        if self.simd.native_half:
            halves = self.simd.builder.bitcast(self.value, ir.VectorType(ir.HalfType(), len(self)))
            return Vector(self.simd, halves)._convert("fpext", F32)
        # Without F16C, fpext calls a helper that the JIT cannot resolve.
        bits = (self.widen(signed=True) << 13) & 0x8FFFE000
        finite = (bits & 0x0FFFE000) < 0x0F800000
        return finite.where(bits.view(F32) * 2.0**112, (bits | 0x70000000).view(F32))

    def pick(self, lanes: Iterable[int], other: Vector | None = None) -> Vector:
        """The given lanes; those of `other` count on from this vector's."""
        second, mask = self if other is None else other, self.simd.constant(I32, lanes)
        return Vector(self.simd, self.simd.builder.shuffle_vector(self.value, second.value, mask.value))

    def repeat(self, times: int) -> Vector:
        return self.pick(lane // times for lane in range(len(self) * times))

    def lane(self, index: int | ir.Value) -> ir.Value:
        return self.simd.builder.extract_element(self.value, I32(index) if isinstance(index, int) else index)

    def total(self) -> ir.Value:
        half = len(self) // 2
        return (self[:half] + self[half:]).total() if half else self.lane(0)


Operand = Vector | float | Sequence[float]


def concatenate(parts: Sequence[Vector]) -> Vector:
    """A power-of-two number of equally long vectors, end to end."""
    if len(parts) == 1:
        return parts[0]
    first, second = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    return first.pick(range(2 * len(first)), second)


def totals(vectors: Sequence[Vector]) -> Vector:
    """Return each vector's `total`, to the bit, with the shuffles shared."""
    span, both = len(vectors[0]), concatenate(vectors)
    while span := span // 2:
        lower = [lane for lane in range(len(both)) if not lane & span]
        both = both.pick(lower) + both.pick(lane + span for lane in lower)
    return both


def transposed(vectors: Sequence[Vector]) -> list[Vector]:
    """Transpose a square of 32-bit lanes: first within each 128 bits, where shuffles are cheapest, then across them."""
    size, square = len(vectors), list(vectors)

    def interleave(rows: list[Vector], unit: int) -> list[Vector]:
        """Transpose squares of units, which are runs of lanes, by interleaving the two halves of the rows."""
        half, window = len(rows) // 2, len(rows) * unit
        lower = [
            start + side + first + lane
            for start in range(0, size, window)
            for first in range(0, window // 2, unit)
            for side in (0, size)
            for lane in range(unit)
        ]
        upper = [lane + window // 2 for lane in lower]
        for _ in range(half.bit_length()):
            rows = [rows[i].pick(lanes, rows[half + i]) for i in range(half) for lanes in (lower, upper)]
        return rows

    for first in range(0, size, 4):
        square[first : first + 4] = interleave(square[first : first + 4], 1)
    for first in range(4):
        square[first::4] = interleave(square[first::4], 4)
    return square


class Simd:
    """Makes vectors for the CPU that numba is compiling for."""

    def __init__(self, context: Any, builder: ir.IRBuilder) -> None:
        triple, _, features = context.codegen().magic_tuple()
        present = {name[1:] for name in features.split(",") if name.startswith("+")}
        self.context, self.builder = context, builder
        self.avx512 = {"avx512bw", "avx512vl", "avx512vnni"} <= present
        self.vbmi = self.avx512 and "avx512vbmi" in present
        self.fast_gather = "serialize" in present  # marks Intel's cores from Sapphire Rapids on
        self.avx2 = "avx2" in present
        self.native_half = "f16c" in present or triple.startswith(("aarch64", "arm64"))
        self.width = 64 if self.avx512 else 32  # int8 weights per vector

    def constant(self, kind: ir.Type, values: Iterable[float]) -> Vector:
        items = [float(value) if kind == F32 else int(value) for value in values]
        return Vector(self, ir.Constant(ir.VectorType(kind, len(items)), items))

    def zeros(self, kind: ir.Type, count: int) -> Vector:
        return self.constant(kind, [0] * count)

    def from_scalars(self, scalars: Sequence[ir.Value]) -> Vector:
        value = ir.Constant(ir.VectorType(scalars[0].type, len(scalars)), None)
        for lane, scalar in enumerate(scalars):
            value = self.builder.insert_element(value, scalar, I32(lane))
        return Vector(self, value)

    def pointer(self, address: ir.Value) -> ir.Value:
        return self.builder.inttoptr(address, I8.as_pointer())

    def advance(self, pointer: ir.Value, offset: int | ir.Value) -> ir.Value:
        return self.builder.gep(pointer, [I64(offset) if isinstance(offset, int) else offset])

    def load(self, kind: ir.Type, count: int, pointer: ir.Value, offset: int | ir.Value = 0) -> Vector:
        typed = self.builder.bitcast(self.advance(pointer, offset), ir.VectorType(kind, count).as_pointer())
        return Vector(self, self.builder.load(typed, align=1))

    def store(self, vector: Vector, pointer: ir.Value, offset: int | ir.Value = 0) -> None:
        typed = self.builder.bitcast(self.advance(pointer, offset), vector.value.type.as_pointer())
        self.builder.store(vector.value, typed, align=1)

    def _call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)

    def _instruction(self, name: str, kind: ir.Type, *arguments: Vector) -> Vector:
        result = arguments[0].view(kind).value.type
        return Vector(self, self._call(f"llvm.x86.{name}", result, *(argument.value for argument in arguments)))

    def prefetch(self, pointer: ir.Value, offset: int) -> None:
        self._call("llvm.prefetch.p0", ir.VoidType(), self.advance(pointer, offset), I32(0), I32(3), I32(1))

    def _embedded(self, table: NDArray[Any]) -> ir.Value:
        """Embed a copy of the table in the code, since an address in this process would defeat numba's cache."""
        data = self.context.insert_unique_const(self.builder.module, "table", cgutils.make_bytearray(table.tobytes()))
        data.align = 64
        return data

    def gather(self, table: NDArray[Any], indices: Vector) -> Vector:
        """Rows of an int8 table, end to end. Scalar loads beat the gather instruction."""
        rows = self.builder.bitcast(self._embedded(table), ir.IntType(8 * table.shape[1]).as_pointer())
        wide = indices.widen(I64)
        found = [self.builder.load(self.builder.gep(rows, [wide.lane(i)])) for i in range(len(indices))]
        return self.from_scalars(found).view(I8)

    def in_registers(self, vector: Vector) -> list[Vector]:
        """Split into 64-bit words. The empty assembly keeps LLVM from taking their fields out one by one."""
        words, keep = vector.view(I64), ir.FunctionType(I64, [I64])
        kept = (self.builder.asm(keep, "", "=r,0", [words.lane(i)], False) for i in range(len(words)))
        return [self.from_scalars([word]) for word in kept]

    def rows_at(self, table: NDArray[Any], indices: Sequence[Vector]) -> Vector:
        """AVX2: as `gather`, for indices of one lane each, in scalar registers."""
        builder, kind = self.builder, I32 if table.shape[1] == 4 else ir.DoubleType()
        rows = builder.bitcast(self._embedded(table), kind.as_pointer())
        found = [builder.load(builder.gep(rows, [index.widen(I64).lane(0)]), align=4) for index in indices]
        if kind == I32:
            return self.from_scalars(found).view(I8)
        # The empty assembly keeps LLVM from splitting a load into a half's top into two instructions.
        halves = (builder.bitcast(self.from_scalars(found[i : i + 2]).value, _FOUR_FLOATS) for i in (0, 2))
        keep = ir.FunctionType(_FOUR_FLOATS, [_FOUR_FLOATS])
        return concatenate([Vector(self, builder.asm(keep, "", "=x,0", [half], False)) for half in halves]).view(I8)

    def look_up(self, levels: Sequence[int], nibbles: Vector) -> Vector:
        """For each byte from 0 to 15, that one of 16 levels."""
        if self.avx2:
            name = "avx512.pshuf.b.512" if len(nibbles) == 64 else "avx2.pshuf.b"
            return self._instruction(name, I8, self.constant(I8, list(levels) * (len(nibbles) // 16)), nibbles)
        table = self.constant(I8, levels)  # LLVM recognises the 16-lane pattern as pshufb or NEON's tbl
        parts = (nibbles[start : start + 16] & 15 for start in range(0, len(nibbles), 16))
        return concatenate(
            [self.from_scalars([table.lane(self.builder.zext(p.lane(i), I64)) for i in range(16)]) for p in parts]
        )

    def _gather_words(self, table: NDArray[Any], indices: Vector) -> Vector:
        builder = self.builder
        if self.fast_gather:
            data = builder.bitcast(self._embedded(table.astype("u4")), I8.as_pointer())
            name, zeros, every = "llvm.x86.avx512.mask.gather.dpi.512", self.zeros(I32, 16), self.constant(I1, [1] * 16)
            even, odd = (
                Vector(self, self._call(name, zeros.value.type, zeros.value, data, half.value, every.value, I32(4)))
                for half in (indices.view(I32) & 0xFFFF, indices.view(I32) >> 16)
            )
            return (even | (odd << 16)).view(I16)
        # Indices leave the vector four at a time. On Zen 4, that beats both single lanes and the gather instruction.
        words, fours = builder.bitcast(self._embedded(table), I16.as_pointer()), indices.view(I64)
        places = (builder.and_(builder.lshr(fours.lane(i // 4), I64(i % 4 * 16)), I64(0xFFFF)) for i in range(32))
        return self.from_scalars([builder.load(builder.gep(words, [place])) for place in places])

    def permute(self, table: NDArray[Any], indices: Vector) -> Vector:
        """VBMI: entries of 8 or 16 bits, as wide as the indices, which count modulo the table's length."""
        kind, lanes, half = indices.kind, len(indices), len(table) // 2
        if len(table) >= (1024 if self.fast_gather else 2048):  # the permutes grow with the table
            return self._gather_words(table, indices & len(table) - 1)
        if half > lanes:
            return indices.has(half).where(self.permute(table[half:], indices), self.permute(table[:half], indices))
        suffix = "qi.512" if kind == I8 else "hi.512"
        first, *rest = (self.constant(kind, part) for part in table.reshape(-1, lanes))
        return self._instruction(f"avx512.{'vpermi2var' if rest else 'permvar'}.{suffix}", kind, first, indices, *rest)

    def bytes_at_bits(self, source: Vector, places: Sequence[int]) -> Vector:
        """VBMI: from each 64 bits of `source`, the eight bytes that start at these bits, wrapping round."""
        starts = self.constant(I8, [place % 64 for place in places] * 8)
        return self._instruction("avx512.pmultishift.qb.512", I8, starts, source.view(I8))

    def add_dot4(self, sums: Vector, unsigned: Vector, x: Vector) -> Vector:
        """VNNI: add four products of an unsigned and a signed byte to each int32."""
        return self._instruction(f"avx512.vpdpbusd.{8 * len(x)}", I32, sums, unsigned.view(I32), x.view(I32))

    def times_signs(self, values: Vector, signs: Vector) -> Vector:
        """AVX2: each byte times -1, 0 or 1."""
        return self._instruction("avx2.psign.b", I8, values, signs)

    def dot2(self, unsigned: Vector, x: Vector) -> Vector:
        """AVX2: int16 sums of two products of a byte up to 128 and a signed one. Larger ones would saturate."""
        return self._instruction("avx2.pmadd.ub.sw", I16, unsigned, x)

    def add_pairs(self, values: Vector) -> Vector:
        """AVX2: int32 sums of two int16."""
        return self._instruction("avx2.pmadd.wd", I32, values, self.constant(I16, [1] * 16))

    def add_dot2(self, sums: Vector, first: Vector, second: Vector) -> Vector:
        """Add two products of int16 to each int32, which must not overflow. The factors are bits, of any type."""
        if self.avx512:  # LLVM would split the form that does not saturate into two instructions
            sums = self._instruction("avx512.vpdpwssds.512", I32, sums, first.view(I32), second.view(I32))
        elif self.avx2:
            sums += self._instruction("avx2.pmadd.wd", I32, first.view(I16), second.view(I16))
        else:
            products = first.view(I16).widen(signed=True) * second.view(I16).widen(signed=True)
            return sums + (products[::2] + products[1::2])
        # The empty assembly keeps LLVM from regrouping a tile's sums until they spill, which halves the speed.
        keep = ir.FunctionType(sums.value.type, [sums.value.type])
        return Vector(self, self.builder.asm(keep, "", "=v,0", [sums.value], True))

    def dot4(self, codes: Vector, x: Vector, bias: Vector) -> Vector:
        """Exact int32 sums of four int8 products. `bias` is -128 times the same sums of `x`, which avoids -128."""
        if self.avx512:
            return self.add_dot4(bias, codes ^ -128, x)
        if self.avx2:  # codes + 128 would saturate, so their signs move to x
            return self.add_pairs(self.dot2(self.times_signs(codes, codes), self.times_signs(x, codes)))

        def even_and_odd(vector: Vector, wide: ir.IntType) -> tuple[Vector, Vector]:
            both, shift = vector.view(wide), wide.width // 2
            return (both << shift)._apply("ashr", shift), both._apply("ashr", shift)

        (codes_even, codes_odd), (x_even, x_odd) = even_and_odd(codes, I16), even_and_odd(x, I16)
        first, second = even_and_odd(codes_even * x_even + codes_odd * x_odd, I32)
        return first + second
