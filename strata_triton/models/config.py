"""The sizes and constants of a model."""

from __future__ import annotations

from dataclasses import dataclass

from ..modelfile import ModelFile

_MOST_BLOCKS = 1024  # far above any real model's; the work of finding their tensors grows with its square


@dataclass(frozen=True)
class DeltaSizes:
    layers: frozenset[int]
    key_heads: int
    heads: int  # of values
    size: int
    taps: int
    silu_gate: bool

    @property
    def channels(self) -> int:
        return (2 * self.key_heads + self.heads) * self.size


@dataclass(frozen=True)
class StreamSizes:
    count: int
    rank: int


@dataclass(frozen=True)
class IndexerSizes:
    ratios: dict[int, int]  # positions in a block, by layer; other layers attend densely
    heads: int
    size: int
    tokens: int  # that a position reads, besides its unfinished block


@dataclass(frozen=True)
class NgramHashing:
    layer: int
    multipliers: list[int]  # for the token, and for each one before it
    sizes: list[int]  # each head's rows in the table
    offsets: list[int]
    end_token: int  # no n-gram reaches back past it
    row_width: int
    taps: int


@dataclass(frozen=True)
class Config:
    layers: int
    width: int
    vocabulary: int
    trained_context: int
    heads: int
    kv_heads: int
    head_size: int
    rope_dimensions: int
    rope_base: float
    epsilon: float
    experts: int
    top_k: int
    expert_width: int
    attention_scale: float
    head_norms: bool = False
    interleaved_rope: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    expert_norm: str = "ffn_norm"
    gated_attention: bool = False
    shared_width: int = 0  # of the expert that every token uses
    draft_layers: int = 0  # MTP blocks, which follow the layers in the file
    has_head: bool = False  # the first of them is loaded
    delta: DeltaSizes | None = None
    streams: StreamSizes | None = None
    indexer: IndexerSizes | None = None
    ngrams: NgramHashing | None = None

    @property
    def blocks(self) -> int:
        """The layers, and the draft head."""
        return self.layers + self.has_head

    def is_recurrent(self, layer: int) -> bool:
        return self.delta is not None and layer in self.delta.layers

    def block_ratio(self, layer: int) -> int:
        """0 unless the layer's attention is sparse."""
        return self.indexer.ratios.get(layer, 0) if self.indexer else 0


def read_common(file: ModelFile, architecture: str, expert_width: int) -> Config:
    keys, prefix = file.metadata, architecture + "."
    if (scaling := keys.text(prefix + "rope.scaling.type", "none")) != "none":
        raise keys.error(f"{prefix}rope.scaling.type {scaling!r} is not supported; use a build without RoPE scaling")
    if rotated := [key for key in keys.values if "prism.hadamard." in key]:
        raise keys.error(f"rotated weights ({rotated[0]}) are not supported; use a plain quantization")
    if "token_embd.weight" not in file.tensors:
        raise keys.error("tensor 'token_embd.weight' is missing; use a complete model")

    width, heads = keys.integer(prefix + "embedding_length"), keys.integer(prefix + "attention.head_count")
    kv_heads = keys.integer(prefix + "attention.head_count_kv", heads, most=heads)
    head_size = keys.integer(prefix + "attention.key_length", max(width // heads, 1), most=1024)
    rope_dimensions = keys.integer(prefix + "rope.dimension_count", head_size, most=head_size)
    if heads % kv_heads or rope_dimensions % 2:
        raise keys.error(
            f"{heads} heads over {kv_heads} KV heads, with {rope_dimensions} rotated dimensions, do not divide evenly; "
            "download or convert the model again"
        )
    experts, layers = keys.integer(prefix + "expert_count"), keys.integer(prefix + "block_count")
    if min(layers, len(file.tensors)) > _MOST_BLOCKS:  # with few tensors, the first missing one says more
        raise keys.error(f"{prefix}block_count is {layers}, over {_MOST_BLOCKS}; download or convert the model again")
    return Config(
        layers=layers,
        width=width,
        vocabulary=file.tensors["token_embd.weight"].shape[0],
        trained_context=keys.integer(prefix + "context_length"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        rope_dimensions=rope_dimensions,
        rope_base=keys.positive(prefix + "rope.freq_base", 1e4),
        epsilon=keys.positive(prefix + "attention.layer_norm_rms_epsilon"),
        experts=experts,
        top_k=keys.integer(prefix + "expert_used_count", most=experts),
        expert_width=expert_width,
        attention_scale=head_size**-0.5,
    )
