"""The keys that Qwen's hybrids share: gated delta nets between gated attention, a shared expert, and MTP blocks."""

from __future__ import annotations

from dataclasses import dataclass

from ..modelfile.metadata import ANOTHER_CONVERSION
from .config import Config, read_config
from .finder import TensorFinder
from .layers.delta_net import DeltaSizes


@dataclass(frozen=True)
class HybridConfig(Config):
    """The common sizes, and those that only a hybrid has."""

    delta_layers: frozenset[int]  # the others have attention
    delta: DeltaSizes
    shared_width: int  # of the expert that every token uses


def read_hybrid_config(finder: TensorFinder, has_experts: bool = True, grouped: bool = False) -> HybridConfig:
    """Read the keys. `grouped` is the architecture's order of value heads, unless the file says otherwise."""
    keys, common = finder.file.metadata, read_config(finder.file, has_experts=has_experts)
    prefix = keys.text("general.architecture") + "."
    layers = keys.integer(prefix + "block_count", most=len(finder.file.tensors)) - common.mtp_layers
    kv_heads = keys.per_layer(prefix + "attention.head_count_kv", layers, most=common.kv_heads)
    if prefix + "attention.recurrent_layers" in keys.values:
        is_delta = keys.per_layer(prefix + "attention.recurrent_layers", layers, most=1)
    elif any(kv_heads) and not all(kv_heads):  # as Ollama writes it
        is_delta = [heads == 0 for heads in kv_heads]
    else:
        interval = keys.integer(prefix + "full_attention_interval", 4)
        is_delta = [(layer + 1) % interval != 0 for layer in range(layers)]
    delta = DeltaSizes(
        key_heads=keys.integer(prefix + "ssm.group_count"),
        value_heads=keys.integer(prefix + "ssm.time_step_rank"),
        size=keys.integer(prefix + "ssm.state_size", most=256),
        taps=keys.integer(prefix + "ssm.conv_kernel", most=16),
        grouped=not keys.flag(prefix + "ssm.v_head_reordered", not grouped),
    )
    if keys.integer(prefix + "ssm.inner_size") != delta.value_heads * delta.size or delta.value_heads % delta.key_heads:
        raise keys.error(
            f"{prefix}ssm.inner_size, {delta.value_heads} value heads of {delta.size} and {delta.key_heads} key heads "
            f"do not fit together; {ANOTHER_CONVERSION}"
        )
    return HybridConfig(
        **vars(common),
        delta_layers=frozenset(layer for layer in range(layers) if is_delta[layer]),
        delta=delta,
        shared_width=keys.integer(prefix + "expert_shared_feed_forward_length") if has_experts else 0,
    )
