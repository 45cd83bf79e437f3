"""Granite MoE: attention and routed experts on a pre-norm residual, with interleaved RoPE and four constant scales."""

from __future__ import annotations

from typing import NamedTuple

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


class Scales(NamedTuple):
    """The constants that Granite multiplies by, from the file's keys."""

    attention: float  # of the scores
    embedding: float
    residual: float  # of each branch
    logits: float  # it divides them


class GraniteBlock(Block):
    def __init__(self, finder: TensorFinder, config: Config, layer: int, rope: Rope, scales: Scales) -> None:
        incoming = scales.embedding if layer == 0 else scales.residual
        self.attention_norm = AddNorm(finder, config, f"blk.{layer}.attn_norm", incoming)
        self.attention = Attention(finder, config, layer, rope, scale=scales.attention)
        self.moe_norm = AddNorm(finder, config, f"blk.{layer}.ffn_norm", scales.residual)
        self.moe = MoE(finder, config, layer)

    def forward(self, state: State[torch.Tensor], batch: ForwardBatch, cache: Cache) -> None:
        x = self.attention_norm.forward(state, wait_for_branch(state.take_pending()), batch)
        x = self.attention.forward(x, batch, cache)
        x = self.moe_norm.forward(state, x, batch)
        state.pending = self.moe.submit(x, batch)


class GraniteMoe(CausalLM):
    def __init__(self, finder: TensorFinder) -> None:
        super().__init__(finder)
        self.config = config = read_config(finder.file, expert_width_key="feed_forward_length")
        keys = finder.file.metadata
        self._scales = scales = Scales(
            attention=keys.positive("granitemoe.attention.scale", config.head_size**-0.5),
            embedding=keys.positive("granitemoe.embedding_scale", 1.0),
            residual=keys.positive("granitemoe.residual_scale", 1.0),
            logits=keys.positive("granitemoe.logit_scale", 1.0),
        )
        self.embedding, rope = find_embedding(finder, config), Rope(config, interleaved=True)
        self.blocks = [GraniteBlock(finder, config, layer, rope, scales) for layer in range(config.layers)]
        self.final_norm = AddNorm(finder, config, "output_norm", scales.residual)
        self.output = find_output(finder, config, self.embedding)

    def embed(self, batch: ForwardBatch, cache: Cache) -> State[torch.Tensor]:
        return start_residual(self.embedding.forward(batch))

    def norm(self, state: State[torch.Tensor], batch: ForwardBatch, cache: Cache) -> torch.Tensor:
        return self.final_norm.forward(state, wait_for_branch(state.take_pending()), batch)

    def head(self, hidden: torch.Tensor, chunk: int = 0) -> torch.Tensor:
        return self.output.forward(hidden, chunk).div_(self._scales.logits)
