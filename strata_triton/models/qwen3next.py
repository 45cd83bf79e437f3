"""Qwen3-Next: Qwen3.5 MoE's layers, but neighbouring value heads of a delta net share a key head."""

from __future__ import annotations

from .finder import TensorFinder
from .hybrid import HybridConfig, read_hybrid_config
from .qwen35moe import Qwen35Moe


class Qwen3Next(Qwen35Moe):
    def read_config(self, finder: TensorFinder) -> HybridConfig:
        return read_hybrid_config(finder, grouped=True)
