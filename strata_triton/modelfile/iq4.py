"""Quantize to IQ4_NL and IQ4_XS, which `gguf` can only read."""

from __future__ import annotations

import os

import numba
import numpy as np
from gguf import quants
from numpy.typing import NDArray

from ..support.threads import ThreadPool

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

_LEVELS = np.array(quants.IQ4_NL.kvalues, np.float32)
# Levels are integers, so the nearest one changes only at halves: a table in half steps from -128 is exact.
_NEAREST = np.abs(np.arange(-128, 128, 0.5)[:, None] + 0.25 - _LEVELS).argmin(1).astype(np.uint8)
# Where a group's largest weight may land, around either end of the levels.
_TARGETS = np.array([-133, -127, -121, -115, -109, 119, 113, 107, 101], np.float32)


@numba.njit(inline="always")
def _nearest(value: np.float32) -> int:
    return _NEAREST[np.uint32(min(max(value + value + np.float32(256), np.float32(0)), np.float32(511)))]


# Not cached: a conversion takes far longer than compiling, and numba's cache fails where it has no folder to write.
@numba.njit(nogil=True, fastmath=True)
def _best_scales(groups: Floats) -> Floats:
    """For each trial rounding, the least-squares scale; keep the one that leaves the least error."""
    scales = np.zeros(len(groups), np.float32)
    for index in range(len(groups)):
        group = groups[index]
        peak = group[0]
        for value in group:
            peak = value if abs(value) > abs(peak) else peak
        if abs(peak) < 1e-15:
            continue
        best = np.float32(0)
        for target in _TARGETS:
            inverse, product, square = target / peak, np.float32(0), np.float32(0)
            for i in range(32):
                level = _LEVELS[_nearest(group[i] * inverse)]
                product += level * group[i]
                square += level * level
            if product * product / square > best:
                best, scales[index] = product * product / square, product / square
    return scales


@numba.njit(nogil=True, fastmath=True)
def _nibbles(groups: Floats, scales: Floats) -> Bytes:
    packed = np.empty((len(groups), 16), np.uint8)
    for index in range(len(groups)):
        inverse = np.float32(1 / scales[index] if scales[index] else 0)
        for i in range(16):
            packed[index, i] = _nearest(groups[index, i] * inverse) | _nearest(groups[index, i + 16] * inverse) << 4
    return packed


def _iq4_nl(groups: Floats) -> Bytes:
    scales = _best_scales(groups).astype(np.float16)
    return np.hstack([scales[:, None].view(np.uint8), _nibbles(groups, scales.astype(np.float32))])


def _iq4_xs(groups: Floats) -> Bytes:
    """Eight groups share a float16, and each has a six-bit multiple of it, from -32 to 31."""
    wanted = _best_scales(groups).reshape(-1, 8)
    shared = (np.take_along_axis(wanted, np.abs(wanted).argmax(1)[:, None], 1) / -32).astype(np.float16)
    steps = np.divide(wanted, shared, out=np.zeros_like(wanted), where=shared != 0).round().clip(-32, 31)
    codes = (steps + 32).astype(np.uint8)
    high = ((codes >> 4).astype(np.uint16) << np.arange(0, 16, 2, dtype=np.uint16)).sum(1, np.uint16, keepdims=True)
    low = (codes[:, 0::2] & 15) | (codes[:, 1::2] << 4)
    nibbles = _nibbles(groups, (steps * shared).reshape(-1)).reshape(-1, 128)
    return np.hstack([shared.view(np.uint8), high.view(np.uint8), low, nibbles])


def quantize(weights: Floats, name: str) -> Bytes:
    """Finite float32 [..., columns] as flat blocks of the named type."""
    rows = np.ascontiguousarray(weights).reshape(-1, weights.shape[-1])
    encode = {"IQ4_NL": _iq4_nl, "IQ4_XS": _iq4_xs}[name]
    pieces = [rows[first : first + 256].reshape(-1, 32) for first in range(0, len(rows), 256)]
    with ThreadPool(min(os.cpu_count() or 1, len(pieces)), "quantize") as pool:
        return np.concatenate(list(pool.map(encode, pieces))).reshape(-1)
