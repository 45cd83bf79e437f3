"""The codebooks of the i-quants, as `gguf` publishes them."""

from __future__ import annotations

import functools

import numpy as np
from gguf import quants
from numpy.typing import NDArray

_GRIDS = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
_LEVELS = {"IQ4_NL": quants.IQ4_NL.kvalues, "IQ4_XS": quants.IQ4_NL.kvalues}
_FP4_LEVELS = {"MXFP4": quants.MXFP4.kvalues, "NVFP4": quants.NVFP4.kvalues}  # only the CPU looks these up


@functools.cache
def grid(name: str) -> NDArray[np.int8]:
    """[entries, 4 or 8]: the codes that one index stands for."""
    source = getattr(quants, name)
    source.init_grid()
    return np.asarray(source.grid).reshape(source.grid_shape).astype(np.int8)


def levels(name: str) -> NDArray[np.int8]:
    """The 16 codes that a nibble stands for."""
    return np.array((_LEVELS | _FP4_LEVELS)[name], np.int8)


def iq4_magnitudes() -> tuple[int, ...]:
    """The sizes of IQ4's levels, four bytes per word. The first eight levels are negative, the rest positive."""
    return tuple(np.abs(levels("IQ4_NL")).view(np.int32).tolist())


def table(name: str) -> NDArray[np.uint8]:
    """Return the table that the type's Triton decoder gathers from."""
    if name.startswith("IQ1"):  # -1, 0 and 1 fit the upper byte of a float16; a word's first pair takes its odd bytes
        return grid(name).astype(np.float16).view(np.uint8).reshape(-1, 8)[:, [5, 1, 7, 3]].flatten()
    if name in _GRIDS:
        return _packed_grid(name).view(np.uint8)
    if name in _LEVELS:  # for each byte, the levels of its two nibbles
        byte = np.arange(256)
        pairs = np.stack([levels(name)[byte & 15], levels(name)[byte >> 4]], axis=1)
        return pairs.astype(np.float16).reshape(-1).view(np.uint8)
    return np.zeros(16, np.uint8)


def _packed_grid(name: str) -> NDArray[np.uint32]:
    """Four codes per word, as bits 5 to 12 of float16 numbers from 2 to 504: half the bytes to gather.

    The second pair of codes is rotated right by 8, into the bits that the first leaves free.
    """
    codes = grid(name).astype(np.float16) * (2 if name == "IQ3_S" else 1)
    first, second = (codes.reshape(-1).view(np.uint32) & 0x1FE01FE0).reshape(-1, 2).T
    packed: NDArray[np.uint32] = first | second >> 8 | second << 24
    return packed
