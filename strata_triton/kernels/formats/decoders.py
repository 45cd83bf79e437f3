"""One Triton decoder per ggml type, named after it.

A decoder takes the records and heads of some cells (`layouts.py`) and returns exact codes
[cells, 32] and float32 scales [cells, 1 or 2]. A weight is code * scale.

Types with unsigned codes also return offsets, shaped like the scales, and the middle of the codes'
range, which they have subtracted so that float16 sums stay small: (code + middle) * scale + offset.

The IQ1 types return float16 shifts [cells, 1 or 4] as a third value, and a weight is (code + shift) * scale.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .unpack import (
    BYTE_SIGNS,
    e2m1,
    e4m3,
    e4m3_scales,
    eighth,
    grid_pairs,
    halves,
    integers,
    iq4_levels,
    low_half,
    plus_or_minus_one,
    signed,
    stack,
    step,
    ternary,
    two_steps,
    with_parity,
)

WITH_OFFSETS = ("Q2_K", "Q4_K", "Q5_K", "Q4_1", "Q5_1")


@triton.jit
def f32(record: tl.tuple, head: tl.tensor, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    return stack(record).to(tl.float32, bitcast=True), tl.full((head.shape[0], 1), 1.0, tl.float32)


@triton.jit
def f16(record: tl.tuple, head: tl.tensor, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    return halves(record, PTX), tl.full((head.shape[0], 1), 1.0, tl.float32)


@triton.jit
def bf16(record: tl.tuple, head: tl.tensor, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    words = stack(record)
    bits = tl.reshape(tl.join(words << 16, words & -0x10000), (head.shape[0], 32))
    return bits.to(tl.float32, bitcast=True), tl.full((head.shape[0], 1), 1.0, tl.float32)


@triton.jit
def f8_e4m3(record: tl.tuple, head: tl.tensor, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    return e4m3(record, PTX), tl.full((head.shape[0], 1), 256.0, tl.float32)


@triton.jit
def q1_0(record: tl.tuple, head: tl.tensor, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    return plus_or_minus_one(record[0], PTX), low_half(head)


@triton.jit
def q2_0(record: tl.tuple, head: tl.tensor, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    return integers(record, 2, 1, PTX), low_half(head)


@triton.jit
def q4_0(record: tl.tuple, head: tl.tensor, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    return integers(record, 4, 8, PTX), low_half(head)


@triton.jit
def q4_1(record: tl.tuple, head: tl.tensor, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    return integers(record, 4, 8, PTX), low_half(head), low_half(head >> 16), 8


@triton.jit
def q5_0(record: tl.tuple, head: tl.tensor, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    return integers(record, 5, 16, PTX), low_half(head)


@triton.jit
def q5_1(record: tl.tuple, head: tl.tensor, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    return integers(record, 5, 16, PTX), low_half(head), low_half(head >> 16), 16


@triton.jit
def q8_0(record: tl.tuple, head: tl.tensor, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    unsigned: tl.tuple = ()
    for word in tl.static_range(8):
        unsigned = unsigned + (record[word] ^ BYTE_SIGNS,)  # adds 128 to each byte
    return integers(unsigned, 8, 128, PTX), low_half(head)


@triton.jit
def q2_k(record: tl.tuple, head: tl.tensor, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    scales = low_half(head) * two_steps(record, 64, 72, 4)
    return integers(record, 2, 2, PTX), scales, -low_half(head >> 16) * two_steps(record, 68, 76, 4), 2


@triton.jit
def q3_k(record: tl.tuple, head: tl.tensor, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    return integers(record, 3, 4, PTX), low_half(head) * (two_steps(record, 96, 102, 6) - 32.0)


@triton.jit
def q4_k(record: tl.tuple, head: tl.tensor, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    scales = low_half(head) * step(record, 128, 6)
    return integers(record, 4, 8, PTX), scales, -low_half(head >> 16) * step(record, 134, 6), 8


@triton.jit
def q5_k(record: tl.tuple, head: tl.tensor, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    scales = low_half(head) * step(record, 160, 6)
    return integers(record, 5, 16, PTX), scales, -low_half(head >> 16) * step(record, 166, 6), 16


@triton.jit
def q6_k(record: tl.tuple, head: tl.tensor, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    steps = tl.join((record[6] << 24) >> 24, (record[6] << 16) >> 24)
    return integers(record, 6, 32, PTX), low_half(head) * steps.to(tl.float32)


@triton.jit
def iq1_s(record: tl.tuple, head: tl.tensor, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    scales = low_half(head) * (2.0 * step(record, 44, 3) + 1.0)
    return ternary(record, codebook, PTX), scales, eighth(record, 47)[:, None]


@triton.jit
def iq1_m(record: tl.tuple, head: tl.tensor, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    shifts = stack((eighth(record, 44), eighth(record, 45), eighth(record, 46), eighth(record, 47)))
    return ternary(record, codebook, PTX), low_half(head) * (2.0 * two_steps(record, 48, 51, 3) + 1.0), shifts


@triton.jit
def iq2_xxs(record: tl.tuple, head: tl.tensor, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    codes = signed(grid_pairs(record, codebook, 32, 8, 8, PTX), with_parity(record[0]), PTX)
    return codes, low_half(head) * (0.25 * step(record, 28, 4) + 0.125)


@triton.jit
def iq2_xs(record: tl.tuple, head: tl.tensor, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    codes = signed(grid_pairs(record, codebook, 32, 9, 8, PTX), with_parity(record[0]), PTX)
    return codes, low_half(head) * (0.25 * two_steps(record, 28, 68, 4) + 0.125)


@triton.jit
def iq2_s(record: tl.tuple, head: tl.tensor, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    codes = signed(grid_pairs(record, codebook, 32, 10, 8, PTX), record[0], PTX)
    return codes, low_half(head) * (0.25 * two_steps(record, 72, 76, 4) + 0.125)


@triton.jit
def iq3_xxs(record: tl.tuple, head: tl.tensor, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    codes = signed(grid_pairs(record, codebook, 32, 8, 4, PTX), with_parity(record[0]), PTX)
    return codes, low_half(head) * (0.5 * step(record, 28, 4) + 0.25)


@triton.jit
def iq3_s(record: tl.tuple, head: tl.tensor, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    codes = signed(grid_pairs(record, codebook, 32, 9, 4, PTX), record[0], PTX)
    return codes, low_half(head) * (step(record, 104, 4) + 0.5)  # the table holds twice the codes


@triton.jit
def iq4_nl(record: tl.tuple, head: tl.tensor, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    return iq4_levels(record, codebook, PTX), low_half(head)


@triton.jit
def iq4_xs(record: tl.tuple, head: tl.tensor, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    return iq4_levels(record, codebook, PTX), low_half(head) * (step(record, 128, 6) - 32.0)


@triton.jit
def mxfp4(record: tl.tuple, head: tl.tensor, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    exponent = record[4]  # the scale is 2**(exponent - 128); the two smallest are subnormal
    bits = tl.where(exponent < 2, 0x200000 << (exponent & 1), (exponent - 1) << 23)
    return e2m1(record, PTX), bits.to(tl.float32, bitcast=True)[:, None]


@triton.jit
def nvfp4(record: tl.tuple, head: tl.tensor, codebook: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    return e2m1(record, PTX), e4m3_scales(record[4], PTX)
