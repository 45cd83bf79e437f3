"""Inkling 2 with a loop: some layers run several times, on a residual of states that each branch mixes."""

from __future__ import annotations

from dataclasses import replace

import torch

from ..kernels.activation import capped
from ..modelfile.metadata import ANOTHER_CONVERSION, Metadata
from .base import Block, CausalLM
from .batch import ForwardBatch, Ready, State
from .cache import Cache
from .config import LARGEST_HEAD, Config, check_heads, read_config
from .finder import TensorFinder
from .layers.base import Layer, Scratch
from .layers.linear import find_embedding, find_output
from .layers.moe import MoE, read_routing
from .layers.norm import AddNorm, start_residual
from .layers.relative_attention import RelativeAttention, RelativeSizes, RelativeWeights
from .layers.state_mix import BranchConvolution, BranchTaps, ControlTensors, MixedResidual, StateMix
from .loop import Loop, Visit

_PREFIX = "inkling2_loop."


class InklingLayer(Layer):
    """A layer's weights, which all visits to it share."""

    def __init__(self, finder: TensorFinder, config: Config, layer: int, sizes: RelativeSizes, rank: int) -> None:
        """`rank` is that of the loop's controls, and 0 outside the loop."""
        block, keys, attention_control, moe_control = f"blk.{layer}.", finder.file.metadata, None, None
        if rank:
            queries = finder.one(f"{block}loop_msg_query", 4, config.width)
            stems = [f"{block}loop_{name}_ctrl" for name in ("q", "k", "v", "ffn")]
            attention_control = ControlTensors.find(finder, stems[:3], rank, replace(queries, data=queries.data[:, :3]))
            moe_control = ControlTensors.find(finder, stems[3:], rank, replace(queries, data=queries.data[:, 3:]))
        norms = [f"{block}attn_norm"] if sizes.window else [f"{block}attn_{name}_inp_norm" for name in "qkv"]
        query = f"{block}attn_res_query" if layer else None
        self.attention_mix = StateMix(finder, config, query, norms, attention_control)
        self.attention = RelativeWeights(finder, config, layer, sizes)
        self.attention_taps = BranchTaps(finder, config, f"{block}attn_post_conv", sizes.taps)
        self.moe_mix = StateMix(finder, config, f"{block}ffn_res_query", [f"{block}ffn_norm"], moe_control)
        routing = read_routing(keys, config, sigmoid_by_default=True, always_normed=True)
        caps = (keys.positive(f"{_PREFIX}activation.{name}") for name in ("situ_beta", "situ_linear_beta"))
        self.moe = MoE(finder, config, layer, routing=routing, activation=capped(*caps))
        self.moe_taps = BranchTaps(finder, config, f"{block}ffn_post_conv", sizes.taps)


class InklingBlock(Block):
    """One visit to a layer, with a KV cache and convolution histories of its own."""

    def __init__(self, layer: InklingLayer, visit: Visit) -> None:
        self.layer, self._visit, self.attention = layer, visit, RelativeAttention(layer.attention)
        self.attention_convolution = BranchConvolution(layer.attention_taps)
        self.moe_convolution = BranchConvolution(layer.moe_taps)

    def forward(self, state: State[MixedResidual], batch: ForwardBatch, cache: Cache) -> None:
        layer, residual = self.layer, state.residual
        inputs = layer.attention_mix.forward(residual, state.take_pending(), self._visit.attention, batch, cache)
        attended, residual.convolution = self.attention.forward(inputs, batch, cache), self.attention_convolution
        inputs = layer.moe_mix.forward(residual, Ready(attended), self._visit.moe, batch, cache)
        state.pending, residual.convolution = layer.moe.submit(inputs[0], batch), self.moe_convolution


class Inkling2Loop(CausalLM):
    def __init__(self, finder: TensorFinder) -> None:
        super().__init__(finder)
        self.config = config = read_config(finder.file)
        keys = finder.file.metadata
        self._loop = loop = _read_loop(keys, config)
        self.embedding = find_embedding(finder, config)
        self.embedding_norm = AddNorm(finder, config, "token_embd_norm")
        rank = keys.integer(_PREFIX + "loop.gate_rank", most=1024)
        layers = [
            InklingLayer(finder, config, layer, sizes, rank if loop.start <= layer < loop.end else 0)
            for layer, sizes in enumerate(_read_attention_sizes(keys, config))
        ]
        self.blocks = [InklingBlock(layers[visit.layer], visit) for visit in loop.visits()]
        self.final_mix = StateMix(finder, config, "output_res_query", ["output_norm"])
        cap = keys.non_negative(_PREFIX + "final_logit_softcapping")
        self.output = find_output(finder, config, self.embedding, cap)
        self.scratch = Scratch(residual=4 * config.width * (loop.slots + 1))

    def embed(self, batch: ForwardBatch, cache: Cache) -> State[MixedResidual]:
        plain = start_residual(self.embedding.forward(batch))
        x = self.embedding_norm.forward(plain, plain.take_pending().wait(), batch)
        return State(MixedResidual.empty(self._loop.slots, x, self.backend), Ready(x))

    def norm(self, state: State[MixedResidual], batch: ForwardBatch, cache: Cache) -> torch.Tensor:
        return self.final_mix.forward(state.residual, state.take_pending(), self._loop.output, batch, cache)[0]

    def head(self, hidden: torch.Tensor, chunk: int = 0) -> torch.Tensor:
        return self.output.forward(hidden, chunk)


def _read_loop(keys: Metadata, config: Config) -> Loop:
    if keys.flag(_PREFIX + "loop.varying", False):
        raise keys.error(f"{_PREFIX}loop.varying is not supported; use a model with a fixed number of passes")
    span = keys.integer(_PREFIX + "attn_res.block_size")
    start = keys.integer(_PREFIX + "loop.start", most=config.layers - 1)
    end = keys.integer(_PREFIX + "loop.end", least=start + 1, most=config.layers)
    if start % span or end % span:
        raise keys.error(
            f"{_PREFIX}loop.start and loop.end are {start} and {end}, not multiples of attn_res.block_size ({span}); "
            + ANOTHER_CONVERSION
        )
    return Loop(config.layers, span, start, end, keys.integer(_PREFIX + "loop.count", most=16))


def _read_attention_sizes(keys: Metadata, config: Config) -> list[RelativeSizes]:
    prefix = _PREFIX + "attention."
    full = RelativeSizes(
        heads=config.heads,
        kv_heads=config.kv_heads,
        size=config.head_size,
        window=0,
        rank=keys.integer(prefix + "relative_length", most=128),
        extent=keys.integer(prefix + "relative_extent"),
        taps=keys.integer(_PREFIX + "shortconv.l_cache", least=2, most=8),
        clip=keys.positive(prefix + "qk_clip"),
        relative_clip=keys.positive(prefix + "relative_clip"),
        growth=keys.non_negative(prefix + "log_scale_alpha"),
        growth_floor=keys.integer(prefix + "log_scale_floor"),
    )
    window = keys.integer(prefix + "sliding_window")
    size = keys.integer(prefix + "key_length_swa", config.head_size, most=LARGEST_HEAD)
    windowed, layers = full._replace(size=size, window=window, extent=window, growth=0.0), []
    heads = keys.per_layer(prefix + "head_count", config.layers, config.heads)
    kv_heads = keys.per_layer(prefix + "head_count_kv", config.layers, config.kv_heads)
    for layer, has_window in enumerate(keys.naturals(prefix + "sliding_window_pattern", config.layers, most=1)):
        check_heads(keys, replace(config, heads=heads[layer], kv_heads=kv_heads[layer]))
        layers.append((windowed if has_window else full)._replace(heads=heads[layer], kv_heads=kv_heads[layer]))
    return layers
