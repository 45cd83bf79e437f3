"""Weights in *stripes*, for CPUs with AVX-512 VNNI and VBMI.

A stripe is 256 weights as four vectors, ordered so that an int32 lane meets the same run of 16 weights in all four:
lane `l` of vector `j` holds weights `16 * l + 4 * j` and the next three. A run has one scale in every type, so a token
costs four integer dots and is then scaled once, not four times.

Any type's decoder serves, by transposing its vectors. The types in `_DIRECT` have a faster way to their codes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from ..formats import codebooks
from .decoders import STRIPE, Decoded, Step
from .simd import F32, I1, I8, I16, I32, I64, Simd, Vector, concatenate

RUN = 16
_SCALES, _BIASES, _SUMS = 0, 64, 128  # in place of a stripe's scales, each with a lane for every run
_Place = Callable[[int], int]  # for one of a group's 32 weights, its first bit in the group's 64-bit lane


def rearrange(simd: Simd, codes: ir.Value, runs: ir.Value) -> None:
    """Rearrange a stripe of a quantized row, in place."""
    sums = simd.zeros(I32, 16)
    for j, vector in enumerate(_transposed([simd.load(I8, 64, codes, 64 * j) for j in range(4)])):
        simd.store(vector, codes, 64 * j)
        sums = simd.add_dot4(sums, simd.constant(I8, [1] * 64), vector)
    scales = simd.load(F32, STRIPE // 4, runs)[:: RUN // 4]
    simd.store(scales, runs, _SCALES)
    simd.store(sums * -128, runs, _BIASES)
    simd.store(sums.floats() * scales, runs, _SUMS)


def terms(step: Step, decoded: Decoded, tokens: Sequence[tuple[ir.Value, ir.Value]]) -> Iterator[list[Vector]]:
    """For each token's codes and scales, what the stripe adds to its dot; and then more, if the type has offsets."""
    scales, offsets = decoded.factors(range(0, STRIPE, RUN), STRIPE)
    assert scales is not None
    simd, vectors, found = step.simd, _unsigned_codes(step, decoded), []
    for codes, runs in tokens:
        sums = simd.load(I32, 16, runs, _BIASES) if offsets is None else simd.zeros(I32, 16)
        for j, vector in enumerate(vectors):
            sums = simd.add_dot4(sums, vector, simd.load(I8, 64, codes, 64 * j))
        found.append(sums.floats() * (scales * simd.load(F32, 16, runs, _SCALES)))
    yield found
    if offsets is not None:
        yield [offsets * simd.load(F32, 16, runs, _SUMS) for _, runs in tokens]


def _transposed(vectors: Sequence[Vector]) -> list[Vector]:
    """A stripe from four vectors of consecutive bytes."""
    a, b, c, d = (vector.view(I32) for vector in vectors)
    result = []
    for pair in (0, 2):
        lanes = [4 * run + pair + j for j in (0, 1) for run in range(8)]
        first, second = a.pick(lanes, b), c.pick(lanes, d)
        result += [first.pick([*range(j, j + 8), *range(j + 16, j + 24)], second).view(I8) for j in (0, 8)]
    return result


def _unsigned_codes(step: Step, decoded: Decoded) -> list[Vector]:
    """The stripe's codes plus 128. Types with offsets have no negative codes, and get nothing added."""
    if step.kind.name in _DIRECT:
        return _DIRECT[step.kind.name](step)
    vectors = [decoded.codes(start) for start in range(0, STRIPE, step.width)]
    return _transposed([vector ^ -128 for vector in vectors] if decoded.offsets is None else vectors)


def _picked(step: Step, kind: ir.Type, offsets: Sequence[int]) -> Vector:
    """The values at scattered, aligned offsets, by a shuffle for each 64 bytes that hold some."""
    size, end = kind.width // 8, step.kind.size_of([step.weights])
    lanes, left = 64 // size, sorted(offsets)
    found = step.simd.zeros(kind, lanes)
    places: dict[int, int] = {}  # for each offset, its lane in the next shuffle
    while left:
        first = min(left[0], end - 64)  # never past the step: the mapped file may end there
        places |= {at: lanes + (at - first) // size for at in left if at < first + 64}
        chosen = [places.get(at, 0) for at in offsets]
        found = found.pick(chosen + chosen[-1:] * (lanes - len(chosen)), step.read(kind, lanes, first))
        places, left = {at: offsets.index(at) for at in places}, [at for at in left if at not in places]
    return found[: len(offsets)]


def _spread(groups: Vector, place: _Place, j: int) -> Vector:
    """For each weight of vector `j`, the eight bits from its place on."""
    return groups.simd.bytes_at_bits(groups, [place(RUN * run + 4 * j + i) for run in (0, 1) for i in range(4)])


def _levels(indices: Vector, levels: Sequence[int]) -> Vector:
    """128 plus the level that each byte's lowest bits choose."""
    return indices.simd.permute(np.resize(np.array(levels) + 128, 64).astype(np.uint8), indices)


def _flagged(codes: Sequence[Vector], levels: Sequence[int], flags: Vector, place: _Place) -> list[Vector]:
    """A weight's flag bit chooses the upper half of the levels, and its code one of that half."""
    mask = len(levels) // 2 - 1
    above = (_spread(flags, lambda weight: place(weight) - mask.bit_length(), j) for j in range(4))
    return [_levels((low & mask) | (high & ~mask), levels) for low, high in zip(codes, above, strict=True)]


def _packed_grid(step: Step, bits: int) -> tuple[NDArray[np.uint16], list[int]]:
    """The grid with 16 bits for an entry, whose fields count among the levels."""
    grid = codebooks.grid(step.kind.name)
    levels = np.unique(grid)
    fields = np.searchsorted(levels, grid) << bits * np.arange(grid.shape[1])
    return fields.sum(1).astype(np.uint16), np.resize(levels, 4 if bits == 2 else 8).tolist()


def _per_group(step: Step, kind: ir.Type, offset: int) -> Vector:
    """Eight values, each in its group's 64-bit lane."""
    return step.read(kind, 8, offset).widen(I64)


def _in_order(weight: int) -> int:
    return weight


def _in_words(weight: int) -> int:
    """The place of a sign, where each 16-bit lane begins with eight of them."""
    return weight // 8 * 16 + weight % 8


def _with_parity(sevens: Vector) -> Vector:
    """Complete seven signs by an eighth, which makes the minus signs even."""
    return sevens | (sevens.count_ones() << 7)


def _sevens(groups: Vector, first: int) -> Vector:
    """Each group's four fields of seven signs, completed, in 16-bit lanes."""
    return _with_parity(groups.simd.bytes_at_bits(groups, [first + i // 2 * 7 for i in range(8)]).view(I16) & 0x7F)


def _octets(step: Step, indices: Vector) -> tuple[list[Vector], list[int]]:
    """The codes of 32 grid entries of eight weights, and their levels."""
    table, levels = _packed_grid(step, 2)
    entries = step.simd.permute(table, indices)
    return [_spread(entries, lambda weight: 2 * weight, j) for j in range(4)], levels


def _with_high_bits(step: Step, offset: int, high: Vector, bits: int) -> Vector:
    """32 indices: a byte each from `offset`, below a field of `high`."""
    fields = step.simd.bytes_at_bits(high, [i // 2 * bits for i in range(8)]).view(I16)
    return step.read(I8, 32, offset).widen(I16) | (fields & 0xFF00)


def _iq2(step: Step, indices: Vector, signs: Vector, place: _Place) -> list[Vector]:
    codes, levels = _octets(step, indices)
    return _flagged(codes, [*levels, *(-level for level in levels)], signs, place)


def _iq3(step: Step, look_up: Callable[[NDArray[np.uint8]], Vector], signs: Vector, place: _Place) -> list[Vector]:
    """64 grid entries of four weights. A byte lookup serves them all, so each half of an entry has its own."""
    table, levels = _packed_grid(step, 4)
    low, high = (look_up(half) for half in table.view(np.uint8).reshape(-1, 2).T)
    codes = []
    for pair in (0, 2):  # a run's 32 bits take the entries of two vectors
        entries = low.pick((4 * run + pair + lane for run in range(16) for lane in (0, 64, 1, 65)), high)
        codes += [_spread(entries, lambda weight: weight // RUN * 32 + weight % 8 * 4, pair + j) for j in (0, 1)]
    return _flagged(codes, [*levels, *(-level for level in levels)], signs, place)


def _q1_0(step: Step) -> list[Vector]:
    bits = concatenate([step.read(I32, 4, 2 + block * step.kind.block_bytes) for block in range(2)]).widen(I64)
    return [_levels(_spread(bits, _in_order, j), [-1, 1]) for j in range(4)]


def _q2_0(step: Step) -> list[Vector]:
    codes = _picked(step, I16, [block * step.kind.block_bytes + i for block in range(4) for i in range(2, 18, 2)])
    return [_levels(_spread(codes, lambda weight: 2 * weight, j), [-1, 0, 1, 2]) for j in range(4)]


def _nibbles(halves: Sequence[Vector], span: int) -> list[Vector]:
    """Unpack 128 bytes, of which each `span` hold as many weights and then as many above. Upper bits are kept."""
    first, second = (half.view(I32) for half in halves)
    starts = range(0, STRIPE, RUN)
    words = [(start // (2 * span) * span + start % span) // 4 for start in starts]
    shifts = [start // span % 2 * 4 for start in starts]
    return [(first.pick((word + j for word in words), second) >> shifts).view(I8) for j in range(4)]


def _block_nibbles(step: Step, offset: int) -> list[Vector]:
    """Unpack nibbles as `_nibbles` does, from eight small blocks."""
    size = step.kind.block_bytes
    words = [offset + block * size + i for block in range(8) for i in range(0, 16, 2)]
    return _nibbles([_picked(step, I16, words[:32]), _picked(step, I16, words[32:])], 16)


def _q4_k(step: Step, offset: int = 16) -> list[Vector]:
    return [codes & 15 for codes in _nibbles([step.read(I8, 64, offset + half) for half in (0, 64)], 32)]


def _q5_k(step: Step) -> list[Vector]:
    high, shifts = step.read(I32, 8, 16), [(4 - group) % 32 for group in range(8)]
    fifths = (high.pick(run % 2 * 4 + j for run in range(16)).rotate_left(shifts).view(I8) & 16 for j in range(4))
    return [low | fifth for low, fifth in zip(_q4_k(step, 48), fifths, strict=True)]


def _q5_1(step: Step) -> list[Vector]:
    high = _picked(step, I32, [4 + run // 2 * step.kind.block_bytes for run in range(16)])
    fifths = (_spread(high, lambda weight: weight - 4, j) & 16 for j in range(4))
    return [(low & 15) | fifth for low, fifth in zip(_block_nibbles(step, 8), fifths, strict=True)]


def _iq4_nl(step: Step) -> list[Vector]:
    return [_levels(codes, codebooks.levels("IQ4_NL").tolist()) for codes in _block_nibbles(step, 2)]


def _iq4_xs(step: Step) -> list[Vector]:
    nibbles = _nibbles([step.read(I8, 64, 8 + half) for half in (0, 64)], 16)
    return [_levels(codes, codebooks.levels("IQ4_XS").tolist()) for codes in nibbles]


def _mxfp4(step: Step) -> list[Vector]:
    blocks = [step.read(I8, 16, 1 + block * step.kind.block_bytes) for block in range(8)]
    nibbles = _nibbles([concatenate(blocks[:4]), concatenate(blocks[4:])], 16)
    return [_levels(codes, codebooks.levels("MXFP4").tolist()) for codes in nibbles]


def _nvfp4(step: Step) -> list[Vector]:
    """A run is two words, with its second half in their upper nibbles."""
    runs = [run // 4 * step.kind.block_bytes + 4 + run % 4 * 8 for run in range(16)]
    words = [_picked(step, I32, [run + skip for run in runs]) for skip in (0, 4)]
    levels = codebooks.levels("NVFP4").tolist()
    return [_levels((word >> shift).view(I8), levels) for shift in (0, 4) for word in words]


def _iq1_m(step: Step) -> list[Vector]:
    high = _per_group(step, I16, 32)
    codes, levels = _octets(step, _with_high_bits(step, 0, high, 4))
    eighths = [8 * level + shift for shift in (1, -1) for level in levels]
    return _flagged(codes, eighths, high, lambda weight: weight // 8 * 4 + 3)


def _iq2_xxs(step: Step) -> list[Vector]:
    groups = step.read(I8, 64, 2)
    indices = step.simd.bytes_at_bits(groups, [i // 2 * 8 for i in range(8)]).view(I16)
    return _iq2(step, indices, _sevens(groups, 32), _in_words)


def _iq2_xs(step: Step) -> list[Vector]:
    entries = step.read(I16, 32, 2)
    return _iq2(step, entries, _with_parity(entries >> 9), _in_words)


def _iq2_s(step: Step) -> list[Vector]:
    indices = _with_high_bits(step, 2, _per_group(step, I8, 66), 2)
    return _iq2(step, indices, _per_group(step, I32, 34), _in_order)


def _iq3_xxs(step: Step) -> list[Vector]:
    indices = step.read(I8, 64, 2)
    return _iq3(step, lambda table: step.simd.permute(table, indices), _sevens(_per_group(step, I32, 66), 0), _in_words)


def _iq3_s(step: Step) -> list[Vector]:
    indices, upper = step.read(I8, 64, 2), step.read(I8, 8, 66).view(I1)

    def look_up(table: NDArray[np.uint8]) -> Vector:
        return upper.where(step.simd.permute(table[256:], indices), step.simd.permute(table[:256], indices))

    return _iq3(step, look_up, _per_group(step, I32, 74), _in_order)


_DIRECT: dict[str, Callable[[Step], list[Vector]]] = {
    "Q1_0": _q1_0,
    "Q2_0": _q2_0,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q5_1": _q5_1,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
}
