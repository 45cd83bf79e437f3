"""Integer keys in the order of float32 values, for kernels that rank them or search between them."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def key_of(values: tl.tensor) -> tl.tensor:
    """Return the values' keys. That of -0 is 0's."""
    return _flip_negatives((values + 0.0).to(tl.int32, bitcast=True))


@triton.jit
def value_of(keys: tl.tensor) -> tl.tensor:
    return _flip_negatives(keys).to(tl.float32, bitcast=True)
