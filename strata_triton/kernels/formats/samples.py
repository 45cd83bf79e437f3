"""Random ggml blocks, and their values according to `gguf`: what kernels are checked on."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType, quants

from ...support.ggml_types import BY_NAME
from ..matrices import Bytes

_SCALE_BYTES = {"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208]} | {
    name: [0, 2] for name in ("Q4_K", "Q5_K", "Q4_1", "Q5_1")
}


def _to_e4m3(values: Any) -> Bytes:
    return torch.from_numpy(values).float().clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()


def random_blocks(name: str, shape: Sequence[int], scales: Callable[[int], Any], rng: np.random.Generator) -> Bytes:
    """uint8 [*shape[:-1], row bytes] of random bytes. `scales(n)` gives the blocks' scales, or plain floats."""
    kind = BY_NAME[name]
    count = math.prod(shape) // kind.block_weights
    blocks = rng.integers(0, 256, (count, kind.block_bytes), dtype=np.uint8)
    if name == "F8_E4M3":
        blocks = _to_e4m3(scales(count))
    elif kind.is_float:
        values = scales(count).astype(np.float16 if name == "F16" else np.float32)
        blocks = ((values.view(np.uint32) >> 16).astype(np.uint16) if name == "BF16" else values).view(np.uint8)
    elif name == "MXFP4":
        blocks[:, 0] = np.frexp(scales(count))[1] + 128
    elif name == "NVFP4":  # its scales have no sign, and the least of them is 2**-9
        blocks[:, :4] = _to_e4m3(np.abs(scales(4 * count)).clip(2.0**-9)).reshape(-1, 4)
    elif name == "IQ1_M":  # its scale is spread over the top nibbles of four words
        nibbles = scales(count).astype(np.float16).view(np.uint16)[:, None] >> np.array([0, 4, 8, 12], np.uint16)
        words = blocks.view(np.uint16)[:, 24:]
        words[:] = (words & 0x0FFF) | (nibbles << 12)
    else:
        for offset in _SCALE_BYTES.get(name, [0]):
            blocks.view(np.float16)[:, offset // 2] = scales(count)
    return blocks.reshape(*shape[:-1], -1)


def random_weights(name: str, shape: Sequence[int], rng: np.random.Generator, gain: float = 1.0) -> Bytes:
    """Blocks whose rows keep an input's size, times `gain`."""
    sample = random_blocks(name, (16, 256), np.ones, rng)
    unit = gain / shape[-1] ** 0.5 / float(values_of(name, sample).square().mean().sqrt())
    return random_blocks(name, shape, lambda n: unit * rng.uniform(0.5, 1.5, n) * rng.choice([-1, 1], n), rng)


def values_of(name: str, raw: Bytes) -> torch.Tensor:
    """uint8 [..., row bytes] in the file's layout as float32 [..., columns]. `gguf` decodes all types but three."""
    kind = BY_NAME[name]
    if name == "F8_E4M3":
        return torch.from_numpy(raw.copy()).view(torch.float8_e4m3fn).float()
    if name not in ("Q1_0", "Q2_0"):
        return torch.from_numpy(quants.dequantize(raw, GGMLQuantizationType(kind.number)).copy())
    blocks = torch.from_numpy(raw).reshape(-1, kind.block_bytes)
    if name == "Q1_0":
        codes = 2 * ((blocks[:, 2:, None] >> torch.arange(8)) & 1) - 1
    else:
        codes = ((blocks[:, 2:, None] >> torch.arange(0, 8, 2)) & 3) - 1
    scales = blocks[:, :2].contiguous().view(torch.float16).float()
    return (codes.flatten(1) * scales).reshape(*raw.shape[:-1], -1)
