"""The sizes that every architecture has, from the GGUF keys that they all name alike."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..modelfile import ModelFile
from ..modelfile.metadata import ANOTHER_CONVERSION, Metadata
from .rope_scaling import RopeScaling, read_rope_scaling

_MOST_BLOCKS = 1024  # far above any real model's; the work of finding their tensors grows with its square
LARGEST_HEAD, _LONGEST_WINDOW = 1024, 1 << 17


@dataclass(frozen=True)
class Config:
    """A model's sizes. An architecture that has more extends this class in its own file."""

    layers: int
    mtp_layers: int  # they follow the model's layers in the file
    dense_layers: int  # the first so many have no experts
    width: int  # of the residual
    vocabulary: int  # without the rows that only pad the embedding
    trained_context: int
    heads: int
    kv_heads: int
    head_size: int
    rope_dimensions: int
    rope_base: float
    rope_scaling: RopeScaling
    epsilon: float  # of the RMS norms
    experts: int  # routed ones, in each layer that has any
    top_k: int
    expert_width: int
    dense_width: int  # of a plain FFN


def read_config(
    file: ModelFile, expert_width_key: str = "expert_feed_forward_length", has_experts: bool = True
) -> Config:
    """Read and check the common keys, and refuse the variants that no architecture here supports.

    Where a key has a value for each layer, this takes the largest.
    """
    keys = file.metadata
    prefix = keys.text("general.architecture") + "."
    if rotated := [key for key in keys.values if "prism.hadamard." in key]:
        raise keys.error(f"rotated weights ({rotated[0]}) are not supported; use a plain quantization")
    experts, top_k, expert_width = _read_expert_sizes(keys, prefix, expert_width_key) if has_experts else (0, 0, 0)
    if "token_embd.weight" not in file.tensors:
        raise keys.error("tensor 'token_embd.weight' is missing; use a complete model")

    width, heads = keys.integer(prefix + "embedding_length"), keys.largest(prefix + "attention.head_count")
    kv_heads = keys.largest(prefix + "attention.head_count_kv", heads, most=heads)
    head_size = keys.integer(prefix + "attention.key_length", max(width // heads, 1), most=LARGEST_HEAD)
    least_rotated = 0 if prefix + "attention.relative_length" in keys.values else 1  # a relative bias replaces RoPE
    rope_dimensions = keys.integer(prefix + "rope.dimension_count", head_size, least=least_rotated, most=head_size)
    blocks = keys.integer(prefix + "block_count")
    if blocks > _MOST_BLOCKS:
        raise keys.error(f"{prefix}block_count is {blocks}, over {_MOST_BLOCKS}; {ANOTHER_CONVERSION}")
    mtp_layers = keys.integer(prefix + "nextn_predict_layers", 0, least=0, most=min(blocks - 1, _MOST_BLOCKS))
    layers, rows = blocks - mtp_layers, file.tensors["token_embd.weight"].shape[0]
    dense_layers = keys.integer(prefix + "leading_dense_block_count", 0, least=0, most=layers - 1)
    config = Config(
        layers=layers,
        mtp_layers=mtp_layers,
        dense_layers=dense_layers if has_experts else layers,
        width=width,
        vocabulary=keys.integer(prefix + "vocab_size_unpadded", rows, most=rows),
        trained_context=keys.integer(prefix + "context_length"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        rope_dimensions=rope_dimensions,
        rope_base=keys.positive(prefix + "rope.freq_base", 1e4),
        rope_scaling=read_rope_scaling(keys),
        epsilon=keys.positive(prefix + "attention.layer_norm_rms_epsilon"),
        experts=experts,
        top_k=top_k,
        expert_width=expert_width,
        dense_width=keys.largest(prefix + "feed_forward_length", 0, least=0),
    )
    check_heads(keys, config)
    return config


def read_windows(file: ModelFile, config: Config, period: int) -> list[int]:
    """Return each layer's sliding window, or 0. Unless the file lists them, the last layer of each period has none."""
    keys = file.metadata
    key = keys.text("general.architecture") + ".attention.sliding_window"
    window = keys.integer(key, most=_LONGEST_WINDOW)
    if isinstance(keys.values.get(f"{key}_pattern"), np.ndarray):
        return [window * listed for listed in keys.per_layer(f"{key}_pattern", config.layers, most=1)]
    period = keys.integer(f"{key}_pattern", period)
    return [window if (layer + 1) % period else 0 for layer in range(config.layers)]


def check_heads(keys: Metadata, config: Config) -> None:
    if not config.kv_heads or config.heads % config.kv_heads or config.rope_dimensions % 2:
        raise keys.error(
            f"{config.heads} heads over {config.kv_heads} KV heads, with {config.rope_dimensions} rotated dimensions, "
            f"do not divide evenly; {ANOTHER_CONVERSION}"
        )


def _read_expert_sizes(keys: Metadata, prefix: str, width_key: str) -> tuple[int, int, int]:
    if not (experts := keys.integer(prefix + "expert_count", 0, least=0)):
        raise keys.error(f"it has no {prefix}expert_count; of this architecture, use a model with experts")
    return experts, keys.largest(prefix + "expert_used_count", most=experts), keys.largest(prefix + width_key)
