"""Qwen3.5 and Qwen3.6 MoE: gated delta nets between gated attention, and a shared expert."""

from __future__ import annotations

import torch

from ..modelfile import ModelFile
from .batch import State
from .finder import TensorFinder
from .hybrid import HybridConfig, read_hybrid_config
from .layers.attention import Attention, QkNorm
from .layers.delta_net import GatedDeltaNet
from .layers.moe import MoE
from .layers.norm import AddNorm, start_residual
from .layers.rope import Rope
from .mtp import MtpHead
from .pre_norm import Ffn, Mixer, PreNormBlock, PreNormModel


class Qwen35Moe(PreNormModel):
    config: HybridConfig

    def __init__(self, finder: TensorFinder) -> None:
        self.config = config = self.read_config(finder)
        self.file_has_draft_head, self.rope = config.mtp_layers > 0, Rope(config)
        super().__init__(finder, config, (self.find_block(finder, layer) for layer in range(config.layers)))

    def read_config(self, finder: TensorFinder) -> HybridConfig:
        return read_hybrid_config(finder)

    def find_ffn(self, finder: TensorFinder, layer: int) -> Ffn:
        return MoE(finder, self.config, layer, self.config.shared_width)

    def find_block(self, finder: TensorFinder, layer: int) -> PreNormBlock:
        config = self.config
        mixer: Mixer
        if layer in config.delta_layers:
            mixer = GatedDeltaNet(finder, config, layer, config.delta, silu_gate=True)
        else:
            mixer = Attention(finder, config, layer, self.rope, qk_norm=QkNorm.HEAD, gated=True)
        return PreNormBlock(finder, config, layer, mixer, self.find_ffn(finder, layer), "post_attention_norm")

    def read_draft_head(self, file: ModelFile) -> MtpHead:
        return Qwen35Mtp(self, file)


class Qwen35Mtp(MtpHead):
    """This head reads the model's final hidden states."""

    def __init__(self, model: Qwen35Moe, file: ModelFile) -> None:
        super().__init__(model, file, model.embedding, model.output, streams=1)
        finder, config, norm = self.finder, model.config, f"{self.prefix}shared_head_norm"
        block = model.find_block(finder, config.layers)
        assert isinstance(block.mixer, Attention)
        self.blocks, self.attention_norm, self.attention = [block], block.mixer_norm, block.mixer
        self.final_norm = AddNorm(finder, config, norm) if finder.has(norm) else model.final_norm
        self.refuse_unused()

    def first_state(self, projected: torch.Tensor) -> State[torch.Tensor]:
        return start_residual(projected)

    def features(self, state: State[torch.Tensor], hidden: torch.Tensor) -> torch.Tensor:
        return hidden
