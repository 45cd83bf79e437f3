"""Random ggml blocks, and their values according to `gguf`."""

import numpy as np
import torch

from strata_triton.ggml_types import BY_NAME
from strata_triton.kernels import QuantTensor
from strata_triton.kernels.gpu.dequantize import dequantize_twin

TYPES = [
    *["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"],
    *["Q2_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"],
    *["MXFP4", "F16", "BF16", "F32"],
]
_SCALE_BYTES = {"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q4_1": [0, 2]}
_SCALE_BYTES["Q5_1"] = [0, 2]


def random_blocks(name, shape, scales, rng):
    """uint8 [*shape[:-1], row bytes] of random bytes. `scales(n)` gives the blocks' scales, or plain floats."""
    kind = BY_NAME[name]
    count = int(np.prod(shape)) // kind.block_weights
    blocks = rng.integers(0, 256, (count, kind.block_bytes), dtype=np.uint8)
    if kind.is_float:
        values = scales(count).astype(np.float16 if name == "F16" else np.float32)
        blocks = ((values.view(np.uint32) >> 16).astype(np.uint16) if name == "BF16" else values).view(np.uint8)
    elif name == "MXFP4":
        blocks[:, 0] = np.frexp(scales(count))[1] + 128
    elif name == "IQ1_M":  # its scale is spread over the top nibbles of four words
        nibbles = scales(count).astype(np.float16).view(np.uint16)[:, None] >> np.uint16([0, 4, 8, 12])
        words = blocks.view(np.uint16)[:, 24:]
        words[:] = (words & 0x0FFF) | (nibbles << 12)
    else:
        for offset in _SCALE_BYTES.get(name, [0]):
            blocks.view(np.float16)[:, offset // 2] = scales(count)
    return blocks.reshape(*shape[:-1], -1)


def values_of(name, raw):
    return dequantize_twin(torch.from_numpy(raw), BY_NAME[name])


def random_weights(name, shape, rng, gain=1.0):
    """Blocks whose rows keep an input's size, times `gain`."""
    sample = random_blocks(name, (16, 256), np.ones, rng)
    unit = gain / shape[-1] ** 0.5 / float(values_of(name, sample).square().mean().sqrt())
    return random_blocks(name, shape, lambda n: unit * rng.uniform(0.5, 1.5, n) * rng.choice([-1, 1], n), rng)


def random_tensor(name, shape, device, rng, gain=1.0):
    """A QuantTensor and its float64 values."""
    raw = random_weights(name, shape, rng, gain)
    return QuantTensor.from_bytes(raw, BY_NAME[name].number, shape, device), values_of(name, raw).double()


def relative_error(found, expected):
    return float((found.cpu().double() - expected).norm() / expected.double().norm())
