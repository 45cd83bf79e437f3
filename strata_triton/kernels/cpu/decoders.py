"""One CPU decoder per ggml type, named after it. Each emits vector code for a step of the shared loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from ...support.ggml_types import GgmlType
from ..formats import codebooks
from .simd import F32, I1, I8, I16, I32, I64, Simd, Vector, concatenate

STRIPE = 256  # weights in a step, where the CPU has a form for stripes


class Decoded(NamedTuple):
    """A weight is code * scale + offset. Scales and offsets are spread evenly over the step's weights."""

    codes: Callable[[int], Vector]  # the vector that starts at a given weight: int8, or float32 for plain floats
    scales: Vector | None = None
    offsets: Vector | None = None

    def factors(self, firsts: range, weights: int) -> Iterator[Vector | None]:
        """Yield the scales, then the offsets, of the given ones of a step's weights."""
        for factor in (self.scales, self.offsets):
            yield None if factor is None else factor.pick(first * len(factor) // weights for first in firsts)


@dataclass(frozen=True)
class Step:
    """The bytes of `weights` weights, in whole blocks, to be decoded in vectors of `width`."""

    simd: Simd
    kind: GgmlType
    data: ir.Value
    weights: int
    width: int

    def read(self, kind: ir.Type, count: int, offset: int) -> Vector:
        return self.simd.load(kind, count, self.data, offset)

    def of_each_block(self, kind: ir.Type, offset: int) -> Vector:
        offsets = range(offset, self.kind.size_of([self.weights]), self.kind.block_bytes)
        return self.simd.from_scalars([self.read(kind, 1, at).lane(0) for at in offsets])

    def half(self, offset: int, times: int = 1) -> Vector:
        return self.of_each_block(I16, offset).from_halves().repeat(times)

    def sliced(self, offset: int, bits: int, span: int, start: int) -> Vector:
        """A byte per weight, where `span` bytes hold `span` weights in their lowest bits, the next `span` above."""
        run, held = min(span, self.width), span * 8 // bits
        places = [divmod(first, self.kind.block_weights) for first in range(start, start + self.width, run)]
        loads = [
            self.read(I32, run // 4, block * self.kind.block_bytes + offset + at // held * span + at % span)
            for block, at in places
        ]
        return (concatenate(loads) >> [at % held // span * bits for _, at in places]).view(I8) & (1 << bits) - 1

    def fields(self, offset: int, count: int, bits: int) -> Vector:
        """Consecutive fields of 1, 2 or 4 bits, as int32."""
        per_byte = 8 // bits
        spread = self.read(I8, count // per_byte, offset).widen().repeat(per_byte)
        return (spread >> [lane % per_byte * bits for lane in range(count)]) & (1 << bits) - 1

    def level(self, offset: int, start: int, span: int = 16) -> Vector:
        return self.simd.look_up(codebooks.levels(self.kind.name).tolist(), self.sliced(offset, 4, span, start))

    def grid(self, indices: Vector) -> Vector:
        return self.simd.gather(codebooks.grid(self.kind.name), indices)

    def octets(self, vector: Vector, start: int) -> Vector:
        """From a vector with a lane for every eight weights of the block, take those of the weights at `start`."""
        return vector[start // 8 : (start + self.width) // 8]


def _signed(magnitudes: Vector, sign_bytes: Vector) -> Vector:
    if sign_bytes.simd.avx512:
        return sign_bytes.view(I1).where(-magnitudes, magnitudes)
    # Without mask registers, LLVM may take a vector of bits apart one by one.
    bits = [1 << lane % 8 for lane in range(len(magnitudes))]
    return sign_bytes.repeat(8).has(bits).where(-magnitudes, magnitudes)


def with_parity(signs: Vector) -> Vector:
    """Complete bytes of seven signs by an eighth, which makes the minus signs even."""
    folded = signs.view(I32)
    folded = folded ^ ((folded & 0x0F0F0F0F) << 4)
    folded = folded ^ (folded << 2)
    folded = folded ^ (folded << 1)
    return signs | (folded.view(I8) & 0x80)


def sevens(words: Vector) -> Vector:
    """Four seven-bit sign fields per word, as complete sign bytes."""
    spread = (words & 0x7F) | ((words << 1) & 0x7F00) | ((words << 2) & 0x7F0000) | ((words << 3) & 0x7F000000)
    return with_parity(spread.view(I8))


def f32(step: Step) -> Decoded:
    return Decoded(lambda start: step.read(F32, step.width, 0))


def f16(step: Step) -> Decoded:
    return Decoded(lambda start: step.read(I16, step.width, 0).from_halves())


def bf16(step: Step) -> Decoded:
    return Decoded(lambda start: (step.read(I16, step.width, 0).widen() << 16).view(F32))


def f8_e4m3(step: Step) -> Decoded:
    def values(start: int) -> Vector:
        """As a float16's sign and its bits 7 to 13, a value is too small by 256. Only NaN carries into bit 14."""
        bits = (step.read(I8, step.width, 0).widen(I16, signed=True) << 7) & 0xBF80
        return (bits | ((bits + 0x80) & 0x4000)).from_halves() * 256

    return Decoded(values)


def q1_0(step: Step) -> Decoded:
    def codes(start: int) -> Vector:
        bits = step.read(I8, step.width // 8, 2 + start // 128 * 18 + start % 128 // 8)
        return _signed(step.simd.constant(I8, [-1] * step.width), bits)

    return Decoded(codes, step.half(0))


def q2_0(step: Step) -> Decoded:
    def codes(start: int) -> Vector:
        words = step.read(I8, step.width // 4, 2 + start // 64 * 18 + start % 64 // 4).widen()
        words = words | (words << 12)
        return ((words | (words << 6)).view(I8) & 3) - 1

    return Decoded(codes, step.half(0))


def q4_0(step: Step) -> Decoded:
    return Decoded(lambda start: step.sliced(2, 4, 16, start) - 8, step.half(0))


def q4_1(step: Step) -> Decoded:
    return Decoded(lambda start: step.sliced(4, 4, 16, start), step.half(0), step.half(2))


def _five_bits(step: Step, offset: int, start: int) -> Vector:
    low, high = step.sliced(offset + 4, 4, 16, start), step.of_each_block(I32, offset)
    return high[start // 32 : (start + step.width) // 32].view(I1).where(low | 16, low)


def q5_0(step: Step) -> Decoded:
    return Decoded(lambda start: _five_bits(step, 2, start) - 16, step.half(0))


def q5_1(step: Step) -> Decoded:
    return Decoded(lambda start: _five_bits(step, 4, start), step.half(0), step.half(2))


def q8_0(step: Step) -> Decoded:
    return Decoded(lambda start: step.sliced(2, 8, 32, start), step.half(0))


def q2_k(step: Step) -> Decoded:
    steps = step.read(I8, 16, 0).widen()
    scales, offsets = step.half(80, 16) * (steps & 15).floats(), -step.half(82, 16) * (steps >> 4).floats()
    return Decoded(lambda start: step.sliced(16, 2, 32, start), scales, offsets)


def q3_k(step: Step) -> Decoded:
    low = step.read(I8, 8, 96).widen().pick(i % 8 for i in range(16)) >> [0, 4]
    high = step.read(I8, 4, 104).widen().pick(i % 4 for i in range(16)) >> [0, 2, 4, 6]
    scales = step.half(108, 16) * (((low & 15) | ((high & 3) << 4)) - 32).floats()
    return Decoded(lambda start: (step.sliced(32, 2, 32, start) | (step.sliced(0, 1, 32, start) << 2)) - 4, scales)


def _scales_and_offsets(step: Step) -> tuple[Vector, Vector]:
    """Q4_K's and Q5_K's eight six-bit scales and minimums: four lie whole in a byte, four in two pieces."""
    words = step.read(I32, 4, 4)
    low = (words.pick([0, 2, 1, 2]) >> [0, 0, 0, 4]) & [0x3F3F3F3F, 0x0F0F0F0F] * 2
    high = (words.pick([0, 0, 1, 1]) >> 2) & [0, 0x30303030] * 2
    both = step.read(I16, 2, 0).from_halves().repeat(8) * (low | high).view(I8).floats()
    return both[:8], -both[8:]


def q4_k(step: Step) -> Decoded:
    return Decoded(lambda start: step.sliced(16, 4, 32, start), *_scales_and_offsets(step))


def q5_k(step: Step) -> Decoded:
    def codes(start: int) -> Vector:
        return step.sliced(48, 4, 32, start) | (step.sliced(16, 1, 32, start) << 4)

    return Decoded(codes, *_scales_and_offsets(step))


def q6_k(step: Step) -> Decoded:
    scales = step.half(208, 16) * step.read(I8, 16, 192).floats()
    return Decoded(lambda start: (step.sliced(0, 4, 64, start) | (step.sliced(128, 2, 32, start) << 4)) - 32, scales)


def _shifted_grid(step: Step, indices: Vector, lowered: Vector) -> Callable[[int], Vector]:
    """IQ1's codes are -1, 0 or 1, moved by an eighth. These are in eighths."""
    eighths = codebooks.grid(step.kind.name) * 8
    shifts = (lowered * -2 + 1).truncate(I8)
    return lambda start: step.simd.gather(eighths, step.octets(indices, start)) + step.octets(shifts, start).repeat(8)


def iq1_s(step: Step) -> Decoded:
    high = step.read(I16, 8, 34).widen()
    indices = step.read(I8, 32, 2).widen() | (((high.repeat(4) >> [0, 3, 6, 9] * 8) & 7) << 8)
    scales = step.half(0, 8) * (((high >> 12) & 7).floats() * 0.25 + 0.125)
    return Decoded(_shifted_grid(step, indices, (high >> 15).repeat(4)), scales)


def iq1_m(step: Step) -> Decoded:
    high, words = step.fields(32, 32, 4), step.read(I16, 4, 48)
    indices = step.read(I8, 32, 0).widen() | ((high & 7) << 8)
    # One product lines the scale's four nibbles up at the top.
    scale = ((words.view(I64) >> 12 & 0x000F000F000F000F) * (1 << 48 | 1 << 36 | 1 << 24 | 1 << 12) >> 48).truncate(I16)
    steps = (words.view(I32).repeat(8) >> [0, 3, 6, 9, 16, 19, 22, 25] * 2) & 7
    scales = scale.from_halves().repeat(16) * (steps.floats() * 0.25 + 0.125)
    return Decoded(_shifted_grid(step, indices, high >> 3), scales)


def iq2_xxs(step: Step) -> Decoded:
    words = step.read(I32, 16, 2)[1::2]
    signs = sevens(words)

    def codes(start: int) -> Vector:
        indices = concatenate([step.read(I8, 4, 2 + first // 4) for first in range(start, start + step.width, 32)])
        return _signed(step.grid(indices), step.octets(signs, start))

    return Decoded(codes, step.half(0, 8) * ((words >> 28).floats() * 0.25 + 0.125))


def iq2_xs(step: Step) -> Decoded:
    entries = step.read(I16, 32, 2)
    signs = with_parity((entries >> 9).truncate(I8))
    scales = step.half(0, 16) * (step.fields(66, 16, 4).floats() * 0.25 + 0.125)
    return Decoded(
        lambda start: _signed(step.grid(step.octets(entries, start) & 511), step.octets(signs, start)), scales
    )


def iq2_s(step: Step) -> Decoded:
    indices = step.read(I8, 32, 2).widen() | (step.fields(66, 32, 2) << 8)

    def codes(start: int) -> Vector:
        return _signed(step.grid(step.octets(indices, start)), step.read(I8, step.width // 8, 34 + start // 8))

    return Decoded(codes, step.half(0, 16) * (step.fields(74, 16, 4).floats() * 0.25 + 0.125))


def iq3_xxs(step: Step) -> Decoded:
    words = step.read(I32, 8, 66)
    signs = sevens(words)

    def codes(start: int) -> Vector:
        return _signed(step.grid(step.read(I8, step.width // 4, 2 + start // 4)), step.octets(signs, start))

    return Decoded(codes, step.half(0, 8) * ((words >> 28).floats() * 0.5 + 0.25))


def iq3_s(step: Step) -> Decoded:
    def codes(start: int) -> Vector:
        low = step.read(I8, step.width // 4, 2 + start // 4).widen()
        indices = step.read(I8, step.width // 32, 66 + start // 32).view(I1).where(low | 256, low)
        return _signed(step.grid(indices), step.read(I8, step.width // 8, 74 + start // 8))

    return Decoded(codes, step.half(0, 8) * (step.fields(106, 8, 4).floats() * 2 + 1))


def iq4_nl(step: Step) -> Decoded:
    return Decoded(lambda start: step.level(2, start), step.half(0))


def iq4_xs(step: Step) -> Decoded:
    steps = (step.fields(4, 8, 4) | (step.fields(2, 8, 2) << 4)) - 32
    return Decoded(lambda start: step.level(8, start), step.half(0, 8) * steps.floats())


def mxfp4(step: Step) -> Decoded:
    exponent = step.of_each_block(I8, 0).widen()  # the scale is 2**(exponent - 128); the two smallest are subnormal
    scales = (exponent < 2).where((exponent + 1) << 21, (exponent - 1) << 23).view(F32)
    return Decoded(lambda start: step.level(1, start), scales)


def nvfp4(step: Step) -> Decoded:
    steps = step.of_each_block(I32, 0).view(I8).widen(I16)  # E4M3 whose sign is ignored, and in which 0x7F is 0
    scales = (steps ^ 0x7F).has(0xFF).where((steps & 0x7F) << 7, 0).from_halves() * 128
    return Decoded(lambda start: step.level(4, start, span=8), scales)
