"""Which tensors a model has, and their shapes."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from ..modelfile import ModelFile
from .config import Config, DeltaSizes, NgramHashing
from .finder import FileTensor, Finder

_log = logging.getLogger(__name__)

_NGRAM_TABLE = "per_layer_token_embd"


@dataclass(frozen=True)
class ReadTensors:
    """What makes a branch's input from the residual: a norm, and for a hyper-connection two matrices."""

    norm: FileTensor
    down: list[FileTensor]  # with the injection's rows, unless this is the last read
    up: FileTensor | None


@dataclass(frozen=True)
class AttentionTensors:
    projections: list[FileTensor]  # queries, keys, values; then the indexer's queries and keys, if it has one
    head_norms: list[FileTensor]  # queries, keys; or none
    indexer_norms: list[FileTensor]  # likewise
    output: FileTensor


@dataclass(frozen=True)
class DeltaTensors:
    projections: list[FileTensor]  # q | k | v, z, b, a
    taps: FileTensor
    rates: list[FileTensor]  # A, dt
    norm: FileTensor
    output: FileTensor


@dataclass(frozen=True)
class NgramTensors:
    projections: list[FileTensor]  # keys, value
    norms: list[FileTensor]  # key, query, convolution
    taps: FileTensor
    scale: FileTensor | None
    table: FileTensor


@dataclass(frozen=True)
class LayerTensors:
    mixer_read: ReadTensors
    mixer: AttentionTensors | DeltaTensors
    expert_read: ReadTensors
    router: FileTensor
    experts: list[FileTensor]  # gate, up, down
    shared: list[FileTensor]  # gate, up, the share's vector, down; or none


@dataclass(frozen=True)
class HeadTensors:
    """Of a multi-token prediction head. Its embedding and output may be the model's."""

    file: ModelFile
    embedding: FileTensor
    norms: list[FileTensor]  # of the embedding, and of the model's state
    projection: FileTensor
    layer: LayerTensors
    output_read: ReadTensors
    output: FileTensor
    on_device: list[FileTensor]  # without what it borrows


@dataclass(frozen=True)
class ModelTensors:
    embedding: FileTensor
    ngrams: NgramTensors | None
    layers: list[LayerTensors]
    output_read: ReadTensors
    output: FileTensor
    on_device: list[FileTensor]  # the tables that rows are looked up in stay in the file
    head: HeadTensors | None = None

    @property
    def blocks(self) -> list[LayerTensors]:
        return self.layers + ([self.head.layer] if self.head else [])

    @property
    def tables(self) -> list[FileTensor]:
        """That a prompt's rows are looked up in."""
        own = [self.head.embedding] if self.head and self.head.embedding is not self.embedding else []
        return [self.embedding, *own, *([self.ngrams.table] if self.ngrams else [])]


def find_tensors(file: ModelFile, config: Config) -> ModelTensors:
    finder = Finder(file)
    embedding = finder.one("token_embd", config.vocabulary, config.width)
    layers = [find_layer(finder, config, index) for index in range(config.layers)]
    ngrams = _ngrams(finder, config, config.ngrams) if config.ngrams else None
    output_read = find_read(finder, config, "output_norm", "output_hc", injects=False)
    output = finder.one("output", config.vocabulary, config.width) if finder.has("output") else embedding
    finder.pass_over(*(f"blk.{config.layers + index}." for index in range(config.draft_layers)))
    if config.streams and (idle := finder.pass_over(*(f"blk.{index}.indexer." for index in range(config.layers)))):
        _log.warning(
            "%s has %s but a compress ratio of 0 there, so attention is dense and long texts will differ from the "
            "original model's; convert it again with the layer type 'full_attention'",
            file.metadata.path,
            idle[0],
        )
    # A bias or a shared expert that was passed over would give wrong text without a word.
    if extra := [name for name in finder.unused if name.startswith(("blk.", "output", "rope_", _NGRAM_TABLE))]:
        raise file.metadata.error(f"tensor {extra[0]!r} belongs to a variant of the model that is not supported")
    tables = [embedding, ngrams and ngrams.table]
    on_device = [tensor for tensor in finder.found if tensor is output or tensor not in tables]
    return ModelTensors(embedding, ngrams, layers, output_read, output, on_device)


def find_layer(finder: Finder, config: Config, index: int) -> LayerTensors:
    block, width, inner, delta = f"blk.{index}.", config.width, config.shared_width, config.delta
    shared = {"gate": (inner, width), "up": (inner, width), "gate_inp": (width,), "down": (width, inner)}
    return LayerTensors(
        mixer_read=find_read(finder, config, f"{block}attn_norm", f"{block}hc_attn"),
        mixer=_delta(finder, delta, block, width)
        if delta and config.is_recurrent(index)
        else _attention(finder, config, index),
        expert_read=find_read(finder, config, block + config.expert_norm, f"{block}hc_ffn"),
        router=finder.one(f"{block}ffn_gate_inp", config.experts, width),
        experts=_experts(finder, block, config.experts, width, config.expert_width),
        shared=[finder.one(f"{block}ffn_{part}_shexp", *shape) for part, shape in shared.items() if inner],
    )


def find_read(finder: Finder, config: Config, norm: str, connection: str, injects: bool = True) -> ReadTensors:
    if config.streams is None:
        return ReadTensors(finder.one(norm, config.width), [], None)
    rank, width = config.streams.rank, config.streams.count * config.width
    rows = {f"{connection}_down": rank} | ({f"{connection}_inject": config.streams.count} if injects else {})
    return ReadTensors(
        finder.one(f"{connection}_norm", width),
        finder.stacked(f"{connection}_down_inject", rows, width),
        finder.one(f"{connection}_up", width, rank),
    )


def _attention(finder: Finder, config: Config, index: int) -> AttentionTensors:
    block, width, size = f"blk.{index}.", config.width, config.head_size
    heads = {"q": config.heads * (1 + config.gated_attention), "k": config.kv_heads, "v": config.kv_heads}
    rows = {f"{block}attn_{part}": count * size for part, count in heads.items()}
    projections, indexer_norms = finder.stacked(f"{block}attn_qkv", rows, width), []
    if (indexer := config.indexer) and config.block_ratio(index):
        for part, count in (("q", indexer.heads), ("k", 1)):
            projections.append(finder.one(f"{block}indexer.{part}_proj", count * indexer.size, width))
            indexer_norms.append(finder.one(f"{block}indexer.{part}_norm", indexer.size))
    return AttentionTensors(
        projections=projections,
        head_norms=[finder.one(f"{block}attn_{part}_norm", size) for part in "qk" if config.head_norms],
        indexer_norms=indexer_norms,
        output=finder.one(f"{block}attn_output", width, config.heads * size),
    )


def _delta(finder: Finder, sizes: DeltaSizes, block: str, width: int) -> DeltaTensors:
    heads, inner = sizes.heads, sizes.heads * sizes.size
    wide = {f"{block}attn_qkv": sizes.channels, f"{block}attn_gate": inner}
    return DeltaTensors(
        projections=finder.stacked(f"{block}attn_qkv_gate", wide, width)
        + finder.stacked(f"{block}ssm_beta_alpha", {f"{block}ssm_beta": heads, f"{block}ssm_alpha": heads}, width),
        taps=finder.one(f"{block}ssm_conv1d", sizes.channels, sizes.taps),
        rates=[finder.one(f"{block}ssm_a", heads, suffix=""), finder.one(f"{block}ssm_dt", heads, suffix=".bias")],
        norm=finder.one(f"{block}ssm_norm", sizes.size),
        output=finder.one(f"{block}ssm_out", width, inner),
    )


def _ngrams(finder: Finder, config: Config, hashing: NgramHashing) -> NgramTensors:
    assert config.streams
    block, wide = f"blk.{hashing.layer}.ple_", config.streams.count * config.width
    columns, rows = (
        len(hashing.sizes) * hashing.row_width,
        max(map(sum, zip(hashing.offsets, hashing.sizes, strict=True))),
    )
    if mapped := finder.unused.get(f"{_NGRAM_TABLE}.weight"):
        rows = max(rows, mapped.shape[0])  # it may be padded
    table = finder.one(_NGRAM_TABLE, rows, hashing.row_width)
    return NgramTensors(
        projections=[finder.one(f"{block}key", wide, columns), finder.one(f"{block}value", config.width, columns)],
        norms=[finder.one(f"{block}norm_{part}", wide) for part in ("key", "query", "conv")],
        taps=finder.one(f"{block}conv1d", wide, hashing.taps),
        scale=finder.one(_NGRAM_TABLE, 1, suffix=".scale") if f"{_NGRAM_TABLE}.scale" in finder.unused else None,
        table=table,
    )


def _experts(finder: Finder, block: str, experts: int, width: int, inner: int) -> list[FileTensor]:
    gate_and_up = {f"{block}ffn_gate_exps": inner, f"{block}ffn_up_exps": inner}
    return [
        *finder.stacked(f"{block}ffn_gate_up_exps", gate_and_up, width, experts),
        finder.one(f"{block}ffn_down_exps", experts, width, inner),
    ]


def expert_products(file: ModelFile) -> tuple[list[tuple[tuple[str, ...], int, int]], int, int]:
    """The types, rows and columns of each layer's gate/up and down; the experts; and how many a token uses.

    All architectures name these alike, so any will do.
    """
    keys, finder = file.metadata, Finder(file)
    prefix = keys.text("general.architecture")
    products: list[tuple[tuple[str, ...], int, int]] = []
    experts = 0
    for name, tensor in file.tensors.items():
        if name.endswith(".ffn_down_exps.weight") and len(tensor.shape) == 3:
            block, (experts, width, inner) = name.removesuffix("ffn_down_exps.weight"), tensor.shape
            if not experts * width * inner:
                raise keys.error(f"tensor {name!r} is empty; download or convert the model again")
            gate, up, down = _experts(finder, block, experts, width, inner)
            products += [((gate.kind.name, up.kind.name), inner, width), ((down.kind.name,), width, inner)]
    if not products:
        raise keys.error("it has no routed experts; name a mixture-of-experts model")
    return products, experts, keys.integer(f"{prefix}.expert_used_count", most=experts)
