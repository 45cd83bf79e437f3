"""The steps that the Triton decoders share. They work on two float16 codes per int32 word."""

from __future__ import annotations

import triton
import triton.language as tl

SIGN_BITS = tl.constexpr(-0x7FFF8000)  # 0x80008000 as an int32


@triton.jit
def stack(items: tl.tuple) -> tl.tensor:
    """A power-of-two tuple of [cells] as [cells, len]."""
    COUNT: tl.constexpr = len(items)
    for level in tl.static_range(1, 6):
        if (COUNT >> level) > 0:
            joined: tl.tuple = ()
            for i in tl.static_range(COUNT >> level):
                joined = joined + (tl.join(items[i], items[i + (COUNT >> level)]),)
            items = joined
    return tl.reshape(items[0], (items[0].shape[0], COUNT))


@triton.jit
def halves(pairs: tl.tuple) -> tl.tensor:
    """Sixteen words of two float16 as [cells, 32]."""
    words = stack(pairs)
    low = words.to(tl.int16).to(tl.float16, bitcast=True)
    high = (words >> 16).to(tl.int16).to(tl.float16, bitcast=True)
    return tl.reshape(tl.join(low, high), (words.shape[0], 32))


@triton.jit
def low_half(word: tl.tensor) -> tl.tensor:
    """The float16 in a word's low bits, as float32 [cells, 1]."""
    return word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)[:, None]


@triton.jit
def field(record: tl.tuple, START: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """WIDTH bits of the record, from bit START."""
    AT: tl.constexpr = START % 32
    if AT + WIDTH <= 32:
        value = record[START // 32] >> AT
    else:
        value = ((record[START // 32] >> AT) & ((1 << (32 - AT)) - 1)) | (record[START // 32 + 1] << (32 - AT))
    return value & ((1 << WIDTH) - 1)


@triton.jit
def step(record: tl.tuple, START: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """An integer scale for the whole group, as float32 [cells, 1]."""
    return field(record, START, WIDTH).to(tl.float32)[:, None]


@triton.jit
def two_steps(record: tl.tuple, FIRST: tl.constexpr, SECOND: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """An integer scale for each half of the group, as float32 [cells, 2]."""
    return tl.join(field(record, FIRST, WIDTH), field(record, SECOND, WIDTH)).to(tl.float32)


@triton.jit
def _integer_pair(record: tl.tuple, PAIR: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Two codes, masked into the mantissas of float16 numbers, as 2**(10 - place) + code."""
    WORD: tl.constexpr = PAIR * WIDTH // 16
    AT: tl.constexpr = PAIR * WIDTH % 16
    if AT + WIDTH > 16:
        LOW: tl.constexpr = (1 << (16 - AT)) - 1
        low = (record[WORD] >> AT) & (LOW * 0x10001)
        pair = low | ((record[WORD + 1] << (16 - AT)) & (((1 << WIDTH) - 1 - LOW) * 0x10001)) | 0x64006400
    else:
        SHIFT: tl.constexpr = 6 * (AT + WIDTH > 10)  # one shift serves all the upper codes of a word
        PLACE: tl.constexpr = AT - SHIFT
        pair = (record[WORD] >> SHIFT) & ((((1 << WIDTH) - 1) << PLACE) * 0x10001) | ((25 - PLACE) << 10) * 0x10001
    return pair


@triton.jit
def integers(record: tl.tuple, WIDTH: tl.constexpr, ZERO: tl.constexpr) -> tl.tensor:
    """The record's first 32 codes of WIDTH bits, less ZERO, with no integer-to-float conversion."""
    pairs: tl.tuple = ()
    for pair in tl.static_range(16):
        pairs = pairs + (_integer_pair(record, pair, WIDTH),)
    at = tl.arange(0, 32) // 2 * WIDTH % 16
    place = tl.where(at + WIDTH > 16, 0, tl.where(at + WIDTH > 10, at - 6, at))
    return halves(pairs) - ((1024 >> place) + ZERO).to(tl.float16)[None, :]


@triton.jit
def nibble_levels(record: tl.tuple, codebook: tl.tensor) -> tl.tensor:
    """The record's first 32 nibbles, looked up two at a time."""
    pairs: tl.tuple = ()
    for pair in tl.static_range(16):
        pairs = pairs + (tl.load(codebook + ((record[pair // 4] >> (pair % 4 * 8)) & 255)),)
    return halves(pairs)


@triton.jit
def grid_pairs(
    record: tl.tuple, codebook: tl.tensor, START: tl.constexpr, WIDTH: tl.constexpr, ENTRY: tl.constexpr
) -> tl.tuple:
    """Sixteen pairs of codes, from indices of WIDTH bits into a grid of ENTRY codes each."""
    pairs: tl.tuple = ()
    for i in tl.static_range(32 // ENTRY):
        entry = codebook + field(record, START + i * WIDTH, WIDTH) * (ENTRY // 4)
        for part in tl.static_range(ENTRY // 4):
            quad = tl.load(entry + part)
            pairs = pairs + (quad.to(tl.int32), (quad >> 32).to(tl.int32))
    return pairs


@triton.jit
def signed(pairs: tl.tuple, signs: tl.tensor) -> tl.tensor:
    """Magnitudes and their sign word as [cells, 32] codes."""
    result: tl.tuple = ()
    for pair in tl.static_range(16):
        result = result + (pairs[pair] | ((signs << (15 - pair % 4 * 4 - pair // 4)) & SIGN_BITS),)
    return halves(result)


@triton.jit
def with_parity(signs: tl.tensor) -> tl.tensor:
    """Replace bits 28 to 31 by the eighth signs, which make each octet's minus signs even."""
    folded = signs ^ (signs << 16)
    folded = folded ^ (folded << 8)
    folded = folded ^ (folded << 4)
    return signs ^ (folded & -0x10000000)
