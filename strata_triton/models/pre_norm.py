"""The form that most families have: a mixer and an FFN in each block, on a pre-norm residual."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

import torch

from .base import Block, CausalLM
from .batch import ForwardBatch, Pending, State, wait_for_branch
from .cache import Cache
from .config import Config
from .finder import TensorFinder
from .layers.linear import find_embedding, find_output
from .layers.norm import AddNorm, start_residual


class Mixer(Protocol):
    """Attention, or what takes its place."""

    def forward(self, x: torch.Tensor, batch: ForwardBatch, cache: Cache) -> torch.Tensor: ...


class Ffn(Protocol):
    """A MoE or a dense FFN."""

    def submit(self, x: torch.Tensor, batch: ForwardBatch) -> Pending: ...


class PreNormBlock(Block):
    def __init__(
        self, finder: TensorFinder, config: Config, layer: int, mixer: Mixer, ffn: Ffn, ffn_norm: str = "ffn_norm"
    ) -> None:
        self.mixer_norm, self.mixer = AddNorm(finder, config, f"blk.{layer}.attn_norm"), mixer
        self.ffn_norm, self.ffn = AddNorm(finder, config, f"blk.{layer}.{ffn_norm}"), ffn

    def forward(self, state: State[torch.Tensor], batch: ForwardBatch, cache: Cache) -> None:
        x = self.mixer_norm.forward(state, wait_for_branch(state.take_pending()), batch)
        x = self.mixer.forward(x, batch, cache)
        x = self.ffn_norm.forward(state, x, batch)
        state.pending = self.ffn.submit(x, batch)


class PreNormModel(CausalLM):
    """A family's subclass reads its keys, and says what each block is made of."""

    def __init__(self, finder: TensorFinder, config: Config, blocks: Iterable[Block]) -> None:
        super().__init__(finder)
        self.config, self.embedding = config, find_embedding(finder, config)
        self.blocks = list(blocks)
        self.final_norm = AddNorm(finder, config, "output_norm")
        self.output = find_output(finder, config, self.embedding)

    def embed(self, batch: ForwardBatch, cache: Cache) -> State[torch.Tensor]:
        return start_residual(self.embedding.forward(batch))

    def norm(self, state: State[torch.Tensor], batch: ForwardBatch, cache: Cache) -> torch.Tensor:
        return self.final_norm.forward(state, wait_for_branch(state.take_pending()), batch)

    def head(self, hidden: torch.Tensor, chunk: int = 0) -> torch.Tensor:
        return self.output.forward(hidden, chunk)
