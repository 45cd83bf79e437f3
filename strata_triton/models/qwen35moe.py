"""Qwen3.5 and Qwen3.6 MoE: gated delta nets between gated attention, and a shared expert, on a pre-norm residual."""

from __future__ import annotations

import torch

from ..modelfile import ModelFile
from .base import Block, CausalLM
from .batch import ForwardBatch, State
from .cache import Cache
from .finder import TensorFinder
from .hybrid import HybridConfig, read_hybrid_config
from .layers.attention import Attention
from .layers.delta_net import GatedDeltaNet
from .layers.linear import find_embedding, find_output
from .layers.moe import MoE
from .layers.norm import AddNorm, start_residual
from .layers.rope import Rope
from .mtp import MtpHead


class Qwen35Block(Block):
    mixer: Attention | GatedDeltaNet

    def __init__(self, finder: TensorFinder, config: HybridConfig, layer: int, rope: Rope) -> None:
        self.mixer_norm = AddNorm(finder, config, f"blk.{layer}.attn_norm")
        if layer in config.delta_layers:
            self.mixer = GatedDeltaNet(finder, config, layer, config.delta, silu_gate=True)
        else:
            self.mixer = Attention(finder, config, layer, rope, qk_norm=True, gated=True)
        self.moe_norm = AddNorm(finder, config, f"blk.{layer}.post_attention_norm")
        self.moe = MoE(finder, config, layer, config.shared_width)

    def forward(self, state: State[torch.Tensor], batch: ForwardBatch, cache: Cache) -> None:
        x = self.mixer_norm.forward(state, state.take_pending().wait(), batch)
        x = self.mixer.forward(x, batch, cache)
        x = self.moe_norm.forward(state, x, batch)
        state.pending = self.moe.submit(x, batch)


class Qwen35Moe(CausalLM):
    config: HybridConfig

    def __init__(self, finder: TensorFinder) -> None:
        super().__init__(finder)
        self.config = config = read_hybrid_config(finder)
        self.file_has_draft_head = config.mtp_layers > 0
        self.embedding, self.rope = find_embedding(finder, config), Rope(config)
        self.blocks = [Qwen35Block(finder, config, layer, self.rope) for layer in range(config.layers)]
        self.final_norm = AddNorm(finder, config, "output_norm")
        self.output = find_output(finder, config, self.embedding)

    def embed(self, batch: ForwardBatch, cache: Cache) -> State[torch.Tensor]:
        return start_residual(self.embedding.forward(batch))

    def norm(self, state: State[torch.Tensor], batch: ForwardBatch, cache: Cache) -> torch.Tensor:
        return self.final_norm.forward(state, state.take_pending().wait(), batch)

    def head(self, hidden: torch.Tensor, chunk: int = 0) -> torch.Tensor:
        return self.output.forward(hidden, chunk)

    def read_draft_head(self, file: ModelFile) -> MtpHead:
        return Qwen35Mtp(self, file)


class Qwen35Mtp(MtpHead):
    """This head reads the model's final hidden states."""

    def __init__(self, model: Qwen35Moe, file: ModelFile) -> None:
        super().__init__(model, file, model.embedding, model.output, streams=1)
        finder, config, norm = self.finder, model.config, f"{self.prefix}shared_head_norm"
        block = Qwen35Block(finder, config, config.layers, model.rope)
        assert isinstance(block.mixer, Attention)
        self.blocks, self.attention_norm, self.attention = [block], block.mixer_norm, block.mixer
        self.final_norm = AddNorm(finder, config, norm) if finder.has(norm) else model.final_norm
        self.refuse_unused()

    def first_state(self, projected: torch.Tensor) -> State[torch.Tensor]:
        return start_residual(projected)

    def features(self, state: State[torch.Tensor], hidden: torch.Tensor) -> torch.Tensor:
        return hidden
