"""The codebooks of the i-quants, as `gguf` publishes them."""

from __future__ import annotations

import functools

import numpy as np
from gguf import quants
from numpy.typing import NDArray

_GRIDS = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
_LEVELS = {"IQ4_NL": quants.IQ4_NL.kvalues, "IQ4_XS": quants.IQ4_NL.kvalues, "MXFP4": quants.MXFP4.kvalues}


@functools.cache
def grid(name: str) -> NDArray[np.int8]:
    """[entries, 4 or 8]: the codes that one index stands for."""
    source = getattr(quants, name)
    source.init_grid()
    return np.asarray(source.grid).reshape(source.grid_shape).astype(np.int8)


def levels(name: str) -> NDArray[np.int8]:
    """The 16 codes that a nibble stands for."""
    return np.array(_LEVELS[name], np.int8)


def packed_halves(name: str) -> NDArray[np.signedinteger]:
    """The table that the Triton decoder gathers from: float16 codes, four per int64 or two per int32."""
    if name in _GRIDS:
        return grid(name).astype(np.float16).reshape(-1).view(np.int64)
    if name in _LEVELS:
        byte = np.arange(256)
        pairs = np.stack([levels(name)[byte & 15], levels(name)[byte >> 4]], axis=1)
        return pairs.astype(np.float16).reshape(-1).view(np.int32)
    return np.zeros(1, np.int32)
