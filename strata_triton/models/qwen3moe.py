"""Qwen3 MoE: attention with a norm on each query and key head, and routed experts, on a pre-norm residual."""

from __future__ import annotations

import torch

from .base import Block, CausalLM
from .batch import ForwardBatch, State, wait_for_branch
from .cache import Cache
from .config import Config, read_config
from .finder import TensorFinder
from .layers.attention import Attention
from .layers.linear import find_embedding, find_output
from .layers.moe import MoE
from .layers.norm import AddNorm, start_residual
from .layers.rope import Rope


class Qwen3Block(Block):
    def __init__(self, finder: TensorFinder, config: Config, layer: int, rope: Rope) -> None:
        self.attention_norm = AddNorm(finder, config, f"blk.{layer}.attn_norm")
        self.attention = Attention(finder, config, layer, rope, qk_norm=True)
        self.moe_norm = AddNorm(finder, config, f"blk.{layer}.ffn_norm")
        self.moe = MoE(finder, config, layer)

    def forward(self, state: State[torch.Tensor], batch: ForwardBatch, cache: Cache) -> None:
        x = self.attention_norm.forward(state, wait_for_branch(state.take_pending()), batch)
        x = self.attention.forward(x, batch, cache)
        x = self.moe_norm.forward(state, x, batch)
        state.pending = self.moe.submit(x, batch)


class Qwen3Moe(CausalLM):
    def __init__(self, finder: TensorFinder) -> None:
        super().__init__(finder)
        self.config = config = read_config(finder.file)
        self.embedding, rope = find_embedding(finder, config), Rope(config)
        self.blocks = [Qwen3Block(finder, config, layer, rope) for layer in range(config.layers)]
        self.final_norm = AddNorm(finder, config, "output_norm")
        self.output = find_output(finder, config, self.embedding)

    def embed(self, batch: ForwardBatch, cache: Cache) -> State[torch.Tensor]:
        return start_residual(self.embedding.forward(batch))

    def norm(self, state: State[torch.Tensor], batch: ForwardBatch, cache: Cache) -> torch.Tensor:
        return self.final_norm.forward(state, wait_for_branch(state.take_pending()), batch)

    def head(self, hidden: torch.Tensor, chunk: int = 0) -> torch.Tensor:
        return self.output.forward(hidden, chunk)
