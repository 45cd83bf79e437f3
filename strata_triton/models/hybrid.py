"""The keys that Qwen's hybrids share: gated delta nets between gated attention, a shared expert, and MTP blocks."""

from __future__ import annotations

from dataclasses import dataclass

from .config import Config, read_config
from .finder import TensorFinder
from .layers.delta_net import DeltaSizes


@dataclass(frozen=True)
class HybridConfig(Config):
    """The common sizes, and those that only a hybrid has."""

    mtp_layers: int  # they follow the model's layers in the file
    delta_layers: frozenset[int]  # the others have attention
    delta: DeltaSizes
    shared_width: int  # of the expert that every token uses


def read_hybrid_config(finder: TensorFinder) -> HybridConfig:
    """Read the keys, and leave the tensors of the MTP blocks to a draft head."""
    keys, common = finder.file.metadata, read_config(finder.file)
    prefix = keys.text("general.architecture") + "."
    blocks = keys.integer(prefix + "block_count", most=len(finder.file.tensors))
    layers = blocks - keys.integer(prefix + "nextn_predict_layers", 0, least=0, most=blocks - 1)
    finder.skip(*(f"blk.{block}." for block in range(layers, blocks)))
    if prefix + "attention.recurrent_layers" in keys.values:
        is_delta = keys.per_layer(prefix + "attention.recurrent_layers", layers, most=1)
    else:
        interval = keys.integer(prefix + "full_attention_interval", 4)
        is_delta = [(layer + 1) % interval != 0 for layer in range(layers)]
    delta = DeltaSizes(
        key_heads=keys.integer(prefix + "ssm.group_count"),
        value_heads=keys.integer(prefix + "ssm.time_step_rank"),
        size=keys.integer(prefix + "ssm.state_size", most=256),
        taps=keys.integer(prefix + "ssm.conv_kernel", most=16),
    )
    if keys.integer(prefix + "ssm.inner_size") != delta.value_heads * delta.size or delta.value_heads % delta.key_heads:
        raise keys.error(
            f"{prefix}ssm.inner_size, {delta.value_heads} value heads of {delta.size} and {delta.key_heads} key heads "
            "do not fit together; download or convert the model again"
        )
    return HybridConfig(
        **vars(common) | {"layers": layers},
        mtp_layers=blocks - layers,
        delta_layers=frozenset(layer for layer in range(layers) if is_delta[layer]),
        delta=delta,
        shared_width=keys.integer(prefix + "expert_shared_feed_forward_length"),
    )
