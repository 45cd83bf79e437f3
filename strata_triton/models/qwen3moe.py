"""Qwen3 MoE: attention with a norm on each query and key head, and routed experts."""

from __future__ import annotations

from .config import read_config
from .finder import TensorFinder
from .layers.attention import Attention, QkNorm
from .layers.moe import MoE
from .layers.rope import Rope
from .pre_norm import PreNormBlock, PreNormModel


class Qwen3Moe(PreNormModel):
    def __init__(self, finder: TensorFinder) -> None:
        config = read_config(finder.file)
        rope = Rope(config)

        def block(layer: int) -> PreNormBlock:
            attention = Attention(finder, config, layer, rope, qk_norm=QkNorm.HEAD)
            return PreNormBlock(finder, config, layer, attention, MoE(finder, config, layer))

        super().__init__(finder, config, map(block, range(config.layers)))
