"""The keys that both hybrids have: gated delta nets between gated attention, and a shared expert."""

from __future__ import annotations

from dataclasses import replace

from ..modelfile import ModelFile
from .config import Config, DeltaSizes, read_common


def read_hybrid(file: ModelFile, architecture: str, silu_gate: bool) -> Config:
    keys, prefix = file.metadata, architecture + "."
    common = read_common(file, architecture, keys.integer(prefix + "expert_feed_forward_length"))
    blocks = keys.integer(prefix + "block_count", most=len(file.tensors))
    layers = blocks - keys.integer(prefix + "nextn_predict_layers", 0, least=0, most=blocks - 1)
    if prefix + "attention.recurrent_layers" in keys.values:
        recurrent = keys.per_layer(prefix + "attention.recurrent_layers", layers, most=1)
    else:
        interval = keys.integer(prefix + "full_attention_interval", 4)
        recurrent = [(index + 1) % interval for index in range(layers)]
    delta = DeltaSizes(
        layers=frozenset(index for index in range(layers) if recurrent[index]),
        key_heads=keys.integer(prefix + "ssm.group_count"),
        heads=keys.integer(prefix + "ssm.time_step_rank"),
        size=keys.integer(prefix + "ssm.state_size", most=256),
        taps=keys.integer(prefix + "ssm.conv_kernel", most=16),
        silu_gate=silu_gate,
    )
    if keys.integer(prefix + "ssm.inner_size") != delta.heads * delta.size or delta.heads % delta.key_heads:
        raise keys.error(
            f"{prefix}ssm.inner_size, {delta.heads} value heads of {delta.size} and {delta.key_heads} key heads "
            "do not fit together; download or convert the model again"
        )
    return replace(
        common,
        layers=layers,
        draft_layers=blocks - layers,
        head_norms=True,
        gated_attention=True,
        shared_width=keys.integer(prefix + "expert_shared_feed_forward_length"),
        delta=delta,
    )
