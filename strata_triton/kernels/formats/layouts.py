"""Where each bit of a ggml block goes in VRAM.

A block is cut into groups of 32 weights. Each group gets a *record* with all the bits that are its
own; what the block's groups share is the *head*. A layout lists, for each bit of those, its index
in the file's block, so one kernel repacks every type and nothing is lost.

Eight rows form a *strip*, stored as planes: word 0 of every record, then word 1, and so on, then a
16-bit and an 8-bit plane for what is left, then the heads. Within a plane the row varies fastest,
so that neighbouring threads read neighbouring words.

A record that ends in half a byte may leave those four bits to a second word of the head, which saves the padding.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

GROUP = 32
STRIP = 8
UNUSED = -1

Bits = NDArray[np.int64]  # indices of bits in the file's block, least significant first


@dataclass(frozen=True, eq=False)
class Layout:
    records: Bits  # [groups per block, bits]
    head: Bits  # [0, 16 or 32]; or [64], with the last four bits of each record

    @property
    def block_groups(self) -> int:
        return len(self.records)

    @property
    def record_bytes(self) -> int:
        return self.records.shape[1] // 8

    @property
    def head_bytes(self) -> int:
        return self.head.size // 8

    @functools.cached_property
    def key(self) -> int:
        """The three sizes as one compile-time constant, which `planes.py` takes apart."""
        return self.record_bytes | self.head_bytes << 8 | self.block_groups << 16

    def strip_bytes(self, groups: int) -> int:
        return STRIP * (groups * self.record_bytes + groups // self.block_groups * self.head_bytes)


def _layout(*parts: Bits, groups: int = 8, head: Bits | None = None) -> Layout:
    """Give each group its share of every part, one part after the other."""
    records = np.hstack([part.reshape(groups, -1) for part in parts])
    records = np.pad(records, ((0, 0), (0, -records.shape[1] % 8)), constant_values=UNUSED)
    return Layout(records, np.empty(0, np.int64) if head is None else head.reshape(-1))


def _fields(offset: int, count: int, width: int) -> Bits:
    """[count, width]: consecutive little-endian fields from byte `offset`."""
    return 8 * offset + np.arange(count * width).reshape(count, width)


def _sliced(offset: int, count: int, width: int, span: int) -> Bits:
    """[count, width]: `span` bytes hold `span` fields in their lowest bits, the next `span` above them."""
    runs = _fields(offset, count, width).reshape(-1, span, 8 // width, width)
    return runs.transpose(0, 2, 1, 3).reshape(count, width)


def _half(offset: int, count: int = 1) -> Bits:
    return _fields(offset, count, 16)


def _paired(*code_bits: Bits) -> Bits:
    """Stream even weights through the words' low halves and odd ones through the high: one mask frees two."""
    codes = np.hstack(code_bits)
    width = codes.shape[1]
    streams = codes.reshape(-1, 16, 2, width).transpose(0, 2, 1, 3).reshape(-1, 2, width, 16)
    return streams.transpose(0, 2, 1, 3)


def _as_small_floats(codes: Bits, places: list[list[int]]) -> Bits:
    """Put each word's even weights in its low half and odd ones in its high, with the n-th pair's bits at `places[n]`.

    The places are those from which one shift or product takes a sign and a size to where float16 has them.
    """
    halves = codes.reshape(-1, len(places), 2, codes.shape[1]).transpose(0, 2, 1, 3).reshape(-1, 16)
    return halves[:, np.argsort(np.ravel(places))]


def _e2m1(codes: Bits) -> Bits:
    return _as_small_floats(codes, [[9, 10, 11, 15], [6, 7, 8, 12], [3, 4, 5, 13], [0, 1, 2, 14]])


def _e4m3(codes: Bits) -> Bits:
    return _as_small_floats(codes, [[*range(7, 14), 15], [*range(7), 14]])


def _sign_word(*sign_bits: Bits) -> Bits:
    """Put the sign of weight 8o + 2p + e at bit 16e + 4p + o: one shift signs a pair.

    Types that store seven signs in eight lend the eighth places, bits 28 to 31, to a scale.
    """
    signs = np.concatenate([part.reshape(8, 4, -1) for part in sign_bits], axis=2)
    return signs.reshape(8, 4, 4, 2).transpose(0, 3, 2, 1)


def _with_scales_and_minimums(codes: Bits) -> Layout:
    """Q4_K and Q5_K: each group's codes, then its six-bit scale and minimum."""
    scales, minimums, rest = _fields(4, 12, 8).reshape(3, 4, 8)
    first = np.hstack([scales[:, :6], minimums[:, :6]])
    last = np.hstack([rest[:, :4], scales[:, 6:], rest[:, 4:], minimums[:, 6:]])
    both = np.vstack([first, last])
    return _layout(codes, both[:, :8], head=np.append(_half(0, 2), both[:, 8:]))


def _iq1_s() -> Layout:
    high = _fields(34, 8, 16)
    indices = np.hstack([_fields(2, 32, 8), high[:, :12].reshape(32, 3)])
    return _layout(indices, high[:, 12:], head=_half(0))


def _iq1_m() -> Layout:
    high, scales = _fields(32, 32, 4), _fields(48, 4, 16)
    indices = np.hstack([_fields(0, 32, 8), high[:, :3]])
    return _layout(indices, high[:, 3], scales[:, :12], head=scales[:, 12:])


def _iq2_xxs() -> Layout:
    groups = _fields(2, 8, 64)
    return _layout(_sign_word(groups[:, 32:60], groups[:, 60:]), groups[:, :32], head=_half(0))


def _iq2_xs() -> Layout:
    entries, scales = _fields(2, 32, 16), _fields(66, 8, 8)
    return _layout(_sign_word(entries[:, 9:], scales[:, :4]), entries[:, :9], scales[:, 4:], head=_half(0))


def _iq2_s() -> Layout:
    indices = np.hstack([_fields(2, 32, 8), _fields(66, 32, 2)])
    return _layout(_sign_word(_fields(34, 32, 8)), indices, _fields(74, 16, 4), head=_half(0))


def _iq3_xxs() -> Layout:
    words = _fields(66, 8, 32)
    return _layout(_sign_word(words[:, :28], words[:, 28:]), _fields(2, 64, 8), head=_half(0))


def _iq3_s() -> Layout:
    indices = np.hstack([_fields(2, 64, 8), _fields(66, 64, 1)])
    return _layout(_sign_word(_fields(74, 32, 8)), indices, _fields(106, 8, 4), head=_half(0))


def _q3_k() -> Layout:
    scales = np.hstack([_sliced(96, 16, 4, 8), _sliced(104, 16, 2, 4)])
    return _layout(_paired(_sliced(32, 256, 2, 32), _sliced(0, 256, 1, 32)), scales, head=_half(108))


def _q5_k() -> Layout:
    return _with_scales_and_minimums(_paired(_sliced(48, 256, 4, 32), _sliced(16, 256, 1, 32)))


def _q6_k() -> Layout:
    codes = _paired(_sliced(0, 256, 4, 64), _sliced(128, 256, 2, 32))
    return _layout(codes, _fields(192, 16, 8), head=_half(208))


_LAYOUTS: dict[str, Callable[[], Layout]] = {
    "F32": lambda: _layout(_fields(0, 32, 32), groups=1),
    "F16": lambda: _layout(_half(0, 32), groups=1),
    "BF16": lambda: _layout(_half(0, 32), groups=1),
    "F8_E4M3": lambda: _layout(_e4m3(_fields(0, 32, 8)), groups=1),
    "Q1_0": lambda: _layout(_paired(_fields(2, 128, 1)), groups=4, head=_half(0)),
    "Q2_0": lambda: _layout(_paired(_fields(2, 64, 2)), groups=2, head=_half(0)),
    "Q4_0": lambda: _layout(_paired(_sliced(2, 32, 4, 16)), groups=1, head=_half(0)),
    "Q4_1": lambda: _layout(_paired(_sliced(4, 32, 4, 16)), groups=1, head=_half(0, 2)),
    "Q5_0": lambda: _layout(_paired(_sliced(6, 32, 4, 16), _fields(2, 32, 1)), groups=1, head=_half(0)),
    "Q5_1": lambda: _layout(_paired(_sliced(8, 32, 4, 16), _fields(4, 32, 1)), groups=1, head=_half(0, 2)),
    "Q8_0": lambda: _layout(_paired(_fields(2, 32, 8)), groups=1, head=_half(0)),
    "Q2_K": lambda: _layout(_paired(_sliced(16, 256, 2, 32)), _fields(0, 16, 8), head=_half(80, 2)),
    "Q3_K": _q3_k,
    "Q4_K": lambda: _with_scales_and_minimums(_paired(_sliced(16, 256, 4, 32))),
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
    "IQ4_NL": lambda: _layout(_sliced(2, 32, 4, 16), groups=1, head=_half(0)),
    "IQ4_XS": lambda: _layout(_sliced(8, 256, 4, 16), _fields(4, 8, 4), _fields(2, 8, 2), head=_half(0)),
    "MXFP4": lambda: _layout(_e2m1(_sliced(1, 32, 4, 16)), _fields(0, 1, 8), groups=1),
    "NVFP4": lambda: _layout(_e2m1(_sliced(4, 64, 4, 8)), _fields(0, 4, 8), groups=2),
}

SUPPORTED = tuple(_LAYOUTS)


@functools.cache
def layout_of(name: str) -> Layout:
    return _LAYOUTS[name]()
