"""How a model and its tensors are described."""

from __future__ import annotations

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np


class Format(NamedTuple):
    ggml_type: int
    weights: int  # per block
    size: int  # bytes per block
    rms: float = 1.0  # of a block of random bytes whose scale is 1
    scale_at: int = 0  # index of the float16 scale
    minimum: float = 0.0  # dmin / d that centres the weights


FORMATS = {
    "F32": Format(0, 1, 4), "BF16": Format(30, 1, 2),
    "Q2_0": Format(42, 64, 18, 1.225), "Q5_0": Format(6, 32, 22, 9.25), "Q8_0": Format(8, 32, 34, 73.9),
    "Q4_K": Format(12, 256, 144, 258, minimum=7.5), "Q5_K": Format(13, 256, 176, 527, minimum=15.5),
    "Q6_K": Format(14, 256, 210, 1366, scale_at=104),
    "IQ2_XXS": Format(16, 256, 66, 53.4), "IQ2_XS": Format(17, 256, 74, 55.9), "IQ2_S": Format(22, 256, 82, 56.4),
    "IQ3_XXS": Format(18, 256, 98, 142), "IQ3_S": Format(21, 256, 110, 140),
    "IQ4_NL": Format(20, 32, 18, 67.4), "IQ4_XS": Format(23, 256, 136, 1246),
    "MXFP4": Format(39, 32, 17, 2.926), "NVFP4": Format(40, 64, 36, 2.926),
}  # fmt: skip


class Spec(NamedTuple):
    """A model's sizes. The fields with defaults are Qwen's: the other families choose their types by rule."""

    arch: str
    layers: int
    width: int
    vocab: int
    first_special: int
    attention: tuple[int, int, int]  # query heads, KV heads, head size
    moe: tuple[int, int, int]  # experts, experts per token, hidden size
    mix: tuple[float, float]  # shared and topic parts of an embedding's variance
    gdn_heads: int = 0  # value heads; 0 if every layer is attention
    gate_up: Mapping[str, int] = MappingProxyType({})  # layers per type
    down: Mapping[str, int] = MappingProxyType({})
    dense: tuple[str, ...] = ()  # taken in turn, layer by layer
    head: str = "Q8_0"
    router: str = "F32"
    hyper: str = "BF16"  # of the hyper-connections


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]  # torch order
    kind: str
    std: float
    mean: float = 0.0
    shared: float = 0.0  # this much of the direction that all embeddings share is added to each row
    values: tuple[float, ...] = ()  # in place of random ones

    @property
    def size(self) -> int:
        return math.prod(self.shape) // FORMATS[self.kind].weights * FORMATS[self.kind].size


class Tensors(list[Tensor]):
    def matrix(self, name: str, kind: str, *shape: int, gain: float = 1.0) -> None:
        """Add weights whose product has the size of its input, times `gain`."""
        self.append(Tensor(f"{name}.weight", shape, kind, gain / math.sqrt(shape[-1])))

    def norm(self, name: str, size: int, mean: float = 1.0) -> None:
        self.append(Tensor(f"{name}.weight", (size,), "F32", 0.05 * mean, mean))

    def floats(self, name: str, *shape: int, std: float, mean: float = 0.0) -> None:
        """Add a tensor of float32 under its full name."""
        self.append(Tensor(name, shape, "F32", std, mean))


def common_keys(s: Spec, layers: int, context: int, epsilon: float) -> dict[str, Any]:
    """Return the keys that every family has, which may replace some."""
    (heads, kv_heads, head), (experts, used, ff) = s.attention, s.moe
    return {
        "block_count": layers, "context_length": context, "embedding_length": s.width,
        "attention.head_count": heads, "attention.head_count_kv": kv_heads, "attention.key_length": head,
        "attention.value_length": head, "attention.layer_norm_rms_epsilon": epsilon,
        "expert_count": experts, "expert_used_count": used, "expert_feed_forward_length": ff,
    }  # fmt: skip


def window_pattern(layers: int) -> np.ndarray:
    """Five layers in six have a window. In a cut of under six, two in three do, so that it has both kinds."""
    period = 6 if layers >= 6 else 3
    return np.arange(layers) % period != period - 1


def q4_k_m(columns: int, index: int | None = None, count: int = 0) -> str:
    """Return the type that a Q4_K_M file gives to a matrix.

    Of the `count` value matrices, and of the layers' down matrices, the first and last eighth and every third between
    get more bits. For those, give the `index`. Rows that 256 does not divide fall back to a type with blocks of 32.
    """
    first, last = count // 8, 7 * count // 8
    has_more_bits = index is not None and (not first <= index < last or (index - first) % 3 == 2)
    if columns % 256:
        return "Q8_0" if has_more_bits else "Q5_0"
    return "Q6_K" if has_more_bits else "Q4_K"
