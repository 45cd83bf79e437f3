"""Qwen3.8-Flash-Next: the hybrid layers on hyper-connections, with sparse attention and hashed n-gram embeddings."""

from __future__ import annotations

from dataclasses import replace

from ..kernels.formats.layouts import GROUP
from ..modelfile import ModelFile
from ..modelfile.metadata import Metadata
from .config import Config, IndexerSizes, NgramHashing, StreamSizes
from .hybrid import read_hybrid


def read_config(file: ModelFile) -> Config:
    keys, hybrid = file.metadata, read_hybrid(file, "qwen4exp", silu_gate=False)
    if hybrid.width % GROUP:
        raise keys.error(f"qwen4exp.embedding_length is {hybrid.width}; use a model where it is a multiple of {GROUP}")
    streams = StreamSizes(
        count=keys.integer("qwen4exp.hyper_connection.count", most=16),
        rank=keys.integer("qwen4exp.hyper_connection.low_rank"),
    )
    return replace(hybrid, streams=streams, indexer=read_indexer(keys, hybrid), ngrams=_ngrams(keys, hybrid))


def read_indexer(keys: Metadata, config: Config) -> IndexerSizes | None:
    prefix = "qwen4exp.attention."
    listed = keys.per_layer(prefix + "compress_ratios", config.blocks, most=32)
    ratios = {index: ratio for index, ratio in enumerate(listed) if ratio and not config.is_recurrent(index)}
    if not ratios:
        return None
    return IndexerSizes(
        ratios=ratios,
        heads=keys.integer(prefix + "indexer.head_count"),
        size=keys.integer(prefix + "indexer.key_length", least=config.rope_dimensions, most=256),
        tokens=keys.integer(prefix + "indexer.top_k", least=max(ratios.values())),
    )


def _ngrams(keys: Metadata, config: Config) -> NgramHashing | None:
    prefix = "qwen4exp.ple."
    if not (layers := keys.naturals(prefix + "layers", most=config.layers - 1, default=[])):
        return None
    if len(layers) > 1:
        raise keys.error(f"{prefix}layers is {layers}; use a model with n-gram embeddings in one layer")
    longest = keys.integer(prefix + "ngram_size", least=2, most=8)
    heads = (longest - 1) * keys.integer(prefix + "heads_per_ngram")
    return NgramHashing(
        layer=layers[0],
        multipliers=keys.naturals(prefix + "layer_multipliers", longest),
        sizes=keys.naturals(prefix + "head_vocab_sizes", heads, least=1),
        offsets=keys.naturals(prefix + "head_offsets", heads),
        end_token=keys.integer(prefix + "eos_token_id", least=0),
        row_width=keys.integer("qwen4exp.embedding_length_per_layer_input"),
        taps=keys.integer(prefix + "conv_kernel", most=8),
    )
