"""The sizes that every architecture has, from the GGUF keys that they all name alike."""

from __future__ import annotations

from dataclasses import dataclass

from ..modelfile import ModelFile

_MOST_BLOCKS = 1024  # far above any real model's; the work of finding their tensors grows with its square


@dataclass(frozen=True)
class Config:
    """A model's sizes. An architecture that has more extends this class in its own file."""

    layers: int
    width: int  # of the residual
    vocabulary: int
    trained_context: int
    heads: int
    kv_heads: int
    head_size: int
    rope_dimensions: int
    rope_base: float
    epsilon: float  # of the RMS norms
    experts: int  # routed ones, in each layer
    top_k: int
    expert_width: int


def read_config(file: ModelFile, expert_width_key: str = "expert_feed_forward_length") -> Config:
    """Read and check the common keys, and refuse the variants that no architecture here supports."""
    keys = file.metadata
    prefix = keys.text("general.architecture") + "."
    expert_width = keys.integer(prefix + expert_width_key)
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
    )
