"""The dense Qwen3.5 and Qwen3.8: their MoE siblings' layers and MTP head, with a plain FFN."""

from __future__ import annotations

from .finder import TensorFinder
from .hybrid import HybridConfig, read_hybrid_config
from .layers.ffn import DenseFfn
from .qwen35moe import Qwen35Moe


class Qwen35(Qwen35Moe):
    def read_config(self, finder: TensorFinder) -> HybridConfig:
        return read_hybrid_config(finder, has_experts=False)

    def find_ffn(self, finder: TensorFinder, layer: int) -> DenseFfn:
        return DenseFfn(finder, self.config, layer)
