"""Random weights, already encoded."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator

import numpy as np

from .spec import FORMATS, Spec, Tensor

TOPICS, TOPIC_CORRELATION = 1024, 0.7  # token i belongs to topic i % TOPICS
POOL_WEIGHTS, SLICE_WEIGHTS = 1 << 25, 1 << 21
_EMBEDDING = "token_embd.weight"
_FINE = 24  # an embedding's codes per standard deviation, in Q8_0
_UNITS = {"Q6_K": 10, "Q4_K": 2.7}  # and in the coarser types


def random_bytes(rng: np.random.Generator, rows: int, size: int) -> np.ndarray:
    return rng.bit_generator.random_raw(-(-rows * size // 8)).view(np.uint8)[: rows * size].reshape(rows, size)


def _as_e8m0(rng: np.random.Generator, scale: float, count: int) -> np.ndarray:
    """Draw the powers of two below and above `scale`, so that their mean square is its square."""
    below = math.floor(math.log2(scale))
    return 127 + below + (rng.random(count) < ((scale / 2**below) ** 2 - 1) / 3)


def _as_e4m3(scales: np.ndarray) -> np.ndarray:
    """Round scales from 2**-6 to 448, E4M3's normal numbers."""
    if scales.min() < 2**-6 or scales.max() > 448:
        raise ValueError("NVFP4's scales cannot give weights of this size; put the factor in a .scale tensor")
    return ((scales.astype(np.float32).view(np.int32) + (1 << 19)) >> 20) - ((127 - 7) << 3)


def random_blocks(rng: np.random.Generator, kind: str, weights: int, std: float, mean: float = 0.0) -> np.ndarray:
    """Encoded random weights, one row per block."""
    f = FORMATS[kind]
    if f.weights == 1:
        values = rng.standard_normal((weights, 1), np.float32) * np.float32(std) + np.float32(mean)
        return values if kind == "F32" else (values.view(np.uint32) >> 16).astype(np.uint16)
    blocks = random_bytes(rng, weights // f.weights, f.size)
    if kind == "MXFP4":
        blocks[:, 0] = _as_e8m0(rng, std / f.rms, len(blocks))
        return blocks
    if kind == "NVFP4":
        blocks[:, :4] = _as_e4m3(rng.uniform(0.75, 1.25, (len(blocks), 4)) * (std / f.rms))
        return blocks
    scale = rng.uniform(0.75, 1.25, len(blocks)) * (std / f.rms)
    if f.minimum:
        blocks.view(np.float16)[:, 1] = scale.astype(np.float16) * f.minimum
    else:
        scale *= rng.choice([-1, 1], len(blocks))  # cancels the mean of lopsided codes such as Q2_0's
    blocks.view(np.float16)[:, f.scale_at] = scale
    return blocks


def _generator(seed: int, name: str) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def _directions(rng: np.random.Generator, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw each topic's direction, and the one that all tokens share."""
    topics = rng.standard_normal((TOPICS, width))
    for i in range(1, TOPICS):
        topics[i] = TOPIC_CORRELATION * topics[i - 1] + math.sqrt(1 - TOPIC_CORRELATION**2) * topics[i]
    return topics, rng.standard_normal(width)


def _in_turn(codes: np.ndarray, count: int) -> np.ndarray:
    """Deal runs of 32 bytes to `count` flat arrays, on which numpy is many times faster than on short rows."""
    return codes.reshape(-1).view("V32").reshape(-1, count).T.copy().view(np.uint8)


def _as_k_quant(values: np.ndarray, kind: str, std: float) -> np.ndarray:
    """Encode int16 values of `_FINE` steps per standard deviation, with the same scale throughout."""
    unit, middle = _UNITS[kind], 32 if kind == "Q6_K" else 8
    rounded = (values * np.int16(round(256 * unit / _FINE)) + np.int16(256 * middle + 128)) >> 8
    codes = rounded.clip(np.int16(1), np.int16(2 * middle - 1)).astype(np.uint8)
    blocks = np.empty((codes.size // 256, FORMATS[kind].size), np.uint8)
    if kind == "Q6_K":
        a, b, c, d = _in_turn(codes, 4)
        low = [((first & 15) + second * 16).view("V32") for first, second in ((a, c), (b, d))]
        blocks[:, :128] = np.stack(low, axis=1).view(np.uint8).reshape(-1, 128)
        blocks[:, 128:192] = (a // 16 + b // 16 * 4 + c // 16 * 16 + d // 16 * 64).reshape(-1, 64)
        blocks[:, 192:208] = 1
        blocks.view(np.float16)[:, 104] = std / unit
    else:
        low, high = _in_turn(codes, 2)
        blocks.view(np.float16)[:, :2] = std / unit, middle * std / unit
        blocks[:, 4:16] = [1] * 8 + [0x11] * 4  # every group's scale and minimum is 1
        blocks[:, 16:] = (low + high * 16).reshape(-1, 128)
    return blocks


def embeddings(rng: np.random.Generator, t: Tensor, s: Spec) -> Iterator[np.ndarray]:
    """Yield the embedding's blocks, one row per topic at a time."""
    (shared, topic), (topics, direction) = s.mix, _directions(rng, s.width)
    common = _FINE * (math.sqrt(shared) * direction + math.sqrt(topic) * topics)
    codes = common.round().clip(-90, 90).astype(np.int16).reshape(-1, 32)
    noise_gain = np.int16(round(256 * _FINE * math.sqrt(1 - shared - topic) / FORMATS["Q8_0"].rms))
    for start in range(0, s.vocab, TOPICS):
        blocks = random_bytes(rng, min(TOPICS, s.vocab - start) * s.width // 32, 34).view(np.int8)
        values = ((blocks[:, 2:].astype(np.int16) * noise_gain + 128) >> 8) + codes[: len(blocks)]
        if t.kind == "Q8_0":
            blocks[:, 2:], blocks.view(np.float16)[:, 0] = values, t.std / _FINE
            yield blocks
        else:
            yield _as_k_quant(values, t.kind, t.std)


def contents(t: Tensor, s: Spec, seed: int, pool: Callable[[str, float], np.ndarray]) -> Iterator[np.ndarray]:
    """Yield a tensor's data in pieces. It depends on the seed and the name, so a cut has the full model's weights."""
    rng, total = _generator(seed, t.name), math.prod(t.shape)
    step = math.prod(t.shape[1:]) if len(t.shape) == 3 else SLICE_WEIGHTS
    counts = [min(step, total - at) for at in range(0, total, step)]
    if t.name == _EMBEDDING:
        yield from embeddings(rng, t, s)
    elif t.values:
        yield np.array(t.values, np.float32)
    elif t.shared:
        _, direction = _directions(_generator(seed, _EMBEDDING), s.width)
        yield (t.shared * direction + rng.normal(t.mean, t.std, t.shape)).astype(np.float32)
    elif total <= SLICE_WEIGHTS or t.name == "output.weight":  # a repeated output row would tie two logits
        yield from (random_blocks(rng, t.kind, n, t.std, t.mean) for n in counts)
    else:
        blocks, per_block = pool(t.kind, t.std), FORMATS[t.kind].weights
        for at, n in zip(rng.choice(len(blocks) - step // per_block, len(counts), replace=False), counts, strict=True):
            yield blocks[at : at + n // per_block]
