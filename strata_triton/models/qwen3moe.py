"""Qwen3 MoE: the plain decoder, with a norm on each query and key head."""

from __future__ import annotations

from dataclasses import replace

from ..modelfile import ModelFile
from .config import Config, read_common


def read_config(file: ModelFile) -> Config:
    common = read_common(file, "qwen3moe", file.metadata.integer("qwen3moe.expert_feed_forward_length"))
    return replace(common, head_norms=True)
