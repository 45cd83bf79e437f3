"""MiniMax-M2: attention with one norm over all query heads and one over all key heads, and biased routing."""

from __future__ import annotations

from .config import read_config
from .finder import TensorFinder
from .layers.attention import Attention, QkNorm
from .layers.moe import MoE, read_routing
from .layers.rope import Rope
from .pre_norm import PreNormBlock, PreNormModel


class MiniMaxM2(PreNormModel):
    def __init__(self, finder: TensorFinder) -> None:
        config = read_config(finder.file)
        rope = Rope(config)
        routing = read_routing(finder.file.metadata, config, sigmoid_by_default=True, always_normed=True)

        def block(layer: int) -> PreNormBlock:
            attention = Attention(finder, config, layer, rope, qk_norm=QkNorm.ALL_HEADS)
            return PreNormBlock(finder, config, layer, attention, MoE(finder, config, layer, routing=routing))

        super().__init__(finder, config, map(block, range(config.layers)))
