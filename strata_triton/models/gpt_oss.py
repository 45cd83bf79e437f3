"""gpt-oss: biases on every matrix, attention sinks, a window in every other layer, and a clamped activation."""

from __future__ import annotations

from ..kernels.activation import CLAMPED
from .config import read_config, read_windows
from .finder import TensorFinder
from .layers.attention import Attention
from .layers.moe import MoE
from .layers.rope import Rope
from .pre_norm import PreNormBlock, PreNormModel


class GptOss(PreNormModel):
    def __init__(self, finder: TensorFinder) -> None:
        config = read_config(finder.file)
        rope, windows = Rope(config), read_windows(finder.file, config, period=2)

        def block(layer: int) -> PreNormBlock:
            attention = Attention(finder, config, layer, rope, biased=True, sinks=True, window=windows[layer])
            moe = MoE(finder, config, layer, activation=CLAMPED, biased=True)
            return PreNormBlock(finder, config, layer, attention, moe, "post_attention_norm")

        super().__init__(finder, config, map(block, range(config.layers)))
