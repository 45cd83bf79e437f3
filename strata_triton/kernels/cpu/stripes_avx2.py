"""Weights in *stripes*, for CPUs with AVX2.

A stripe is 256 weights as eight vectors, with an int32 lane for each group: lane `l` of vector `j` holds weights
`32 * l + 4 * j` and the next three. Small codes then add up in 16 bits, and a token is scaled once for the stripe.

Any type's decoder serves, by transposing its vectors. The types in `_DIRECT` have a faster way to their codes.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from ..formats import codebooks
from ..formats.layouts import GROUP
from .decoders import STRIPE, Decoded, Step, sevens, with_parity
from .simd import F32, I8, I16, I32, I64, Simd, Vector, concatenate

_VECTORS = 8
_Index = Callable[[int], Vector]  # for a block's n-th grid entry, its place in the grid
# In place of a stripe's scales, a float for each group: its scale, its codes' sum, and that of each half.
_SCALES, _SUMS, _HALF_SUMS = 0, 32, (64, 96)


class _Codes(NamedTuple):
    """A code is size * sign - excess. Vectors are made one at a time, to spare registers."""

    sizes: Iterator[Vector]
    largest: int
    signs: Iterator[Vector] | None = None
    excess: int = 0


def rearrange(simd: Simd, codes: ir.Value, scales: ir.Value) -> None:
    """Rearrange a stripe of a quantized row, in place."""
    vectors = _transposed([simd.load(I8, GROUP, codes, first) for first in range(0, STRIPE, GROUP)])
    for j, vector in enumerate(vectors):
        simd.store(vector, codes, GROUP * j)
    pairs = [simd.dot2(simd.constant(I8, [1] * GROUP), vector) for vector in vectors]
    first, second = (simd.add_pairs(_sum(half)).floats() for half in (pairs[:4], pairs[4:]))
    simd.store(simd.load(F32, STRIPE // 4, scales)[:: GROUP // 4], scales, _SCALES)
    for sums, offset in zip((first + second, first, second), (_SUMS, *_HALF_SUMS), strict=True):
        simd.store(sums, scales, offset)


def terms(step: Step, decoded: Decoded, tokens: Sequence[tuple[ir.Value, ir.Value]]) -> Iterator[list[Vector]]:
    """For each token's codes and scales, what the stripe adds to its dot."""
    assert decoded.scales is not None
    simd, name, parts = step.simd, step.kind.name, 2 if len(decoded.scales) > STRIPE // GROUP else 1
    if name in _DIRECT:
        codes = _DIRECT[name](step)
    else:
        codes = _any_codes(simd, _transposed([decoded.codes(start) for start in range(0, STRIPE, GROUP)]))
    offsets = decoded.scales * -codes.excess if codes.excess else decoded.offsets
    count, totals = _VECTORS // parts, list[Vector]()
    for part, sums in enumerate(_HALF_SUMS if parts == 2 else [_SUMS]):
        dots = _dots(simd, codes, part * count, count, [token_codes for token_codes, _ in tokens])
        scale = _of_groups(decoded.scales, part)
        totals = [dot.times_plus(scale, totals[t]) if part else dot * scale for t, dot in enumerate(dots)]
        if offsets is not None:
            offset = _of_groups(offsets, part)
            totals = [
                simd.load(F32, 8, token_scales, sums).times_plus(offset, totals[t])
                for t, (_, token_scales) in enumerate(tokens)
            ]
    yield [
        total * simd.load(F32, 8, token_scales, _SCALES)
        for (_, token_scales), total in zip(tokens, totals, strict=True)
    ]


def _of_groups(factors: Vector, half: int) -> Vector:
    return factors.pick((2 * group + half) * len(factors) // 16 for group in range(8))


def _dots(simd: Simd, codes: _Codes, first: int, count: int, tokens: Sequence[ir.Value]) -> list[Vector]:
    """Each token's exact sums over the next `count` vectors."""
    # So many vectors add up in 16 bits.
    together = max(n for n in (1, 2, 4, count) if n * 2 * codes.largest * 127 < 1 << 15)
    totals = [simd.zeros(I32, 8)] * len(tokens)
    for start in range(first, first + count, together):
        pairs = [simd.zeros(I16, 16)] * len(tokens)
        for j in range(start, start + together):
            sizes, signs = next(codes.sizes), next(codes.signs) if codes.signs else None
            for token, address in enumerate(tokens):
                x = simd.load(I8, GROUP, address, GROUP * j)
                pairs[token] += simd.dot2(sizes, x if signs is None else simd.times_signs(x, signs))
        totals = [total + simd.add_pairs(pair_sums) for total, pair_sums in zip(totals, pairs, strict=True)]
    return [total.floats() for total in totals]


def _any_codes(simd: Simd, vectors: Iterable[Vector]) -> _Codes:
    codes, signs = itertools.tee(vectors)
    return _Codes((simd.times_signs(vector, vector) for vector in codes), 128, signs)


def _sum(vectors: Sequence[Vector]) -> Vector:
    return functools.reduce(operator.add, vectors)


def _interleaved(first: Vector, second: Vector, kind: ir.Type) -> list[Vector]:
    """The lower, then the upper elements of each 128 bits, taken from the two in turn."""
    first, second = first.view(kind), second.view(kind)
    lanes = len(first)
    lower = [half + i + side for half in (0, lanes // 2) for i in range(lanes // 4) for side in (0, lanes)]
    return [first.pick((lane + skip for lane in lower), second).view(I8) for skip in (0, lanes // 4)]


def _zipped(rows: Sequence[Vector], narrow: ir.Type, wide: ir.Type) -> list[Vector]:
    """Four vectors' `narrow` elements in turn, within each 128 bits. `wide` is twice as wide."""
    pairs = zip(_interleaved(rows[0], rows[1], narrow), _interleaved(rows[2], rows[3], narrow), strict=True)
    return [vector for first, second in pairs for vector in _interleaved(first, second, wide)]


def _four_vectors(halves: Sequence[Vector]) -> list[Vector]:
    """Make four of a stripe's vectors from 16 bytes of each group."""
    return _zipped([concatenate([halves[group], halves[group + 4]]) for group in range(4)], I32, I64)


def _transposed(groups: Sequence[Vector]) -> list[Vector]:
    return [vector for at in (0, 16) for vector in _four_vectors([group[at : at + 16] for group in groups])]


def _bits(words: Vector, j: int) -> Vector:
    """From a bit for each of a group's weights, vector `j`'s: each byte keeps its own where it stood."""
    spread = words.view(I8).pick(lane // 4 * 4 + j // 2 for lane in range(GROUP))
    return spread & _masks(j)


def _masks(j: int) -> list[int]:
    return [1 << j % 2 * 4 + lane % 4 for lane in range(GROUP)]


def _nibbles(step: Step, offset: int, stride: int) -> Iterator[Vector]:
    """A group has 16 bytes, with its second half in their upper bits."""
    packed = _four_vectors([step.read(I8, 16, offset + group * stride) for group in range(8)])
    return ((vector.view(I32) >> shift).view(I8) & 15 for shift in (0, 4) for vector in packed)


def _levels(step: Step, offset: int, stride: int) -> _Codes:
    levels = codebooks.levels(step.kind.name).tolist()
    return _any_codes(step.simd, (step.simd.look_up(levels, nibbles) for nibbles in _nibbles(step, offset, stride)))


def _fp4(step: Step, nibbles: Iterable[Vector]) -> _Codes:
    """The levels are small, so they are raised to be unsigned, and still add up in 16 bits."""
    levels = (codebooks.levels(step.kind.name) + 12).tolist()
    return _Codes((step.simd.look_up(levels, vector) for vector in nibbles), 24, excess=12)


def _nvfp4(step: Step) -> _Codes:
    """Each half of a group has 8 bytes, with its second half in their upper bits."""
    starts = [group // 2 * step.kind.block_bytes + 4 + group % 2 * 16 for group in range(8)]
    packed = _four_vectors([step.read(I8, 16, start) for start in starts])
    halves = packed[:2], packed[2:]
    return _fp4(step, ((words.view(I32) >> by).view(I8) & 15 for half in halves for by in (0, 4) for words in half))


def _entries(simd: Simd, table: NDArray[np.int8], index: _Index) -> Iterator[Vector]:
    def rows(entries: Iterable[int]) -> Vector:
        return simd.rows_at(table, [index(entry) for entry in entries])

    if table.shape[1] == 4:
        yield from (rows(range(j, 64, 8)) for j in range(_VECTORS))
        return
    for octet in range(4):
        first, second = (rows([4 * (pair + group) + octet for group in (0, 1, 4, 5)]).view(I32) for pair in (0, 2))
        yield from (first.pick((j + lane for lane in (0, 2, 8, 10, 4, 6, 12, 14)), second).view(I8) for j in (0, 1))


def _signs(bits: Vector) -> Iterator[Vector]:
    # A set bit carries to its byte's top, and no byte is left 0.
    return (_bits(bits, j) + [128 - mask or 1 for mask in _masks(j)] for j in range(_VECTORS))


def _signed_grid(step: Step, index: _Index, bits: Vector) -> _Codes:
    grid = codebooks.grid(step.kind.name)
    return _Codes(_entries(step.simd, grid, index), int(grid.max()), _signs(bits))


def _folded_grid(step: Step, bits: Vector) -> _Codes:
    """IQ2_S and IQ3_S. Entries with the same low byte share a row, so the upper bits need no scalar arithmetic."""
    simd, grid = step.simd, codebooks.grid(step.kind.name)
    levels, folds, per_entry = np.unique(grid), len(grid) // 256, grid.shape[1] // 4
    width = 8 // folds  # of a weight's field in its byte
    direct = levels[-1] < 1 << width
    fields = (grid if direct else np.searchsorted(levels, grid)).astype(np.uint8).reshape(folds, 256, -1)
    table = np.bitwise_or.reduce([field << width * fold for fold, field in enumerate(fields)]).view(np.int8)
    upper = step.read(I8, 8, 66).widen() * width

    def sizes(j: int, rows: Vector) -> Vector:
        shifts = upper >> j // per_entry * per_entry & (folds - 1) * width
        codes = (rows.view(I32) >> shifts).view(I8) & (1 << width) - 1
        return codes if direct else simd.look_up(np.resize(levels, 16).tolist(), codes)

    entries = _entries(simd, table, lambda entry: step.read(I8, 1, 2 + entry))
    return _Codes((sizes(*numbered) for numbered in enumerate(entries)), int(levels[-1]), _signs(bits))


def _q1_0(step: Step) -> _Codes:
    bits = concatenate([step.read(I32, 4, 2 + block * step.kind.block_bytes) for block in range(2)])
    return _Codes(itertools.repeat(step.simd.constant(I8, [1] * GROUP)), 1, _signs(bits ^ -1))


def _q2_0(step: Step) -> _Codes:
    blocks = [step.read(I32, 4, 2 + block * step.kind.block_bytes) for block in range(4)]
    first, second = concatenate(blocks[::2]), concatenate(blocks[1::2])

    def half(word: int) -> list[Vector]:
        words = first.pick((word + lane for lane in (0, 2, 8, 10, 4, 6, 12, 14)), second).view(I8)
        by_byte = words.pick(lane // 16 * 16 + lane % 4 * 4 + lane % 16 // 4 for lane in range(GROUP)).view(I32)
        return _zipped([(by_byte >> shift).view(I8) & 3 for shift in (0, 2, 4, 6)], I8, I16)

    return _Codes((vector for word in (0, 1) for vector in half(word)), 3, excess=1)


def _shared(step: Step, starts: Sequence[int], shifts: Sequence[int], mask: int) -> Iterator[Vector]:
    """Groups share runs of 32 bytes. `starts` and `shifts` say where the first four lie; the others lie as far on."""
    runs = sorted(set(starts))
    for half in (0, 16):
        first, *second = (
            concatenate([step.read(I32, 4, run + half + skip) for skip in (0, 32 * len(runs))]) for run in runs
        )
        for j in range(4):
            words = first.pick((j + side + 8 * runs.index(start) for side in (0, 4) for start in starts), *second)
            yield (words >> [*shifts] * 2).view(I8) & mask


def _paired_nibbles(step: Step, offset: int) -> Iterator[Vector]:
    return _shared(step, [offset, offset, offset + 32, offset + 32], [0, 4, 0, 4], 15)


def _crumbs(step: Step, offset: int) -> Iterator[Vector]:
    return _shared(step, [offset] * 4, [0, 2, 4, 6], 3)


def _with_top_bits(step: Step, low: Iterator[Vector], offset: int, value: int) -> Iterator[Vector]:
    """Add `value` where a bit is set. A byte from `offset` on has one for each group."""
    masks, values = [1 << group for group in range(8)], step.simd.constant(I8, [value] * 28 + [-value] * 4)
    for j, vector in enumerate(low):  # the last group's bit is a byte's sign
        yield vector | step.simd.times_signs(values, step.read(I32, 1, offset + 4 * j).repeat(8).view(I8) & masks)


def _q6_k(step: Step) -> _Codes:
    both = zip(_shared(step, [0, 32, 0, 32], [0, 0, 4, 4], 15), _crumbs(step, 128), strict=True)
    return _Codes((low | (high.view(I32) << 4).view(I8) for low, high in both), 63, excess=32)


def _q5_1(step: Step) -> _Codes:
    high = step.of_each_block(I32, 4)

    def code(j: int, low: Vector) -> Vector:
        sixteens = step.simd.constant(I8, (-16 if mask == 128 else 16 for mask in _masks(j)))
        return low | step.simd.times_signs(sixteens, _bits(high, j))

    return _Codes((code(*numbered) for numbered in enumerate(_nibbles(step, 8, step.kind.block_bytes))), 31)


def _iq1_s(step: Step) -> _Codes:
    raised = ((step.read(I16, 8, 34).widen() >> 15 ^ 1) * 0x02020202).view(I8)

    def index(entry: int) -> Vector:
        high = step.read(I16, 1, 34 + entry // 4 * 2).widen() >> entry % 4 * 3 & 7
        return step.read(I8, 1, 2 + entry).widen() | high << 8

    entries = _entries(step.simd, codebooks.grid("IQ1_S") * 8 + 8, index)
    return _Codes((eighths + raised for eighths in entries), 18, excess=9)


def _iq1_m(step: Step) -> _Codes:
    high = step.read(I8, 16, 32).widen(I16)
    nibbles = ((high | (high << 4)) & 0x0F0F).view(I8)  # a byte for each eight weights
    raised = ((nibbles.view(I32) >> 2).view(I8) & 2) ^ 2
    # Four indices to a register, which saves the scalar units half their work.
    fours = [step.simd.in_registers(half) for half in _interleaved(step.read(I8, 32, 0), nibbles & 7, I8)]

    def index(entry: int) -> Vector:
        return fours[entry // 8 % 2][entry // 16 * 2 + entry // 4 % 2] >> entry % 4 * 16 & 0xFFFF

    def code(j: int, eighths: Vector) -> Vector:
        return eighths + raised.pick(lane // 4 * 4 + j // 2 for lane in range(GROUP))

    entries = _entries(step.simd, codebooks.grid("IQ1_M") * 8 + 8, index)
    return _Codes((code(*numbered) for numbered in enumerate(entries)), 18, excess=9)


def _iq2_xxs(step: Step) -> _Codes:
    signs = sevens(step.read(I32, 16, 2)[1::2])
    return _signed_grid(step, lambda entry: step.read(I8, 1, 2 + entry // 4 * 8 + entry % 4), signs)


def _iq2_xs(step: Step) -> _Codes:
    signs = with_parity((step.read(I16, 32, 2) >> 9).truncate(I8))
    return _signed_grid(step, lambda entry: step.read(I16, 1, 2 + 2 * entry) & 511, signs)


def _iq3_xxs(step: Step) -> _Codes:
    return _signed_grid(step, lambda entry: step.read(I8, 1, 2 + entry), sevens(step.read(I32, 8, 66)))


_DIRECT: dict[str, Callable[[Step], _Codes]] = {
    "Q1_0": _q1_0,
    "Q2_0": _q2_0,
    "Q2_K": lambda step: _Codes(_crumbs(step, 16), 3),
    "Q3_K": lambda step: _Codes(_with_top_bits(step, _crumbs(step, 32), 0, 4), 7, excess=4),
    "Q4_K": lambda step: _Codes(_paired_nibbles(step, 16), 15),
    "Q5_K": lambda step: _Codes(_with_top_bits(step, _paired_nibbles(step, 48), 16, 16), 31),
    "Q6_K": _q6_k,
    "Q5_1": _q5_1,
    "IQ4_NL": lambda step: _levels(step, 2, step.kind.block_bytes),
    "IQ4_XS": lambda step: _levels(step, 8, 16),
    "MXFP4": lambda step: _fp4(step, _nibbles(step, 1, step.kind.block_bytes)),
    "NVFP4": _nvfp4,
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": lambda step: _folded_grid(step, step.read(I8, 32, 34)),
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": lambda step: _folded_grid(step, step.read(I8, 32, 74)),
}
