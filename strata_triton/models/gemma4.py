"""Gemma 4 MoE: windows between full attention with larger heads, and a dense FFN beside the experts, all sandwiched."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from ..kernels.activation import GELU
from ..modelfile.metadata import Metadata
from .base import Block, CausalLM
from .batch import ForwardBatch, Ready, State, wait_for_branch
from .cache import Cache
from .config import LARGEST_HEAD, Config, check_heads, read_config, read_windows
from .finder import TensorFinder
from .layers.attention import Attention, QkNorm
from .layers.base import Layer
from .layers.ffn import DenseFfn
from .layers.linear import find_embedding, find_output
from .layers.moe import MoE
from .layers.norm import AddNorm
from .layers.rope import Rope
from .layers.sandwich import SandwichNorm
from .rope_scaling import RopeScaling


@dataclass
class Residual:
    values: torch.Tensor
    dense: torch.Tensor | None = None  # the last block's dense branch, which waits for its experts


class Join(Layer):
    """Ends the block before `layer`, or takes in the embedding, and applies the norm of this name."""

    norms: AddNorm | SandwichNorm

    def __init__(self, finder: TensorFinder, config: Config, layer: int, name: str) -> None:
        if layer == 0:
            self.norms = AddNorm(finder, config, name, config.width**0.5)
            return
        block = f"blk.{layer - 1}."
        post_norms = [finder.one(f"{block}post_ffw_norm{suffix}", config.width) for suffix in ("", "_1", "_2")]
        scale = finder.optional(f"{block}layer_output_scale", 1)
        self.norms = SandwichNorm(config, post_norms, [(finder.one(name, config.width), 1.0)], scale)

    def forward(self, state: State[Residual], batch: ForwardBatch) -> torch.Tensor:
        branch, residual = wait_for_branch(state.take_pending()), state.residual
        if isinstance(self.norms, AddNorm):
            return self.norms.forward(State(residual.values, None), branch, batch)
        dense, residual.dense = residual.dense, None
        return self.norms.forward(residual.values, branch, dense)[0]


class Gemma4Block(Block):
    def __init__(self, finder: TensorFinder, config: Config, layer: int, rope: Rope, window: int) -> None:
        block, width = f"blk.{layer}.", config.width
        self.join = Join(finder, config, layer, f"{block}attn_norm")
        has_values = finder.has(f"{block}attn_v") or finder.has(f"{block}attn_qkv")
        self.attention = Attention(
            finder, config, layer, rope, scale=1.0, qk_norm=QkNorm.HEAD_AND_VALUE, keys_as_values=not has_values,
            window=window,
        )  # fmt: skip
        pre_norms = [
            (finder.one(f"{block}ffn_norm", width), 1.0),
            (finder.one(f"{block}pre_ffw_norm_2", width), 1.0),
            (finder.one(f"{block}ffn_gate_inp", width, suffix=".scale"), width**-0.5),
        ]
        self.norms = SandwichNorm(config, [finder.one(f"{block}post_attention_norm", width)], pre_norms)
        self.dense, self.moe = DenseFfn(finder, config, layer, GELU), MoE(finder, config, layer, activation=GELU)

    def forward(self, state: State[Residual], batch: ForwardBatch, cache: Cache) -> None:
        x = self.attention.forward(self.join.forward(state, batch), batch, cache)
        for_dense, for_experts, for_router = self.norms.forward(state.residual.values, x)
        state.pending = self.moe.submit(for_experts, batch, for_router)
        state.residual.dense = self.dense.forward(for_dense, batch)


class Gemma4(CausalLM):
    def __init__(self, finder: TensorFinder) -> None:
        super().__init__(finder)
        keys = finder.file.metadata
        for key in ("gemma4.attention.shared_kv_layers", "gemma4.embedding_length_per_layer_input"):
            if keys.integer(key, 0, least=0):
                raise keys.error(f"{key} is not 0, which is not supported; use Gemma 4 26B-A4B")
        self.config = config = read_config(finder.file)
        self.embedding, windowed = find_embedding(finder, config), _with_window_keys(keys, config)
        full_rope = Rope(config, divisors=finder.one("rope_freqs", config.rope_dimensions // 2))
        kv_heads = keys.per_layer("gemma4.attention.head_count_kv", config.layers, most=config.heads)
        window_rope, blocks = Rope(windowed), []
        for layer, window in enumerate(read_windows(finder.file, config, period=6)):
            sizes = replace(windowed if window else config, kv_heads=kv_heads[layer] or config.kv_heads)
            check_heads(keys, sizes)
            blocks.append(Gemma4Block(finder, sizes, layer, window_rope if window else full_rope, window))
        self.blocks, self.final_norm = blocks, Join(finder, config, config.layers, "output_norm")
        self.output = find_output(finder, config, self.embedding, keys.non_negative("gemma4.final_logit_softcapping"))

    def embed(self, batch: ForwardBatch, cache: Cache) -> State[Residual]:
        x = self.embedding.forward(batch)
        return State(Residual(torch.zeros_like(x)), Ready(x))

    def norm(self, state: State[Residual], batch: ForwardBatch, cache: Cache) -> torch.Tensor:
        return self.final_norm.forward(state, batch)

    def head(self, hidden: torch.Tensor, chunk: int = 0) -> torch.Tensor:
        return self.output.forward(hidden, chunk)


def _with_window_keys(keys: Metadata, config: Config) -> Config:
    """Return the sizes of the layers that have a window. They never see far enough to need RoPE scaling."""
    head_size = keys.integer("gemma4.attention.key_length_swa", most=LARGEST_HEAD)
    return replace(
        config,
        head_size=head_size,
        rope_dimensions=keys.integer("gemma4.rope.dimension_count_swa", head_size, most=head_size),
        rope_base=keys.positive("gemma4.rope.freq_base_swa", 1e4),
        rope_scaling=RopeScaling(),
    )
