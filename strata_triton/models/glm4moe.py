"""GLM-4.5: attention with biases, dense first layers, and then biased routing beside a shared expert."""

from __future__ import annotations

from ..kernels.router import Routing
from .config import Config, read_config
from .finder import TensorFinder
from .layers.attention import Attention, QkNorm
from .layers.ffn import DenseFfn
from .layers.moe import MoE, read_routing
from .layers.rope import Rope
from .pre_norm import Ffn, PreNormBlock, PreNormModel


def find_ffn(finder: TensorFinder, config: Config, layer: int, routing: Routing) -> Ffn:
    """Find a layer's FFN, as DeepSeek has it too: a dense one, or routed experts beside ungated shared ones."""
    if layer < config.dense_layers:
        return DenseFfn(finder, config, layer)
    keys = finder.file.metadata
    shared = keys.integer(f"{keys.text('general.architecture')}.expert_shared_count", 0, least=0, most=64)
    return MoE(finder, config, layer, shared * config.expert_width, routing=routing, gated_shared=False)


class Glm4Moe(PreNormModel):
    def __init__(self, finder: TensorFinder) -> None:
        config = read_config(finder.file)
        rope, routing = Rope(config), read_routing(finder.file.metadata, config, sigmoid_by_default=True)

        def block(layer: int) -> PreNormBlock:
            qk_norm = QkNorm.HEAD if finder.has(f"blk.{layer}.attn_q_norm") else QkNorm.NONE
            attention = Attention(finder, config, layer, rope, qk_norm=qk_norm, biased=True)
            ffn = find_ffn(finder, config, layer, routing)
            return PreNormBlock(finder, config, layer, attention, ffn, "post_attention_norm")

        super().__init__(finder, config, map(block, range(config.layers)))
