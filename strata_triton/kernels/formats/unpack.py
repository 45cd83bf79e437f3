"""The steps that the Triton decoders share. They work on two float16 codes per int32 word."""

from __future__ import annotations

import triton
import triton.language as tl

from .codebooks import iq4_magnitudes
from .intrinsics import gather, mask_and_set, permute_bytes, split_halves

SIGN_BITS = tl.constexpr(-0x7FFF8000)  # 0x80008000 as an int32
BYTE_SIGNS = tl.constexpr(-0x7F7F7F80)  # 0x80808080
UPPER_BYTES = tl.constexpr(-0xFF0100)  # 0xFF00FF00
E2M1_BITS = tl.constexpr(-0x71FF7200)  # 0x8E008E00
E4M3_BITS = tl.constexpr(-0x407F4080)  # 0xBF80BF80
IQ4_0, IQ4_4, IQ4_8, IQ4_12 = map(tl.constexpr, iq4_magnitudes())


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
def halves(pairs: tl.tuple, PTX: tl.constexpr) -> tl.tensor:
    """Sixteen words of two float16 as [cells, 32]."""
    low, high = split_halves(stack(pairs), PTX)
    return tl.reshape(tl.join(low, high), (low.shape[0], 32))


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
def _integer_pair(record: tl.tuple, PAIR: tl.constexpr, WIDTH: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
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
        MASK: tl.constexpr = ((1 << WIDTH) - 1) << PLACE
        pair = mask_and_set(record[WORD] >> SHIFT, MASK * 0x10001, ((25 - PLACE) << 10) * 0x10001, PTX)
    return pair


@triton.jit
def integers(record: tl.tuple, WIDTH: tl.constexpr, ZERO: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """The record's first 32 codes of WIDTH bits, less ZERO, with no integer-to-float conversion."""
    pairs: tl.tuple = ()
    for pair in tl.static_range(16):
        pairs = pairs + (_integer_pair(record, pair, WIDTH, PTX),)
    at = tl.arange(0, 32) // 2 * WIDTH % 16
    place = tl.where(at + WIDTH > 16, 0, tl.where(at + WIDTH > 10, at - 6, at))
    return halves(pairs, PTX) - ((1024 >> place) + ZERO).to(tl.float16)[None, :]


@triton.jit
def plus_or_minus_one(bits: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """1 for each of a word's bits that is set, and -1 for the others."""
    pairs: tl.tuple = ()
    for pair in tl.static_range(16):
        pairs = pairs + (mask_and_set(~bits << (15 - pair), SIGN_BITS, 0x3C003C00, PTX),)
    return halves(pairs, PTX)


@triton.jit
def e2m1(record: tl.tuple, PTX: tl.constexpr) -> tl.tensor:
    """The record's first 32 four-bit floats, doubled as ggml's codes are.

    As a float16's sign and its bits 9 to 11, such a float is too small by 2**14, even if it is subnormal.
    Each product shifts a size and its sign by different amounts, and no two of the copies meet.
    """
    pairs: tl.tuple = ()
    for i in tl.static_range(4):
        word = record[i]
        third, fourth = (word & 0x20382038) * (1 << 6 | 1 << 2), (word & 0x40074007) * (1 << 9 | 1 << 1)
        pairs = pairs + (word & E2M1_BITS, (word << 3) & E2M1_BITS, third & E2M1_BITS, fourth & E2M1_BITS)
    return halves(pairs, PTX) * tl.full((), 1 << 15, tl.float16)


@triton.jit
def e4m3(record: tl.tuple, PTX: tl.constexpr) -> tl.tensor:
    """The record's 32 eight-bit floats, over 256: as a float16's sign and its bits 7 to 13."""
    pairs: tl.tuple = ()
    for i in tl.static_range(8):
        second = ((record[i] << 7) & 0x3F803F80) | ((record[i] << 1) & SIGN_BITS)
        pairs = pairs + (_with_nan(record[i] & E4M3_BITS), _with_nan(second))
    return halves(pairs, PTX)


@triton.jit
def _with_nan(pair: tl.tensor) -> tl.tensor:
    """A size of all ones is NaN. Only that one carries into bit 14, which makes it float16's NaN."""
    return pair | ((pair + 0x00800080) & 0x40004000)


@triton.jit
def e4m3_scales(word: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Half the sizes of a word's two eight-bit floats, as float32 [cells, 2]. As in ggml, 0x7F is 0."""
    pair = ((word << 7) | (word << 15)) & 0x7F807F80
    is_zero = (pair + 0x00800080) & ~pair & 0x40004000
    low, high = split_halves(pair & 0x3F803F80 & ~(is_zero - (is_zero >> 7)), PTX)
    return (tl.join(low, high) * tl.full((), 128, tl.float16)).to(tl.float32)


@triton.jit
def _look_up(
    record: tl.tuple,
    codebook: tl.tensor,
    START: tl.constexpr,
    WIDTH: tl.constexpr,
    WORDS: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tuple:
    """The entry of one or two words whose index is WIDTH bits of the record, from bit START."""
    AT: tl.constexpr = START % 32
    PLACE: tl.constexpr = WORDS + 1  # of the index, within a byte offset
    if AT + WIDTH > 32:
        offset = field(record, START, WIDTH) << PLACE
    elif AT < PLACE:
        offset = record[START // 32] << (PLACE - AT)
    else:
        offset = record[START // 32] >> (AT - PLACE)
    return gather(codebook, offset, ((1 << WIDTH) - 1) << PLACE, WORDS, PTX)


@triton.jit
def nibble_levels(record: tl.tuple, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """The record's first 32 nibbles, looked up two at a time."""
    pairs: tl.tuple = ()
    for pair in tl.static_range(16):
        pairs = pairs + _look_up(record, codebook, 8 * pair, 8, 1, PTX)
    return halves(pairs, PTX)


@triton.jit
def iq4_levels(record: tl.tuple, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """`nibble_levels` for IQ4. With a byte permute, its table fits in four registers."""
    if PTX:
        pairs: tl.tuple = ()
        for quad in tl.static_range(8):
            nibbles = record[quad // 2] >> (quad % 2 * 16)
            # Each permute gives zero for the other one's eight levels.
            biased = permute_bytes(IQ4_8, IQ4_12, nibbles ^ 0x8888) - permute_bytes(IQ4_0, IQ4_4, nibbles) + BYTE_SIGNS
            pairs = pairs + (permute_bytes(biased, 0x64, 0x4140), permute_bytes(biased, 0x64, 0x4342))
        codes = halves(pairs, PTX) - tl.full((), 1024 + 128, tl.float16)
    else:
        codes = nibble_levels(record, codebook, PTX)
    return codes


@triton.jit
def grid_pairs(
    record: tl.tuple,
    codebook: tl.tensor,
    START: tl.constexpr,
    WIDTH: tl.constexpr,
    ENTRY: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tuple:
    """Sixteen pairs of codes, from indices of WIDTH bits into a grid of ENTRY codes each (`codebooks.py`)."""
    pairs: tl.tuple = ()
    for i in tl.static_range(32 // ENTRY):
        entry = _look_up(record, codebook, START + i * WIDTH, WIDTH, ENTRY // 4, PTX)
        for part in tl.static_range(ENTRY // 4):
            rotated = (entry[part] << 8) | ((entry[part] >> 24) & 255)
            first = mask_and_set(entry[part], 0x1FE01FE0, 0x40004000, PTX)
            pairs = pairs + (first, mask_and_set(rotated, 0x1FE01FE0, 0x40004000, PTX))
    return pairs


@triton.jit
def ternary(record: tl.tuple, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """The codes of IQ1's four indices. The table has the upper byte of each one's float16."""
    words: tl.tuple = ()
    for i in tl.static_range(4):
        words = words + _look_up(record, codebook, 11 * i, 11, 2, PTX)
    entries = stack(words)
    if PTX:
        low, high = split_halves(tl.join(entries & UPPER_BYTES, (entries << 8) & UPPER_BYTES), PTX)
    else:  # Intel moves each float16 out of its word anyway, and can mask or shift it on the way
        low, high = _spread_bytes(entries.to(tl.int16)), _spread_bytes((entries >> 16).to(tl.int16))
    return tl.reshape(tl.join(low, high), (low.shape[0], 32))


@triton.jit
def _spread_bytes(values: tl.tensor) -> tl.tensor:
    """Each int16's upper and lower byte, as the upper bytes of two float16."""
    return tl.join(values & -0x100, values << 8).to(tl.float16, bitcast=True)


@triton.jit
def eighth(record: tl.tuple, SIGN: tl.constexpr) -> tl.tensor:
    """1/8 as float16 [cells], negative where the record's bit SIGN is set."""
    return (field(record, SIGN, 1) << 15 | 0x3000).to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def signed(pairs: tl.tuple, signs: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Magnitudes and their sign word as [cells, 32] codes."""
    result: tl.tuple = ()
    for pair in tl.static_range(16):
        result = result + (pairs[pair] | ((signs << (15 - pair % 4 * 4 - pair // 4)) & SIGN_BITS),)
    return halves(result, PTX)


@triton.jit
def with_parity(signs: tl.tensor) -> tl.tensor:
    """Replace bits 28 to 31 by the eighth signs, which make each octet's minus signs even."""
    folded = signs ^ (signs << 16)
    folded = folded ^ (folded << 8)
    folded = folded ^ (folded << 4)
    return signs ^ (folded & -0x10000000)


@triton.jit
def shifted(decoded: tl.tuple) -> tl.tensor:
    """A decoder's codes, plus their shifts if the type has any."""
    codes = decoded[0]
    if len(decoded) == 3:
        runs = tl.reshape(codes, (codes.shape[0], decoded[2].shape[1], 32 // decoded[2].shape[1]))
        codes = tl.reshape(runs + decoded[2][:, :, None], codes.shape)
    return codes
