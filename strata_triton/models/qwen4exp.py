"""Qwen3.8-Flash-Next: Qwen3.5's layers on hyper-connections, with sparse attention and hashed n-gram embeddings."""

from __future__ import annotations

import logging

import torch

from ..kernels.formats.layouts import GROUP
from ..kernels.hybrids import HyperState
from ..modelfile import ModelFile
from ..modelfile.metadata import Metadata
from .base import Block, CausalLM
from .batch import ForwardBatch, Ready, State
from .cache import Cache
from .finder import TensorFinder
from .hybrid import HybridConfig, read_hybrid_config
from .layers.attention import Attention, QkNorm
from .layers.delta_net import GatedDeltaNet
from .layers.hyper import HyperConnection, HyperSizes, hyper_state
from .layers.indexer import Indexer, IndexerSizes
from .layers.linear import find_embedding, find_output
from .layers.moe import MoE
from .layers.ngrams import NgramEmbedding, NgramSizes
from .layers.rope import Rope
from .mtp import MtpHead

_log = logging.getLogger(__name__)


class Qwen4Block(Block):
    mixer: Attention | GatedDeltaNet

    def __init__(
        self, finder: TensorFinder, model: Qwen4Exp, layer: int, sparse: IndexerSizes | None, ngrams: NgramSizes | None
    ) -> None:
        config, hyper = model.config, model.hyper
        self.ngrams = (
            NgramEmbedding(finder, config, hyper.streams, ngrams) if ngrams and ngrams.layer == layer else None
        )
        self.mixer_connection = HyperConnection(finder, config, hyper, f"blk.{layer}.hc_attn")
        if layer in config.delta_layers:
            self.mixer = GatedDeltaNet(finder, config, layer, config.delta, silu_gate=False)
        else:
            indexer = Indexer(finder, config, layer, model.rope, sparse) if sparse else None
            self.mixer = Attention(finder, config, layer, model.rope, qk_norm=QkNorm.HEAD, gated=True, indexer=indexer)
        self.moe_connection = HyperConnection(finder, config, hyper, f"blk.{layer}.hc_ffn")
        self.moe = MoE(finder, config, layer, config.shared_width)

    def forward(self, state: State[HyperState], batch: ForwardBatch, cache: Cache) -> None:
        x = state.take_pending().wait()
        if self.ngrams:
            self.ngrams.forward(state.residual, x, batch, cache)
        x = self.mixer_connection.forward(state, x, batch)
        x = self.mixer.forward(x, batch, cache)
        x = self.moe_connection.forward(state, x, batch)
        state.pending = self.moe.submit(x, batch)


class Qwen4Exp(CausalLM):
    config: HybridConfig

    def __init__(self, finder: TensorFinder) -> None:
        super().__init__(finder)
        self.config = config = read_hybrid_config(finder)
        self.file_has_draft_head, keys = config.mtp_layers > 0, finder.file.metadata
        self.hyper = _read_hyper_sizes(keys, config)
        sparse, ngrams = _read_indexer_sizes(keys, config, config.layers), _read_ngram_sizes(keys, config)
        self.embedding, self.rope = find_embedding(finder, config), Rope(config)
        self.blocks = [Qwen4Block(finder, self, layer, sparse.get(layer), ngrams) for layer in range(config.layers)]
        self.final_connection = HyperConnection(finder, config, self.hyper, "output_hc", is_last=True)
        self.output = find_output(finder, config, self.embedding)
        if idle := finder.skip(*(f"blk.{layer}.indexer." for layer in range(config.layers))):
            _log.warning(
                "%s has %s but a compress ratio of 0 there, so attention is dense and long texts will differ from the "
                "original model's; convert it again with the layer type 'full_attention'",
                *(keys.path, idle[0]),
            )

    def embed(self, batch: ForwardBatch, cache: Cache) -> State[HyperState]:
        x = self.embedding.forward(batch)
        return State(hyper_state(x.new_zeros(len(x), self.hyper.streams, self.config.width)), Ready(x))

    def norm(self, state: State[HyperState], batch: ForwardBatch, cache: Cache) -> torch.Tensor:
        return self.final_connection.forward(state, state.take_pending().wait(), batch)

    def head(self, hidden: torch.Tensor, chunk: int = 0) -> torch.Tensor:
        return self.output.forward(hidden, chunk)

    def read_draft_head(self, file: ModelFile) -> MtpHead:
        return Qwen4Mtp(self, file)


class Qwen4Mtp(MtpHead):
    """This head reads the model's residual streams, and projects each by itself."""

    def __init__(self, model: Qwen4Exp, file: ModelFile) -> None:
        super().__init__(model, file, model.embedding, model.output, model.hyper.streams)
        finder, config, self._streams = self.finder, model.config, model.hyper.streams
        sparse = _read_indexer_sizes(file.metadata, config, config.layers + 1).get(config.layers)
        block = Qwen4Block(finder, model, config.layers, sparse, None)
        assert isinstance(block.mixer, Attention)
        self.blocks, self.attention_norm, self.attention = [block], block.mixer_connection, block.mixer
        self.final_norm = HyperConnection(finder, config, model.hyper, f"{self.prefix}hc_head", is_last=True)
        self.refuse_unused()

    def first_state(self, projected: torch.Tensor) -> State[HyperState]:
        streams = projected.unflatten(0, (-1, self._streams))
        return State(hyper_state(streams), Ready(streams.new_zeros(streams[:, 0].shape)))

    def features(self, state: State[HyperState], hidden: torch.Tensor) -> torch.Tensor:
        return state.residual.values.flatten(1)


def _read_hyper_sizes(keys: Metadata, config: HybridConfig) -> HyperSizes:
    if config.width % GROUP:
        raise keys.error(f"qwen4exp.embedding_length is {config.width}; use a model where it is a multiple of {GROUP}")
    prefix = "qwen4exp.hyper_connection."
    return HyperSizes(streams=keys.integer(prefix + "count", most=16), rank=keys.integer(prefix + "low_rank"))


def _read_indexer_sizes(keys: Metadata, config: HybridConfig, layers: int) -> dict[int, IndexerSizes]:
    """Return the sizes by layer, for those of the first `layers` whose attention is sparse."""
    prefix = "qwen4exp.attention."
    listed = keys.per_layer(prefix + "compress_ratios", layers, most=32)
    ratios = {layer: ratio for layer, ratio in enumerate(listed) if ratio and layer not in config.delta_layers}
    if not ratios:
        return {}
    heads = keys.integer(prefix + "indexer.head_count")
    size = keys.integer(prefix + "indexer.key_length", least=config.rope_dimensions, most=256)
    top_k = keys.integer(prefix + "indexer.top_k", least=max(ratios.values()))
    return {layer: IndexerSizes(ratio, heads, size, top_k) for layer, ratio in ratios.items()}


def _read_ngram_sizes(keys: Metadata, config: HybridConfig) -> NgramSizes | None:
    prefix = "qwen4exp.ple."
    if not (layers := keys.naturals(prefix + "layers", most=config.layers - 1, default=[])):
        return None
    if len(layers) > 1:
        raise keys.error(f"{prefix}layers is {layers}; use a model with n-gram embeddings in one layer")
    longest = keys.integer(prefix + "ngram_size", least=2, most=8)
    heads = (longest - 1) * keys.integer(prefix + "heads_per_ngram")
    return NgramSizes(
        layer=layers[0],
        multipliers=keys.naturals(prefix + "layer_multipliers", longest),
        head_rows=keys.naturals(prefix + "head_vocab_sizes", heads, least=1),
        head_offsets=keys.naturals(prefix + "head_offsets", heads),
        end_token=keys.integer(prefix + "eos_token_id", least=0),
        row_width=keys.integer("qwen4exp.embedding_length_per_layer_input"),
        taps=keys.integer(prefix + "conv_kernel", most=8),
    )
