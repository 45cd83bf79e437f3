"""Granite MoE: RoPE on neighbouring dimensions, and four constant scales."""

from __future__ import annotations

from dataclasses import replace

from ..modelfile import ModelFile
from .config import Config, read_common


def read_config(file: ModelFile) -> Config:
    keys = file.metadata
    common = read_common(file, "granitemoe", keys.integer("granitemoe.feed_forward_length"))
    return replace(
        common,
        interleaved_rope=True,
        attention_scale=keys.positive("granitemoe.attention.scale", common.attention_scale),
        embedding_scale=keys.positive("granitemoe.embedding_scale", 1.0),
        residual_scale=keys.positive("granitemoe.residual_scale", 1.0),
        logit_divisor=keys.positive("granitemoe.logit_scale", 1.0),
    )
